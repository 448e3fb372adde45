"""NCCL on a CPU: gloo, after the current stream's work, and in a way that the race checker can follow.

A rank that receives from another follows all that the sender had finished. So before each call a rank leaves
its vector clocks in a file, and once the call is complete it reads those of the ranks that it received from.
"""

import functools
import pickle
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist

from tilewire import interpreter
from tilewire.run import nccl
from tilewire.run.patching import show_to_script, wrap

_calls: Counter[str] = Counter()  # by world and channel


def install(folder: Path) -> None:
    nccl.use_gloo(when=lambda world_size: True)
    show_to_script(dist, {"is_nccl_available": lambda: True})
    for name in *nccl.COLLECTIVES, "send", "recv":
        wrap(dist.ProcessGroup, name, functools.partial(_call, folder, name))


def _call(folder: Path, name: str, method: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    interpreter.current_stream().synchronize()
    channel, senders = _route(name, group, (*args, *kwargs.values()))
    files = {}
    for world, heap in interpreter.checked_heaps().items():
        key = f"{world}-{group.group_name}-{channel}"
        _calls[key] += 1
        files[heap] = stem = f"{key}-{_calls[key]}"
        (folder / f"{stem}-{group.rank()}").write_bytes(pickle.dumps(heap.host_clock()))

    def follow_senders() -> None:
        for heap, stem in files.items():
            for sender in senders:
                with suppress(FileNotFoundError):  # that rank is not in this world
                    heap.follow(pickle.loads((folder / f"{stem}-{sender}").read_bytes()))

    work = method(group, *args, **kwargs)
    return nccl.Then(work, follow_senders) if files else work


def _route(name: str, group: Any, arguments: tuple[Any, ...]) -> tuple[str, Iterable[int]]:
    """The channel on which calls are matched in order, and the ranks that this call receives from."""
    own = group.rank()
    if name in ("send", "recv"):
        _, peer, tag = arguments
        return (f"{own}-{peer}-{tag}", ()) if name == "send" else (f"{peer}-{own}-{tag}", (peer,))
    root = next((options.rootRank for options in arguments if hasattr(options, "rootRank")), None)
    if root is not None and name in ("broadcast", "scatter"):
        return "all", (root,)
    return "all", range(group.size()) if root in (None, own) else ()
