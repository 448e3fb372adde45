"""A record of one forward pass: which modules ran, and which tensors came from which."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from tilewire.nn.check.tokenwise import RESHAPES, is_tokenwise
from tilewire.nn.layers.layer import ParallelLayer
from tilewire.nn.layers.trees import Path, map_tensors, storage_of, tensors_in
from tilewire.ops.core import OperatorMode

_COLLECTIVES = ("tilewire", "c10d", "_c10d_functional")
_GIVE_WHOLE_TENSORS = ("all_reduce", "all_gather", "broadcast", "matmul_all_reduce", "matmul_all_gather")

Event = tuple[nn.Module, bool]  # a module is entered (True) or left


@dataclass(eq=False)
class Value:
    """A tensor, and the step that made it."""

    call: "Call | None"  # None for what was there before the pass
    inputs: list["Value"] = field(default_factory=list)
    shape: tuple[int, ...] = ()
    operator: str = ""
    layer: ParallelLayer | None = None  # if a sharded layer made it
    owners: list[tuple[nn.Module, str]] = field(default_factory=list)  # if it is a parameter
    is_float: bool = True
    is_shard: bool = False  # it differs between ranks
    learns: bool = False  # a gradient would flow to it if every parameter were trained
    is_fixed: bool = False  # no token has a part in it
    is_collective: bool = False  # of the model's own
    is_tokenwise: bool = False
    is_unknown: bool = False  # its numbers in a rehearsal mean nothing
    draws: bool = False  # it is random
    event: int = 0  # how many events came before it

    @property
    def tokens(self) -> tuple[int, ...]:
        return self.shape[:-1] if self.is_float else self.shape

    @property
    def is_reshape(self) -> bool:
        return self.operator in RESHAPES


@dataclass(eq=False)
class Call:
    module: nn.Module
    parent: "Call | None"
    inputs: dict[Path, Value] = field(default_factory=dict)
    outputs: dict[Path, Value] = field(default_factory=dict)
    steps: list["Value | Call"] = field(default_factory=list)

    def lineage(self) -> list["Call"]:
        """This call, its caller, and so on."""
        return [self, *(self.parent.lineage() if self.parent else [])]

    def has_shards(self) -> bool:
        """Whether the module's own code has any in its hands."""
        results = [[*step.outputs.values()] if isinstance(step, Call) else [step] for step in self.steps]
        return any(value.is_shard for values in [self.inputs.values(), *results] for value in values)

    def calls(self) -> Iterator["Call"]:
        yield self
        for step in self.steps:
            if isinstance(step, Call):
                yield from step.calls()

    def values(self) -> Iterator[Value]:
        for step in self.steps:
            yield from step.values() if isinstance(step, Call) else [step]


class ReadsShard(Exception):
    def __init__(self, layer: ParallelLayer) -> None:
        self.layer = layer


