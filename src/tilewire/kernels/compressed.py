"""Reduce-scatter and all-reduce whose data crosses the link in fp8, with a scale for each 128 values.

A slot holds a chunk of each rank's shard, and then all their scales. Those pass through local memory, so that
they cross the link together and not a few bytes at a time.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.kernels.chunks import (
    among_shards,
    chunk_of,
    copy,
    count_rounds,
    offsets_in,
    padded,
    slot_of,
    vectorised,
)
from tilewire.kernels.protocol import (
    NOT_SYMMETRIC,
    begin,
    finish,
    handshake,
    kernel,
    signal_peers,
    wait_peers,
)
from tilewire.kernels.quantize import magnitude, scale_for, to_fp8
from tilewire.kernels.reduction import conclude
from tilewire.language import remote, span_begin, span_end
from tilewire.language.blocks import known_multiple
from tilewire.language.tiles import SCALE_GROUP

_SCALES_AT_ONCE = tl.constexpr(256)


class Round(NamedTuple):
    """One program's chunk of each shard."""

    start: Any
    length: Any
    strided: Any
    data: Any  # [ranks, chunk], in the slot
    scales: Any  # [ranks, groups], after them
    chunk: Any
    groups: Any


@triton.jit
def _round(call, workspace, message, index, RANKS: tl.constexpr):
    start, length = chunk_of(call, message, index)
    groups = known_multiple(message.chunk // SCALE_GROUP, 4)
    chunk = groups * SCALE_GROUP
    values = slot_of(call, workspace, index, RANKS * (chunk + 4 * groups))
    scales = (values + RANKS * chunk).to(tl.pointer_type(tl.float32))
    return Round(start, length, among_shards(message, start, RANKS), values, scales, chunk, groups)


@triton.jit
def _block(round, first, GROUPS: tl.constexpr):
    """Some groups of a chunk, their elements, and which groups exist."""
    groups = first + tl.arange(0, GROUPS)
    at = groups[:, None] * SCALE_GROUP + tl.arange(0, SCALE_GROUP)[None, :]
    return groups, at, groups * SCALE_GROUP < round.length


@triton.jit
def _in_whole(round, message, total, owner, at, VECTOR: tl.constexpr):
    """Where those elements of `owner`'s shard lie among the `total`. The last shards may be cut short."""
    offsets = owner * message.inner_size + offsets_in(round.strided, at, VECTOR)
    return offsets, (at < round.length) & (offsets < total)


@triton.jit
def _offer(round, scales, owner, values, first):
    """Put a block in our slot, as `owner`'s; returns what a peer will read."""
    FP8: tl.constexpr = round.data.dtype.element_ty
    groups, at, present = _block(round, first, values.shape[0])
    scale = scale_for(tl.max(magnitude(values), 1), FP8)
    rounded = to_fp8(values, scale[:, None], FP8)
    tl.store(round.data + owner * round.chunk + at, rounded, present[:, None])
    tl.store(scales + owner * round.groups + groups, scale, present)
    return rounded.to(tl.float32) * scale[:, None]


@triton.jit
def _publish_scales(round, scales, first_owner, owners):
    tl.debug_barrier()
    start = first_owner * round.groups
    copy(round.scales + start, scales + start, owners * round.groups, 4 * _SCALES_AT_ONCE)


@triton.jit
def _fetch_scales(call, round, scales, OF_SUMS: tl.constexpr, RANKS: tl.constexpr):
    """Each peer's for our shard, or else for the sum of its own."""
    ranks = tl.arange(0, padded(RANKS))[:, None]
    theirs = remote(round.scales, tl.minimum(ranks, RANKS - 1), call.peers)
    theirs += (ranks if OF_SUMS else call.me) * round.groups
    tl.debug_barrier()
    for first in range(0, round.groups, _SCALES_AT_ONCE):
        at = first + tl.arange(0, _SCALES_AT_ONCE)[None, :]
        mask = (ranks < RANKS) & (ranks != call.me) & (at < round.groups)
        tl.store(scales + ranks * round.groups + at, tl.load(theirs + at, mask), mask)
    tl.debug_barrier()


@triton.jit
def _fetch(call, round, scales, peer, owner, first, GROUPS: tl.constexpr):
    groups, at, present = _block(round, first, GROUPS)
    values = tl.load(remote(round.data, peer, call.peers) + owner * round.chunk + at, present[:, None])
    return values.to(tl.float32) * tl.load(scales + peer * round.groups + groups, present)[:, None]


@kernel
def tilewire_compressed_reduce(
    x,
    out,
    scratch,
    workspace,
    message,
    total: tl.int64,
    peers,
    launch_token: tl.int64,
    GATHERS: tl.constexpr,
    OP: tl.constexpr,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """`x` is [rows, RANKS, inner], cut to `total`. A rank adds the others' rounded values to its own shard.

    If it `GATHERS`, the sums are rounded and go to all ranks, and their owner keeps the rounded ones too.
    Step i + 1 says that round i's input can be read, and round i - 1's sums.
    """
    call, message, total = (
        begin(peers, launch_token),
        vectorised(message, VECTOR),
        known_multiple(total, VECTOR),
    )
    scales = scratch + call.program * RANKS * known_multiple(message.chunk // SCALE_GROUP, 4)
    agreed, _, _ = handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC)
    for index in range(tl.where(agreed, count_rounds(call, message) + int(GATHERS), 0)):
        timed, round = span_begin(peers), _round(call, workspace, message, index, RANKS)
        for distance in range(1, RANKS):
            owner = (call.me + distance) % RANKS
            for first in range(0, tl.cdiv(round.length, SCALE_GROUP), GROUPS):
                offsets, mask = _in_whole(
                    round, message, total, owner, _block(round, first, GROUPS)[1], VECTOR
                )
                _offer(round, scales, owner, tl.load(x + offsets, mask, 0).to(tl.float32), first)
        _publish_scales(round, scales, 0, RANKS)
        span_end(timed, peers, "comm", "send", index)
        signal_peers(call, index + 1)
        wait_peers(call, index + 1)

        timed = span_begin(peers)
        _fetch_scales(call, round, scales, False, RANKS)
        for first in range(0, tl.cdiv(round.length, SCALE_GROUP), GROUPS):
            at = _block(round, first, GROUPS)[1]
            offsets, mask = _in_whole(round, message, total, call.me, at, VECTOR)
            sums = tl.load(x + offsets, mask, 0).to(tl.float32)
            for i in tl.static_range(1, RANKS):
                sums += _fetch(call, round, scales, (call.me + i) % RANKS, call.me, first, GROUPS)
            sums = conclude(sums, OP, RANKS)
            if GATHERS:
                tl.store(out + offsets, _offer(round, scales, call.me, sums, first), mask)
            else:
                tl.store(out + round.start + at, sums, mask)
        if GATHERS:
            _publish_scales(round, scales, call.me, 1)
        span_end(timed, peers, "comm", "reduce", index)

        if GATHERS and index > 0:
            timed, last = span_begin(peers), _round(call, workspace, message, index - 1, RANKS)
            _fetch_scales(call, last, scales, True, RANKS)
            for first in range(0, tl.cdiv(last.length, SCALE_GROUP), GROUPS):
                for distance in range(1, RANKS):
                    owner = (call.me + distance) % RANKS
                    offsets, mask = _in_whole(
                        last, message, total, owner, _block(last, first, GROUPS)[1], VECTOR
                    )
                    tl.store(out + offsets, _fetch(call, last, scales, owner, owner, first, GROUPS), mask)
            span_end(timed, peers, "comm", "receive", index - 1)
        tl.debug_barrier()  # the next round overwrites `scales`
    finish(call, out, total if GATHERS else message.count)
