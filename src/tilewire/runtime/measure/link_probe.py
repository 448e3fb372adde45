"""Measuring, as a world starts, what its memory and its link can do. It takes some tens of milliseconds."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewire.language import barrier
from tilewire.runtime.device.base import Speeds
from tilewire.runtime.measure.group import Group
from tilewire.runtime.measure.timer import Contender, compare_times

_BARRIERS = tl.constexpr(16)
_BLOCK = tl.constexpr(2048)
_CARD_BYTES = 256 << 20  # well beyond the L2 cache
_HOST_KERNEL_BYTES = 8 << 20


@triton.jit
def tilewire_barriers(peers: tl.tensor) -> None:
    for _ in range(_BARRIERS):
        barrier(peers)


@triton.jit
def tilewire_read_together(sources: tl.tuple, sums: tl.tensor) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros((_BLOCK,), tl.int32)
    for index in tl.static_range(len(sources)):
        total += tl.load(sources[index] + at)
    tl.store(sums + at, total)


def measure_speeds(world: Group) -> Speeds:
    """Collective. Every rank gets the same figures, so all choose alike."""
    ranks_per_card = world._launcher.hardware.ranks_per_card
    if world.size == 1 or world.mode == "cpu" or (world.mode == "gpu" and ranks_per_card > 1):
        return world._launcher.speeds
    words = _CARD_BYTES // ranks_per_card // 4 // _BLOCK.value * _BLOCK.value
    measure = measure_between_cards if (world.mode, world.link) == ("gpu", "device") else _measure_shared_link
    return measure(world, *torch.zeros(2, words, dtype=torch.int32, device=world.device))


def _buffers(world: Group, words: int) -> list[Tensor]:
    """Every rank's, starting with our own."""
    launcher = world._launcher
    if len(workspace := launcher.workspace(torch.int32)) >= words:
        buffers = [launcher.on_peer(workspace[:words], rank) for rank in range(world.size)]
    else:  # with less data, latency would be taken for bandwidth
        buffers = [heap.view(torch.int32) for heap in launcher.device.map_heaps(4 * words)]
    return buffers[world.rank :] + buffers[: world.rank]


def _seconds(world: Group, source: Tensor, target: Tensor, **contenders: Contender) -> dict[str, float]:
    contenders["memory"] = lambda _: torch.add(source, 1, out=target)
    contenders["latency"] = lambda _: world._launch_uncounted(tilewire_barriers, world._launcher.table)
    timings = compare_times(contenders, world, warmup=1, repeat=3)
    return {name: timing.ms / 1e3 for name, timing in timings.items()}


def measure_between_cards(world: Group, source: Tensor, target: Tensor) -> Speeds:
    """Pairs differ: on a mesh each has a link of its own, and between sockets many share a slow one."""
    device = world._launcher.device
    share = len(source) // 4 // (world.size - 1) // _BLOCK.value * _BLOCK.value
    buffers = _buffers(world, share * (world.size - 1))
    of_each, of_next = [peer[:share] for peer in buffers[1:]], buffers[1].split(share)

    def read(parts: Sequence[Tensor]) -> Contender:
        return lambda _: tilewire_read_together[(share // _BLOCK.value,)](tuple(parts), target)

    def fetch(_: object) -> None:
        for part in of_each:
            device.copy(target[:share], part, device.current_stream())

    seconds = _seconds(world, source, target, each=read(of_each), next=read(of_next), fetch=fetch)
    return Speeds(
        memory=2 * source.nbytes / seconds["memory"],
        link=buffers[1].nbytes / seconds["each"],
        copies=buffers[1].nbytes / seconds["fetch"],
        latency=seconds["latency"] / _BARRIERS.value,
        one_peer=min(1, seconds["each"] / seconds["next"]),
    )


def _measure_shared_link(world: Group, source: Tensor, target: Tensor) -> Speeds:
    """In one card's memory, or in the host's, all peers are equally far."""
    launcher, buffers = world._launcher, _buffers(world, len(source) // 2)
    outbox, remote = buffers[0].chunk(2)[1], buffers[1].chunk(2)[0]
    # Host memory is no rank's own, so whatever is read from there must also be written there.
    through_host, side = world.link == "host", launcher.side_stream(1)
    moved = min(len(remote), _HOST_KERNEL_BYTES // 4) if through_host else len(remote)

    def fetch(_: object) -> None:
        launcher.device.copy(target[: len(remote)], remote, launcher.device.current_stream())

    def fetch_and_send(_: object) -> None:
        current = launcher.device.current_stream()
        side.wait_stream(current)
        fetch(_)
        launcher.device.copy(outbox, source[: len(outbox)], side)
        current.wait_stream(side)

    contenders: dict[str, Contender] = {  # additions, so that kernels move the data and not copy engines
        "read": lambda _: torch.add(remote[:moved], 1, out=target[:moved]),
        "fetch": fetch,
    }
    if through_host:
        contenders["link"] = lambda _: torch.add(remote[:moved], 1, out=outbox[:moved])
        contenders["copies"] = fetch_and_send
    seconds = _seconds(world, source, target, **contenders)
    by_kernel, by_copy = seconds.get("link", seconds["read"]), seconds.get("copies", seconds["fetch"])
    return Speeds(
        memory=2 * source.nbytes / seconds["memory"],
        link=4 * moved / by_kernel,
        copies=remote.nbytes / by_copy,
        latency=seconds["latency"] / _BARRIERS.value,
        link_one_way=by_kernel / seconds["read"],
        copies_one_way=by_copy / seconds["fetch"],
    )
