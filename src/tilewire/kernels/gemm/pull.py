"""All-gather + GEMM with no gathered copy: the GEMM reads each shard where it lies, on its owner's heap.

A rank's greeting says where that is, and that it can be read. `finish` says that it has been.
"""

import triton.language as tl

from tilewire.kernels.gemm.mainloop import PULLER, Feed, Tiling, multiply
from tilewire.kernels.protocol import begin, finish, handshake, kernel
from tilewire.language.target import fence_descriptor_loads, finish_descriptor_stores


@kernel
def tilewire_fused_gemm_pull(
    x,
    b,
    half_b,
    c,
    bias,
    out,
    out_count: tl.int64,
    segment_stride: tl.int64,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    segments: tl.int32,
    group_m: tl.int32,
    whole_tiles: tl.int32,
    paced: tl.int32,
    row_size: tl.int32,
    x_offset: tl.int32,
    peers,
    launch_token: tl.int64,
    B_T: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    DESCRIBED: tl.constexpr,
):
    """`x` [batches, m, row_size] is our shard, which peers find at `x_offset`. `c` is part of `out`."""
    call = begin(peers, launch_token)
    agreed, _, _ = handshake(call, x_offset, -1)
    if agreed:
        fence_descriptor_loads()
        stint = segments // call.ranks * tl.cdiv(m, BLOCK_M)
        tiling = Tiling(m, n, k, segments, call.ranks, stint, group_m, whole_tiles, paced, 0)
        stride, feed = None if DESCRIBED else segment_stride, Feed(0, row_size, 0)
        multiply(
            call, x, b, half_b, c, bias, stride, tiling, feed, False, B_T, PRECISION, BLOCK_M, BLOCK_N, PULLER
        )
        finish_descriptor_stores()
    finish(call, out, out_count)
