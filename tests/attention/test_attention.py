"""`attention` and its gradients, against torch's over the whole sequence in fp64."""

import itertools
import weakref
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

import tilewire as tw
from tests.support import assert_equal
from tests.test_faults import provoke
from tilewire.ops.attention import local, ring
from tilewire.ops.attention.blocks import Call
from tilewire.ops.attention.relay import Relay
from tilewire.runtime import Launch, PlanBuilder

ALGORITHMS = ["ulysses", "all_gather", "ring"]
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def own_tokens(world, x, layout):
    chunks = x.chunk(2 * world.size, 2)
    rank = world.rank
    held = (chunks[rank], chunks[-1 - rank]) if layout == "zigzag" else chunks[2 * rank : 2 * rank + 2]
    return torch.cat(held, 2)


def check(
    world,
    algorithm,
    *,
    causal=False,
    layout="contiguous",
    scale=None,
    batch=1,
    heads=(6, 2),
    tokens=(6, 6),
    widths=(8, 8),
    dtype=torch.float32,
    attention=tw.attention,
):
    """Each pair is the queries' and then the keys', but `widths` is the keys' and the values'."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(batch, heads[i], world.size * tokens[i], widths[j], generator=generator)
        .to(dtype)
        .double()
        for i, j in [(0, 0), (1, 0), (1, 1), (0, 1)]
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    whole = scaled_dot_product_attention(*inputs, is_causal=causal, scale=scale, enable_gqa=True)
    wanted = [own_tokens(world, x, layout) for x in (whole, *torch.autograd.grad(whole, inputs, grad))]

    # As a model has them: a token's heads lie side by side.
    *inputs, grad = (
        own_tokens(world, x.detach(), layout)
        .transpose(1, 2)
        .contiguous()
        .transpose(1, 2)
        .to(world.device, dtype)
        for x in (q, k, v, grad)
    )
    inputs = [x.requires_grad_() for x in inputs]
    out = attention(*inputs, world, causal=causal, scale=scale, layout=layout, algorithm=algorithm)
    assert out.dtype == dtype
    for name, ours, theirs in zip(
        "oqkv", (out, *torch.autograd.grad(out, inputs, grad)), wanted, strict=True
    ):
        case, tolerance = (name, algorithm, causal, layout, heads, dtype), TOLERANCE[dtype]
        torch.testing.assert_close(
            ours.cpu().double(),
            theirs,
            rtol=tolerance,
            atol=tolerance,
            msg=lambda text, c=case: f"{c}: {text}",
        )


def masks_and_layouts(world, algorithm):
    heads = (2 * world.size, 2)
    check(world, algorithm, causal=True, heads=heads, batch=2, scale=0.7)
    check(world, algorithm, causal=True, layout="zigzag", heads=heads, dtype=torch.bfloat16)
    check(world, algorithm, layout="zigzag", heads=(world.size, 1), tokens=(2, 4), widths=(12, 5))


@pytest.mark.parametrize("size", [3, *(pytest.param(size, marks=pytest.mark.slow) for size in (1, 2, 4))])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_results_and_gradients_are_those_of_the_whole_sequence(ranks, algorithm, size):
    ranks(size).run(masks_and_layouts, algorithm)


def heads_that_do_not_divide(world):
    check(world, "auto", causal=True, layout="zigzag", heads=(3, 3), dtype=torch.float16)


def test_auto_serves_any_number_of_heads(ranks):
    ranks(2).run(heads_that_do_not_divide)


def through_a_small_workspace(world):
    """A group's keys are longer than half the workspace. The collective after it takes the workspace over."""
    check(world, "ring", causal=True, layout="zigzag", heads=(1, 1), tokens=(34, 34), widths=(256, 256))
    check(world, "ring", heads=(2, 2))
    assert tw.all_reduce(torch.ones(64, device=world.device), world, algorithm="one_shot")[0] == world.size


def test_the_ring_is_free_of_races_and_takes_keys_of_any_size(ranks, mode):
    ranks(3, check=mode == "cpu" and tw.Check(seed=1), workspace_size=1 << 16).run(through_a_small_workspace)


