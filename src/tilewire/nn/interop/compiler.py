"""What `torch.compile` needs for a sharded model, and has no setting for.

A checkpoint saves the results of our operators, which torch cannot recompute.
"""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch._dynamo.variables import UserDefinedObjectVariable, functions
from torch._higher_order_ops import wrap
from torch.fx import GraphModule
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts


def _is_ours(operator: Any) -> bool:
    return getattr(operator, "namespace", None) == "tilewire"


def _save_collectives(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if _is_ours(operator) else CheckpointPolicy.PREFER_RECOMPUTE


@functools.cache
def install() -> None:
    vars(wrap)["_always_prefer_recompute"] = _save_collectives  # for a checkpoint that is given no policy
    if torch.__version__ < "2.13":  # it compares as a version
        for module, name, wrapper in (
            (wrap, "tag_activation_checkpoint_impl", _with_a_policy),
            (functions, "invoke_and_store_as_constant", _with_objects),
        ):
            vars(module)[name] = functools.partial(wrapper, vars(module)[name])


def _with_a_policy(checkpoint: Any, region: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
    """An older torch has no default policy to replace."""
    graphs = [module.graph for module in region.modules() if isinstance(module, GraphModule)]
    if any(_is_ours(node.target) for graph in graphs for node in graph.nodes):
        contexts = functools.partial(create_selective_checkpoint_contexts, _save_collectives)
        region.meta.setdefault("_checkpoint_context_fn", contexts)
    return checkpoint(region, *args, **kwargs)


def _with_objects(invoke: Any, translator: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
    """An older torch gives an `assume_constant_result` function only tensors and constants."""

    def as_constant(x: Any) -> Any:
        if not isinstance(x, UserDefinedObjectVariable) or x.is_python_constant():
            return x
        value = x.guard_as_python_constant() if x.source else x.value
        return SimpleNamespace(is_tensor=lambda: False, as_python_constant=lambda: value)

    return invoke(translator, function, name, [as_constant(x) for x in args], kwargs)
