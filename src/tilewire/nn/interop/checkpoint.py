"""A checkpoint inside `torch.compile` saves the results of our operators, which torch cannot recompute."""

from typing import Any

from torch._higher_order_ops import wrap
from torch.utils.checkpoint import CheckpointPolicy


def _save_collectives(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    is_ours = getattr(operator, "namespace", None) == "tilewire"
    return CheckpointPolicy.MUST_SAVE if is_ours else CheckpointPolicy.PREFER_RECOMPUTE


def install() -> None:
    """As the policy of a checkpoint that is given none. torch has no setting for it."""
    vars(wrap)["_always_prefer_recompute"] = _save_collectives
