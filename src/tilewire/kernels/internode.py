"""The two kernels that enclose a call across nodes, so that a mismatch is found without the hosts.

They take no sequence number: between them, the node's collectives are calls of their own.
"""

import triton
import triton.language as tl

from tilewire.kernels.protocol import LOW_HALF, kernel, poison
from tilewire.language import layout
from tilewire.language.faults import fail, healthy
from tilewire.language.memory import pointee
from tilewire.language.target import atomic_load, first_thread, uniform


@kernel
def tilewire_compare_nodes(signatures, own: tl.int64, peers, NODES: tl.constexpr, STRIDE: tl.constexpr):
    """Fail unless every node has sent the signature of this rank's call."""
    node = tl.arange(0, triton.next_power_of_2(NODES))
    theirs = tl.load(signatures + node * STRIDE, mask=node < NODES).to(tl.int64)
    other = tl.max(tl.where((node < NODES) & (theirs != own), node.to(tl.int64) << 32 | theirs, -1))
    if other >= 0:
        fail(peers, layout.NODES_DIFFER, other >> 32, own, other & LOW_HALF)


@triton.jit(do_not_specialize=["nbytes"], do_not_specialize_on_alignment=["out"])
def tilewire_poison_after_fault(out, nbytes: tl.int64, peers):
    """A transfer that was aborted leaves no mark on the device, so this reads the host's flag as well."""
    aborted = atomic_load(pointee(peers, layout.ABORT_FLAG), first_thread(), "relaxed", "sys")
    if not uniform(healthy(peers) & (aborted == 0)):
        poison(out, nbytes)
