import pytest
import torch

import tilewire as tw
from tests.support import assert_same_bits
from tilewire.ops import fp8

GROUPS = [None, 128, (128, 128), "tensor"]
E4M3, E5M2 = fp8.OCP_TYPES


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def awkward():
    """A row of zeros, a group of zeros, a tiny row, an outlier channel, an infinity and a NaN."""
    x = normal(2, 130, 300)
    x[0, 1], x[0, 2, 128:256], x[0, 3] = 0, 0, x[0, 3] * 1e-30
    x[1, :, 7] *= 100
    x[1, 4, 5], x[1, 5, 200] = -torch.inf, torch.nan
    return x


@pytest.mark.parametrize(
    ("group", "shape"), [*zip(GROUPS, [(2, 130, 1), (2, 130, 3), (2, 2, 3), ()], strict=True)]
)
@pytest.mark.parametrize(("dtype", "mantissa"), [(E4M3, 3), (E5M2, 2), (torch.float8_e4m3fnuz, 3)], ids=str)
def test_each_value_is_rounded_once_and_nothing_else_is_lost(group, shape, dtype, mantissa):
    x = awkward()
    q, scale = tw.quantize(x, group=group, dtype=dtype)
    assert (q.shape, q.dtype, scale.shape, scale.dtype) == (x.shape, dtype, shape, torch.float32)
    assert scale.isfinite().all() and (scale > 0).all()
    assert q.float().nan_to_num().abs().max() == torch.finfo(dtype).max
    restored, finite = fp8.dequantize(q, scale, group), x.isfinite()
    assert torch.equal(restored.isnan(), ~finite) and (restored[x == 0] == 0).all()
    least_step = fp8.dequantize(torch.ones_like(x), scale, group) * torch.finfo(dtype).tiny
    allowed = torch.maximum(x.float().abs(), least_step) * 2.0 ** -(mantissa + 1) * 1.001
    assert ((restored - x).abs() <= allowed)[finite].all()


def by_kernel(world):
    for x in (
        awkward()[:, : 130 if world.mode != "cpu" else 6],
        normal(130, 8).float(),
        normal(1, 4100).half(),
    ):
        for group, dtype in zip(GROUPS * 2, [E4M3] * 4 + [E5M2] * 4, strict=True):
            (q, scale), (wanted, its_scale) = (
                fp8.by_kernel(x.contiguous().to(world.device), group, dtype),
                fp8.by_torch(x, group, dtype),
            )
            assert_same_bits(scale.reshape(-1), its_scale.reshape(-1), group)
            assert scale.shape == its_scale.shape
            torch.testing.assert_close(q.float().cpu(), wanted.float(), rtol=0, atol=0, equal_nan=True)


def test_the_kernel_gives_what_torch_does(ranks):
    ranks(1).run(by_kernel)


def test_fp8_tensors_go_to_the_ranks_and_come_back(ranks):
    q, _ = tw.quantize(normal(4, 8))
    (back,) = ranks(1).run(lambda world, q: q.to(world.device), q.T)
    assert_same_bits(back, q.T)


@pytest.mark.parametrize("group", GROUPS)
def test_layouts_and_empty_tensors(group):
    weight = normal(200, 140)
    for got, wanted in zip(
        tw.quantize(weight.T, group=group), tw.quantize(weight.T.contiguous(), group=group), strict=True
    ):
        assert torch.equal(got.float(), wanted.float())
    assert tw.quantize(weight.T, group=group)[0].T.is_contiguous() == (group in [(128, 128), "tensor"])
    for shape in [(0, 8), (8, 0)]:
        q, scale = tw.quantize(torch.empty(shape, requires_grad=True), group=group)
        assert q.shape == shape and scale.isfinite().all() and not q.requires_grad


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (torch.ones(4, dtype=torch.int8), {}, TypeError, "fp16, bf16 or fp32; got torch.int8"),
        (torch.ones(4), {"dtype": torch.int8}, TypeError, "dtype is torch.int8; use torch.float8_e4m3fn"),
        (torch.ones(4), {"group": 32}, ValueError, r"None, 128, \(128, 128\) or 'tensor'; got 32"),
        (torch.ones(4), {"group": (128, 128)}, ValueError, "needs 2 or more dimensions"),
    ],
)
def test_bad_arguments(x, options, error, message):
    with pytest.raises(error, match=message):
        tw.quantize(x, **options)
