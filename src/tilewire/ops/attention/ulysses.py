"""Ulysses attention: the ranks trade tokens for heads, attend over the whole sequence, and trade back."""

from torch import Tensor

from tilewire.ops.attention.agreement import compare_options
from tilewire.ops.attention.blocks import Call
from tilewire.ops.attention.layouts import in_rank_order, in_sequence_order
from tilewire.ops.attention.local import local_attention
from tilewire.ops.collectives.all_to_all import all_to_all


def copies_of_keys(heads: int, ranks: int) -> int:
    """Several ranks' queries may share a head of keys. The compiler cannot trace `math.gcd`."""
    return min([copies for copies in range(1, ranks + 1) if heads * copies % ranks == 0])


def attend(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Every step has a gradient of its own."""
    compare_options(call, q)
    world, layout = call.world, call.layout if call.causal else "contiguous"  # only a mask tells the order
    if (copies := copies_of_keys(k.shape[1], world.size)) > 1:
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
    by_head = [all_to_all(x, world, scatter_dim=1, gather_dim=2) for x in (q, k, v)]
    q, k, v = [in_sequence_order(x, 2, world.size, layout) for x in by_head]
    out, _ = local_attention(q, k, v, call.causal, call.scale)
    own: Tensor = all_to_all(in_rank_order(out, 2, world.size, layout), world, scatter_dim=2, gather_dim=1)
    return own
