"""Compiles the operations' kernels for a GPU that is not there, from the launches that they really make."""

import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import tilewire as tw
from tests.support import ALGORITHMS
from tilewire.ops.fp8 import fp8_types
from tilewire.runtime.device.base import Hardware
from tilewire.runtime.device.compiler import compile_launch, kernel_key, prepare_compiler
from tilewire.runtime.launch.launcher import Launcher
from tilewire.runtime.regions import Regions
from tilewire.runtime.settings import make_settings

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), Hardware("A100", "sm_80", 108, 166912)),
    "sm_89": (GPUTarget("cuda", 89, 32), Hardware("L40S", "sm_89", 142, 101376)),
    "sm_90": (GPUTarget("cuda", 90, 32), Hardware("H100", "sm_90", 132, 232448)),
    "sm_100": (GPUTarget("cuda", 100, 32), Hardware("B200", "sm_100", 148, 232448)),
    "sm_120": (GPUTarget("cuda", 120, 32), Hardware("RTX 5090", "sm_120", 170, 101376)),
    "gfx942": (GPUTarget("hip", "gfx942", 64), Hardware("MI300X", "gfx942", 304, 65536)),
    "gfx950": (GPUTarget("hip", "gfx950", 64), Hardware("MI355X", "gfx950", 256, 163840)),
}
EVERY_ALGORITHM = [
    (operation, algorithm) for operation, algorithms in ALGORITHMS.items() for algorithm in algorithms
]


class AbsentGpu:
    """Notes each kernel that an operation loads, and runs nothing."""

    torch_device, has_atomics, compiles = torch.device("meta"), True, True

    def __init__(self, hardware, heap_bytes):
        self.hardware, self.loaded = hardware, {}
        self.heaps = [torch.empty(heap_bytes, dtype=torch.uint8, device="meta")] * 8

    def load(self, launch, args):
        self.loaded.setdefault(kernel_key(launch, args), (launch, args))

    def loading_together(self):
        return nullcontext()

    def __getattr__(self, name):
        if name.startswith("bind_"):
            return lambda *args: lambda tensors, streams: None
        return lambda *args: SimpleNamespace(wait_stream=id) if name.endswith("_stream") else None


def absent_world(arch, size=4, *, link="device", traced=False, warms_up=False, **options):
    settings = make_settings("cpu", link, compile_ahead=warms_up, **options)
    regions = Regions.plan(settings, size)
    device = AbsentGpu(TARGETS[arch][1], regions.end)
    store = SimpleNamespace(remember_call=lambda *call: None)
    control = SimpleNamespace(rank=0, size=size, shm=store, raise_if_failed=lambda: None)
    peers = torch.empty(1, dtype=torch.uint64 if traced else torch.int64, device="meta")
    world = object.__new__(tw.World)
    vars(world).update(
        rank=0,
        size=size,
        _name="absent",
        _launcher=Launcher(settings, control, device, regions, peers),
        loaded=device.loaded,
    )
    return world


def call(world, operation, algorithm, tokens=4096, dtype=torch.bfloat16, **options):
    def blank(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    x = blank(8 if algorithm == "low_latency" else tokens, 4096)
    operands = {"all_reduce_rms_norm": (x, x, blank(4096))}.get(operation, (x,))
    if operation == "merge_attention":
        operands = (x.view(-1, 32, 128), blank(len(x), 32).float())
    if "matmul" in operation:
        operands = (x, blank(2048, 4096).T)
    getattr(tw, operation)(*operands, world, algorithm=algorithm, **options)


def call_scaled(world, operation, algorithm, kind, tokens=4096):
    """`kind` is "block", "row", or "fast" for rows with fast accumulation."""
    dtype, groups = fp8_types(world._launcher.hardware.arch)[0], 32 if kind == "block" else 1
    a, weight = (torch.empty(rows, 4096, dtype=dtype, device="meta") for rows in (tokens, 4096))
    a_scale, b_scale = (
        torch.empty(rows, groups, device="meta") for rows in (tokens, 32 if kind == "block" else 4096)
    )
    scales = {"a_scale": a_scale, "b_scale": b_scale.T, "fast_accum": kind == "fast"}
    getattr(tw, operation)(a, weight.T, world, **scales, algorithm=algorithm)


def call_moe(world, tokens=4096, algorithm="sequential", scaled=False, **options):
    def blank(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    ids, weights = blank(tokens, 8, dtype=torch.int64), blank(tokens, 8, dtype=torch.float32)
    experts = blank(8, 4096, 7168), blank(8, 7168, 2048)
    if scaled:
        dtype = fp8_types(world._launcher.hardware.arch)[0]
        experts, scales = zip(*(tw.quantize(w, group=(128, 128), dtype=dtype) for w in experts), strict=True)
        options |= {"gate_up_scale": scales[0], "down_scale": scales[1]}
    tw.moe(
        blank(tokens, 7168), ids, weights, *experts, world, max_tokens=tokens, algorithm=algorithm, **options
    )


@contextmanager
def compiling_for(arch):
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[arch][0], get_current_device=lambda: arch, get_current_stream=id
    )
    prepare_compiler(TARGETS[arch][1])
    triton.runtime.driver.set_active(driver)
    try:
        with mock.patch.dict(os.environ, TRITON_DISABLE_LINE_INFO="1"):  # it takes a sixth of the time
            yield
    finally:
        triton.runtime.driver.set_active(None)


def compile_loaded(world):
    hardware = world._launcher.hardware
    with compiling_for(hardware.arch):
        return [compile_launch(launch, args, hardware) for launch, args in world.loaded.values()]
