"""Finding out whether a sharded model computes what the whole one does.

The model runs twice, once as if whole and once as this rank. Sharded layers are left out: each gives seeded
random numbers, or this rank's part of them. So no rank waits for another, and small or zero weights hide
nothing. Whatever lies between the layers must then hand this rank's part of the same numbers to the next.
"""

import functools
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from tilewire.nn.check.findings import Fault
from tilewire.nn.check.functions import Functions
from tilewire.nn.check.isolation import copy_of, isolated, replaced
from tilewire.nn.check.probes import is_close, probe, sketch
from tilewire.nn.check.trace import ReadsShard, Trace
from tilewire.nn.layers.layer import ParallelLayer
from tilewire.nn.layers.layout import select
from tilewire.nn.layers.linear import ColumnParallelLinear, RowParallelLinear
from tilewire.nn.layers.parameters import thread
from tilewire.nn.layers.trees import Path, tensors_in
from tilewire.nn.plan import attention
from tilewire.runtime import World

_REMEDY = (
    "If a layer before it holds several outputs side by side, give that layer the style tw.nn.Packed with "
    "their proportions. Otherwise use 'colwise_gather' and 'rowwise_split_input' for these layers, or leave "
    "them out of the plan"
)


def rehearse(model: nn.Module, forward: Any, arguments: Any, shards: Collection[Path], world: World) -> Trace:
    """The trace of this rank's pass, in which the arguments at `shards` differ between ranks.

    It raises a `Fault`, or the error that the whole model would raise. A model may run only as a shard: it
    has collectives of its own, or is given a cache of this rank's heads. There is then nothing to compare.
    """
    for with_hooks in False, True:  # a user's hooks run only if the model does not run without them
        whole = _Pass(model, world, None, with_hooks)
        whole.run(forward, arguments, shards)
        own = _Pass(model, world, whole, with_hooks)
        own.run(forward, arguments, shards)
        if own.error is None:
            own.trace.expects_shards |= whole.trace.expects_shards or not whole.is_reference
            return own.trace
        error = whole.error or own.error
    raise error


