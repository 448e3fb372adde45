"""Running a model without leaving a mark on it, on its arguments or on the random generators."""

import copy
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tilewire.nn.check.trace import Trace
from tilewire.nn.layers.replicas import generators
from tilewire.nn.step.hooks import UserHook, forward_hook_tables, module_of
from tilewire.runtime import World

_ABSENT = object()


@contextmanager
def replaced(attributes: dict[Any, Any], name: Any, value: Any) -> Iterator[None]:
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        elif name in attributes:
            attributes[name] = before


class _DetachedCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def copy_of(arguments: Any, model: nn.Module) -> Any:
    """A pass may write to its arguments, such as a cache of keys and values."""
    copies: dict[int, Any] = {id(module): module for module in model.modules()}

    def copied(argument: Any) -> Any:
        try:
            return copy.deepcopy(argument, copies)
        except TypeError:  # it holds something such as a lock or a file
            return argument

    args, kwargs = arguments
    with _DetachedCopies():
        return tuple(map(copied, args)), {name: copied(value) for name, value in kwargs.items()}


@contextmanager
def isolated(model: nn.Module, world: World, trace: Trace, *, with_hooks: bool) -> Iterator[None]:
    with ExitStack() as stack:
        grad_mode = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))  # in which operators are not decomposed
        stack.enter_context(torch.set_grad_enabled(grad_mode))
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
        stack.enter_context(restored(model, world))
        if world.mode != "split":  # where all ranks share the compiler
            stack.enter_context(_uncompiled())
        for module in model.modules():
            for hooks in forward_hook_tables(module):
                for key, hook in hooks.items():
                    stack.enter_context(replaced(hooks, key, _in_rehearsal(hook, trace, with_hooks)))
        yield


@contextmanager
def restored(model: nn.Module, world: World) -> Iterator[None]:
    """The model's buffers and attributes, and the random generators unless all ranks share those."""
    with ExitStack() as stack:
        for generator in generators(world) if world.mode != "split" else ():
            stack.callback(generator.set_state, generator.get_state())
        for module in model.modules():
            stack.enter_context(_state_kept(module))
        yield


@contextmanager
def _uncompiled() -> Iterator[None]:
    """`torch.compiler.set_stance` refuses to be called while the compiler is at work."""
    frames = torch._dynamo.eval_frame
    with replaced(vars(frames), "_stance", frames.DynamoStance("force_eager")):
        yield


def _in_rehearsal(hook: Any, trace: Trace, with_hooks: bool) -> Any:
    if module_of(hook).startswith("torch.distributed"):
        return functools.partial(_in_background, hook, trace)
    return (lambda *_: None) if isinstance(hook, UserHook) and hook.only_watches and not with_hooks else hook


def _in_background(hook: Any, trace: Trace, *arguments: Any) -> Any:
    """FSDP2 gathers parameters, which is no part of what the model computes."""
    with replaced(vars(trace), "is_background", True):
        return hook(*arguments)


@contextmanager
def _state_kept(module: nn.Module) -> Iterator[None]:
    """Attributes that the pass adds stay, since they may say that something was installed."""
    if isinstance(module, nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params():
        yield
        return
    attributes, buffers = dict(vars(module)), dict(module._buffers)
    lists = [(items, list(items)) for items in attributes.values() if type(items) is list]
    values = [(b, b.detach().clone()) for b in buffers.values() if b is not None and not b.is_inference()]
    try:
        yield
    finally:
        vars(module).update(attributes)
        module._buffers.update(buffers)
        for items, before in lists:
            items[:] = before
        for buffer, numbers in values:
            buffer.data.copy_(numbers)  # not counted as a change, as a backward pass may still need it
