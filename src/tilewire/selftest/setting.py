# mypy: allow-untyped-defs, allow-incomplete-defs
"""What each rank finds around it, and whether worlds start there."""

import os
import socket
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import triton
import triton.language as tl

from tilewire.language import layout
from tilewire.language.memory import pointee
from tilewire.runtime import COUNTS_RENDEZVOUS, World, choose_gpu, has_peer_atomics
from tilewire.selftest.options import Options
from tilewire.selftest.step import CannotRun, Failed, Findings, open_world, require_working

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "TORCH_SYMMMEM")
_WORD = 0x5EED


def _places() -> dict[str, str]:
    """These may hold names, so the report says only which ranks share each."""
    namespaces = {kind: Path(f"/proc/self/ns/{kind}") for kind in ("pid", "net", "user")}
    return {
        "machine": socket.gethostname(),
        "temporary_folder": tempfile.gettempdir(),
        **{
            f"{kind}_namespace": str(path.readlink())
            for kind, path in namespaces.items()
            if path.is_symlink()
        },
    }


def _gpu() -> dict[str, Any]:
    own = choose_gpu(dist.get_rank())
    card = torch.cuda.get_device_properties(own)
    peers = [peer for peer in range(torch.cuda.device_count()) if peer != own]
    reached = [peer for peer in peers if torch.cuda.can_device_access_peer(own, peer)]
    return {
        "name": card.name,
        "uuid": str(card.uuid),
        "index": own,
        "visible": torch.cuda.device_count(),
        "peer_access": reached,
        "peer_atomics": None
        if torch.version.hip
        else [peer for peer in reached if has_peer_atomics(own, peer)],
    }


def setting(options: Options) -> Findings:
    own = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    sides: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(sides, (_places(), {"gpu": None if options.mode == "cpu" else _gpu(), **own}))
    places, ranks = zip(*sides, strict=True)
    for kind in places[0]:
        names = [place.get(kind) for place in places]
        for rank, name in zip(ranks, names, strict=True):
            rank[f"first_rank_in_{kind}"] = names.index(name)
    machines, gpus = {place["machine"] for place in places}, {r["gpu"]["uuid"] for r in ranks if r["gpu"]}
    return Findings(f"ranks: {len(ranks)}, machines: {len(machines)}, GPUs: {len(gpus)}", {"ranks": ranks})


@triton.jit
def tilewire_answer_host(peers):
    report = pointee(peers, layout.REPORT)  # these two words mean nothing until there is a fault
    tl.store(report + layout.SEEN, tl.load(report + layout.WANTED, volatile=True) + 1)


def pinned_memory(world: World, options: Options) -> Findings:
    node = world.node
    report = node._control.shm.reports[node.rank]
    report[layout.WANTED.value] = _WORD
    node.launch(tilewire_answer_host, (1,), node.peers)
    node.barrier()
    if (answer := int(report[layout.SEEN.value])) != _WORD + 1:
        raise Failed(f"a kernel was to answer {_WORD + 1} through pinned memory, and the host read {answer}")
    return Findings("a kernel and the host passed a word both ways")


def start_up(link: str, options: Options) -> Findings:
    for attempt in ("the first world", "a world after one was closed"):
        with open_world(options, link=link) as world:
            require_working(world, attempt)
    details = {"nodes": world.size // world.node.size, "atomics": world.has_atomics}
    return Findings(f"opened twice, {'with' if world.has_atomics else 'without'} atomics", details)


def subgroup(options: Options) -> Findings:
    if options.ranks < 3:
        raise CannotRun("needs 3 ranks")
    if options.mode != "cpu" and options.link == "device" and COUNTS_RENDEZVOUS:
        raise CannotRun("on AMD, torch up to 2.13 cannot map these heaps")
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        with open_world(options, group=pair) as world:
            require_working(world, "a world of two ranks")
    with open_world(options) as world:
        require_working(world, "a world of all ranks")
    return Findings("a world on two ranks, and then on all")
