"""Collectives that send fp8, and the norm that makes it."""

import contextlib

import pytest
import torch

import tilewire as tw
from tests.support import assert_same_bits, poisoned
from tilewire.ops import fp8
from tilewire.ops.collectives import all_reduce_rms_norm

E4M3, E5M2 = fp8.OCP_TYPES


def uneven(world, *shape, dtype=torch.bfloat16):
    """Every rank's input. Neighbouring groups differ in size, so that a wrong scale shows."""
    x = torch.randn(world.size, *shape, generator=torch.Generator().manual_seed(0))
    return (x * 4.0 ** (torch.arange(x.numel()) // 100 % 7 - 3).view(x.shape)).to(dtype)


def rounded(x, dtype):
    return fp8.dequantize(*fp8.by_torch(x.flatten(), fp8.GROUP, dtype), fp8.GROUP).view(x.shape)


def reduced(terms, owner, op, dtype):
    """The owner starts from its own term, which is not rounded."""
    total = terms[owner].float()
    for term in terms.roll(-owner, 0)[1:]:
        total = total + rounded(term, dtype)
    return total / len(terms) if op == "avg" else total


def all_reduced(xs, op, dtype):
    flat = torch.nn.functional.pad(xs.flatten(1), (0, -xs[0].numel() % (len(xs) * fp8.GROUP)))
    sums = [
        rounded(reduced(terms, owner, op, dtype), dtype) for owner, terms in enumerate(flat.chunk(len(xs), 1))
    ]
    return torch.cat(sums)[: xs[0].numel()].view(xs[0].shape).to(xs.dtype)


def check(world, shape, dim, op="sum", compress=E4M3, dtype=torch.bfloat16):
    xs = uneven(world, *shape, dtype=dtype)
    x, wanted = (
        xs[world.rank].to(world.device),
        reduced(xs.chunk(world.size, dim + 1)[world.rank], world.rank, op, compress),
    )
    out = poisoned(world, wanted.to(dtype))
    assert_same_bits(
        tw.reduce_scatter(x, world, dim=dim, op=op, compress=compress, out=out), wanted.to(dtype), shape
    )
    wanted = all_reduced(xs, op, compress)
    assert_same_bits(tw.all_reduce(x, world, op=op, compress=compress, out=x), wanted, shape)


def shapes(world):
    check(world, (5, 7 * world.size), 1, "avg", E5M2, torch.float32)
    check(world, (3, 40 * world.size, 8), 1)


@pytest.mark.parametrize(("size", "link"), [(2, "device"), (3, "host")])
def test_the_result_is_the_sum_of_the_rounded_terms_on_every_rank(ranks, size, link):
    ranks(size, link=link).run(shapes)


@pytest.mark.slow
def test_in_many_rounds(ranks):
    ranks(2, heap_size=1024, workspace_size=1 << 16).run(check, (70, 1000), 0)


def special_values(world):
    x = torch.zeros(4, 256, device=world.device)
    x[1], x[2, 3], x[3, 200] = 3e37, torch.inf if world.rank else 1, torch.nan
    x[2:, 4] = 1e-20
    x.requires_grad_()
    y = tw.all_reduce(x, world, compress=E4M3)
    y.backward(torch.full_like(x, 0.3))
    return y.detach().cpu(), x.grad.cpu()


def test_zeros_stay_and_what_is_not_finite_spoils_only_itself(ranks):
    for y, grad in ranks(2).run(special_values):
        assert y.isnan().nonzero().tolist() == [[2, 3], [3, 200]]
        assert (y[0] == 0).all() and (grad == 0.3).all()
        torch.testing.assert_close(y[1], torch.full((256,), 6e37))
        torch.testing.assert_close(y[3, 4], torch.tensor(2e-20), atol=0, rtol=1e-5)


def norm(world, hidden, group, algorithm="auto"):
    x, residual = (
        uneven(world, 5, hidden)[world.rank].to(world.device),
        uneven(world, 5, hidden)[0].to(world.device),
    )
    weight, how = (
        torch.linspace(-1, 1, hidden, device=world.device),
        {"weight_offset": 1.0, "algorithm": algorithm},
    )
    normed, added = tw.all_reduce_rms_norm(x, residual, weight, world, **how)
    wanted = torch.nn.functional.rms_norm(added.float(), (hidden,), 1 + weight, 1e-6)
    torch.testing.assert_close(normed, wanted.bfloat16())
    how |= {"quantize": E4M3, "group": group, "out": (None, residual), "async_op": bool(group)}
    result = tw.all_reduce_rms_norm(x, residual, weight, world, **how)
    pair, new_residual = result.wait() if group else result
    assert new_residual is residual
    for got, wanted in zip((*pair, residual), (*tw.quantize(normed, group=group), added), strict=True):
        assert_same_bits(got, wanted, (hidden, group))


@pytest.mark.parametrize("case", [(264, 128, "one_shot"), (40, 128, "two_shot"), (264, None, "two_shot")])
def test_the_norm_gives_what_quantize_would_make_of_its_result(ranks, case):
    ranks(2).run(norm, *case)


def norm_after_a_mismatch(world, folder):
    x, dtype = torch.ones(2, 128), torch.float8_e4m3fnuz  # in which all bits set is a number
    q, scale = tw.quantize(x, dtype=dtype)
    with pytest.raises(tw.MismatchError):
        tw.all_reduce_rms_norm(x, x, x[0], world, eps=world.rank, quantize=dtype, out=((q, scale), x.clone()))
        world.barrier()
    (folder / str(world.rank)).write_text(str(bool((q.float() * scale).isnan().all())))


@pytest.mark.cpu
def test_a_fault_poisons_the_scales(tmp_path):
    with contextlib.suppress(tw.MismatchError):
        tw.spawn(norm_after_a_mismatch, 2, args=(tmp_path,), mode="cpu")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["True"] * 2


def gemmas_gradients(world):
    inputs = [uneven(world, 3, 16, dtype=torch.float32)[0], torch.ones(3, 16), torch.linspace(-1, 1, 16)]
    ours, plain = (
        [t.to(device, copy=True).requires_grad_() for t in inputs] for device in (world.device, "cpu")
    )
    tw.all_reduce_rms_norm(*ours, world, weight_offset=1.0)[0].square().sum().backward()
    all_reduce_rms_norm.reference([plain[0], plain[0].detach()], plain[1], plain[2] + 1)[
        0
    ].square().sum().backward()
    torch.testing.assert_close([t.grad.cpu() for t in ours], [t.grad for t in plain])


def test_the_gradients_with_an_offset_weight(ranks):
    ranks(2).run(gemmas_gradients)


def refusals(world):
    x = torch.ones(2, 8, device=world.device)
    for kind, message, call in [
        (TypeError, "compress is torch.int8", lambda: tw.all_reduce(x, world, compress=torch.int8)),
        (TypeError, "with compress, x is torch.int32", lambda: tw.all_reduce(x.int(), world, compress=E4M3)),
        (ValueError, "with compress, op must", lambda: tw.reduce_scatter(x, world, op="max", compress=E4M3)),
        (ValueError, "needs quantize", lambda: tw.all_reduce_rms_norm(x, x, x[0], world, group=128)),
        (
            ValueError,
            "group must be",
            lambda: tw.all_reduce_rms_norm(x, x, x[0], world, quantize=E4M3, group=64),
        ),
        (
            TypeError,
            "out must be",
            lambda: tw.all_reduce_rms_norm(x, x, x[0], world, quantize=E4M3, out=(x, x)),
        ),
    ]:
        with pytest.raises(kind, match=message):
            call()


def test_bad_arguments_are_named(ranks):
    ranks(2).run(refusals)


def compiled(world):
    def step(x):
        summed = tw.reduce_scatter(tw.all_reduce(x, world, compress=E4M3), world, compress=E5M2)
        (q, scale), added = tw.all_reduce_rms_norm(summed, summed, x[0], world, quantize=E4M3)
        return q, scale, added

    x = uneven(world, 4, 64)[world.rank]
    for got, wanted in zip(torch.compile(step, fullgraph=True, backend="aot_eager")(x), step(x), strict=True):
        assert_same_bits(got, wanted)


@pytest.mark.slow
@pytest.mark.cpu
def test_they_compile_whole(ranks):
    ranks(2).run(compiled)
