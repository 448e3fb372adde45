"""A user's forward hooks.

Most only watch, and should see only real steps. One that returns a value is part of the model, and is checked
with it from then on.
"""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from tilewire.nn.step.scope import check_again

_LIBRARIES = ("torch", "transformers", "accelerate", "peft")  # whose hooks are part of the model


class UserHook:
    def __init__(self, hook: Callable[..., Any], returning: set[Any]) -> None:
        self._hook, self._returning = hook, returning
        self._code = getattr(hook, "__code__", self)  # one function may be the hook of every layer

    @property
    def only_watches(self) -> bool:
        return self._code not in self._returning

    def __call__(self, *arguments: Any) -> Any:
        result = self._hook(*arguments)
        if result is not None and not is_dynamo_compiling() and self.only_watches:
            self._returning.add(self._code)
            check_again()
        return result


def module_of(hook: Any) -> str:
    """The name of the Python module that defines it."""
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def wrap_user_hooks(model: nn.Module, returning: set[Any]) -> None:
    """`returning` collects those that have returned a value. The model's own run outside its steps."""
    for module in list(model.modules())[1:]:
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in hooks.items():
                if not isinstance(hook, UserHook) and module_of(hook).partition(".")[0] not in _LIBRARIES:
                    hooks[key] = UserHook(hook, returning)
