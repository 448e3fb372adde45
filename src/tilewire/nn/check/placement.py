"""Deciding, from a trace, where gradients are summed and where a sequence is in slices.

A module in which a whole tensor meets a shard works with partial gradients, which is right whatever it
computes. A module works on slices only if each of its steps is known to treat tokens one by one. The first
guess is the cheapest. Each step that contradicts it adds a fact, and the module concerned is placed again.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NoReturn

from torch import nn

from tilewire.nn.check.findings import Facts, Fault, Placement, Setting
from tilewire.nn.check.patterns import (
    first_of,
    fused_with_gather,
    has_layers,
    is_fusable,
    own_loss,
    sequence_of,
    tail_of,
)
from tilewire.nn.check.trace import Call, Trace, Value
from tilewire.nn.layers.layer import ParallelLayer
from tilewire.nn.layers.linear import ColumnParallelLinear, RowParallelLinear
from tilewire.nn.layers.trees import Path
from tilewire.nn.step.boundary import DIVIDE, DIVIDE_AND_SPLIT, GATHER, GATHER_AND_SUM, KEEP, SPLIT, SUM, Side


@dataclass
class _Frame:
    """A call that has a boundary, with the calls within it that have none."""

    call: Call | None
    outer: "_Frame | None" = None
    is_partial: bool = False
    on_slices: bool = False
    tokens: tuple[int, ...] | None = None  # the shape of the sequence that is in slices here
    tail: set[Value] = field(default_factory=set)
    is_sliced: dict[Value, bool] = field(default_factory=dict)

    def lineage(self) -> list["_Frame"]:
        return [self, *(self.outer.lineage() if self.outer else [])]


class _Again(Exception):
    """Place this call again; with None, the whole model."""

    def __init__(self, call: Call | None) -> None:
        self.call = call


def place(trace: Trace, facts: Facts, regions: Collection[nn.Module], given_slices: list[Path]) -> Placement:
    """`regions` may work on slices. If arguments of the model are `given_slices`, it gives slices too."""
    while True:
        try:
            return _Placer(trace, facts, regions, given_slices).run()
        except _Again:
            continue


class _Placer:
    def __init__(
        self, trace: Trace, facts: Facts, regions: Collection[nn.Module], given_slices: list[Path]
    ) -> None:
        self.root, self.facts, self.regions, self.given_slices = trace.root, facts, regions, given_slices
        self.settings: dict[Call, Setting] = {}
        self.homes: dict[Value, _Frame] = {}
        self.makers: dict[Value, Call] = {}  # the region that gave each slice to the module around it
        self.values = list(self.root.values())
        self.used = {owner for value in self.values for x in value.inputs for owner in x.owners}
        self.loss = own_loss(self.root) if given_slices else set()

    def run(self) -> Placement:
        top = _Frame(None)
        if self.given_slices:
            top.tokens = first_of(self.root.inputs).tokens
            top.is_sliced = {self.root.inputs[path]: True for path in self.given_slices}
        self.top = top
        self._place(self.root, top)
        for y in () if self.given_slices else self.root.outputs.values():
            if self._is_sliced(y, top, self.root):
                self._misplaced_slice(y, top)
        slices = {value for value, home in self.homes.items() if home.is_sliced.get(value)}
        return Placement(self._agreed_settings(), self._summed_parameters(), slices)

    def _place(self, call: Call, frame: _Frame) -> None:
        while True:
            try:
                return self._try(call, frame)
            except _Again as again:
                if again.call is not call:
                    raise

    def _try(self, call: Call, frame: _Frame) -> None:
        module, facts = call.module, self.facts
        slices = [x for x in call.inputs.values() if self._is_sliced(x, frame, call)]
        if slices and not frame.on_slices and frame.tail.issuperset(slices):
            return self._within(call, frame)
        is_region = module in self.regions and frame is self.top and not isinstance(module, ParallelLayer)
        if is_region and module not in facts.sees_all_tokens and (first := sequence_of(call)):
            if not is_fusable(call, first) or not tail_of(call, self.facts, first.tokens):
                return self._on_slices(call, frame, first)
            if self.given_slices:
                return self._gathered(call, frame, slices)
        if slices and not frame.on_slices and not (self.given_slices and call is self.root):
            self._misplaced_slice(slices[0], frame)
        if isinstance(module, ParallelLayer):
            return self._layer(call, frame, slices)
        if slices and (module in facts.sees_all_tokens or self._gains_by_one_gather(call, slices, frame)):
            return self._gathered(call, frame, slices)
        if self._may_meet_shards_later(call):
            facts.partial.add(module)
        if module in facts.partial and not frame.is_partial:
            return self._bounded(call, frame, _Frame(call, frame, True, tail=tail_of(call, self.facts)), {})
        return self._within(call, frame)

    def _within(self, call: Call, frame: _Frame) -> None:
        self.settings[call] = Setting(is_partial=frame.is_partial)
        for step in call.steps:
            if isinstance(step, Call):
                self._place(step, frame)
            else:
                self._step(step, call, frame)

    def _unused(self, call: Call) -> list[tuple[nn.Module, str]]:
        """The module's own parameters that the trace has not read."""
        own = {} if isinstance(call.module, ParallelLayer) else call.module._parameters
        return [
            (call.module, name)
            for name, p in own.items()
            if p is not None and (call.module, name) not in self.used
        ]

    def _may_meet_shards_later(self, call: Call) -> bool:
        """Nothing would notice if a later step used a parameter that this one did not."""
        if not (self._unused(call) and call.has_shards()):
            return False
        return not any(value.is_collective for value in call.values())

    def _gains_by_one_gather(self, call: Call, slices: list[Value], frame: _Frame) -> bool:
        return is_fusable(call, slices[0]) and bool(tail_of(call, self.facts, frame.tokens))

    def _on_slices(self, call: Call, frame: _Frame, first: Value) -> None:
        inner = _Frame(call, frame, True, True, first.tokens, tail_of(call, self.facts, on_slices=True))
        inputs = {
            path: KEEP if frame.is_sliced.get(x) else SPLIT
            for path, x in call.inputs.items()
            if x is first or frame.is_sliced.get(x)
        }
        self._bounded(call, frame, inner, inputs)
        if not self.given_slices:
            gives_slices = any(frame.is_sliced[y] for y in call.outputs.values())
            self.settings[call].in_slices = (KEEP in inputs.values(), gives_slices)

    def _gathered(self, call: Call, frame: _Frame, slices: list[Value]) -> None:
        """The module sees all tokens, and its caller only slices."""
        if any(x.tokens != frame.tokens for x in slices):  # reshaped, so slices would join in another order
            self._needs_all_tokens(call.parent, frame)
        tail = tail_of(call, self.facts, frame.tokens)
        inner = _Frame(call, frame, bool(tail), tokens=frame.tokens, tail=tail)
        if call.module in self.facts.partial or self._may_meet_shards_later(call):
            inner.is_partial = True
        conversion = GATHER_AND_SUM if inner.is_partial else GATHER
        self._bounded(
            call, frame, inner, {path: conversion for path, x in call.inputs.items() if x in slices}
        )
        if inner.is_partial and len(set(slices)) == 1 and slices[0].is_float:
            self.settings[call].inputs.projections = fused_with_gather(call, slices[0])

    def _layer(self, call: Call, frame: _Frame, slices: list[Value]) -> None:
        layer, x = call.module, first_of(call.inputs)
        made = next((value for value in call.values() if value.layer), None)
        is_column = isinstance(layer, ColumnParallelLinear)
        is_row = isinstance(layer, RowParallelLinear) and not slices
        scatters = is_row and frame.tokens is not None and (frame.on_slices or made in frame.tail)
        if (scatters or (is_column and slices)) and x.tokens != frame.tokens:
            self._needs_all_tokens(call.parent, frame)
        if slices and not is_column:
            self._gathered(call, frame, slices)
            return
        if not frame.is_partial:
            self._within(call, frame)
            return
        setting = Setting(is_sequence_parallel=scatters or bool(slices))
        if is_column and not slices and made and made.is_shard:
            setting.is_partial = True
        elif not slices and not x.is_shard:
            setting.inputs = Side(DIVIDE)
        inner = _Frame(call, frame, is_sliced={x: False})
        self._within(call, inner)
        self.settings[call] = setting
        for value in call.outputs.values():
            frame.is_sliced[value] = inner.is_sliced[value] = scatters
            if not (scatters or value.is_shard or value in frame.tail):
                setting.outputs = Side(SUM)

    def _bounded(self, call: Call, frame: _Frame, inner: _Frame, inputs: dict[Path, str]) -> None:
        """Place `call` in a frame of its own. `inputs` are the conversions of its sequences."""
        entering, leaving = {(False, True): (SUM, DIVIDE), (True, False): (DIVIDE, SUM)}.get(
            (frame.is_partial, inner.is_partial), (KEEP, KEEP)
        )
        for path, x in call.inputs.items():
            inner.is_sliced[x] = inner.on_slices and path in inputs
        self._within(call, inner)
        outputs: dict[Path, str] = {}
        gives_slices = call.module not in self.facts.gives_all_tokens and call is not self.root
        for path, y in call.outputs.items():
            is_sliced = self._is_sliced(y, inner, call)
            if y in self.loss:
                outputs[path] = KEEP
            elif is_sliced and inner.on_slices and not (gives_slices or self.given_slices):
                if y.tokens != inner.tokens:
                    self._needs_all_tokens(call, inner)
                outputs[path], is_sliced = GATHER, False
            elif is_sliced or y in inner.tail:
                outputs[path] = KEEP
            elif inputs and not inner.on_slices and y is first_of(call.outputs) and _is_sequence(y, inner):
                outputs[path], is_sliced = DIVIDE_AND_SPLIT if inner.is_partial else SPLIT, True
            frame.is_sliced[y], self.makers[y] = is_sliced, call
        self.settings[call] = Setting(
            Side(entering, self._shards(call, True) | inputs),
            Side(leaving, self._shards(call, False) | outputs),
            inner.is_partial,
        )

    def _shards(self, call: Call, are_inputs: bool) -> dict[Path, str]:
        """A shard's gradient is this rank's own, so it crosses any boundary as it is."""
        values = call.inputs if are_inputs else call.outputs
        paths = self.facts.shards.setdefault((call.module, are_inputs), set())
        paths.update(path for path, value in values.items() if value.is_shard)
        if any(value.learns and not value.is_shard and path in paths for path, value in values.items()):
            self._widen(call.parent, call)
        return dict.fromkeys(paths, KEEP)

    def _step(self, value: Value, call: Call, frame: _Frame) -> None:
        self.homes[value] = frame
        sliced = [self._is_sliced(x, frame, call) for x in value.inputs]
        frame.is_sliced[value] = any(sliced)
        if value.layer:
            return
        meets_shard = (
            value.is_float and value.is_shard and any(x.learns and not x.is_shard for x in value.inputs)
        )
        if meets_shard and not frame.is_partial:
            self._widen(call, call)
        if value.is_collective and value.learns and frame.is_partial and value not in self.loss:
            self._refuse_collective(value, call, frame)
        if any(sliced) and not frame.on_slices and value not in frame.tail:
            self._misplaced_slice(value.inputs[sliced.index(True)], frame)
        if frame.on_slices and not value.is_fixed and value not in self.loss:
            activations = {
                is_sliced for x, is_sliced in zip(value.inputs, sliced, strict=True) if not x.is_fixed
            }
            # A reshape of all tokens would be given the length that the module has read from a slice.
            is_known = activations == {True} or (activations == {False} and not value.is_reshape)
            if not (value.is_tokenwise and is_known):
                self._needs_all_tokens(call, frame, value.operator)

    def _is_sliced(self, value: Value, frame: _Frame, call: Call) -> bool:
        """It also checks that a tensor which came round the boundaries means the same here."""
        if value in frame.is_sliced:
            return frame.is_sliced[value]
        if value.owners or value.call is None:
            return False
        home = next((f for f in frame.lineage() if value in f.is_sliced), self.homes.get(value, self.top))
        if home.is_sliced.get(value):
            self._misplaced_slice(value, home)
        if value.learns and not value.is_shard and home.is_partial != frame.is_partial:
            partial = home if home.is_partial else frame
            if partial.tokens is not None:
                self._needs_all_tokens(value.call if partial is home else call, partial)
            assert partial.call is not None
            self._widen(partial.call.parent, partial.call)
        return False

    def _refuse_collective(self, value: Value, call: Call, frame: _Frame) -> NoReturn:
        """Its backward pass takes a complete gradient."""
        if frame.on_slices or (frame.tokens is not None and frame.tail):
            self._needs_all_tokens(call, frame, value.operator)
        raise Fault(
            call,
            lambda name: (
                f"{name(call.module)} calls {value.operator} itself, within a module that also uses a whole "
                "tensor together with a shard; move that use into a module of its own"
            ),
            gathering_helps=False,
        )

    def _misplaced_slice(self, value: Value, home: _Frame) -> NoReturn:
        if home is self.top and value in self.makers:
            self._learn(self.facts.gives_all_tokens, self.makers[value])
            raise _Again(None)
        self._needs_all_tokens(value.call if value.call in self.settings else None, home)

    def _needs_all_tokens(self, call: Call | None, frame: _Frame, operator: str = "") -> NoReturn:
        """The nearest module around `call` that is given slices must be given all tokens."""
        if frame.call is not None and not frame.on_slices and frame.tail:
            self._learn(self.facts.without_tail, frame.call)
            raise _Again(frame.call)
        frame = next((f for f in frame.lineage() if f.on_slices), frame)
        callers = [c for c in (call.lineage() if call else []) if frame.call in c.lineage()]
        for caller in [*callers, frame.call or self.root]:
            takes_slices = caller is frame.call or any(frame.is_sliced.get(x) for x in caller.inputs.values())
            if caller is self.root and self.given_slices and not has_layers(caller):
                break
            if takes_slices and caller.module not in self.facts.sees_all_tokens:
                self._learn(self.facts.sees_all_tokens, caller)
                raise _Again(caller)
        module = (call or self.root).module
        raise Fault(
            call or self.root,
            lambda name: (
                f"{name(module)} is given this rank's tokens, but is not known to treat tokens one by one"
                f"{f' (it uses {operator})' if operator else ''}. Give the style 'sequence' to the layers "
                "that should work on slices, and give the model all tokens"
            ),
            gathering_helps=False,
        )

    def _widen(self, call: Call | None, cause: Call) -> NoReturn:
        """Let `call`, or if that was not enough one of its callers, work with partial gradients."""
        for caller in call.lineage() if call else []:
            if caller.module not in self.facts.partial and not isinstance(caller.module, ParallelLayer):
                self._learn(self.facts.partial, caller)
                raise _Again(caller)
        raise Fault(
            cause,
            lambda name: (
                f"{name(cause.module)} uses a whole tensor together with a shard, and its gradient cannot be "
                "summed; pass that tensor as an argument, or leave the layers there out of the plan"
            ),
        )

    def _learn(self, fact: set[nn.Module], call: Call) -> None:
        if call.module in fact:
            raise Fault(call, lambda name: f"{name(call.module)} cannot work on slices; leave out 'sequence'")
        fact.add(call.module)

    def _agreed_settings(self) -> dict[nn.Module, Setting]:
        """A module that is called several times has one setting."""
        first: dict[nn.Module, Call] = {}
        for call in self.root.calls():
            other = first.setdefault(call.module, call)
            a, b = self.settings[call], self.settings[other]
            is_idle = all(side.is_idle for s in (a, b) for side in (s.inputs, s.outputs))
            if a != b and (isinstance(call.module, ParallelLayer) or not is_idle):
                self._reconcile(call, other)
        return {module: self.settings[call] for module, call in first.items()}

    def _summed_parameters(self) -> dict[tuple[nn.Module, str], bool]:
        uses: dict[Value, tuple[Call, bool]] = {}
        for parameter, call, is_partial in self._parameter_uses():
            other, was_partial = uses.setdefault(parameter, (call, is_partial))
            if was_partial != is_partial:
                self._reconcile(call, other)
        unused = {owner: self.settings[c].is_partial for c in self.root.calls() for owner in self._unused(c)}
        return unused | {owner: is_partial for p, (_, is_partial) in uses.items() for owner in p.owners}

    def _parameter_uses(self) -> Iterator[tuple[Value, Call, bool]]:
        for value in self.values:
            for x in value.inputs:
                if x.owners and x.learns and value.call:
                    yield x, value.call, self.homes[value].is_partial

    def _reconcile(self, one: Call, other: Call) -> NoReturn:
        """Two calls share a module or a parameter, and so must work alike."""
        for call in (one, other):
            for caller in call.lineage():
                if caller.module in self.regions and caller.module not in self.facts.sees_all_tokens:
                    self.facts.sees_all_tokens.add(caller.module)
                    raise _Again(None)
        self._widen(next(caller for caller in one.lineage() if caller in other.lineage()), one)


def _is_sequence(value: Value, frame: _Frame) -> bool:
    return value.tokens == frame.tokens and not value.is_shard
