"""The cross-entropy of logits whose vocabulary is divided among the ranks."""

import torch
from torch import Tensor

from tilewire import ops
from tilewire.runtime import World, require_world

_REDUCTIONS = ("mean", "sum", "none")


def cross_entropy(
    logits: Tensor, labels: Tensor, world: World, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`torch.nn.functional.cross_entropy` of all ranks' `logits`, joined along their last dimension.

    Collective. `logits` is this rank's (..., V/W), and ranks may hold different numbers of classes. `labels`
    is (...), the same on all ranks, and counts classes over the whole vocabulary. The loss is the same on
    all ranks, and is computed in at least float32. Ranks exchange two numbers for each token.
    """
    require_world(world)
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be {' or '.join(map(repr, _REDUCTIONS))}; got {reduction!r}")
    if labels.is_floating_point() or not logits.is_floating_point():
        raise TypeError(
            f"logits must be floats and labels must be class indices; got {logits.dtype} and {labels.dtype}"
        )
    if not logits.ndim or logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"logits must be (..., classes) for labels of shape (...); got {tuple(logits.shape)} and "
            f"{tuple(labels.shape)}"
        )
    count, labels = logits.shape[-1], labels.long()
    counts = ops.all_gather(labels.new_full((1,), count), world)
    counted, own_labels = labels != ignore_index, labels - counts[: world.rank].sum()
    is_known = (labels >= 0) & (labels < counts.sum())
    torch._assert_async((is_known | ~counted).all(), "a label is not in the vocabulary")

    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if not count:
        logits = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf)
    picked = logits.gather(-1, own_labels.clamp(0, max(count - 1, 0))[..., None])[..., 0]
    picked = torch.where((own_labels >= 0) & (own_labels < count), picked, 0)
    # Where all of a rank's classes are masked, -inf would give a gradient of NaN.
    total = logits.clamp_min(torch.finfo(logits.dtype).min).logsumexp(-1)
    totals, picks = ops.all_gather(torch.stack([total, picked])[None], world).unbind(1)
    losses = torch.where(counted, totals.logsumexp(0) - picks.sum(0), 0)
    if reduction == "none":
        return losses
    return losses.sum() / counted.sum() if reduction == "mean" else losses.sum()
