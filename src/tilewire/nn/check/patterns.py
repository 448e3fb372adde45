"""Patterns in a trace that decide how a module can run."""

from tilewire.nn.check.findings import Facts
from tilewire.nn.check.trace import Call, Value
from tilewire.nn.layers.layer import ParallelLayer
from tilewire.nn.layers.linear import ColumnParallelLinear, RowParallelLinear
from tilewire.nn.layers.trees import Path


def tail_of(
    call: Call, facts: Facts, tokens: tuple[int, ...] | None = None, on_slices: bool = False
) -> set[Value]:
    """The whole results of the sharded layers in `call`, and what follows, if that only leads out of it.

    A complete gradient can go straight back to those layers, which saves an all-reduce. With `tokens`
    they must be row-parallel and the steps tokenwise: the layers can then give slices.
    """
    if call.module in facts.without_tail:
        return set()
    values, tail = list(call.values()), set[Value]()
    for value in values:
        if on_slices and value.layer:
            callers = {caller.module for caller in value.call.lineage()} if value.call else set()
            is_start = isinstance(value.layer, ColumnParallelLinear) and not value.is_shard
            is_start &= callers.isdisjoint(facts.sees_all_tokens)
        else:
            is_start = value.layer is not None and not value.is_shard
        is_next = not value.layer and any(x in tail for x in value.inputs)
        if is_next and (value.is_shard or any(x.learns and x not in tail for x in value.inputs)):
            return set()
        if is_start or is_next:
            tail.add(value)
    if any(value.layer and not tail.isdisjoint(value.inputs) for value in values):
        return set()
    if tokens is not None and not (
        call.outputs and first_of(call.outputs) in tail and all(_can_be_sliced(v, tail, tokens) for v in tail)
    ):
        return set()
    return tail


def own_loss(root: Call) -> set[Value]:
    """A model that is given slices may reduce them to its own loss: the ranks' losses add up."""
    scalars = [y for y in root.outputs.values() if not y.shape]
    others = [y for y in root.outputs.values() if y.shape]
    learning = [v for v in root.values() if v.layer or any(x.owners for x in v.inputs)]
    return _sources(scalars) - _sources([*others, *learning]) - set(root.inputs.values())


def first_of(values: dict[Path, Value]) -> Value:
    return values.get((1, "hidden_states")) or next(iter(values.values()))


def sequence_of(call: Call) -> Value | None:
    first = first_of(call.inputs) if call.inputs else None
    return first if first and first.tokens and not first.is_shard else None


def has_layers(call: Call) -> bool:
    return any(isinstance(child, ParallelLayer) for child in call.module.children())


def projections_of(call: Call, x: Value) -> tuple[ColumnParallelLinear, ...]:
    layers = [value.layer for value in call.values() if value.is_shard and value.inputs == [x]]
    return tuple(dict.fromkeys(c for c in layers if isinstance(c, ColumnParallelLinear) and c._is_even))


def fused_with_gather(call: Call, x: Value) -> tuple[ColumnParallelLinear, ...]:
    """Layers in fp8 gather rounded tokens, so they may do that only if nothing else reads those."""
    layers = projections_of(call, x)
    readers = [value.layer for value in call.values() if x in value.inputs]
    # A module may hand `x` to a kernel that no trace sees.
    leaves = [c.module for c in call.calls() if x in c.inputs.values() and not c.module._modules]
    is_alone = x not in call.outputs.values() and all(reader in layers for reader in (*readers, *leaves))
    if is_alone and len({layer._fp8 for layer in layers}) == 1:
        return layers
    return tuple(layer for layer in layers if not layer._fp8)


def is_fusable(call: Call, x: Value) -> bool:
    return len(projections_of(call, x)) > 1


def _can_be_sliced(value: Value, tail: set[Value], tokens: tuple[int, ...]) -> bool:
    if value.layer:
        return isinstance(value.layer, RowParallelLinear) and value.tokens == tokens
    return value.is_tokenwise and not value.is_reshape and all(x in tail or x.is_fixed for x in value.inputs)


def _sources(values: list[Value]) -> set[Value]:
    """The values themselves, and all that they were made from."""
    found, pending = set[Value](), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.inputs
    return found
