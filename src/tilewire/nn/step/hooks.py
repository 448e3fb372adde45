"""A user's forward hooks.

Most only watch, and should see only real steps. One that changes something is part of the model, and is
checked with it from then on.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import assume_constant_result, is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

from tilewire.nn.layers.trees import storage_of, tensors_in
from tilewire.nn.step.scope import check_again, check_again_while_compiling

_LIBRARIES = ("torch", "transformers", "accelerate", "peft")  # whose hooks are part of the model


class UserHook:
    def __init__(self, hook: Callable[..., Any], changing: set[Any], is_for_whole: bool) -> None:
        self._hook, self._changing, self._is_for_whole = hook, changing, is_for_whole
        # One function may be the hook of every layer, or be added anew at every step.
        function = getattr(hook, "func", hook)
        self.code = getattr(function, "__code__", type(function))

    @property
    def only_watches(self) -> bool:
        return self.code not in self._changing

    def __call__(self, *arguments: Any) -> Any:
        if is_dynamo_compiling():
            result = self._hook(*arguments)
            if result is not None:
                _notice_while_compiling(self)
            return result
        if not self.only_watches:
            return self._hook(*arguments)
        # A hook from after `parallelize` may write to one rank's shard on purpose, and checks are collective.
        tell = self._notice if self._is_for_whole else lambda: None
        with _Writes(list(tensors_in(arguments).values()), tell) as writes:
            result = self._hook(*arguments)
        passes_on = result is arguments[-1] and isinstance(result, Tensor | tuple) and not writes.happened
        if result is not None and not passes_on:
            self._notice()
        return result

    def _notice(self, check: Callable[[], None] = check_again) -> None:
        if self.only_watches:
            self._changing.add(self.code)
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
        self._storages, self._tell, self.happened = [*map(storage_of, tensors)], tell, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(storage_of(x) is own for x in _written(func, args, kwargs) for own in self._storages):
            self.happened = True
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


class UserHooks:
    """Those of one sharded model."""

    def __init__(self) -> None:
        self._changing: set[Any] = set()
        # By outermost module: torch's count of all hooks when we last looked, and the modules that had any.
        self._found: dict[nn.Module, tuple[int, list[nn.Module]]] = {}

    def wrap(self, model: nn.Module, *, are_for_whole: bool = False) -> None:
        """The model's own run outside its steps."""
        count, hooked = RemovableHandle.next_id, dict[nn.Module, None]()
        for module in list(model.modules())[1:]:
            for table in forward_hook_tables(module):
                for key, hook in table.items():
                    if not isinstance(hook, UserHook) and not is_of_a_library(hook):
                        table[key] = UserHook(hook, self._changing, are_for_whole)
                    if isinstance(table[key], UserHook):
                        hooked[module] = None
        self._found[model] = count, list(hooked)

    def changing_within(self, model: nn.Module) -> tuple[tuple[nn.Module, Any], ...]:
        """Those that are now part of the model. It walks the model only if a hook may have been added."""
        if model not in self._found or self._found[model][0] != RemovableHandle.next_id:
            self.wrap(model)
        return tuple(
            (module, hook.code)
            for module in self._found[model][1]
            for table in forward_hook_tables(module)
            for hook in table.values()
            if isinstance(hook, UserHook) and not hook.only_watches
        )


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks
