"""What a program has attached to a layer that a shard replaces: it is carried over, or it is refused."""

from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from tilewire.nn.step.hooks import is_of_a_library
from tilewire.nn.step.scope import scope_of

_HOOKS = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
    *("_backward_pre_hooks", "_backward_hooks", "_is_full_backward_hook"),
)


def carry_over(whole: nn.Module, shard: nn.Module) -> None:
    """The two share their tables of hooks, so a hook's handle still removes it."""
    vars(shard).update({name: vars(whole)[name] for name in _HOOKS})


def require_nothing_lost(name: str, whole: nn.Module) -> None:
    if loss := _what_would_be_lost(whole):
        raise ValueError(f"{name} {loss}, or give a plan that leaves it out")


def _what_would_be_lost(layer: nn.Module) -> str | None:
    if computed := [name for name in ("weight", "bias") if vars(layer).get(name) is not None]:
        return (
            f"has a {computed[0]} that a hook computes, as for pruning, and a shard cannot; call "
            "prune.remove, remove_weight_norm or remove_spectral_norm first"
        )
    if is_parametrized(layer) and any(p.requires_grad for p in layer.parametrizations.parameters()):  # type: ignore[union-attr]
        return (
            "has a parametrization, which a shard would be trained without; call remove_parametrizations "
            "first, or for inference model.requires_grad_(False)"
        )
    for name, parameter in layer.named_parameters(recurse=False):
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return f"has a hook for the whole gradient of its {name}; register one on the shard afterwards"
    forward = scope.forward if (scope := scope_of(layer)) else vars(layer).get("forward")
    is_its_own = forward is None or getattr(forward, "__func__", None) is type(layer).forward
    # The `kernels` package swaps in one that computes alike.
    is_a_kernel = hasattr(layer, "kernel_layer_name")
    if not (is_its_own or is_a_kernel or is_of_a_library(forward)):
        return "has had its forward replaced, and a shard would not run that; use a forward hook"
    return None
