"""Ring attention: a rank attends to each rank's keys in turn, while the next ones arrive.

A transfer takes two of the relay's stages, so the heads go in two groups, and keys are sent two steps before
they are needed. Each turn's keys come straight from their owner, and their gradients go straight back.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice, product

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewire.ops.attention import local
from tilewire.ops.attention.blocks import ALL, Block, Call
from tilewire.ops.attention.local import Attended, Gradients
from tilewire.ops.attention.relay import Message, Relay

_STEPS_AHEAD = 2


def _relay(name: str, call: Call, q: Tensor, k: Tensor) -> Relay:
    options = f"causal={call.causal}, scale={call.scale}, layout={call.layout!r}"
    return Relay(call.world, f"{name}({tuple(q.shape)}, {tuple(k.shape)}, dtype={q.dtype}, {options})")


def _block(call: Call, source: int, tokens: int) -> Block | None:
    """What our queries see of `source`'s keys. In zigzag, a lower rank's chunks lie on both sides of ours."""
    rank, half = call.world.rank, tokens // 2
    if not call.causal or source == rank:
        return Block(causal=call.causal)
    if call.layout == "zigzag":
        return Block(ALL, slice(half)) if source < rank else Block(slice(half, None), ALL)
    return Block() if source < rank else None


def _by_group(k: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """For each group of heads, a contiguous part of each tensor. The batch counts as more heads."""
    heads = k.shape[0] * k.shape[1]
    by_head = (x.contiguous().view(heads, -1, *x.shape[2:]) for x in tensors)
    parts = ([part.flatten(0, 1)[None] for part in x.tensor_split(min(_STEPS_AHEAD, heads))] for x in by_head)
    return [*zip(*parts, strict=True)]


def _steps(relay: Relay, ranks: int, k: Tensor, v: Tensor) -> Iterator[tuple[int, int, Sequence[Tensor]]]:
    """Each turn and group, with its keys and values. The loop's body runs beside a stage of the relay."""
    groups = _by_group(k, k, v)
    steps = [*product(range(ranks), range(len(groups)))]
    sends = ([relay.send(x, turn) for x in groups[group]] if turn else [] for turn, group in steps)
    on_their_way = deque(islice(sends, _STEPS_AHEAD))
    for turn, group in steps:
        keys_and_values = [*map(relay.receive, on_their_way.popleft())] or groups[group]
        on_their_way += islice(sends, 1)
        with relay.stage():
            yield turn, group, keys_and_values


def forward(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Attended:
    world, relay = call.world, _relay("attention", call, q, k)
    blocks = [_block(call, relay.source(turn), q.shape[2]) for turn in range(world.size)]
    last = max(turn for turn, block in enumerate(blocks) if block)
    result = Attended(*local.blank_result(q))
    groups, totals = _by_group(k, q, *result), dict[int, Attended]()
    for turn, group, (keys, values) in _steps(relay, world.size, k, v):
        if (block := blocks[turn]) is None:
            continue
        queries, out, lse = groups[group]
        total = block.attend(queries, keys, values, call.scale)
        if turn:  # the running result is in fp32, from the first merge until the last
            into = out if turn == last else totals[group].out
            if turn < last and into.dtype != torch.float32:
                into = torch.empty_like(into, dtype=torch.float32)
            total = local.merge(world, totals[group], total, into)
        totals[group] = total
        if turn == last:
            out.copy_(total.out)  # torch skips it if they are one
            lse.copy_(total.lse)
    relay.poison_after_fault(result.out)
    return result


def backward(call: Call, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, whole: Attended) -> Gradients:
    world, relay, tokens = call.world, _relay("attention_backward", call, q, k), k.shape[2]
    grad_q, grad_k, grad_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
    groups, owed = _by_group(k, grad, q, *whole, grad_q), _by_group(k, grad_k, grad_v)
    returning = deque[tuple[Tensor, Message]]()
    for turn, group, (keys, values) in _steps(relay, world.size, k, v):
        its_grad, queries, out, lse, its_grad_q = groups[group]
        if block := _block(call, relay.source(turn), tokens):
            part, *theirs = block.gradients(its_grad, queries, keys, values, Attended(out, lse), call.scale)
            its_grad_q[:, :, block.queries].add_(part)
            theirs = [x if block.keys == ALL else pad(x, (0, 0, 0, tokens - x.shape[2])) for x in theirs]
        else:  # all ranks send alike
            theirs = [torch.zeros_like(keys)] * 2
        for total, part in zip(owed[group], theirs, strict=True):
            if turn:
                returning.append((total, relay.send(part, turn, back=True)))
            else:
                total.add_(part)
        while returning and not returning[0][1].missing:
            total, message = returning.popleft()
            total.add_(message.tensor)
    for total, message in returning:
        total.add_(relay.receive(message))
    grads = grad_q.to(q.dtype), grad_k.to(k.dtype), grad_v.to(v.dtype)
    relay.poison_after_fault(*grads)
    return grads
