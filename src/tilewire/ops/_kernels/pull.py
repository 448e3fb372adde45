"""All-gather + GEMM with no gathered copy: the GEMM reads each shard where its owner has laid it.

Step 1 says that this program's spans of the shard can be read, and its report that every rank's can. The
GEMM ends before the call's `finish`, which tells the owners that their workspaces are free.
"""

import triton.language as tl

from tilewire.language import gemm_tile, remote, span_begin, span_end
from tilewire.language._target import admit_follower, fence_descriptor_loads, outlast_leader
from tilewire.ops._kernels.gemm import CONSUMER, Tiling, place, store_tile, with_bias
from tilewire.ops._kernels.protocol import (
    agree,
    begin,
    heard,
    kernel,
    post,
    producer_ids,
    report,
    reported,
)
from tilewire.ops._kernels.rounds import copy, count_rounds, known_multiple, span_of


@kernel
def tilewire_offer_shard(
    x,
    staging,
    count: tl.int64,
    span: tl.int32,
    peers,
    ticket: tl.int64,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
):
    admit_follower()
    call = begin(peers, ticket)
    count, span = known_multiple(count, VECTOR), known_multiple(span, VECTOR)
    timed = span_begin(peers)
    for round in range(count_rounds(call, count, span)):
        start, length = span_of(call, round, count, span)
        copy(staging + start, x + start, length, BLOCK)
    span_end(timed, peers, "comm", "send")
    post(call, 1)
    agreed, _, _ = agree(call, -1, -1)
    report(call, 1, agreed & heard(call, 1))


@kernel
def tilewire_fused_gemm_pull(
    x,
    staging,
    b,
    c,
    bias,
    segment_stride: tl.int64,
    row_stride: tl.int64,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    batches: tl.int32,
    group_m: tl.int32,
    producers: tl.int32,
    peers,
    ticket: tl.int64,
    B_T: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DESCRIBED: tl.constexpr,
):
    """`x` is our shard [batches, m, k], and `c` is [batches * ranks, m, n]."""
    call = begin(peers, ticket)
    bands, tiles_n = batches * tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    tiling = Tiling(m, n, k, batches * call.ranks, call.ranks, bands, group_m, 0, 0)
    # Programs wait as a wave, so that they go on sharing operands in L2.
    own_waves = bands // group_m * group_m * tiles_n // call.programs
    for tile in range(call.program, call.ranks * bands * tiles_n, call.programs):
        if tile // call.programs == own_waves:
            reported(call, 1, producer_ids() < producers)
            fence_descriptor_loads()
        segment, row, column = place(call, tile, tiling, BLOCK_M, BLOCK_N, CONSUMER)
        owner = segment % call.ranks
        timed = span_begin(peers)
        shard = x if owner == call.me else remote(staging, owner, peers)
        a = tl.make_tensor_descriptor(
            shard + segment // call.ranks * m * row_stride, [m, k], [row_stride, 1], [BLOCK_M, BLOCK_K]
        )
        total = with_bias(gemm_tile(a, b, row, column, k, False, B_T, PRECISION), bias, column, n)
        store_tile(c, total, tiling, segment, row, column, None if DESCRIBED else segment_stride)
        span_end(timed, peers, "compute", "multiply", tile)
    outlast_leader()
