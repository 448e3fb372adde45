"""Attention over gathered keys and values. The backward pass gathers them again, so that none are kept."""

import torch
from torch import Tensor

from tilewire.ops.attention import local
from tilewire.ops.attention.agreement import compare_options
from tilewire.ops.attention.blocks import Block, Call
from tilewire.ops.attention.layouts import chunks_of, in_rank_order, in_sequence_order
from tilewire.ops.attention.local import Attended, Gradients
from tilewire.ops.collectives.all_gather import all_gather
from tilewire.ops.collectives.reduce_scatter import reduce_scatter


def _gather(call: Call, x: Tensor) -> Tensor:
    whole: Tensor = all_gather(x, call.world, dim=2)
    return in_sequence_order(whole, 2, call.world.size, call.layout) if call.causal else whole


def _causal_blocks(call: Call, tokens: int) -> list[list[Block]]:
    """For each of this rank's chunks: the diagonal, and all the keys before it."""
    chunks = chunks_of(call.world.rank, call.world.size, call.layout)
    length, blocks = tokens // len(chunks), []
    for index, chunk in enumerate(chunks):
        queries, start = slice(index * length, (index + 1) * length), chunk * length
        earlier = [Block(queries, slice(start))] if start else []
        blocks.append([Block(queries, slice(start, start + length), causal=True), *earlier])
    return blocks


def forward(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Attended:
    compare_options(call, q)
    k, v = _gather(call, k), _gather(call, v)
    if not call.causal:
        return local.attend(q, k, v, False, call.scale)
    chunks = []
    for blocks in _causal_blocks(call, q.shape[2]):
        total, *earlier = (block.attend(q, k, v, call.scale) for block in blocks)
        chunks.append(local.merge(call.world, total, earlier[0], total.out) if earlier else total)
    return chunks[0] if len(chunks) == 1 else Attended(*(torch.cat(x, 2) for x in zip(*chunks, strict=True)))


def backward(call: Call, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, whole: Attended) -> Gradients:
    world, k, v = call.world, _gather(call, k), _gather(call, v)
    if call.causal:  # no element has more than two terms, so a wider type would add no precision
        grad_q, grad_k, grad_v = totals = [x.new_zeros(x.shape) for x in (q, k, v)]
        for block in (block for blocks in _causal_blocks(call, q.shape[2]) for block in blocks):
            parts = block.gradients(grad, q, k, v, whole, call.scale)
            for total, tokens, part in zip(
                totals, (block.queries, block.keys, block.keys), parts, strict=True
            ):
                total[:, :, tokens].add_(part)
        grad_k, grad_v = (in_rank_order(x, 2, world.size, call.layout) for x in (grad_k, grad_v))
    else:
        grad_q, grad_k, grad_v = local.gradients(grad, q, k, v, whole, False, call.scale)
    return grad_q, reduce_scatter(grad_k, world, dim=2), reduce_scatter(grad_v, world, dim=2)
