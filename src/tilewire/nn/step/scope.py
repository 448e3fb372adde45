"""The wrapper around a module's `forward`: it has a new kind of step checked, and applies what was decided.

It wraps `forward` and is no hook, so that it also runs when `forward` is called directly, and within FSDP2's.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_eval_frame
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import RestartAnalysis, TorchRuntimeError
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext
from torch.compiler import assume_constant_result, disable, is_dynamo_compiling

from tilewire.errors import TilewireError
from tilewire.nn.layers.parameters import is_recomputing, thread
from tilewire.nn.layers.tokens import Tokens
from tilewire.nn.step import dropout
from tilewire.nn.step.boundary import Side

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Checker(Protocol):
    tokens: Tokens

    def kind_of_step(self, scope: "Scope", arguments: Arguments) -> Hashable:
        """Steps of one kind share a check."""

    def check(self, scope: "Scope", arguments: Arguments) -> list["Scope"]:
        """Rehearse a call, and set up the scopes of the modules that it runs, which are returned."""

    def check_alone(self, scope: "Scope", arguments: Arguments) -> bool:
        """The same in the middle of a step, if the module does not depend on those around it."""

    def expect_any_order(self) -> None:
        """Let each region take and give all tokens, since the model leaves some of them out."""

    def refuse(self, scope: "Scope", reason: str) -> TilewireError: ...


class Scope:
    def __init__(self, module: nn.Module, checker: Checker) -> None:
        self.module, self.checker, self.forward = module, checker, module.forward
        self.steps: set[Hashable] = set()  # the kinds of step that were checked with this module outermost
        self.is_checked = {False: False, True: False}  # as part of a step, by `module.training`
        self.draws = {False: False, True: False}  # as the outermost, likewise
        self.is_alone = False  # whatever it is given is whole, with a complete gradient
        self.is_idle = True  # all that follows is as here
        self.inputs: Side | None = None
        self.outputs: Side | None = None
        self.in_slices: tuple[bool, bool] | None = None
        self.forks: tuple[bool, bool] | None = None  # on entering, and on leaving
        module.forward = functools.update_wrapper(functools.partial(_run, self), self.forward)
        vars(module)["_tilewire_scope"] = self


def scope_of(module: nn.Module) -> Scope | None:
    return vars(module).get("_tilewire_scope")


class _Unchecked(BaseException):
    """A step has come to a module that no check has seen. Neither a model nor the compiler catches it."""

    def __init__(self, scope: Scope | None, is_out_of_order: bool = False) -> None:
        self.scope, self.is_out_of_order = scope, is_out_of_order


def _run(scope: Scope, /, *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return _run_compiled(scope, args, kwargs)
    if thread.is_rehearsing:
        return scope.forward(*args, **kwargs)
    if not thread.is_in_step:
        _begin(scope, (args, kwargs))
        return (_run_drawing_step if scope.draws[scope.module.training] else _run_step)(scope, args, kwargs)
    if not scope.is_checked[scope.module.training]:
        _meet_unchecked(scope, (args, kwargs))
    return scope.forward(*args, **kwargs) if scope.is_idle else _run_bounded(scope, args, kwargs)


def _run_bounded(scope: Scope, args: Any, kwargs: Any) -> Any:
    args, kwargs = _enter(scope, (args, kwargs))
    return _leave(scope, scope.forward(*args, **kwargs))


def _run_drawing_step(scope: Scope, args: Any, kwargs: Any) -> Any:
    own = dropout.follow_rank_0(scope.checker.tokens.world)
    try:
        return _run_step(scope, args, kwargs)
    finally:
        dropout.stop_following(own)


def _run_step(scope: Scope, args: Any, kwargs: Any) -> Any:
    compiler = get_eval_frame_callback()
    while True:
        thread.is_in_step, thread.in_slices, thread.step = True, False, (scope, (args, kwargs))
        try:
            try:
                result = (
                    scope.forward(*args, **kwargs) if scope.is_idle else _run_bounded(scope, args, kwargs)
                )
            except Exception:
                if not thread.in_slices:
                    raise
            if thread.in_slices:  # no region gathered the sequence
                raise _Unchecked(None, is_out_of_order=True)
            return result
        except _Unchecked as unchecked:
            set_eval_frame(compiler)  # which is left off if it was interrupted
            _prepare_to_repeat(scope, (args, kwargs), unchecked)
        except BaseException:
            dropout.join()
            raise
        finally:
            thread.is_in_step, thread.step = False, None


# These run as they are around a compiled `forward`, and so notice a new kind of step there too.
for _function in (_run, _run_bounded, _run_drawing_step, _run_step):
    skip_code(_function.__code__)


@disable
def _begin(scope: Scope, arguments: Arguments) -> None:
    kind = scope.checker.kind_of_step(scope, arguments)
    if kind not in scope.steps and not is_recomputing():
        scope.checker.check(scope, arguments)
        scope.steps.add(kind)


@disable
def _meet_unchecked(scope: Scope, arguments: Arguments) -> None:
    if not is_recomputing() and not (scope.is_alone and scope.checker.check_alone(scope, arguments)):
        _interrupt(scope)


def _interrupt(scope: Scope) -> None:
    """The step starts again after a check, unless it may have written to an argument, such as a cache."""
    outermost, arguments = thread.step
    if not _may_change(arguments):
        raise _Unchecked(scope)
    needs_no_gradient = not torch.is_grad_enabled() and not any(_slices_in(outermost))
    if scope not in outermost.checker.check(outermost, arguments) or not needs_no_gradient:
        raise scope.checker.refuse(scope, "ran for the first time in the middle of a step; repeat this call")


@disable
def check_again() -> None:
    """The running step has done something that its check left out. It starts again, if it can."""
    if thread.is_in_step and not thread.is_rehearsing and not is_recomputing():
        outermost, arguments = thread.step
        if not _may_change(arguments):
            raise _Unchecked(None)
        outermost.steps.clear()


def check_again_while_compiling() -> None:
    """The same. Where the compiler traces a caller of the model, it starts its trace again."""
    if thread.is_in_step:
        check_again()
        return
    _checked_in_this_trace().clear()
    InstructionTranslator.current_tx().speculation_log.clear()  # the new trace takes another path
    raise RestartAnalysis(restart_reason="a hook changes what a sharded model computes")


def _slices_in(scope: Scope) -> list[bool]:
    return [inner.in_slices is not None for m in scope.module.modules() if (inner := scope_of(m))]


def _may_change(tree: Any) -> bool:
    if isinstance(tree, (tuple, list, dict)):
        return any(map(_may_change, tree.values() if isinstance(tree, dict) else tree))
    return not isinstance(tree, (Tensor, int, float, str, slice, type(None), torch.dtype, torch.device))


@disable
def _prepare_to_repeat(scope: Scope, arguments: Arguments, unchecked: _Unchecked) -> None:
    dropout.join()
    thread.is_in_step = False
    if unchecked.is_out_of_order:
        scope.checker.expect_any_order()
    checked = scope.checker.check(scope, arguments)
    if unchecked.is_out_of_order and _may_change(arguments):
        raise scope.checker.refuse(scope, "ran other layers than before; repeat this call")
    if unchecked.scope and unchecked.scope not in checked:
        raise scope.checker.refuse(
            unchecked.scope,
            "works on shards or slices, and runs only for some data, so it cannot be checked; leave the "
            "layers around it out of the plan",
        )


@disable
def _enter(scope: Scope, arguments: Arguments) -> Any:
    if scope.in_slices and not is_recomputing():
        if scope.in_slices[0] != thread.in_slices:
            raise _Unchecked(None, is_out_of_order=True)
        thread.in_slices = False
    if scope.inputs:
        arguments = scope.inputs.convert(arguments, scope.checker.tokens)
    _pass_event(scope, entering=True)
    return arguments


@disable
def _leave(scope: Scope, result: Any) -> Any:
    _pass_event(scope, entering=False)
    if scope.in_slices and not is_recomputing():
        thread.in_slices = scope.in_slices[1]
    return scope.outputs.convert(result, scope.checker.tokens) if scope.outputs else result


def _pass_event(scope: Scope, *, entering: bool) -> None:
    if scope.forks:
        dropout.join()
        if scope.forks[not entering] and scope.module.training:
            dropout.fork(scope.checker.tokens.world)


def _run_compiled(scope: Scope, args: Any, kwargs: Any) -> Any:
    """The compiler has the model checked as it traces it. Its own guards then notice a new kind of step."""
    if not thread.is_in_step:
        if not _was_checked_in_this_trace(scope):
            leaves: list[Any] = []
            _check_while_compiling(scope, _map_leaves(leaves.append, (args, kwargs)), *leaves)
    elif not scope.is_checked[scope.module.training]:
        _stop_compiling(scope)
    if scope.in_slices:
        _follow_while_compiling(*scope.in_slices)
    if scope.forks and scope.forks[0] and type(scope.module) is nn.Dropout and not (scope.inputs or kwargs):
        return dropout.drop_own(scope.module, args[0], scope.checker.tokens.world)
    try:  # a graph break within makes the compiler leave this frame to `_run`
        if scope.inputs:
            args, kwargs = scope.inputs.convert((args, kwargs), scope.checker.tokens)
        result = scope.forward(*args, **kwargs)
    finally:
        pass
    return scope.outputs.convert(result, scope.checker.tokens) if scope.outputs else result


def _map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {key: _map_leaves(change, item) for key, item in tree.items()}
    return (
        type(tree)([_map_leaves(change, item) for item in tree])
        if type(tree) in (tuple, list)
        else change(tree)
    )


def _checked_in_this_trace() -> set[Scope]:
    checked: set[Scope] = vars(CompileContext.get()).setdefault("tilewire_checked", set())
    return checked


class _RefusedWhileCompiling(TilewireError, TorchRuntimeError):
    """The compiler passes on errors of its own types, and wraps all others."""


@assume_constant_result
def _was_checked_in_this_trace(scope: Scope) -> bool:
    return scope in _checked_in_this_trace()


@assume_constant_result
def _check_while_compiling(scope: Scope, structure: Any, *leaves: Any) -> bool:
    remaining = iter(leaves)
    try:
        checked = scope.checker.check(scope, _map_leaves(lambda _: next(remaining), structure))
    except TilewireError as error:
        raise _RefusedWhileCompiling(str(error)) from error
    _checked_in_this_trace().update(checked)
    return True


@assume_constant_result
def _follow_while_compiling(takes_slices: bool, gives_slices: bool) -> bool:
    if thread.is_in_step and not is_recomputing():
        if takes_slices != thread.in_slices:
            raise _Unchecked(None, is_out_of_order=True)
        thread.in_slices = gives_slices
    return True


@assume_constant_result
def _stop_compiling(scope: Scope) -> bool:
    if not is_recomputing():
        _interrupt(scope)
    return True
