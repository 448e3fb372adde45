"""Repeating a warm call from a recording, which takes the host a third of the time of working it out again.

What a call launches depends on its tensors' layout, and not on their addresses. So the first call with each
layout is recorded, and later ones put their own tensors in the recorded places. A call that copies a tensor,
goes in pieces or uses side streams has arguments with no such place, and is never repeated.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewire.ops._descriptors import describe
from tilewire.ops._gemm import precision
from tilewire.runtime._engine import Engine
from tilewire.runtime._steps import Action, Tape

_MOST_RECORDINGS = 4096

Place = Callable[[Sequence[Tensor]], Any]  # from a call's tensors, to one argument or result


class _NoPlace(Exception):
    """The call used something that cannot be found again from its tensors."""


def _is_fixed(value: Any, engine: Engine) -> bool:
    if isinstance(value, TensorDescriptor):
        value = value.base
    return engine.owns(value) if isinstance(value, Tensor) else isinstance(value, int | float | None)


def _place(value: Any, tensors: list[Tensor], *, address_only: bool = False) -> Place:
    if isinstance(value, TensorDescriptor):
        base = _place(value.base, tensors, address_only=True)
        shape, strides, block = value.shape, value.strides, value.block_shape
        return lambda tensors: describe(base(tensors), shape, strides, block)
    addresses = [tensor.data_ptr() for tensor in tensors]
    if not isinstance(value, Tensor) or value.numel() == 0 or value.data_ptr() not in addresses:
        raise _NoPlace
    index = addresses.index(value.data_ptr())
    source, dtype, layout = tensors[index], value.dtype, (value.shape, value.stride())
    if dtype != source.dtype:
        return lambda tensors: tensors[index].view(-1).view(dtype).as_strided(*layout)
    if address_only or layout == (source.shape, source.stride()):
        return itemgetter(index)
    return lambda tensors: tensors[index].as_strided(*layout)


def _place_of_result(result: Any, tensors: list[Tensor]) -> Place:
    if not isinstance(result, list | tuple):
        return _place(result, tensors)
    kind, places = type(result), [_place_of_result(item, tensors) for item in result]
    return lambda tensors: kind([place(tensors) for place in places])


class _Recording:
    """It keeps none of the call's tensors alive."""

    def __init__(self, engine: Engine, tape: Tape, given: list[Tensor], result: Any) -> None:
        tensors = [*given, *tape.made]
        self._plan = engine.last_plan
        self._blanks = [(tensor.shape, tensor.dtype) for tensor in tape.made]
        self._actions = [self._without_tensors(engine, action, tensors) for action in tape.actions]
        self._result = _place_of_result(result, tensors)

    @staticmethod
    def _without_tensors(
        engine: Engine, action: Action, tensors: list[Tensor]
    ) -> tuple[Callable[..., Any], list[Any], dict[int, Place]]:
        places = {
            index: _place(arg, tensors, address_only=action.is_kernel)
            for index, arg in enumerate(action.args)
            if not _is_fixed(arg, engine)
        }
        return action.function, [None if i in places else arg for i, arg in enumerate(action.args)], places

    def repeat(self, engine: Engine, tensors: list[Tensor]) -> Any:
        engine.begin()
        engine.device.settle()
        engine.control.activity, engine.last_plan = self._plan.description, self._plan
        for shape, dtype in self._blanks:
            tensors.append(engine.empty(shape, dtype))
        for function, fixed, places in self._actions:
            args = fixed.copy()
            for index, place in places.items():
                args[index] = place(tensors)
            function(*args)
        engine.device.settle()
        return self._result(tensors)


def _outline(values: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """The arguments, with each tensor moved to `tensors`."""
    outline: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            outline.append(Tensor)
        else:
            kind = type(value)
            outline += kind, _outline(value, tensors) if kind is list or kind is tuple else value
    return tuple(outline)


def _layouts(engine: Engine, tensors: list[Tensor]) -> list[Any]:
    """All that an operation reads off its tensors, their places on the heap and in each other included."""
    layouts: list[Any] = []
    first_in_storage: dict[int, tuple[int, int]] = {}
    for index, x in enumerate(tensors):
        address = x.data_ptr()
        first, its_address = first_in_storage.setdefault(x.untyped_storage().data_ptr(), (index, address))
        layouts += x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg(), precision(x)
        layouts += address % 16, engine.offset_of(x), first, address - its_address
    return layouts


def call_or_repeat(operation: Callable[..., Any], engine: Engine, /, *args: Any, **kwargs: Any) -> Any:
    tensors: list[Tensor] = []
    # `out` comes first, so that where it is also an input, the result is found as `out`.
    outline = _outline((kwargs.get("out"), *args, *kwargs.values()), tensors)
    try:
        key = (operation, engine.peers.dtype, outline, *kwargs, *_layouts(engine, tensors))
        recording = engine.recordings.get(key, False)
    except (TypeError, RuntimeError):  # an argument that has no hash or no storage: the operation names it
        recording = None
    if recording:
        return recording.repeat(engine, tensors)
    if recording is None:
        return operation(*args, **kwargs)

    with engine.taping() as tape:
        result = operation(*args, **kwargs)
    if len(engine.recordings) >= _MOST_RECORDINGS:
        del engine.recordings[next(iter(engine.recordings))]
    try:
        engine.recordings[key] = _Recording(engine, tape, tensors, result)
    except _NoPlace:
        engine.recordings[key] = None
    return result
