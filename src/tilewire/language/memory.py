"""Who this rank is, and how it reaches the others' memory.

The type of `peers` tells a kernel three things at compile time, so that it pays only for what it uses: it is
unsigned during a trace, 32 or 8 bits wide in a world that spans nodes, and 16 or 8 within `world.launch`.
"""

import triton
import triton.language as tl

from tilewire.language import layout
from tilewire.language.target import atomic_store, backend, emulate


@triton.constexpr_function
def spans_nodes(peers_type: tl.pointer_type) -> bool:
    return peers_type.element_ty.primitive_bitwidth in (32, 8)


@triton.constexpr_function
def is_counted(peers_type: tl.pointer_type) -> bool:
    return peers_type.element_ty.primitive_bitwidth in (16, 8)


@triton.jit
def word(peers, INDEX: tl.constexpr):
    """The address of a word of the table."""
    return peers.to(tl.pointer_type(tl.int64)) + INDEX


@triton.jit
def pointee(peers, INDEX: tl.constexpr):
    """The int64 array whose address is kept in a word of the table."""
    return tl.load(word(peers, INDEX)).to(tl.pointer_type(tl.int64))


@triton.jit
def rank(peers):
    """This rank's number, as an int32 scalar. A run-time value, so all ranks share one compiled kernel."""
    if spans_nodes(peers.dtype):
        number = tl.load(word(peers, layout.FIRST_RANK)) + tl.load(word(peers, layout.RANK))
    else:
        number = tl.load(word(peers, layout.RANK))
    return number.to(tl.int32)


@triton.jit
def size(peers):
    """The number of ranks, as an int32 scalar."""
    if spans_nodes(peers.dtype):
        count = tl.load(word(peers, layout.WORLD_SIZE))
    else:
        count = tl.load(word(peers, layout.SIZE))
    return count.to(tl.int32)


@triton.jit
def linear_program_id():
    return tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))


@triton.jit
def displaced(ptr, units):
    # Adding a whole number of aligned units keeps what the compiler knows about alignment and contiguity.
    ELEMENTS_PER_UNIT: tl.constexpr = layout.HEAP_ALIGNMENT // (
        (ptr.dtype.element_ty.primitive_bitwidth + 7) // 8
    )
    return ptr + units * ELEMENTS_PER_UNIT


@triton.jit
def _local_rank(peer, peers):
    """`peer` as this node numbers it. A rank of another node is a fault, and this rank stands in for it."""
    local_rank = peer - tl.load(word(peers, layout.FIRST_RANK))
    elsewhere = (local_rank < 0) | (local_rank >= tl.load(word(peers, layout.SIZE)))
    lanes = tl.zeros_like(local_rank)
    report = pointee(peers, layout.REPORT) + lanes
    atomic_store(word(peers, layout.FAULTED) + lanes, lanes + 1, elsewhere, "relaxed", "gpu")
    atomic_store(report + layout.FLAG, lanes + peer, elsewhere, "relaxed", "sys")
    atomic_store(report + layout.FAULT, lanes + layout.OTHER_NODE, elsewhere, "release", "sys")
    atomic_store(pointee(peers, layout.ABORT_FLAG) + lanes, lanes + 1, elsewhere, "release", "sys")
    return tl.where(elsewhere, tl.load(word(peers, layout.RANK)), local_rank).to(tl.int32)


@triton.jit
def remote(ptr, peer, peers):
    """The same symmetric address on rank `peer`, for `tl.load`, `tl.store` and `tl.atomic_*`.

    `ptr` and `peer` are scalars or blocks, and broadcast against each other. `peer` must be on this node.
    """
    if spans_nodes(peers.dtype):
        peer = _local_rank(peer, peers)
    if backend() == "cpu":
        ptr, peer = emulate("check_remote", ptr, tl.cast(peer, tl.int32), peers)
    return displaced(ptr, tl.load(word(peers, layout.DISTANCES) + peer))


@triton.jit
def put(dst, src, peer, peers, mask=None):
    """Copy this rank's `src` to `peer`'s symmetric `dst`. Both are pointers, or blocks of one shape."""
    tl.store(remote(dst, peer, peers), tl.load(src, mask=mask), mask=mask)


@triton.jit
def get(dst, src, peer, peers, mask=None):
    """Copy `peer`'s symmetric `src` to this rank's `dst`. Both are pointers, or blocks of one shape."""
    tl.store(dst, tl.load(remote(src, peer, peers), mask=mask), mask=mask)
