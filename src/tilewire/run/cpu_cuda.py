"""`torch.cuda`, as a script sees it on a CPU."""

import contextlib
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed import device_mesh

from tilewire import interpreter
from tilewire.run.devices import index_of, local_ranks, names_a_gpu
from tilewire.run.patching import show_to_script, wrap
from tilewire.runtime import INTERPRETER

CAPABILITY = (8, 0)  # the last for which programs choose no instructions of their own

SMS = 6  # programs give communication the SMs beyond the largest power of two
_FEWEST_DEVICES = 2
_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
_IDLE = "init empty_cache ipc_collect reset_peak_memory_stats reset_max_memory_allocated _sleep"
_MEMORY_FIGURES = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved"
_ACCELERATOR = "synchronize current_stream set_stream device_count"
_PROPERTIES = SimpleNamespace(
    name=INTERPRETER.name,
    multi_processor_count=SMS,
    total_memory=_MEMORY,
    major=CAPABILITY[0],
    minor=CAPABILITY[1],
    warp_size=32,
    gcnArchName=INTERPRETER.arch,
)

_current = 0


def device_count() -> int:
    return max(_FEWEST_DEVICES, local_ranks())


def current_device() -> int:
    return _current


def current_gpu() -> torch.device:
    return torch.device("cuda", _current)


def set_device(device: Any) -> None:
    global _current
    if names_a_gpu(device) and (index := index_of(device)) is not None and index >= 0:
        _current = index


@contextlib.contextmanager
def _device(device: Any) -> Iterator[None]:
    before = _current
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def _giving(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


class _NoGraph:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("CUDA graphs need a GPU; on a CPU, make the calls without capturing them")


def _cpu_for_gpu(device: Any) -> Any:
    return "cpu" if names_a_gpu(device) else device


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator(_cpu_for_gpu(device))


def install() -> None:
    stand_ins = {
        **dict.fromkeys(
            ("is_available", "is_initialized", "is_bf16_supported", "can_device_access_peer"), _giving(True)
        ),
        **dict.fromkeys(_IDLE.split(), _giving(None)),
        **dict.fromkeys(_MEMORY_FIGURES.split(), _giving(0)),
        **dict.fromkeys(("CUDAGraph", "graph"), _NoGraph),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), torch.default_generator.manual_seed),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
        "device_count": device_count,
        "current_device": current_device,
        "set_device": set_device,
        "device": _device,
        "get_device_properties": _giving(_PROPERTIES),
        "get_device_name": _giving(_PROPERTIES.name),
        "get_device_capability": _giving(CAPABILITY),
        "mem_get_info": _giving((_MEMORY, _MEMORY)),
        "is_current_stream_capturing": _giving(False),
        "Stream": interpreter.Stream,
        "Event": interpreter.Event,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "set_stream": interpreter.set_stream,
        "current_stream": lambda device=None: interpreter.current_stream(),
        "default_stream": lambda device=None: interpreter.default_stream(),
        "synchronize": lambda device=None: interpreter.synchronize(),
    }
    show_to_script(torch.cuda, stand_ins)
    show_to_script(torch.accelerator, {name: stand_ins[name] for name in _ACCELERATOR.split()})
    for name in "range_push", "range_pop", "range_start", "range_end", "mark":
        setattr(torch.cuda.nvtx, name, _giving(0))
    for name in "start", "stop":
        setattr(torch.cuda.profiler, name, _giving(None))
    torch.Generator = Generator  # type: ignore[misc]
    for owner in torch.autocast, device_mesh.DeviceMesh:
        wrap(owner, "__init__", _on_cpu_device_type)


def _on_cpu_device_type(
    init: Callable[..., None], self: Any, device_type: str, *args: Any, **kwargs: Any
) -> None:
    init(self, _cpu_for_gpu(device_type), *args, **kwargs)
