"""GEMMs that communicate from inside their own kernel."""

import triton
import triton.language as tl

from tilewire.kernels.all_gather import all_gather
from tilewire.kernels.gemm.mainloop import Weights, multiply
from tilewire.kernels.gemm.schedule import locate, with_vector_rows
from tilewire.kernels.gemm.variants import as_given, store, store_and_signal, window
from tilewire.kernels.low_latency import pack_rows, reduce_packets, row_of, send
from tilewire.kernels.protocol import (
    NOT_SYMMETRIC,
    begin,
    begin_as,
    finish,
    handshake,
    kernel,
    signal_peers,
    source_of,
    start_relaxed_handshake,
    wait_peers,
)
from tilewire.language import remote, span_begin, span_end
from tilewire.language.blocks import StridedMatrix
from tilewire.language.target import (
    backend,
    fence_descriptor_loads,
    finish_descriptor_stores,
    hopper_or_later,
)


@triton.jit
def _fill_own_tiles(call, schedule, dst, src, stride, SPEC):
    """Copy this program's tiles of `src`, or zero them if it is None."""
    for tile in range(call.program, schedule.units, call.programs):
        unit = locate(schedule, tile, tile, SPEC.block_m, SPEC.block_n)
        at, mask = window(schedule, unit.row, unit.column, stride, SPEC.block_m, SPEC.block_n)
        tl.store(dst + at, 0 if src is None else tl.load(src + at, mask=mask), mask=mask)


@triton.jit
def _add_to_all(call, schedule, sums, totals, unit, complete, timed):
    (total,) = totals
    span_end(timed, call.peers, "compute", "multiply", unit.tile)
    timed, partial = span_begin(call.peers), total.to(sums.dtype.element_ty)
    at, mask = window(schedule, unit.row, unit.column, schedule.n, total.shape[0], total.shape[1])
    for distance in range(call.ranks):
        theirs = remote(sums, (call.me + distance) % call.ranks, call.peers)
        tl.atomic_add(theirs + at, partial, mask=mask, sem="relaxed", scope="sys")
    span_end(timed, call.peers, "comm", "send", unit.tile)


