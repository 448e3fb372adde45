"""`merge_attention`, against a softmax over all ranks' keys at once."""

import math

import pytest
import torch

import tilewire as tw
from tests.support import ALGORITHMS, assert_same_bits

KEYS = 3  # on each rank


def partials(world, shape, dtype, sink=None, lse_base=math.e):
    """This rank's `o` and `lse`, and those of the whole. Some ranks have no keys, and for row 0 none has."""
    generator, (*rows, width) = torch.Generator().manual_seed(0), shape
    logits = 30 + 3 * torch.randn(*rows, world.size, KEYS, generator=generator, dtype=torch.float64)
    values = torch.randn(*rows, world.size, KEYS, width, generator=generator, dtype=torch.float64)
    logits[torch.rand(*rows, world.size, generator=generator) < 0.3] = -math.inf
    logits.view(-1, world.size, KEYS)[0] = -math.inf

    own = logits[..., world.rank, :]
    o = (own.softmax(-1)[..., None] * values[..., world.rank, :, :]).sum(-2)
    logits, values = logits.flatten(-2), values.flatten(-3, -2)
    sinks = torch.tensor(-math.inf) if sink is None else sink
    logits = torch.cat([logits, sinks.double().expand(rows)[..., None]], -1)
    whole = (logits.softmax(-1).nan_to_num()[..., :-1, None] * values).sum(-2)
    lse, whole_lse = (x.logsumexp(-1).float() / math.log(lse_base) for x in (own, logits))
    return (o.to(world.device, dtype), lse.to(world.device)), (whole.to(dtype), whole_lse)


def check(world, shape, dtype=torch.float32, *, sink=None, own_sink=False, lse_base=math.e, **options):
    given, wanted = partials(world, shape, dtype, sink, lse_base)
    if (dim := options.get("scatter_dim")) is not None:
        wanted = tuple(x.chunk(world.size, dim % len(shape))[world.rank] for x in wanted)
    if sink is not None:
        sink = (sink.chunk(world.size)[world.rank] if own_sink else sink).to(world.device)
    got = tw.merge_attention(*given, world, sink=sink, lse_base=lse_base, return_lse=True, **options)
    tolerance = max(2 * torch.finfo(dtype).eps, 2e-5)
    torch.testing.assert_close(got[0].cpu(), wanted[0], rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(got[1].cpu(), wanted[1])
    return got[0]


def every_option(world, algorithm):
    heads, how = 2 * world.size, {"algorithm": algorithm}
    sink = 30 + torch.arange(heads, dtype=torch.bfloat16)
    check(world, (2, heads, 10), torch.float16, sink=sink, lse_base=2, **how)
    check(world, (3, heads, 8), sink=sink, scatter_dim=1, **how)
    check(world, (2, heads, 2, 8), sink=sink[:, None], own_sink=True, scatter_dim=-3, **how)
    check(world, (heads, 2, 3), sink=sink[:, None] + sink[:2] / 8, scatter_dim=0, **how)
    check(world, (8,), sink=sink[0], **how)
    return check(world, (7, 43, 72), torch.bfloat16, **how)


@pytest.mark.parametrize("size", [3, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 4))])
@pytest.mark.parametrize("algorithm", ALGORITHMS["merge_attention"])
def test_the_merge_is_attention_over_all_keys_and_the_same_on_every_rank(ranks, algorithm, size):
    first, *others = ranks(size).run(every_option, algorithm)
    for other in others:
        assert_same_bits(other, first)


def infinite_lse(world):
    o = torch.tensor([0.0, 0.0, math.nan] if world.rank else [3.0] * 3, device=world.device)
    lse = torch.tensor([math.inf, math.nan, math.inf] if world.rank else [-1e30] * 3, device=world.device)
    return tw.merge_attention(o[:, None].expand(3, 4), lse, world)


def test_plus_infinity_also_means_no_keys_and_nan_is_passed_on(ranks):
    for merged in ranks(2).run(infinite_lse):
        assert merged[0].tolist() == [3.0] * 4 and merged[1:].isnan().all()


def bad_calls(world):
    o, lse = torch.ones(3, 4, 5, dtype=torch.bfloat16, device=world.device), torch.ones(3, 4).to(world.device)
    for error, message, arguments in [
        (TypeError, "lse is torch.float16", {"lse": lse.half()}),
        (ValueError, r"got \(3, 4, 5\) and \(4, 3\)", {"lse": lse.T}),
        (ValueError, "scatter_dim=-1 is D", {"scatter_dim": -1}),
        (ValueError, "does not divide among 2 ranks", {"scatter_dim": 0}),
        (ValueError, "lse_base must be a number above 1", {"lse_base": 1}),
        (ValueError, r"sink \(3,\) does not broadcast", {"sink": lse[:, 0]}),
        (TypeError, "out must be a pair", {"out": o, "return_lse": True}),
        (ValueError, "takes an even D", {"algorithm": "low_latency"}),
    ]:
        with pytest.raises(error, match=message):
            tw.merge_attention(**{"o": o, "lse": lse, "world": world} | arguments)


def test_bad_arguments_are_named(ranks):
    ranks(2).run(bad_calls)