def bare_ring(world):
    """Without torch's operator, whose first call imports the compiler."""
    ring.forward(Call(world, False, 1.0, "contiguous"), *torch.ones(3, 1, 2, 4, 8))


def without_barriers(world):
    def copies_only(plan, *steps, call=PlanBuilder.call):
        call(plan, *(step for step in steps if not isinstance(step, Launch)))

    with mock.patch.object(PlanBuilder, "call", copies_only):
        bare_ring(world)


@pytest.mark.cpu
@pytest.mark.slow
def test_the_checker_sees_the_rings_copies(ranks):
    with pytest.raises(tw.RaceError):
        ranks(2, check=True).run(without_barriers)


def watch_the_ring(world):
    """The most messages that are alive at once, and the transfers that had nothing beside them."""
    messages, most, exposed, send, receive = [], 0, 0, Relay.send, Relay.receive

    def sending(*args, **kwargs):
        nonlocal most
        message = send(*args, **kwargs)
        messages.append(weakref.ref(message.tensor))
        most = max(most, sum(alive() is not None for alive in messages))
        return message

    def receiving(relay, message):
        nonlocal exposed
        exposed += message.missing
        return receive(relay, message)

    with mock.patch.multiple(Relay, send=sending, receive=receiving):
        bare_ring(world)
    return len(messages), most, exposed


@pytest.mark.cpu
@pytest.mark.slow
def test_the_rings_keys_arrive_during_attention_and_are_not_kept(ranks):
    (sent, most, exposed), (more_sent, *same) = (ranks(size).run(watch_the_ring)[0] for size in (4, 6))
    assert (sent, more_sent, exposed) == (12, 20, 0)
    assert same == [most, 0] and most < sent


def different_masks(world, algorithm):
    inputs = [torch.ones(1, 2, 4, 8, device=world.device, requires_grad=True) for _ in "qkv"]

    def both_passes(causal):
        out = tw.attention(*inputs, world, causal=causal, algorithm=algorithm)
        return out.detach(), *torch.autograd.grad(out, inputs, out.detach())

    for causal in (False, True):  # a first call is so slow that the watchdog would report the fault
        assert not any(x.isnan().any() for x in both_passes(causal))
    results, message = provoke(world, lambda: both_passes(causal=world.rank == 0))
    assert all(x.isnan().all() for x in results)
    assert "causal=False" in message and "causal=True" in message


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_ranks_that_differ_get_no_plausible_data(ranks, algorithm):
    ranks(2).run(different_masks, algorithm)


def split_and_join(world):
    ids = torch.arange(12, device=world.device).expand(2, 12)
    held = {}
    for layout in ("contiguous", "zigzag"):
        own = tw.split_sequence(ids, world, dim=-1, layout=layout)
        assert_equal(tw.join_sequence(own, world, dim=1, layout=layout), ids.cpu())
        held[layout] = own[1].tolist()
    x = torch.ones(12, device=world.device, requires_grad=True)
    how = {"dim": 0, "layout": "zigzag"}
    tw.join_sequence(tw.split_sequence(x, world, **how), world, **how).backward(ids[0].float())
    assert_equal(x.grad, ids[0].float().cpu())
    return held


def test_a_sequence_is_split_and_joined(ranks):
    assert ranks(3).run(split_and_join) == [
        {"contiguous": [0, 1, 2, 3], "zigzag": [0, 1, 10, 11]},
        {"contiguous": [4, 5, 6, 7], "zigzag": [2, 3, 8, 9]},
        {"contiguous": [8, 9, 10, 11], "zigzag": [4, 5, 6, 7]},
    ]