class Trace(OperatorMode):
    def __init__(self, model: nn.Module, repeats_draws: bool) -> None:
        super().__init__()
        self._repeats_draws = repeats_draws  # each pass starts from the same state of the generators
        self.top = self.call = Call(model, None)
        self.events: list[Event] = []
        self.failed_in: Call | None = None
        self.communicates = False  # the model's own code calls a collective
        self.expects_shards = False  # the model is meant to be given something else on each rank
        self.is_paused = self.is_background = False
        self._values, self._latest = WeakIdKeyDictionary(), WeakIdKeyDictionary()  # by tensor, by storage
        self._writes = WeakIdKeyDictionary()
        self._parameters: dict[int, Value] = {}  # by address
        self._owned: dict[tuple[nn.Module, str], Value] = {}
        for module in model.modules():
            self._find_parameters(module)

    @property
    def root(self) -> Call:
        """The call of the model itself."""
        return next(step for step in self.top.steps if isinstance(step, Call))

    def _find_parameters(self, module: nn.Module) -> None:
        for name, parameter in module._parameters.items():
            if parameter is None or isinstance(parameter, nn.UninitializedParameter):
                continue
            address = (parameter._local_tensor if isinstance(parameter, DTensor) else parameter).data_ptr()
            if (value := self._owned.get((module, name))) is None:
                new = Value(None, learns=parameter.is_floating_point(), is_fixed=True)
                value = self._owned[module, name] = self._parameters.get(address, new)
                value.owners.append((module, name))
                if isinstance(module, ParallelLayer) and name in module._layouts:
                    value.layer = module
            if address:
                self._parameters[address] = value

    def value_of(self, tensor: Tensor) -> Value:
        storage = storage_of(tensor)
        value: Value | None = self._values.get(tensor) or self._latest.get(storage)
        if value is None:
            address = tensor.data_ptr() if storage is not tensor else 0
            return self._parameters.get(address) or Value(None, shape=tuple(tensor.shape), is_fixed=True)
        write = self._writes.get(storage)
        if write is not None and self._values.get(tensor) is value and _is_older(value, write):
            with self.paused():  # it was changed through another view
                value = self.record(tensor, [value, write[0]], operator="a write to a view")
        return value

    def record(self, tensor: Tensor | None, inputs: list[Value], **known: Any) -> Value:
        is_float = tensor is not None and (tensor.is_floating_point() or tensor.is_complex())
        inherited: dict[str, Any] = {
            "is_shard": any(x.is_shard for x in inputs),
            "learns": is_float and any(x.learns for x in inputs),
            "is_unknown": any(x.is_unknown for x in inputs),
        }
        shape = () if tensor is None or tensor.is_nested else tuple(tensor.shape)
        value = Value(
            self.call, inputs, shape, is_float=is_float, event=len(self.events), **inherited | known
        )
        self.call.steps.append(value)
        if tensor is not None:
            self._values[tensor] = self._latest[storage_of(tensor)] = value
            if (write := self._writes.get(storage_of(tensor))) is not None:
                write[1].add(value)
        return value

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def run(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`forward(*args, **kwargs)`, recorded as a call of `module`."""
        self._find_parameters(module)  # FSDP2 has just put them in place
        call = Call(module, None if self.call is self.top else self.call, self._values_in((args, kwargs)))
        caller, self.call = self.call, call
        caller.steps.append(call)
        self.events.append((module, True))
        try:
            result = forward(*args, **kwargs)
            call.outputs = self._values_in(result)
        except Exception:
            self.failed_in = self.failed_in or call
            raise
        finally:
            self.call = caller
        self.events.append((module, False))
        return result

    def _values_in(self, tree: Any) -> dict[Path, Value]:
        return {path: self.value_of(tensor) for path, tensor in tensors_in(tree).items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_paused:
            return func(*args, **kwargs)
        name, inputs = func.overloadpacket.__name__, list(self._values_in((args, kwargs)).values())
        if self.is_background and all(x.call is None for x in inputs):
            return func(*args, **kwargs)
        known: dict[str, Any] = {"operator": name, "draws": _draws(func, name)}
        if name.startswith("new_") or name.endswith("_like"):  # it reads a shape, and no numbers
            known["is_shard"], inputs = inputs[0].is_shard, []
        if layer := next((x.layer for x in inputs if x.owners and x.layer), None):
            raise ReadsShard(layer)
        if name == "_assert_async" and inputs[0].is_unknown:
            return None
        if func.namespace in _COLLECTIVES:
            self.communicates = True
            known |= {
                "is_collective": True,
                "is_unknown": True,
                "is_shard": not name.startswith(_GIVE_WHOLE_TENSORS),
            }
        result = _imitate(func, args, kwargs) if func.namespace == "tilewire" else func(*args, **kwargs)
        if known["draws"] and (
            not self._repeats_draws or known.get("is_shard") or any(x.is_shard for x in inputs)
        ):
            known["is_unknown"] = True
        known["is_tokenwise"] = is_tokenwise(func, args, result, lambda x: self.value_of(x).is_fixed)
        # What is made to a size, or cut to one, may depend on the number of tokens.
        may_be_fixed = (
            all(x.is_fixed for x in inputs) and name not in ("slice", "expand") and not known["draws"]
        )
        outputs: list[Tensor | None] = list(tensors_in(result).values())
        written: list[Tensor | None] = (
            [args[0]] if func._schema.is_mutable and args and isinstance(args[0], Tensor) else []
        )
        for tensor in outputs or written or [None]:
            is_fixed = may_be_fixed and (bool(inputs) or tensor is None or tensor.ndim == 0)
            value = self.record(tensor, inputs, is_fixed=is_fixed, **known)
            if tensor is not None and func._schema.is_mutable:
                self._writes[storage_of(tensor)] = (value, {value})
        return result


def _is_older(value: Value, write: tuple[Value, set[Value]]) -> bool:
    """A write is kept with the values that were made of its storage since."""
    return value not in write[1]


def _draws(func: Any, name: str) -> bool:
    """Fused attention is tagged as random, but a rehearsal has turned its dropout off."""
    return torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name


def _imitate(func: Any, args: Any, kwargs: Any) -> Any:
    """Zeros in the shape of a collective's result, so that a rank which stops leaves no other waiting."""
    device = next(iter(tensors_in(args).values())).device
    result = func(*map_tensors(lambda _, x: x.to("meta"), args), **kwargs)
    return map_tensors(lambda _, x: torch.zeros_like(x, device=device), result)