@kernel
def tilewire_fused_gemm_atomic(
    a,
    b,
    bias,
    scales,
    out,
    staging,
    schedule,
    out_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Add each tile into every rank's sum: `out` where that is symmetric, and otherwise `staging`.

    Peer programs take the same tiles. Step 1: my tiles are zero. Step 2: I have added all of mine.
    """
    call, schedule = begin(peers, launch_token), with_vector_rows(schedule, VECTOR)
    ok, _, symmetric_output = handshake(call, NOT_SYMMETRIC, out_offset)
    sums = out if symmetric_output else staging
    if ok:
        _fill_own_tiles(call, schedule, sums, None, schedule.n, SPEC)
        signal_peers(call, 1)
        ok = wait_peers(call, 1)
    if ok:
        multiply(
            call, schedule, a, Weights(b, None, bias, None, scales), sums, SPEC, as_given, _add_to_all, False
        )
        if not symmetric_output:
            signal_peers(call, 2)
            wait_peers(call, 2)
            _fill_own_tiles(call, schedule, out, staging, schedule.n, SPEC)
    finish(call, out, tl.cast(schedule.m, tl.int64) * schedule.n)


@triton.jit
def _send_packets(call, schedule, inboxes, totals, unit, complete, timed):
    (total,) = totals
    own_rows, out = inboxes
    span_end(timed, call.peers, "compute", "multiply", unit.tile)
    if complete:
        timed, bits = span_begin(call.peers), pack_rows(total.to(out.dtype.element_ty))
        PER_PACKET: tl.constexpr = total.shape[1] // bits.shape[1]
        rows = unit.row + tl.arange(0, bits.shape[0])[:, None]
        columns = unit.column // PER_PACKET + tl.arange(0, bits.shape[1])[None, :]
        mask = (rows < schedule.m) & (columns < schedule.n // PER_PACKET)
        for i in tl.static_range(len(own_rows)):
            send(call, own_rows[i] + rows * (schedule.n // PER_PACKET) + columns, bits, mask)
        span_end(timed, call.peers, "comm", "send", unit.tile)


@kernel
def tilewire_fused_gemm_low_latency(
    a,
    b,
    bias,
    partials,
    scales,
    out,
    buffers,
    schedule,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
    RANKS: tl.constexpr,
    CAPACITY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Send each tile to every rank, this one too, as LL packets. Then add up a share of all that arrive.

    Programs wait for each other's tiles, so all of them must be resident.
    """
    call = begin(peers, launch_token)
    start_relaxed_handshake(call)
    own_rows = ()  # found now, as after the GEMM each load's latency would show
    for distance in tl.static_range(RANKS):
        own_rows += (
            remote(row_of(call, buffers, call.me, CAPACITY), (call.me + distance + 1) % RANKS, peers),
        )
    weights, inboxes = Weights(b, None, bias, partials, scales), (own_rows, out)
    multiply(call, schedule, a, weights, inboxes, SPEC, as_given, _send_packets, True)
    reduce_packets(call, None, out, buffers, schedule.m * schedule.n, "sum", RANKS, CAPACITY, BLOCK)


@triton.jit
def _store_to_all(call, schedule, outputs, totals, unit, complete, timed):
    (total,) = totals
    span_end(timed, call.peers, "compute", "multiply", unit.tile)
    own, symmetric = outputs
    timed, values = span_begin(call.peers), total.to(own.dtype.element_ty)
    at, mask = window(
        schedule, unit.row, unit.column, schedule.n * call.ranks, total.shape[0], total.shape[1]
    )
    for distance in range(call.ranks):
        theirs = own if distance == 0 else remote(symmetric, (call.me + distance) % call.ranks, call.peers)
        tl.store(theirs + call.me * schedule.n + at, values, mask=mask)
    span_end(timed, call.peers, "comm", "send", unit.tile)


@kernel
def tilewire_fused_gemm_scatter(
    a,
    b,
    bias,
    scales,
    out,
    staging,
    schedule,
    out_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Store each tile into every rank's [m, ranks, n]: `out` if that is symmetric, and otherwise `staging`.

    Peer programs take the same tiles. Step 1: I have stored all of mine.
    """
    call, schedule = begin(peers, launch_token), with_vector_rows(schedule, VECTOR)
    stride = schedule.n * call.ranks
    agreed, _, symmetric_output = handshake(call, NOT_SYMMETRIC, out_offset)
    if agreed:
        outputs = (out, out if symmetric_output else staging)
        multiply(
            call,
            schedule,
            a,
            Weights(b, None, bias, None, scales),
            outputs,
            SPEC,
            as_given,
            _store_to_all,
            False,
        )
        if not symmetric_output:
            signal_peers(call, 1)
            wait_peers(call, 1)
            for distance in range(1, call.ranks):
                shard = (call.me + distance) % call.ranks * schedule.n
                _fill_own_tiles(call, schedule, out + shard, staging + shard, stride, SPEC)
    finish(call, out, tl.cast(schedule.m, tl.int64) * stride)


@kernel
def tilewire_fused_gemm_specialized(
    a,
    b,
    narrow_b,
    bias,
    partials,
    scales,
    c,
    schedule,
    shard,
    out,
    workspace,
    message,
    shard_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
    RANKS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The first programs multiply into `shard`, which `c` describes, and the rest gather it.

    Those that multiply never wait and are scheduled first, so no grid is too large.
    """
    program, producers = tl.program_id(0), schedule.programs
    if program < producers:
        call = begin_as(peers, launch_token, program, producers)
        weights = Weights(b, narrow_b, bias, partials, scales)
        multiply(call, schedule, a, weights, c, SPEC, as_given, store_and_signal, True)
    else:
        call = begin_as(peers, launch_token, program - producers, tl.num_programs(0) - producers)
        all_gather(call, shard, out, workspace, message, schedule, shard_offset, RANKS, VECTOR, BLOCK)


@triton.jit
def _from_its_owner(call, schedule, a, unit, SPEC):
    """`a` is our own shard. It is no descriptor, as only the kernel learns where the others lie."""
    owner, batch = unit.segment % schedule.shards, unit.segment // schedule.shards
    shard = a.base if owner == call.me else source_of(call, owner, a.base)
    if hopper_or_later() or backend() == "cpu":
        BLOCK_M: tl.constexpr = SPEC.block_m
        BLOCK_K: tl.constexpr = SPEC.block_k
        first, stride = shard + batch * tl.cast(a.batch_stride, tl.int64), tl.cast(a.row_stride, tl.int64)
        rows = tl.make_tensor_descriptor(first, [schedule.m, schedule.k], [stride, 1], [BLOCK_M, BLOCK_K])
    else:  # from our own pointer, whose alignment the compiler knows
        vectors = (shard.to(tl.int64) - a.base.to(tl.int64)) // 16
        rows = StridedMatrix(a.base + vectors * (128 // a.base.dtype.element_ty.primitive_bitwidth), *a[1:])
    return rows, batch, True


@kernel
def tilewire_fused_gemm_pull(
    x,
    b,
    narrow_b,
    bias,
    partials,
    scales,
    c,
    schedule,
    out,
    out_count: tl.int64,
    x_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    SPEC: tl.constexpr,
):
    """All-gather + GEMM with no gathered copy: it reads each shard where it lies, on its owner's heap.

    `x` [batches, m, k] is our shard, which peers find at `x_offset`, and `c` is a part of `out`. The
    handshake says that a shard can be read, and `finish` that it has been.
    """
    call = begin(peers, launch_token)
    agreed, _, _ = handshake(call, x_offset, NOT_SYMMETRIC)
    if agreed:
        fence_descriptor_loads()
        weights = Weights(b, narrow_b, bias, partials, scales)
        multiply(call, schedule, x, weights, c, SPEC, _from_its_owner, store, False)
        finish_descriptor_stores()
    finish(call, out, out_count)
