"""The counts that `world.launch` keeps on the device, so that graph replay advances them."""

import triton
import triton.language as tl

from tilewire.language import layout
from tilewire.language.faults import fail
from tilewire.language.memory import is_counted, word


@triton.jit
def _count(peers, INDEX: tl.constexpr):
    if not is_counted(peers.dtype):  # it would be an earlier launch's, and waits for it would fall through
        fail(peers, layout.NO_EPOCH, 0, 0, 0)
    return tl.load(word(peers, INDEX)).to(tl.int32)


@triton.jit
def epoch(peers):
    """The number of this `world.launch`, from 1, as an int32 scalar that wraps around.

    It counts the launches of all kernels, and is the same in all programs and ranks. In a kernel that was
    launched in any other way, reading it is a fault.
    """
    return _count(peers, layout.EPOCH)


@triton.jit
def launch_count(peers):
    """How often `world.launch` has launched this kernel on this rank, this time included, as an int32 scalar.

    Unlike `tw.epoch`, it rises by exactly one between two launches of the kernel, so it can choose between
    two buffers. In a kernel that was launched in any other way, reading it is a fault.
    """
    return _count(peers, layout.LAUNCH_COUNT)
