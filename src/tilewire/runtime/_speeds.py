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
_KERNEL_BYTES = {"device": 64 << 20, "host": 8 << 20}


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
    inbox, outbox = (half[: words // 4] for half in engine.workspace(torch.int32).chunk(2))
    remote, side = engine.on_peer(inbox, (world.rank + 1) % world.size), engine.side_stream(1)
    # Host memory is no rank's own, so whatever is read from there must also be written there.
    through_host, moved = world.link == "host", min(len(remote), _KERNEL_BYTES[world.link] // 4)

    def copies(_: object) -> None:
        current = engine.device.current_stream()
        side.wait_stream(current)
        engine.device.copy(target[: len(remote)], remote, current)
        if through_host:
            engine.device.copy(outbox, source[: len(outbox)], side)
        current.wait_stream(side)

    contenders = {  # additions, so that kernels move the data and not copy engines
        "memory": lambda _: torch.add(source, 1, out=target),
        "link": lambda _: torch.add(remote[:moved], 1, out=(outbox if through_host else target)[:moved]),
        "copies": copies,
        "latency": lambda _: world._launch_uncounted(tilewire_barriers, world._table),
    }
    seconds = {name: timing.ms / 1e3 for name, timing in race(contenders, world, warmup=1, repeat=3).items()}
    return Speeds(
        memory=2 * source.nbytes / seconds["memory"],
        link=4 * moved / seconds["link"],
        copies=remote.nbytes / seconds["copies"],
        latency=seconds["latency"] / _BARRIERS.value,
    )
