"""A user's forward hooks.

Most only watch, and should see only real steps. One that changes something is part of the model, and is
checked with it from then on.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import assume_constant_result, is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode

from tilewire.nn.layers.trees import storage_of, tensors_in
from tilewire.nn.step.scope import check_again, check_again_while_compiling

_LIBRARIES = ("torch", "transformers", "accelerate", "peft")  # whose hooks are part of the model


class UserHook:
    def __init__(self, hook: Callable[..., Any], changing: set[Any], is_for_whole: bool) -> None:
        self._hook, self._changing = hook, changing
        self._code = getattr(hook, "__code__", self)  # one function may be the hook of every layer
        # A later hook may write to one rank's shard on purpose, and one rank cannot begin a check alone.
        self._notices_writes = is_for_whole

    @property
    def only_watches(self) -> bool:
        return self._code not in self._changing

    def __call__(self, *arguments: Any) -> Any:
        if is_dynamo_compiling():
            result = self._hook(*arguments)
            if result is not None:
                _notice_while_compiling(self)
            return result
        if self._notices_writes and self.only_watches:
            with _Writes(list(tensors_in(arguments).values()), self._notice):
                result = self._hook(*arguments)
        else:
            result = self._hook(*arguments)
        if result is not None:
            self._notice()
        return result

    def _notice(self, check: Callable[[], None] = check_again) -> None:
        if self.only_watches:
            self._changing.add(self._code)
            check()


@assume_constant_result
def _notice_while_compiling(hook: UserHook) -> bool:
    hook._notice(check_again_while_compiling)
    return True


class _Writes(TorchDispatchMode):
    """Tells of a write to these tensors before it is made, so that a step can still start again."""

    supports_higher_order_operators = True

    def __init__(self, tensors: list[Tensor], tell: Callable[[], None]) -> None:
        super().__init__()
        self._storages, self._tell = [*map(storage_of, tensors)], tell

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(storage_of(x) is own for x in _written(func, args, kwargs) for own in self._storages):
            self._tell()
        return func(*args, **kwargs)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = func._schema.arguments if hasattr(func, "_schema") else []
    given = {parameter.name: x for parameter, x in zip(parameters, args, strict=False)} | kwargs
    return list(tensors_in([given.get(p.name) for p in parameters if p.is_write]).values())


def module_of(hook: Any) -> str:
    """The name of the Python module that defines it."""
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def is_of_a_library(hook: Any) -> bool:
    return module_of(hook).partition(".")[0] in _LIBRARIES


def wrap_user_hooks(model: nn.Module, changing: set[Any], *, are_for_whole: bool = False) -> None:
    """`changing` collects those that have changed something. The model's own run outside its steps."""
    for module in list(model.modules())[1:]:
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in hooks.items():
                if not isinstance(hook, UserHook) and not is_of_a_library(hook):
                    hooks[key] = UserHook(hook, changing, are_for_whole)
