"""The protocol that every operation follows.

Calls are numbered on the device, so a graph replay is a new call. A call has three parts.

1. `handshake`. Program 0 sends every rank the call's signature, and where its tensors lie on the heap. Every
   program waits for all ranks' messages before it touches a peer's tensors or gives a result. There are two
   sets of messages, used in turn; a rank cannot be two calls ahead, as each call hears from all.
2. Steps. A program talks only to its peer programs, those with its id on the other ranks. It alone writes the
   flag [program, rank] on each of them, with `signal_peers`; they read it with `wait_peers`. The flag holds
   the call's number and a step within the call, in 64 bits, so it only grows and is never cleared.
3. `finish`. Each program signals a last step after its last access to any heap, and waits for its peer
   programs'. So when a call ends on one rank, every workspace is free, and no peer touches its tensors.

A kernel that feeds another on the same rank does likewise, with `signal_progress` and `wait_progress`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire.language import layout, rank, remote, size
from tilewire.language.faults import fail, healthy
from tilewire.language.memory import pointee, word
from tilewire.language.signals import reached, release, spin
from tilewire.language.target import atomic_store, backend, one_per_thread, quiet_barrier, threads, uniform

LAST_STEP = tl.constexpr(2**layout.SEQUENCE_BITS.value - 1)
NOT_SYMMETRIC = tl.constexpr(-1)
LOW_HALF = tl.constexpr(2**32 - 1)


def kernel(fn: Callable[..., None]) -> Any:
    """`triton.jit`, with no integer compiled in: a new size must never mean a new compilation."""
    integers = [name for name, kind in fn.__annotations__.items() if kind is tl.int32 or kind is tl.int64]
    return triton.jit(fn, do_not_specialize=integers)


class Call(NamedTuple):
    """One program's place in one call. `program` counts among the `programs` that share its role."""

    peers: Any
    number: Any
    signature: Any
    me: Any
    ranks: Any
    program: Any
    programs: Any
    ok: Any  # whether the rank had not faulted when the program began


@triton.jit
def begin_as(peers, launch_token, program, programs):
    """The token holds the call's signature, and what this launch's first program adds to the sequence number.

    A call's programs add 2**SEQUENCE_BITS in all, so each sees the same upper bits whenever it comes.
    """
    launch_token = tl.cast(launch_token, tl.int64)
    me, ranks, ok = rank(peers), size(peers), healthy(peers)  # these loads hide behind the atomic
    share = 1 + tl.where(tl.program_id(0) == 0, launch_token & LOW_HALF, 0)
    sequence = tl.atomic_add(word(peers, layout.SEQUENCE), share, sem="relaxed", scope="gpu")
    number = (sequence >> layout.SEQUENCE_BITS) + 1
    return Call(peers, number, launch_token >> 32, me, ranks, program, programs, ok)


@triton.jit
def begin(peers, launch_token):
    return begin_as(peers, launch_token, tl.program_id(0), tl.num_programs(0))


@triton.jit
def on_its_own(peers):
    """For a kernel that is no call of the world, and so takes no sequence number."""
    return Call(peers, 0, 0, 0, 1, tl.program_id(0), tl.num_programs(0), True)


@triton.jit
def retire(call):
    """Count this program out. The next handshake checks that all have been, as calls must not overlap."""
    share = 1 + tl.where(call.program == 0, 2**layout.SEQUENCE_BITS - call.programs, 0)
    tl.atomic_add(word(call.peers, layout.FINISHED), share.to(tl.int64), sem="relaxed", scope="gpu")


@triton.jit
def _messages(call):
    WORDS: tl.constexpr = layout.MAX_RANKS * layout.HANDSHAKE_WORDS
    return pointee(call.peers, layout.HEADER) + layout.HANDSHAKES + call.number % 2 * WORDS


@triton.jit
def _own_message(call, source_offset, target_offset):
    """A thread for each word of each rank's message: its index, rank and field, and what we send there."""
    WORDS: tl.constexpr = layout.MAX_RANKS * layout.HANDSHAKE_WORDS
    index = tl.arange(0, WORDS if threads() < WORDS else threads())
    peer, field = index // layout.HANDSHAKE_WORDS, index % layout.HANDSHAKE_WORDS
    content = tl.where(field == 0, call.signature, tl.where(field == 1, source_offset, target_offset))
    return index, peer, field, (peer < call.ranks) & (field < 3), call.number << 32 | content & LOW_HALF


@triton.jit
def _send_handshake(call, source_offset, target_offset, ORDERED: tl.constexpr):
    if call.program == 0:
        _, peer, field, present, mine = _own_message(call, source_offset, target_offset)
        own = _messages(call) + call.me * layout.HANDSHAKE_WORDS + field
        on_peers = remote(own, tl.minimum(peer, call.ranks - 1), call.peers)
        atomic_store(on_peers, mine, present & call.ok, "release" if ORDERED else "relaxed", "sys")


@triton.jit
def _wait_handshake(call, source_offset, target_offset, ORDERED: tl.constexpr):
    index, peer, field, present, mine = _own_message(call, source_offset, target_offset)
    messages = _messages(call)
    finished = tl.load(word(call.peers, layout.FINISHED), volatile=True) >> layout.SEQUENCE_BITS
    SEM: tl.constexpr = "acquire" if ORDERED else "relaxed"
    arrived, theirs = spin(messages + index, mine, present, call.peers, SEM, "sys", True, "wait to begin")

    differs = tl.where(index == 3, finished != call.number - 1, present & (theirs != mine))
    disagreements = tl.sum(tl.where(differs, 1 << 8 * field, 0))  # a count for each field, in a byte each
    if arrived & (disagreements & 0x10000FF != 0):
        other = tl.max(tl.where(differs & (field == 0), peer.to(tl.int64) << 32 | theirs & LOW_HALF, 0))
        fault = tl.where(disagreements >> 24 != 0, layout.CONCURRENT_CALLS, layout.MISMATCH)
        fail(call.peers, fault, other >> 32, call.signature, other & LOW_HALF)
        arrived = False
    return arrived, disagreements & 0xFF00 == 0, disagreements & 0xFF0000 == 0


