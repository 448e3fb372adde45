"""Other ways to write a kernel that the compiler takes, and mistakes that it does not."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language import exp, static_range
from triton.language.extra import libdevice

pytestmark = pytest.mark.cpu

X = torch.tensor([-2.5, -1.0, 0.5, 2.0])


@triton.jit
def compute(out, x, HOW: tl.constexpr, PASSED: tl.constexpr = tl.sin):
    i = tl.arange(0, 4)
    y = tl.load(x + i)
    if HOW == "max":
        y = max(y, 0.0, -y - 2)
    elif HOW == "min":
        y = tl.load(x + min(i, min(2, 3)))
    elif HOW == "imported":
        for _ in static_range(2):
            y = exp(y)
    elif HOW == "passed":
        y = PASSED(y)
    elif HOW == "libdevice":
        y = libdevice.tanh(y) + tl.extra.cuda.libdevice.pow(2.0, y) + libdevice.round(y)
    elif HOW == "too large":
        y = (y * 1e10).to(tl.int32) // 2**30
    elif HOW == "a block as a condition":
        y = y if y > 0 else -y
    elif HOW == "missing":
        y = libdevice.j0(y)
    tl.store(out + i, y)


WANTED = {
    "max": torch.tensor([0.5, 0, 0.5, 2]),
    "min": X[[0, 1, 2, 2]],
    "imported": X.exp().exp(),
    "passed": X.sin(),
    "libdevice": X.tanh() + 2**X + torch.tensor([-3, -1, 1, 2]),
    "too large": torch.tensor([-2.0, -2, 1, 1]),
}


@pytest.mark.parametrize("how", WANTED)
def test_it_means_what_it_does_on_a_gpu(interpreted, how):
    for _ in range(2):  # the second time takes shortcuts
        compute[(1,)](out := torch.empty(4), X, how)
        torch.testing.assert_close(out, WANTED[how])


@pytest.mark.parametrize(
    ("how", "message"), [("a block as a condition", "must be a scalar"), ("missing", "no libdevice.j0")]
)
def test_what_cannot_run_is_named(interpreted, how, message):
    with pytest.raises(ValueError, match=message):
        compute[(1,)](torch.empty(4), X, how)


@triton.jit
def copy_by_blocks(out, x):
    source = tl.make_block_ptr(x, (3,), (1,), (0,), (2,), (0,))
    target = tl.make_block_ptr(out, (4,), (1,), (0,), (2,), (0,))
    for _ in range(2):
        tl.store(target, tl.load(source, boundary_check=(0,), padding_option="zero"))
        source, target = tl.advance(source, (2,)), target.advance((2,))


@pytest.mark.skipif("removed" in tl.make_block_ptr.__doc__, reason="Triton 3.9 has no block pointers")
@pytest.mark.filterwarnings("ignore:.*make_block_ptr")
def test_block_pointers_run(interpreted):
    copy_by_blocks[(1,)](out := torch.ones(4), X)
    assert out.tolist() == [*X[:3].tolist(), 0]


@triton.jit
def claim(x, limit, STATEMENT: tl.constexpr):
    y = tl.load(x + tl.arange(0, 4))
    if STATEMENT:
        assert y < limit, "too large"
    else:
        tl.device_assert(y < limit, "too large")


@pytest.mark.parametrize("statement", [False, True])
def test_assertions_on_blocks_are_checked_in_debug_launches(interpreted, statement):
    claim[(1,)](X, 3, statement, debug=True)
    claim[(1,)](X, 1, statement)
    with pytest.raises(AssertionError, match="too large"):
        claim[(1,)](X, 1, statement, debug=True)


@triton.jit
def show(x):
    y = tl.load(x + tl.arange(0, 4))
    tl.device_print("y", y)
    print(y)


def test_narrow_floats_print_as_numbers(interpreted, capsys):
    show[(1,)](X.bfloat16())
    assert capsys.readouterr().out.count(str(X.numpy())) == 2


@triton.jit
def swap(x):
    tl.store(x + 1, tl.atomic_cas(x, 10, 3))


def test_compare_and_swap_takes_numbers_for_their_values(interpreted):
    swap[(1,)](x := torch.tensor([10.0, 0]))
    assert x.tolist() == [3, 10]


@pytest.mark.slow
def test_tritons_own_switch_for_its_interpreter_does_no_harm():
    command = "bench gemm-all-reduce -r 2 -m 32 -n 32 -k 32 --mode cpu --algorithm two_shot --no-benchmark"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-m", "tilewire", *command.split()], env=environment, check=True)