def bad_calls(world):
    x = torch.ones(1, 3, 5, 8, device=world.device)
    for error, message, arguments in [
        (TypeError, "k is torch.float16", {"k": x.half()}),
        (TypeError, "v must be a tensor", {"v": None}),
        (ValueError, r"must be \(batch, heads, tokens, D\)", {"q": x[0]}),
        (ValueError, "must divide those of q", {"k": x[:, :2], "v": x[:, :2]}),
        (ValueError, "as many keys as queries", {"q": x[:, :, :2], "causal": True}),
        (ValueError, "two equal chunks", {"causal": True, "layout": "zigzag"}),
        (ValueError, "layout must be one of", {"layout": "striped"}),
        (ValueError, "3 do not divide among 2 ranks", {"algorithm": "ulysses"}),
        (TypeError, "scale must be a number", {"scale": x}),
    ]:
        with pytest.raises(error, match=message):
            tw.attention(**{"q": x, "k": x, "v": x, "world": world} | arguments)
    with pytest.raises(ValueError, match="pad it to a multiple of 4"):
        tw.split_sequence(torch.ones(6), world, dim=0, layout="zigzag")


def test_bad_arguments_are_named(ranks):
    ranks(2).run(bad_calls)


def compiled(world):
    from torch._dynamo.testing import CompileCounterWithBackend  # it takes each rank seconds

    compiler = CompileCounterWithBackend("aot_eager")
    attention = torch.compile(tw.attention, fullgraph=True, dynamic=True, backend=compiler)
    for algorithm, tokens in itertools.product(ALGORITHMS, (10, 14)):
        check(world, algorithm, causal=True, layout="zigzag", tokens=(tokens, tokens), attention=attention)
    assert compiler.frame_count == len(ALGORITHMS)
    q = torch.randn(1, 2, 4, 8, requires_grad=True)
    checks = [
        torch.library.opcheck(torch.ops.tilewire.local_attention.default, (q, q, q, True, 0.5)),
        torch.library.opcheck(
            torch.ops.tilewire.attention.default, (q, q, q, True, 0.5, "zigzag", world._name, "ring")
        ),
    ]
    return {verdict for verdicts in checks for verdict in verdicts.values()}


@pytest.mark.cpu
@pytest.mark.slow
def test_it_compiles_whole_with_its_backward_pass(ranks):
    assert ranks(2).run(compiled) == [{"SUCCESS"}] * 2


def replayed(world, algorithm):
    q, k, v, grad = (torch.randn(1, 4, 256, 64, device=world.device, dtype=torch.bfloat16) for _ in range(4))

    def step():
        inputs = [x.detach().requires_grad_() for x in (q, k, v)]
        out = tw.attention(*inputs, world, causal=True, layout="zigzag", algorithm=algorithm)
        return out.detach(), *torch.autograd.grad(out, inputs, grad)

    step()
    graph = world.capture(step)
    for _ in range(2):
        k.normal_()
        graph.replay()
        torch.testing.assert_close(graph.result, step(), rtol=2e-2, atol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "algorithm"), [*((2, name) for name in ALGORITHMS), (8, "ring")])
def test_a_graph_replays_both_passes(ranks, size, algorithm):
    ranks(size).run(replayed, algorithm)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["CUDNN", "FLASH", "EFFICIENT"])
def test_each_of_torchs_kernels_gives_the_gradients_of_a_part_of_the_keys(backend):
    q, k, v, grad = (torch.randn(2, h, 200, 64, device="cuda", dtype=torch.float16) for h in (4, 2, 2, 4))
    inputs = [x.double().requires_grad_() for x in (q, k, v)]
    out = scaled_dot_product_attention(*inputs, scale=0.2, enable_gqa=True)
    wanted = torch.autograd.grad(out, inputs, grad.double())
    with torch.nn.attention.sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
        whole = local.attend(q, k, v, False, 0.2)
        parts = [
            local.gradients(grad, q, k[:, :, keys], v[:, :, keys], whole, False, 0.2)
            for keys in (slice(72), slice(72, None))
        ]
    grad_q, grad_k, grad_v = zip(*parts, strict=True)
    got = whole.out, sum(grad_q), torch.cat(grad_k, 2), torch.cat(grad_v, 2)
    torch.testing.assert_close(got, (out, *wanted), rtol=1e-2, atol=1e-2, check_dtype=False)