@triton.jit
def handshake(call, source_offset, target_offset):
    """Whether all ranks make this call, and whether its input and its output are symmetric on all of them."""
    _send_handshake(call, source_offset, target_offset, True)
    agreed, same_source, same_target = _wait_handshake(call, source_offset, target_offset, True)
    return (
        agreed,
        same_source & (source_offset != NOT_SYMMETRIC),
        same_target & (target_offset != NOT_SYMMETRIC),
    )


@triton.jit
def start_relaxed_handshake(call):
    """For a call that lets no peer read its memory, and so has nothing to release."""
    _send_handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC, False)


@triton.jit
def end_relaxed_handshake(call):
    agreed, _, _ = _wait_handshake(call, NOT_SYMMETRIC, NOT_SYMMETRIC, False)
    return agreed


@triton.jit
def source_of(call, peer, like):
    """Where the input that `peer` named in the handshake lies, as a pointer of `like`'s type."""
    offset = tl.load(_messages(call) + peer * layout.HANDSHAKE_WORDS + 1) & LOW_HALF
    here = pointee(call.peers, layout.HEADER).to(tl.pointer_type(tl.int8)) + offset * layout.OFFSET_UNIT
    return remote(here.to(like.dtype), peer, call.peers)


@triton.jit
def announced(call, agreed):
    """The two numbers that each rank gave to `handshake`, as vectors; zeros unless the ranks `agreed`."""
    ranks = tl.arange(0, layout.MAX_RANKS)
    words, mask = _messages(call) + ranks * layout.HANDSHAKE_WORDS, (ranks < call.ranks) & agreed
    return tl.load(words + 1, mask, other=0) & LOW_HALF, tl.load(words + 2, mask, other=0) & LOW_HALF


@triton.jit
def _stamp(call, step):
    return (call.number << layout.SEQUENCE_BITS) + step


@triton.jit
def _flags(call):
    return pointee(call.peers, layout.HEADER) + layout.STEPS + call.program * layout.MAX_RANKS


@triton.jit
def _others(call):
    everyone = tl.arange(0, layout.MAX_RANKS)
    return tl.minimum(everyone, call.ranks - 1), (everyone < call.ranks) & (everyone != call.me)


@triton.jit
def signal_peer(call, step, peer, mask):
    flag = remote(_flags(call) + call.me, peer, call.peers)
    release(flag, _stamp(call, step), mask & healthy(call.peers), "sys")


@triton.jit
def signal_peers(call, step):
    """Tell the peer programs that this one has done everything up to `step`, which counts from 1."""
    others, present = _others(call)
    signal_peer(call, step, others, present)


@triton.jit
def wait_peer(call, step, peer, mask):
    return reached(_flags(call) + peer, _stamp(call, step), mask, call.peers, "sys", "wait for peers")


@triton.jit
def wait_peers(call, step):
    """Wait until every peer program has signalled `step`; false after a fault."""
    others, present = _others(call)
    return wait_peer(call, step, others, present)


@triton.jit
def signal_progress(call, step, mask=True):
    """Tell this rank's consumers that this program has done everything up to `step`."""
    flag = word(call.peers, layout.PROGRESS) + call.program
    flag, stamp, mask = one_per_thread(flag, _stamp(call, step), mask)
    quiet_barrier()
    atomic_store(flag, stamp, mask, "release", "gpu")


@triton.jit
def producer_ids():
    return tl.arange(0, layout.MAX_PROGRAMS)


@triton.jit
def wait_progress(call, steps, mask):
    """Wait until each of `producer_ids()` in `mask` has signalled its step; false after a fault."""
    progress = word(call.peers, layout.PROGRESS) + producer_ids()
    return reached(progress, _stamp(call, steps), mask, call.peers, "gpu", "wait for tiles")


@triton.jit
def progress_hint(call, step):
    """Whether the first producer has signalled `step`. It orders nothing, so a wait must still follow."""
    return tl.atomic_add(word(call.peers, layout.PROGRESS), 0, sem="relaxed", scope="gpu") >= _stamp(
        call, step
    )


@triton.jit
def poison(out, count):
    """Set every bit, which is NaN in every floating-point type but gfx942's fp8; there the scales say it."""
    start = out.to(tl.pointer_type(tl.int8))
    nbytes = tl.cast(count, tl.int64) * (out.dtype.element_ty.primitive_bitwidth // 8)
    tl.debug_barrier()
    BLOCK: tl.constexpr = 256 if backend() == "cpu" else threads()
    for first in range(0, nbytes, BLOCK):
        at = first + tl.arange(0, BLOCK)
        tl.store(start + at, -1, mask=at < nbytes)


@triton.jit
def wait_last_step(call, out, count):
    """The second half of `finish`, for a kernel that has local work to do between the two."""
    ok = wait_peers(call, LAST_STEP) & uniform(healthy(call.peers))
    if not ok:
        poison(out, count)
    retire(call)
    return ok


@triton.jit
def finish(call, out, count):
    """End the call. After a fault, poison all `count` elements of `out`."""
    signal_peers(call, LAST_STEP)
    wait_last_step(call, out, count)
