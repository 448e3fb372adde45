"""The host's reads wait for the current stream, as they do on a GPU."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw
from tilewire import interpreter

pytestmark = pytest.mark.cpu


def saved_and_loaded(x):
    torch.save({"x": x}, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))["x"]


READS = {
    "cpu": lambda x: x.cpu(),
    "to the cpu": lambda x: x.to("cpu"),
    "to a device": lambda x: x.to(torch.device("cpu")),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "dlpack": np.from_dlpack,
    "item": lambda x: x[0].item(),
    "str": str,
    "format": lambda x: f"{x}",
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": saved_and_loaded,
    "an operation": lambda x: x + 0,
}


@triton.jit
def fill(x, IN_A_TABLE: tl.constexpr = False):
    if IN_A_TABLE:
        x = tl.load(x).to(tl.pointer_type(tl.float32))
    tl.store(x + tl.arange(0, 2), 7)


@pytest.mark.parametrize("in_a_table", [False, True])
@pytest.mark.parametrize("read", READS)
def test_a_read_sees_the_kernel_before_it(interpreted, read, in_a_table):
    x = torch.zeros(2)
    argument = torch.tensor([x.data_ptr()]) if in_a_table else x
    with interpreter.Stream():
        fill[(1,)](argument, in_a_table)
        seen = READS[read](x)
    assert "7" in str(seen)


def test_a_read_waits_for_no_other_stream(interpreted):
    x = torch.zeros(2)
    with interpreter.Stream():
        fill[(1,)](x)
    with interpreter.Stream():
        assert x.tolist() == [0, 0]
    interpreter.synchronize()


def read_between_two_streams(world, read, of):
    x = world.zeros(2) if of == "symmetric" else torch.zeros(2)
    fill[(1,)](x)
    READS[read](torch.zeros(2) if of == "the host's own" else x)
    with world.stream():
        fill[(1,)](x)
    world.barrier()


def test_the_checker_counts_a_read_as_a_wait_if_a_gpu_would_hold_the_tensor(ranks):
    for read in "cpu", "to the cpu", "tolist", "item", "str", "format":
        for of in "symmetric", "ordinary":
            ranks(1, check=True).run(read_between_two_streams, read, of)
    for read, of in ("tolist", "the host's own"), ("to a device", "symmetric"):
        with pytest.raises(tw.RaceError):
            ranks(1, check=True).run(read_between_two_streams, read, of)


@triton.jit
def fill_on_rank_1(x, peers):
    tl.store(tw.remote(x, 1, peers), 7)


def read_too_early(world):
    x = world.zeros(2)
    return x.tolist() if world.rank else fill_on_rank_1[(1,)](x, world.peers)


def test_a_read_races_with_a_peers_store(ranks):
    with pytest.raises(tw.RaceError, match=r"(?s)torch's tolist, reads.*x\.tolist\(\)"):
        ranks(2, check=True).run(read_too_early)


def compile_on_a_stream(world):
    double = torch.compile(lambda x: (2 * x).to(torch.float64), backend="aot_eager", fullgraph=True)
    with world.stream():
        return double(torch.ones(2)).tolist()


def test_compiled_code_runs_under_the_hooks(ranks):
    assert ranks(1, check=True).run(compile_on_a_stream) == [[2, 2]]
