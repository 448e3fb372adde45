"""Plain launches: arguments, control flow and what activation leaves behind."""

import linecache
import subprocess
import sys
import warnings
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewire as tw
from tilewire import interpreter

pytestmark = pytest.mark.cpu


@triton.jit
def count_programs(out):
    place = tl.program_id(0) + tl.num_programs(0) * (tl.program_id(1) + tl.num_programs(1) * tl.program_id(2))
    tl.atomic_add(out + place, place + 1)


def test_importing_patches_nothing():
    script = """
import triton, triton.language as tl
state = lambda: [dict(vars(x)) for x in (tl.tensor, triton.JITFunction)] + [tl.load, tl.range]
before = state()
import tilewire.interpreter
assert all(old == new for old, new in zip(before, state()))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_activation_is_counted_and_leaves_no_trace():
    owners = (tl, tl.core, tl.tensor, tl.block_type, JITFunction)
    before = [dict(vars(owner)) for owner in owners]
    interpreter.activate()
    interpreter.activate()
    interpreter.deactivate()
    out = torch.zeros(1, dtype=torch.int32)
    count_programs[(1,)](out)
    interpreter.deactivate()
    assert out.item() == 1
    for owner, old in zip(owners, before, strict=True):
        assert vars(owner).keys() - old.keys() <= {"__annotations__"}  # Python adds it when it is read
        assert all(vars(owner)[name] is value for name, value in old.items())
    with pytest.raises(RuntimeError, match="not active"):
        interpreter.deactivate()


def test_every_program_runs_once_and_gpu_options_are_ignored(interpreted):
    out = torch.zeros(24, dtype=torch.int32)
    count_programs[lambda args: (args["out"].numel() // 12, 3, 4)](
        out, num_warps=8, maxnreg=64, launch_pdl=True
    )
    count_programs[(0,)](out)
    assert out.tolist() == list(range(1, 25))


def test_bad_launches_are_refused(interpreted):
    out = torch.zeros(1, dtype=torch.int32)
    with pytest.raises(TypeError, match="num_wraps"):
        count_programs[(1,)](out, num_wraps=4)
    with pytest.raises(ValueError, match=r"\(1, 1, 1, 1\)"):
        count_programs[(1, 1, 1, 1)](out)
    with pytest.raises(ValueError, match="meta"):
        count_programs[(1,)](out.to("meta"))


class Scaled(NamedTuple):
    values: torch.Tensor
    scale: float


def test_tuples_closures_and_defaults(interpreted):
    LENGTH = tl.constexpr(4)

    @triton.jit
    def combine(out, pair, scaled, wide: tl.int64, offset=7):
        i = tl.arange(0, LENGTH)
        total = tl.load(pair[0] + i) + pair[1][0] + tl.load(scaled.values + i) * scaled.scale
        tl.store(out + i, total + offset + ((wide << 40) >> 40))

    x, out = torch.arange(4.0), torch.empty(4)
    combine[(1,)](out, (x, (10,)), Scaled(x, 0.5), 3)
    assert out.equal(1.5 * x + 20)


def test_control_flow_means_what_it_does_when_compiled(interpreted):
    @triton.jit
    def flow(out, n):
        i = tl.arange(0, 8)
        tl.store(out + i, (i > 1 and i < 4) or not i < 7)
        total, last = 0, 0
        for step in range(-n, n, 2):
            total += step // 2  # rounds towards zero
            last = step.to(tl.int32) % 2
        tl.store(out + 8, total.to(tl.int64))
        tl.store(out + 9, last)

    out = torch.zeros(10, dtype=torch.int32)
    flow[(1,)](out, 3)
    assert out.tolist() == [0, 0, 1, 1, 0, 0, 0, 1, -1, 1]


@triton.jit
def move_block(src, dst, batch, row, column):
    dst.store([row, column], src.load([batch, row, column]).reshape(dst.block_shape) + 1)


@pytest.mark.parametrize("row, column", [(0, 0), (8, 16), (-4, 8), (16, 0)])
def test_descriptors_stop_at_the_edges(interpreted, row, column):
    src, whole = torch.randn(2, 11, 24)[:, :, :20], torch.zeros(24, 32)
    descriptors = (
        TensorDescriptor.from_tensor(src, [1, 8, 8]),
        TensorDescriptor.from_tensor(whole[:13, :28], [8, 8]),
    )
    move_block[(1,)](*descriptors, 1, row, column)
    padded, expected = torch.zeros(24, 32), torch.zeros(24, 32)
    padded[:11, :20] = src[1]
    block = slice(max(row, 0), min(row + 8, 13)), slice(column, column + 8)
    expected[block] = padded[block] + 1
    assert whole.equal(expected)


def test_descriptors_made_in_a_kernel_can_add(interpreted):
    @triton.jit
    def add_ones(out):
        tl.make_tensor_descriptor(out, [5, 8], [8, 1], [8, 8]).atomic_add(
            [0, 0], tl.full((8, 8), 1, tl.float32)
        )

    out = torch.zeros(8, 8)
    add_ones[(3,)](out)
    assert out[:, 0].tolist() == [3] * 5 + [0] * 3


def test_autotune_runs_one_configuration_once(interpreted):
    @triton.autotune([triton.Config({"STEP": step}) for step in (2, 30)], key=[], cache_results=True)
    @triton.jit
    def add(out, STEP: tl.constexpr):
        tl.atomic_add(out, STEP)

    out = torch.zeros(1, dtype=torch.int32)
    add[(1,)](out)
    assert out.item() == 2


@triton.constexpr_function
def complain():
    raise tw.MismatchError("as raised")


def test_an_error_keeps_its_type_and_ends_the_waiting_programs(interpreted):
    @triton.jit
    def fail_last(flag):
        if tl.program_id(0) == 2:
            complain()
        while tl.load(flag, volatile=True) == 0:
            pass

    flag = torch.zeros(1, dtype=torch.int32)
    with pytest.raises(tw.MismatchError, match="as raised"):
        fail_last[(3,)](flag)
    count_programs[(1,)](flag)
    assert flag.item() == 1


def test_the_compiler_is_imported_before_anything_is_patched():
    """It notes `tl.static_assert` on import. Noting ours, it would later compile every assertion away."""
    program = "from tilewire.interpreter import activate; import sys; "
    program += "print('triton.compiler.code_generator' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"


@triton.jit
def assuming(out):
    tl.assume(tl.program_id(0) >= 0)
    tl.assume(tl.program_id(0) > 1)
    tl.store(out + tl.program_id(0), 1.0)


def assume_wrongly(world):
    out = world.zeros(3)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assuming[(3,)](out)
        assuming[(3,)](out)
    assert out.tolist() == [1, 1, 1]
    return [linecache.getline(warning.filename, warning.lineno).strip() for warning in caught]


def test_a_false_assumption_is_reported_once_for_all_ranks(ranks):
    assert sorted(ranks(2).run(assume_wrongly)) == [[], ["tl.assume(tl.program_id(0) > 1)"]]


FIRST = tl.constexpr(3)


@triton.jit
def count_from_a_constant(out):
    i = tl.arange(0, 4)
    tl.store(out + i[:, None], (FIRST * 2 + i)[:, None], mask=(FIRST > i)[:, None])  # noqa: SIM300


def count_on_a_rank(world):
    out = world.zeros(4)
    count_from_a_constant[(1,)](out)
    return out.tolist()


def test_a_constant_and_a_block_make_a_block(ranks):
    assert ranks(2).run(count_on_a_rank)[0] == [6, 7, 8, 0]
