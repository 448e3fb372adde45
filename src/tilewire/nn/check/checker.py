"""Checking each new kind of step of a sharded model, and setting its modules up for it."""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import nn

from tilewire.errors import TilewireError
from tilewire.nn.check.agreement import differing_inputs, has_equal_shards
from tilewire.nn.check.draws import Draws
from tilewire.nn.check.findings import Facts, Fault, Placement, Setting
from tilewire.nn.check.placement import place
from tilewire.nn.check.rehearsal import rehearse
from tilewire.nn.check.trace import Call, Trace
from tilewire.nn.layers.layer import ParallelLayer, parallel_layers
from tilewire.nn.layers.linear import ColumnParallelLinear, ParallelLinear, RowParallelLinear
from tilewire.nn.layers.parameters import original_type, take_over_sums, views_of
from tilewire.nn.layers.replicas import share_generators
from tilewire.nn.layers.tokens import Tokens
from tilewire.nn.plan import adapters, attention
from tilewire.nn.plan.regions import as_whole_sequence, callable_within
from tilewire.nn.step.hooks import UserHooks
from tilewire.nn.step.scope import Arguments, Scope, scope_of
from tilewire.runtime import World


class Checker:
    """One for each sharded model."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self.model, self.world, self.tokens = model, world, Tokens(world)
        self.regions: set[nn.Module] = set()  # they may work on slices
        self.takes_slices = False  # the model itself is given this rank's tokens
        self.may_gather = False  # the plan is the model's own, so its user cannot be asked to mend it
        self._facts, self._draws = Facts(), Draws()
        self.hooks = UserHooks()
        self._settings: dict[nn.Module, Setting] = {}

    def watch(self, module: nn.Module) -> Scope:
        scope = scope_of(module) or Scope(module, self)
        scope.checker = self
        return scope

    def forget_steps(self, *_: Any) -> None:
        """The next step is checked again."""
        for scope in self._scopes():
            scope.steps.clear()

    def kind_of_step(self, scope: Scope, arguments: Arguments) -> Hashable:
        (args, kwargs), model = arguments, scope.module
        given = [name for name, value in kwargs.items() if value is not None and value is not False]
        return model.training, torch.is_grad_enabled(), self.hooks.changing_within(model), len(args), *given

    def _scopes(self) -> Iterator[Scope]:
        return filter(None, map(scope_of, self.model.modules()))

    def expect_any_order(self) -> None:
        self._facts.gives_all_tokens |= self.regions

    def refuse(self, scope: Scope, reason: str) -> TilewireError:
        return TilewireError(f"{self._name(scope.module)} {reason}")

    def _name(self, module: nn.Module) -> str:
        names = (name for name, other in self.model.named_modules() if other is module)
        return next(names, "") or type(module).__name__

    def check(self, scope: Scope, arguments: Arguments) -> list[Scope]:
        """Collective."""
        model = scope.module
        adapters.shard_new(model)
        if self.world.size == 1 or any(parameter.is_meta for parameter in model.parameters()):
            return self._accept_all(model)
        if not parallel_layers(model) and all(self._runs_as_it_is(module) for module in model.modules()):
            return []  # so one rank may call it by itself
        trace, placement = self._rehearse(scope, arguments)
        self._apply(trace, placement)
        if any(value.draws for value in trace.root.values()):
            scope.draws[model.training] = True
            share_generators(self.world)  # a program may have seeded each rank since it sharded the model
        return [inner for call in trace.root.calls() if (inner := scope_of(call.module))]

    def check_alone(self, scope: Scope, arguments: Arguments) -> bool:
        trace, placement = self._rehearse(scope, arguments, is_step=False)
        if any(value.is_shard for value in trace.root.outputs.values()):
            return False
        self._apply(trace, placement)
        return True

    def _runs_as_it_is(self, module: nn.Module) -> bool:
        scope = scope_of(module)
        return not self._settings.get(module, Setting()).is_partial and (scope is None or scope.is_idle)

    def _accept_all(self, model: nn.Module) -> list[Scope]:
        scopes = list(filter(None, map(scope_of, model.modules())))
        for scope in scopes:
            scope.is_checked = {False: True, True: True}
        return scopes

    def _rehearse(self, scope: Scope, given: Arguments, is_step: bool = True) -> tuple[Trace, Placement]:
        """Ranks may find different faults, and all act on the first."""
        model, world = scope.module, self.world
        takes_slices = self.takes_slices and is_step
        arguments, slices = (
            as_whole_sequence(scope.forward, given, world.size) if takes_slices else (given, [])
        )
        regions = {model} if slices else self.regions if is_step else set()
        self.hooks.wrap(model)
        shards = differing_inputs(given, world) if is_step and not slices else []
        while True:
            fault, verdict = None, None
            try:
                trace = rehearse(model, scope.forward, arguments, shards, world)
                placement = place(trace, self._facts, regions, slices)
                self._require_own_generators(trace, placement)
            except Fault as found:
                fault, verdict = found, (found.describe(self._name), self._to_gather(found))
            if not (first := next(filter(None, world._exchange("checking a step", verdict)), None)):
                break
            message, block = first
            if block is None:
                raise TilewireError(message) from fault and fault.__cause__
            self._gather_within(self.model.get_submodule(block))
        if shards and not trace.expects_shards and parallel_layers(model):
            raise self.refuse(
                scope,
                "was given different inputs on different ranks, and the ranks of one world must all be "
                "given the same batch; take a data sampler's rank from the data-parallel group alone",
            )
        if has_equal_shards(model, world):
            raise self.refuse(
                scope,
                "has the same shards on all ranks, so one rank's were loaded or copied over the others', "
                "or all drew the same numbers; load each rank's own file or the whole model's state dict, "
                "or initialise with reset_parameters()",
            )
        return trace, placement

    def _require_own_generators(self, trace: Trace, placement: Placement) -> None:
        """A single number may be drawn and not used, as by a layerdrop of 0."""
        for value in trace.root.values() if self.world.mode == "split" else ():
            is_random = value.operator == "dropout" or (value.draws and value.shape)
            if is_random and not value.is_shard and value not in placement.slices:
                raise Fault(
                    call := value.call or trace.root,
                    lambda name: (
                        f"{name(call.module)} applies dropout or noise to a whole tensor, and ranks in split "
                        "mode share one generator, so they cannot draw alike; turn it off, or use mode='gpu'"
                    ),
                    gathering_helps=False,
                )

    def _to_gather(self, fault: Fault) -> str | None:
        """The name of the module whose layers could give and take all features, to mend the fault."""
        for call in fault.call.lineage() if self.may_gather and fault.gathering_helps else ():
            if not isinstance(call.module, ParallelLayer) and any(
                map(_divides, parallel_layers(call.module))
            ):
                columns = [c for c in parallel_layers(call.module) if isinstance(c, ColumnParallelLinear)]
                if columns and call.module is not self.model:
                    return self._name(call.module)
        return None

    def _gather_within(self, block: nn.Module) -> None:
        """The weights stay sharded, but the module and all others of its type compute as whole ones."""
        for alike in [m for m in self.model.modules() if original_type(m) is original_type(block)]:
            for module in alike.modules():
                attention.make_whole(module)
                if isinstance(module, ColumnParallelLinear):
                    module.gather_output = True
                elif isinstance(module, RowParallelLinear):
                    module._splits_input = True

    def _apply(self, trace: Trace, placement: Placement) -> None:
        settings = placement.settings
        if any(self._settings.get(module, new) != new for module, new in settings.items()):
            for scope in self._scopes():  # what was decided for other steps may no longer fit
                scope.steps.clear()
                scope.is_checked = {False: False, True: False}
        self._settings |= settings
        self._draws.learn(trace, placement.slices)
        drawing = self._draws.ends_of_stretches(trace) if self.world.mode != "split" else set()
        for module, setting in settings.items():
            self._set_up(module, setting, module in drawing)
        for (module, name), is_summed in placement.summed.items():
            if is_summed or "_tilewire_views" in vars(module):
                views = views_of(module, self.world)
                views.summed = views.summed | {name} if is_summed else views.summed - {name}
            if is_summed:
                take_over_sums(module._parameters[name], self.world)  # type: ignore[arg-type]
        for call in trace.root.calls():
            self._watch_what_did_not_run(call, settings)

    def _set_up(self, module: nn.Module, setting: Setting, draws: bool) -> None:
        if isinstance(module, ParallelLinear):
            module.sequence_parallel, module._tokens = setting.is_sequence_parallel, self.tokens
        if isinstance(module, ColumnParallelLinear):
            module._sums_input_gradient = not setting.is_partial
        inputs, outputs = (None if side.is_idle else side for side in (setting.inputs, setting.outputs))
        is_bounded = bool(inputs or outputs or setting.in_slices)
        # A checkpoint may recompute a module by itself, and its parameters' views need a step around them.
        has_views = setting.is_partial and bool(module._parameters) and not isinstance(module, ParallelLayer)
        if not (is_bounded or draws or has_views or scope_of(module)):
            return
        scope = self.watch(module)
        scope.inputs, scope.outputs, scope.in_slices = inputs, outputs, setting.in_slices
        if draws or scope.forks:
            scope.forks = (self._draws.forks_after((module, True)), self._draws.forks_after((module, False)))
        scope.is_idle = not (is_bounded or scope.forks)
        scope.is_checked[module.training] = True

    def _watch_what_did_not_run(self, call: Call, ran: dict[nn.Module, Setting]) -> None:
        """Should such a module run later, it is checked first."""
        is_divided = ran[call.module].is_partial or call.has_shards()
        for child in call.module.children():
            for module in callable_within(child):
                if module not in ran and (is_divided or module in self.regions or parallel_layers(module)):
                    is_part = isinstance(module, ParallelLayer) or module in self.regions
                    self.watch(module).is_alone = not (is_divided or is_part)


def _divides(layer: ParallelLayer) -> bool:
    return isinstance(layer, ColumnParallelLinear) and not layer.gather_output
