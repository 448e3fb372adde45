"""Repeating a warm call from a recording, which spares the host its checks and its planning.

What a call launches depends on its tensors' layout, and not on their addresses. So the first call with each
layout is recorded, and later ones put their own tensors in the recorded places. A call that copies a tensor,
goes in pieces or uses side streams has arguments with no such place, and is never repeated.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, starmap
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewire.ops._arguments import overlaps
from tilewire.ops._descriptors import describe
from tilewire.ops._gemm import precision
from tilewire.runtime import Action, Launcher, Tape, World

_MOST_RECORDINGS = 4096
_PLAIN = frozenset({int, str, bool, type(None), World})  # `isinstance(x, Tensor)` is slow where it is false

Place = Callable[[Sequence[Tensor]], Any]  # from a call's tensors, to one argument or result


class _NoPlace(Exception):
    """The call used something that cannot be found again from its tensors."""


def _is_fixed(value: Any, launcher: Launcher) -> bool:
    if isinstance(value, TensorDescriptor):
        value = value.base
    return launcher.owns(value) if isinstance(value, Tensor) else isinstance(value, int | float | None)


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


def _without_tensors(
    launcher: Launcher, action: Action, tensors: list[Tensor]
) -> tuple[Callable[..., Any], list[Any], list[tuple[int, Place]]]:
    """The function, the arguments that never change, and the position and place of each other."""
    fixed, places = list(action.args), []
    for index, arg in enumerate(action.args):
        if not _is_fixed(arg, launcher):
            fixed[index] = None
            places.append((index, _place(arg, tensors, address_only=action.is_kernel)))
        elif action.is_kernel and isinstance(arg, Tensor):
            fixed[index] = launcher.device.address(arg)
    return action.function, fixed, places


class _Recording:
    """It keeps none of the call's tensors alive."""

    def __init__(self, launcher: Launcher, tape: Tape, given: list[Tensor], result: Any) -> None:
        tensors = [*given, *tape.made]
        self._plan = launcher.last_plan
        self._blanks = [(tuple(x.shape), x.dtype, x.device) for x in tape.made]
        self._actions = [_without_tensors(launcher, action, tensors) for action in tape.actions]
        self._result = _place_of_result(result, tensors)

    def repeat(self, launcher: Launcher, tensors: list[Tensor]) -> Any:
        launcher.begin()
        launcher.device.settle()
        launcher.control.activity, launcher.last_plan = self._plan.description, self._plan
        for shape, dtype, device in self._blanks:
            tensors.append(torch.empty(size=shape, dtype=dtype, device=device))  # by name parses faster
        for function, fixed, places in self._actions:
            args = fixed.copy()
            for index, place in places:
                args[index] = place(tensors)
            function(*args)
        return self._result(tensors)


def _outline(launcher: Launcher, values: Iterable[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """All that an operation reads off its arguments. Their tensors are added to `tensors`."""
    outline: list[Any] = []
    for x in values:
        kind = type(x)
        if kind in _PLAIN:
            outline += kind, x
        elif isinstance(x, Tensor):
            tensors.append(x)
            outline += x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg()
            outline += x.data_ptr() % 16, launcher.offset_of(x), x.dtype is torch.float32 and precision(x)
        else:
            outline += kind, _outline(launcher, x, tensors) if kind is list or kind is tuple else x
    return tuple(outline)


def _sharing(tensors: list[Tensor]) -> tuple[tuple[int, int], ...]:
    """For each tensor, the first with the same storage, and the distance from that one."""
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    firsts = map(storages.index, storages)
    return tuple((i, x.data_ptr() - tensors[i].data_ptr()) for i, x in zip(firsts, tensors, strict=True))


def call_or_repeat(
    operation: Callable[..., Any], launcher: Launcher, /, *args: Any, out: Any = None, **kwargs: Any
) -> Any:
    tensors: list[Tensor] = []
    try:
        # `out` comes first, so that where it is also an input, the result is found as `out`.
        outline = _outline(launcher, (out, *args, *kwargs.values()), tensors)
        key = (operation, launcher.peers.dtype, outline, out is None or _sharing(tensors), *kwargs)
        recording = launcher.recordings.get(key, False)
    except (TypeError, RuntimeError):  # an argument that has no hash or no storage: the operation names it
        recording = None
    if recording:
        return recording.repeat(launcher, tensors)
    # Without `out`, a recording serves any inputs, so it must be made from some that it can tell apart.
    if recording is None or (out is None and any(starmap(overlaps, combinations(tensors, 2)))):
        return operation(*args, out=out, **kwargs)

    with launcher.taping() as tape:
        result = operation(*args, out=out, **kwargs)
    if len(launcher.recordings) >= _MOST_RECORDINGS:
        del launcher.recordings[next(iter(launcher.recordings))]
    try:
        launcher.recordings[key] = _Recording(launcher, tape, tensors, result)
    except _NoPlace:
        launcher.recordings[key] = None
    return result
