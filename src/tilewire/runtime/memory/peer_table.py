"""The table behind `world.peers`, and the start-up test that every heap in it can be reached."""

import torch

from tilewire.errors import TilewireError
from tilewire.language import layout
from tilewire.runtime.control.node import Control
from tilewire.runtime.control.shm_store import Progress, name_ranks
from tilewire.runtime.device.base import NO_PEER_ACCESS, Device
from tilewire.runtime.regions import Regions

# `tilewire.language.memory` says what each type of the table means to a kernel.
_SPANNING_NODES = {torch.int64: torch.int32, torch.uint64: torch.uint32}
_COUNTED = {
    torch.int64: torch.int16,
    torch.uint64: torch.uint16,
    torch.int32: torch.int8,
    torch.uint32: torch.uint8,
}


def as_spanning_nodes(peers: torch.Tensor) -> torch.Tensor:
    return peers.view(_SPANNING_NODES[peers.dtype])


def as_counted(peers: torch.Tensor) -> torch.Tensor:
    return peers.view(_COUNTED[peers.dtype])


def build_table(device: Device, control: Control) -> torch.Tensor:
    shm, own = control.shm, device.heaps[control.rank].data_ptr()
    to_device = device.store_address - shm.memory.address
    table = torch.zeros(layout.DISTANCES.value + layout.MAX_RANKS.value, dtype=torch.int64, device="cpu")
    for field, value in [
        (layout.RANK, control.rank),
        (layout.SIZE, control.size),
        (layout.HAS_ATOMICS, device.has_atomics),
        (layout.TIMEOUT_NS, int(control.timeout * 1e9)),
        (layout.HEADER, own),
        (layout.ABORT_FLAG, shm.abort_flag.ctypes.data + to_device),
        (layout.REPORT, shm.reports[control.rank].ctypes.data + to_device),
    ]:
        table[field.value] = value
    for peer, heap in enumerate(device.heaps):
        distance, misalignment = divmod(heap.data_ptr() - own, layout.HEAP_ALIGNMENT.value)
        assert misalignment == 0, "every way of mapping a heap aligns it to a page or more"
        table[layout.DISTANCES.value + peer] = distance
    return table.to(device.torch_device)


def progress(table: torch.Tensor) -> Progress:
    """Launches and calls that have finished, graph replays included. The device must be idle."""
    words = table[: layout.SEQUENCE.value + 1].tolist()
    return Progress(words[layout.EPOCH.value], words[layout.SEQUENCE.value] >> layout.SEQUENCE_BITS.value)


def prove_peer_access(device: Device, control: Control, regions: Regions) -> None:
    """Write a byte into every heap and read back what all ranks wrote: a driver's word is not proof."""
    rank, size, start = control.rank, control.size, regions.workspace
    device.synchronize()
    control.exchange("start-up", None)
    try:
        for peer, heap in enumerate(device.heaps):
            heap[start + rank].fill_(1 + rank + peer)
        device.synchronize()
        control.exchange("start-up", None)
        # The addition makes a kernel do the reading, and not a copy engine.
        seen = [(heap[start : start + size] + 0).tolist() for heap in device.heaps]
    except torch.AcceleratorError as error:
        raise TilewireError(f"rank {rank} cannot reach its peers' heaps; {NO_PEER_ACCESS}") from error
    wrong = [peer for peer in range(size) if seen[peer] != [1 + writer + peer for writer in range(size)]]
    for reader, peers in enumerate(control.exchange("start-up", wrong)):
        if peers:
            raise TilewireError(
                f"rank {reader} did not read back what was written to the heap of {name_ranks(peers)}: "
                f"the GPUs have no working peer access; {NO_PEER_ACCESS}"
            )
