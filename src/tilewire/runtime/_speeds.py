"""Measuring, as a world starts, what its memory and its link can do. It takes some tens of milliseconds."""

from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl

from tilewire.language import barrier
from tilewire.runtime._device import Speeds
from tilewire.runtime._timer import race

if TYPE_CHECKING:
    from tilewire.runtime._world import World

_BARRIERS = tl.constexpr(16)
_CARD_BYTES = 256 << 20  # well beyond the L2 cache
_LINK_BYTES = {"device": 64 << 20, "host": 8 << 20}


@triton.jit
def tilewire_barriers(peers: tl.tensor) -> None:
    for _ in range(_BARRIERS):
        barrier(peers)


def measure_speeds(world: "World") -> Speeds:
    """Collective. Every rank gets the same figures, so all choose alike."""
    engine = world._engine
    if world.size == 1 or world.mode == "cpu" or (world.mode == "gpu" and engine.hardware.ranks_per_card > 1):
        return engine.speeds
    words = _CARD_BYTES // engine.hardware.ranks_per_card // 4
    source, target = torch.zeros(2, words, dtype=torch.int32, device=world.device)
    shared = engine.workspace(torch.int32)[: min(words, _LINK_BYTES[world.link] // 4)]
    remote = engine.on_peer(shared, (world.rank + 1) % world.size)
    contenders = {  # additions, so that kernels move the data and not copy engines
        "memory": lambda _: torch.add(source, 1, out=target),
        "link": lambda _: torch.add(remote, 1, out=target[: len(remote)]),
        "latency": lambda _: world._launch_uncounted(tilewire_barriers, world._table),
    }
    seconds = {name: timing.ms / 1e3 for name, timing in race(contenders, world, warmup=1, repeat=3).items()}
    return Speeds(
        memory=2 * source.nbytes / seconds["memory"],
        link=remote.nbytes / seconds["link"],
        latency=seconds["latency"] / _BARRIERS.value,
    )
