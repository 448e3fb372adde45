"""Measuring, as a world starts, what its memory and its link can do. It takes some tens of milliseconds."""

import torch
import triton
import triton.language as tl

from tilewire.language import barrier
from tilewire.runtime.device.base import Speeds
from tilewire.runtime.measure.group import Group
from tilewire.runtime.measure.timer import compare_times

_BARRIERS = tl.constexpr(16)
_CARD_BYTES = 256 << 20  # well beyond the L2 cache
_KERNEL_BYTES = {"device": 64 << 20, "host": 8 << 20}


@triton.jit
def tilewire_barriers(peers: tl.tensor) -> None:
    for _ in range(_BARRIERS):
        barrier(peers)


def measure_speeds(world: Group) -> Speeds:
    """Collective. Every rank gets the same figures, so all choose alike."""
    launcher = world._launcher
    if (
        world.size == 1
        or world.mode == "cpu"
        or (world.mode == "gpu" and launcher.hardware.ranks_per_card > 1)
    ):
        return launcher.speeds
    words = _CARD_BYTES // launcher.hardware.ranks_per_card // 4
    source, target = torch.zeros(2, words, dtype=torch.int32, device=world.device)
    inbox, outbox = (half[: words // 4] for half in launcher.workspace(torch.int32).chunk(2))
    remote, side = launcher.on_peer(inbox, (world.rank + 1) % world.size), launcher.side_stream(1)
    # Host memory is no rank's own, so whatever is read from there must also be written there.
    through_host, moved = world.link == "host", min(len(remote), _KERNEL_BYTES[world.link] // 4)

    def fetch(_: object) -> None:
        launcher.device.copy(target[: len(remote)], remote, launcher.device.current_stream())

    def fetch_and_send(_: object) -> None:
        current = launcher.device.current_stream()
        side.wait_stream(current)
        fetch(_)
        launcher.device.copy(outbox, source[: len(outbox)], side)
        current.wait_stream(side)

    contenders = {  # additions, so that kernels move the data and not copy engines
        "memory": lambda _: torch.add(source, 1, out=target),
        "read": lambda _: torch.add(remote[:moved], 1, out=target[:moved]),
        "fetch": fetch,
        "latency": lambda _: world._launch_uncounted(tilewire_barriers, launcher.table),
    }
    if through_host:
        contenders["link"] = lambda _: torch.add(remote[:moved], 1, out=outbox[:moved])
        contenders["copies"] = fetch_and_send
    seconds = {
        name: timing.ms / 1e3 for name, timing in compare_times(contenders, world, warmup=1, repeat=3).items()
    }
    by_kernel, by_copy = seconds.get("link", seconds["read"]), seconds.get("copies", seconds["fetch"])
    return Speeds(
        memory=2 * source.nbytes / seconds["memory"],
        link=4 * moved / by_kernel,
        copies=remote.nbytes / by_copy,
        latency=seconds["latency"] / _BARRIERS.value,
        link_one_way=by_kernel / seconds["read"],
        copies_one_way=by_copy / seconds["fetch"],
    )
