# mypy: allow-untyped-defs, allow-incomplete-defs
"""Whether data arrives before the flag that follows it. Every round has fresh data, so stale data shows."""

import itertools
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewire.language import rank, remote, signal, size, wait
from tilewire.ops import all_gather, all_reduce
from tilewire.runtime import World
from tilewire.selftest.loading import load_ahead
from tilewire.selftest.options import Options
from tilewire.selftest.step import Failed, Findings

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(64)

# Given how many rounds have passed, it runs some more. It returns their number, and the wrong words.
Batch = Callable[[int], tuple[int, int]]


class Pattern(NamedTuple):
    pulled: bool = False  # the reader crosses the link, and not the writer
    by_descriptor: bool = False  # on the side that does not cross it
    hops: int = 1  # of the flag
    op: str = "set"


PATTERNS = {
    "pushed": Pattern(),
    "pulled": Pattern(pulled=True),
    "through a third rank": Pattern(hops=2),
    "descriptor store": Pattern(pulled=True, by_descriptor=True),
    "descriptor load": Pattern(by_descriptor=True),
    "atomic flag": Pattern(op="add"),
}


@triton.jit(do_not_specialize=["done", "rounds", "distance"])
def tilewire_pass_messages(
    box,
    descriptor,
    flags,
    wrong,
    done: tl.int32,
    rounds: tl.int32,
    distance: tl.int32,
    peers,
    PULLED: tl.constexpr,
    BY_DESCRIPTOR: tl.constexpr,
    HOPS: tl.constexpr,
    OP: tl.constexpr,
    EARLY: tl.constexpr,
):
    """Flag h says that a message has made hop h, and flag HOPS that it was read, so that its box is free."""
    me, ranks = rank(peers), size(peers)
    reader, writer = (me + HOPS * distance) % ranks, (me + HOPS * (ranks - distance)) % ranks
    at = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mistakes = 0
    for round in range(done + 1, done + rounds + 1):
        message = at + round
        if not EARLY:
            if PULLED and BY_DESCRIPTOR:
                descriptor.store([0, 0], message)
            else:
                tl.store((box if PULLED else remote(box, reader, peers)) + at, message)
        for hop in tl.static_range(HOPS):
            signal(flags + hop, round if OP == "set" else 1, (me + distance) % ranks, peers, OP)
            wait(flags + hop, round, peers)
        if BY_DESCRIPTOR and not PULLED:
            seen = descriptor.load([0, 0])
        else:
            seen = tl.load((remote(box, writer, peers) if PULLED else box) + at)
        mistakes += tl.sum((seen != message).to(tl.int32))
        signal(flags + HOPS, round, writer, peers)
        wait(flags + HOPS, round, peers)
        if EARLY:
            tl.store((box if PULLED else remote(box, reader, peers)) + at, message)
    tl.store(wrong, mistakes)


def _by_kernel(world: World, pattern: Pattern, early: bool) -> Batch:
    """A batch goes through every distance, and so every pair of ranks."""
    box = world.zeros(ROWS.value, COLUMNS.value, dtype=torch.int32)
    flags, wrong = world.zeros(4, dtype=torch.int32), torch.zeros(1, dtype=torch.int32, device=world.device)
    descriptor = TensorDescriptor.from_tensor(box, [*box.shape]) if pattern.by_descriptor else None
    # Ranks that share a card by time slice take milliseconds for a round.
    in_turns = world.mode == "cpu" or (world.mode == "gpu" and world._launcher.hardware.ranks_per_card > 1)
    rounds, constants = 2 if in_turns else 4096, (*pattern, early)

    def batch(done: int) -> tuple[int, int]:
        mistakes = 0
        for distance in range(1, world.size):
            span = done + (distance - 1) * rounds, rounds, distance
            world.launch(
                tilewire_pass_messages, (1,), box, descriptor, flags, wrong, *span, world.peers, *constants
            )
            world.barrier()  # the flags are about to change writers
            mistakes += int(wrong)
        return rounds * (world.size - 1), mistakes

    return batch


def _by_copy_engine(world: World, done: int) -> tuple[int, int]:
    everyones = done + torch.arange(world.size * 1024, device=world.device).view(world.size, -1)
    seen = all_gather(everyones[world.rank], world, algorithm="pipelined")
    return 1, int((seen != everyones.view(-1)).sum())


def _by_packets(world: World, done: int) -> tuple[int, int]:
    message = done + torch.arange(1024, dtype=torch.int32, device=world.device)
    return 1, int((all_reduce(message, world, algorithm="low_latency") != message * world.size).sum())


def _repeat(world: World, name: str, batch: Batch, seconds: float) -> int:
    done, deadline = 0, 0.0
    for count in itertools.count():
        rounds, wrong = batch(done)
        done += rounds
        if not count:  # the first has compiled the kernels
            deadline = time.monotonic() + seconds
        wrongs, late = zip(*world._sync_and_gather(name, (wrong, time.monotonic() >= deadline)), strict=True)
        if any(wrongs):
            reader = wrongs.index(max(wrongs))
            raise Failed(f"{name}: rank {reader} read {max(wrongs)} stale words within {done} rounds")
        if any(late):
            break
    return done


def order(world: World, options: Options) -> Findings:
    node, early = world.node, options.plant == "early-signal"
    load_ahead(node, lambda node: (_by_copy_engine(node, 0), _by_packets(node, 0)))
    batches = {
        name: _by_kernel(node, pattern, early)
        for name, pattern in PATTERNS.items()
        if pattern.hops < node.size and (pattern.op == "set" or node.has_atomics)
    }
    batches |= {"copy engine": partial(_by_copy_engine, node), "packets": partial(_by_packets, node)}
    seconds = options.order_seconds / len(batches)
    rounds = {name: _repeat(node, name, batch, seconds) for name, batch in batches.items()}
    summary = f"{sum(rounds.values()):,} rounds in {len(rounds)} patterns"
    not_run = [name for name in PATTERNS if name not in rounds]
    return Findings(summary + f"; not run: {', '.join(not_run)}" * bool(not_run), {"rounds": rounds})