class _Pass:
    """The whole model's pass, or with `whole` the sharded one's, which is compared with it."""

    def __init__(self, model: nn.Module, world: World, whole: "_Pass | None", with_hooks: bool) -> None:
        self.model, self.world, self.whole, self.with_hooks = model, world, whole, with_hooks
        self.trace = Trace(model, repeats_draws=world.mode != "split")
        self.sketches: list[tuple[ParallelLayer, Tensor]] = []  # of each sharded layer's input
        self.outputs: dict[Path, Tensor] = {}
        self.error: Exception | None = None

    @property
    def is_reference(self) -> bool:
        return self.error is None and not self.trace.communicates

    def run(self, forward: Any, arguments: Any, shards: Collection[Path]) -> None:
        trace = self.trace
        with isolated(self.model, self.world, trace, with_hooks=self.with_hooks), self._standing_in():
            args, kwargs = copy_of(arguments, self.model)
            for path, tensor in tensors_in((args, kwargs)).items():
                trace.record(tensor, [], learns=tensor.is_floating_point(), is_shard=path in shards)
            try:
                with Functions(trace), trace:
                    result = trace.run(self.model, forward, *args, **kwargs)
            except Fault:
                raise
            except Exception as error:
                if fault := self._explain(error):
                    raise fault from error
                self.error = error
                return
            self.outputs = {path: x.detach() for path, x in tensors_in(result).items()}
            if self.whole and self.whole.is_reference:
                self._compare_outputs(self.whole)

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(replaced(vars(thread), "is_rehearsing", True))
            for module in self.model.modules():
                own = vars(module)
                if module is not self.model:
                    recorded = functools.partial(self.trace.run, module, module.forward)
                    stack.enter_context(
                        replaced(own, "forward", functools.update_wrapper(recorded, module.forward))
                    )
                if isinstance(module, ParallelLayer):
                    stack.enter_context(replaced(own, "_compute", functools.partial(self._stand_in, module)))
                if views := own.get("_tilewire_views"):
                    stack.enter_context(replaced(vars(views), "summed", frozenset()))
                if not self.whole:
                    stack.enter_context(attention.as_if_whole(module))
            yield

    def _stand_in(self, layer: ParallelLayer, x: Tensor, *routing: Tensor) -> Tensor:
        value, *others = map(self.trace.value_of, (x, *routing))
        if self.whole and any(other.is_shard for other in others):
            raise Fault(
                self.trace.call,
                lambda name: (
                    f"{name(layer)} would be routed differently on each rank; leave its router whole"
                ),
            )
        is_own = isinstance(layer, RowParallelLinear) and x.shape[-1] != layer.in_features
        self.trace.expects_shards |= is_own and not self.whole
        with self.trace.paused():
            if isinstance(layer, RowParallelLinear):
                if self.whole and not is_own and not layer._splits_input:
                    raise Fault(
                        self.trace.call, lambda name: f"{name(layer)}: {layer._whole_input_message()}"
                    )
                _require_width(x, layer.in_features // self.world.size if is_own else layer.in_features)
            elif isinstance(layer, ColumnParallelLinear):
                _require_width(x, layer.in_features)
            used = select(x, -1, layer._ranges) if isinstance(layer, RowParallelLinear) and not is_own else x
            self.sketches.append((layer, sketch(used)))
            if self.whole and self.whole.is_reference and not value.is_unknown:
                self._compare_input(self.whole, layer)
            is_shard = isinstance(layer, ColumnParallelLinear) and not layer.gather_output
            output = probe(layer, x, seed=len(self.sketches))
            if self.whole and is_shard and isinstance(layer, ColumnParallelLinear):
                output = select(output, -1, layer._ranges).contiguous()
        self.trace.record(
            output, [value, *others], layer=layer, is_shard=is_shard, learns=True, is_unknown=False
        )
        return output

    def _compare_input(self, whole: "_Pass", layer: ParallelLayer) -> None:
        index = len(self.sketches) - 1
        wanted = whole.sketches[index] if index < len(whole.sketches) else (None, None)
        if wanted[0] is layer and is_close(self.sketches[index][1], wanted[1]):
            return
        raise Fault(
            self.trace.call,
            lambda name: (
                f"{name(layer)} would get other numbers than in the unsharded model, because what comes "
                f"before it mixes features that lie on different ranks. {_REMEDY}"
            ),
        )

    def _compare_outputs(self, whole: "_Pass") -> None:
        """An output of another shape is visibly a shard. It must be this rank's, if it is one of features."""
        call = self.trace.root
        for path, got in self.outputs.items():
            value, wanted = call.outputs[path], whole.outputs.get(path)
            if wanted is None or not value.is_shard or value.is_unknown or value.layer:
                continue
            if got.shape != wanted.shape:
                if got.shape[:-1] != wanted.shape[:-1] or wanted.shape[-1] % self.world.size:
                    continue
                wanted = wanted.chunk(self.world.size, -1)[self.world.rank]
            if not is_close(sketch(got), sketch(wanted)):
                raise Fault(
                    value.call or call,
                    lambda name, where=(value.call or call).module: (  # type: ignore[misc]
                        f"{name(where)} would give other numbers than in the unsharded model, because it "
                        f"mixes features that lie on different ranks. {_REMEDY}"
                    ),
                )

    def _explain(self, error: Exception) -> Fault | None:
        """An error of the whole model's is the caller's, unless a shard caused it."""
        call = self.trace.failed_in or self.trace.top
        if isinstance(error, ReadsShard):
            return Fault(
                call,
                lambda name: (
                    f"{name(call.module)} reads the weight of {name(error.layer)} itself, and would get only "
                    "this rank's shard; call that layer, or leave it out of the plan"
                ),
                gathering_helps=False,
            )
        if not self.whole or self.whole.error:
            return None
        return Fault(
            call,
            lambda name: (
                f"{name(call.module)} cannot work on this rank's share of the features or heads: "
                f"{type(error).__name__}: {str(error).rstrip('.')}. {_REMEDY}"
            ),
        )


def _require_width(x: Tensor, width: int) -> None:
    if x.shape[-1] != width:
        raise ValueError(f"the layer takes {width} features, and got a tensor of shape {tuple(x.shape)}")
