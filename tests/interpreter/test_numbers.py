"""Arithmetic, casts and atomics, against torch."""

import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw

pytestmark = pytest.mark.cpu

N = tl.constexpr(256)
NARROW = [torch.bfloat16, torch.float16]


def random(dtype, *shape, seed=0):
    values = torch.randn(shape or (N.value,), generator=torch.Generator().manual_seed(seed))
    return (values if dtype.is_floating_point else values * 40).to(dtype)


@triton.jit
def arithmetic(out, a, b):
    i = tl.arange(0, N)
    x, y = tl.load(a + i), tl.load(b + i)
    results = x + y, x - y, x * y, -x, tl.abs(x), tl.where(x < y, x, y), x * 0.5, tl.maximum(x, y), x >= y
    for row in tl.static_range(len(results)):
        tl.store(out + row * N + i, results[row])


@pytest.mark.parametrize("dtype", [*NARROW, torch.float32])
def test_floats_round_as_torch_does(interpreted, dtype):
    x, y, out = random(dtype), random(dtype, seed=1), torch.empty(9, N.value)
    expected = x + y, x - y, x * y, -x, x.abs(), x.minimum(y), x * 0.5, x.maximum(y), x >= y
    for _ in range(2):  # the second time, operators remember their types
        arithmetic[(1,)](out.zero_(), x, y)
        assert out.equal(torch.stack([row.float() for row in expected]))


@triton.jit
def integers(out, a, b):
    i = tl.arange(0, N)
    x, y = tl.load(a + i), tl.load(b + i)
    results = (
        x + y,
        x * y,
        x // y,
        x % y,
        x & y,
        x | 5,
        x < y,
        x != 3,
        x - 100,
        x.to(tl.int8),
        (x > 0) & (y > 0),
    )
    for row in tl.static_range(len(results)):
        tl.store(out + N + row * N + i + (-N), results[row])


@pytest.mark.parametrize(
    "left, right", [(torch.int32, torch.int32), (torch.int8, torch.int64), (torch.int16, torch.int8)]
)
def test_integers_promote_wrap_and_round_towards_zero(interpreted, left, right):
    x, y, out = random(left), random(right, seed=1) | 1, torch.empty(11, N.value, dtype=torch.int64)
    quotient = x.div(y, rounding_mode="trunc")
    expected = (
        x + y,
        x * y,
        quotient,
        x.fmod(y),
        x & y,
        x | 5,
        x < y,
        x != 3,
        x - 100,
        x.char(),
        (x > 0) & (y > 0),
    )
    for _ in range(2):
        integers[(1,)](out.zero_(), x, y)
        assert out.equal(torch.stack([row.long() for row in expected]))


@triton.jit
def cast(out, a, ROUNDING: tl.constexpr = None):
    i = tl.arange(0, N)
    tl.store(out + i, tl.load(a + i).to(out.dtype.element_ty, fp_downcast_rounding=ROUNDING))


@pytest.mark.parametrize("dtype", [*NARROW, torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_round_to_nearest_even_or_towards_zero(interpreted, dtype):
    x = random(torch.float32) * 2.0 ** torch.linspace(-20, 6, N.value)
    x[:3] = torch.tensor([1 + torch.finfo(dtype).eps / 2, 1 + torch.finfo(dtype).eps * 1.5, float("nan")])
    narrow, wide = torch.empty(N.value, dtype=dtype), torch.empty(N.value)
    cast[(1,)](narrow, x)
    cast[(1,)](wide, narrow)
    torch.testing.assert_close(wide, x.to(dtype).float(), rtol=0, atol=0, equal_nan=True)

    cast[(1,)](narrow, x, "rtz")
    bits = narrow.view(torch.uint8 if dtype.itemsize == 1 else torch.int16)
    below, above = narrow.float()[3:].abs(), (bits + 1).view(dtype).float()[3:].abs()
    assert ((below <= x[3:].abs()) & (x[3:].abs() < above)).all()


@pytest.mark.parametrize("dtype", [*NARROW, torch.float8_e4m3fn])
def test_dot_and_reductions_of_narrow_floats(interpreted, dtype):
    @triton.jit
    def fold(out, a):
        i = tl.arange(0, 32)
        x = tl.load(a + i[:, None] * 32 + i)
        tl.store(out + i[:, None] * 32 + i, tl.dot(x, x.T))
        if x.dtype.primitive_bitwidth == 16:
            tl.store(out + 32 * 32 + i, x.sum(1))
            tl.store(out + 33 * 32 + i, tl.max(x, 0))

    x, out = (random(torch.int32, 32, 32) // 16).float(), torch.zeros(34, 32)
    fold[(1,)](out, x.to(dtype))
    assert out[:32].equal(x @ x.T)
    assert dtype.itemsize == 1 or out[32:].equal(torch.stack([x.sum(1), x.amax(0)]))


ATOMICS = {
    "add": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "xchg": lambda old, new: new,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
}


@pytest.mark.parametrize(
    "op, dtype",
    [(op, dtype) for op in ATOMICS for dtype in (torch.int32, torch.int64)]
    + [(op, dtype) for op in list(ATOMICS)[:4] for dtype in (torch.float32, torch.float64)]
    + [("add", dtype) for dtype in NARROW],
)
def test_atomics_return_the_old_value_and_respect_masks(interpreted, op, dtype):
    @triton.jit
    def update(target, values, old, NAME: tl.constexpr):
        i = tl.arange(0, N)
        tl.store(old + i, getattr(tl, NAME)(target + i, tl.load(values + i), mask=i < 200), mask=i < 200)

    before, values = random(dtype), random(dtype, seed=1)
    target, old = before.clone(), before.clone()
    update[(1,)](target, values, old[:200].zero_(), f"atomic_{op}")
    assert old.equal(before)
    assert target.equal(torch.cat([ATOMICS[op](before, values)[:200], before[200:]]))


@triton.jit
def add_ones(total, rounds, peers):
    i = tl.arange(0, 4096)
    for _ in range(rounds):
        tl.atomic_add(tw.remote(total, 0, peers) + i // 2, 1, scope="sys")


def all_add(world, dtype, rounds):
    total = world.zeros(2048, dtype=dtype)
    add_ones[(1,)](total, rounds, world.peers)
    world.barrier()
    return total.unique().tolist()


@pytest.mark.parametrize("dtype", [*NARROW, torch.float32, torch.int32])
def test_no_addition_is_lost_between_processes(ranks, dtype):
    assert ranks(2).run(all_add, dtype, 64)[0] == [256]
