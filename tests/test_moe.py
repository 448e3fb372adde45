"""Expert parallelism, against plain torch on all ranks' tokens."""

import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import tilewire as tw
from tests.support import assert_same_bits
from tests.test_collectives import WORLDS
from tilewire.ops import fp8
from tilewire.ops.experts import combine, dispatch, route
from tilewire.ops.experts.grouped_gemm import ACTIVATIONS

ROUTINGS = ["even", "one expert", "one rank sends", "skipped slots", "nobody sends"]


def batch(world, routing, tokens=9, top_k=3, own_experts=3, hidden=24, dtype=torch.bfloat16, seed=0):
    """Every rank's x, ids and weights. The count of tokens differs by rank."""
    generator, experts = torch.Generator().manual_seed(seed), own_experts * world.size
    counts = [max(0, tokens - 2 * rank) for rank in range(world.size)]
    counts = {"one rank sends": [0] * (world.size - 1) + [tokens], "nobody sends": [0] * world.size}.get(
        routing, counts
    )
    lowest, highest = {"one expert": (experts - 1, experts), "skipped slots": (-1, 2)}.get(
        routing, (0, experts)
    )
    x = [torch.randn(count, hidden, generator=generator).to(dtype) for count in counts]
    ids = [torch.randint(lowest, highest, (count, top_k), generator=generator) for count in counts]
    weights = [torch.rand(own.shape, generator=generator).masked_fill(own < 0, torch.nan) for own in ids]
    return x, ids, weights


def own(world, *everyones):
    return [tensors[world.rank].to(world.device) for tensors in everyones]


def there_and_back(world, routing, align=1, max_tokens=None, algorithm="one_shot", **shape):
    x, ids, weights = batch(world, routing, **shape)
    experts, capacity = shape.get("own_experts", 3) * world.size, max(1, *map(len, x))
    routes = [route.reference(ids, rank, experts, capacity, align)[1:] for rank in range(world.size)]
    places, offsets, counts = routes[world.rank]
    own_x, own_ids, own_weights = own(world, x, ids, weights)

    how = {"align": align, "max_tokens": max_tokens, "algorithm": algorithm}
    rows, routed = tw.dispatch(own_x, own_ids, world, experts=experts, **how)
    assert_same_bits(routed.offsets, offsets)
    assert_same_bits(routed.counts, counts)
    assert len(rows) == offsets[-1] or (max_tokens and len(rows) > offsets[-1])
    assert_same_bits(rows, dispatch.reference(x, places, len(rows)), routing)

    results = [
        dispatch.reference(x, theirs, int(ends[-1])) * (rank + 2)
        for rank, (theirs, ends, _) in enumerate(routes)
    ]
    wanted = combine.reference(results, [theirs for theirs, _, _ in routes], weights[world.rank], world.rank)
    got = tw.combine(rows * (world.rank + 2), own_weights, routed, world, algorithm=algorithm)
    assert_same_bits(got, wanted, routing)


def every_routing(world):
    for routing in ROUTINGS:
        there_and_back(world, routing)
    for algorithm, routing in [("one_shot", "even"), ("low_latency", "skipped slots")]:
        there_and_back(world, routing, 4, 12, algorithm, hidden=7, dtype=torch.float32)


@pytest.mark.parametrize(("size", "link"), WORLDS)
def test_no_token_is_dropped_and_rows_have_a_fixed_order(ranks, size, link):
    ranks(size, link=link).run(every_routing)


def in_many_rounds(world):
    there_and_back(world, "one expert", tokens=70, hidden=520, top_k=2, dtype=torch.float32)


def test_the_smallest_workspace_serves_the_most_skewed_routing(ranks):
    ranks(2, heap_size=1024, workspace_size=1 << 16).run(in_many_rounds)


def random_shapes(world, seed):
    choices = random.Random(seed)
    for turn in range(6):
        sizes = {
            name: choices.choice(lengths)
            for name, lengths in [("tokens", [1, 5, 33]), ("hidden", [1, 40, 300])]
        }
        sizes |= {"top_k": choices.choice([1, 5]), "own_experts": choices.choice([2, 7])}
        how = {"align": choices.choice([1, 3, 16]), "max_tokens": choices.choice([None, 33, 40])}
        how["algorithm"] = choices.choice(["one_shot", "low_latency"] if sizes["hidden"] > 1 else ["auto"])
        there_and_back(world, choices.choice(ROUTINGS), seed=turn, **how, **sizes)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_shapes(ranks, seed):
    ranks(3).run(random_shapes, seed)


def unsharded(x, ids, weights, gate_up, down, activation):
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[ids]).chunk(2, -1)
    results = torch.einsum("tki,tkhi->tkh", ACTIVATIONS[activation](gate) * up, down[ids])
    return (results * torch.where(ids >= 0, weights, 0)[..., None]).sum(1)


def layer_inputs(world, routing, dtype, hidden=24, width=40, **shape):
    """Every rank's tokens, and all experts."""
    x, ids, weights = batch(world, routing, dtype=dtype, hidden=hidden, **shape)
    generator, experts = torch.Generator().manual_seed(1), 3 * world.size
    gate_up, down = (
        (torch.randn(experts, *size, generator=generator) / size[1] ** 0.5).to(dtype)
        for size in [(2 * width, hidden), (hidden, width)]
    )
    return x, ids, weights, gate_up.chunk(world.size), down.chunk(world.size)


def assert_near(got, wanted, case):
    tolerance = 1e-4 if got.dtype == torch.float32 and case[-1] == torch.float32 else 3e-2
    scale = wanted.abs().max().item() if wanted.numel() else 0
    torch.testing.assert_close(
        got.cpu().double(), wanted, rtol=0, atol=tolerance * scale, msg=lambda text: f"{case}: {text}"
    )


def layer(
    world, routing, algorithm, activation="silu", dtype=torch.float32, max_tokens=None, call=tw.moe, **shape
):
    everyones = layer_inputs(world, routing, dtype, **shape)
    ours = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in own(world, *everyones)]
    wide = [
        [t.double().requires_grad_() if t.is_floating_point() else t for t in tensors]
        for tensors in everyones
    ]
    whole = unsharded(*map(torch.cat, wide), activation)
    whole.square().sum().backward()
    wanted, case = (
        whole.detach().split([len(x) for x in everyones[0]])[world.rank],
        (routing, algorithm, dtype),
    )

    how = {"activation": activation, "algorithm": algorithm, "max_tokens": max_tokens}
    with torch.no_grad():
        assert_near(call(*ours, world, **how), wanted, case)
    call(*ours, world, **how).square().sum().backward()
    for tensor, tensors in zip(ours, wide, strict=True):
        if tensor.requires_grad:
            assert_near(tensor.grad, tensors[world.rank].grad, case)


@pytest.mark.parametrize(
    "algorithm", ["overlapped", "unfused", pytest.param("sequential", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_the_layer_gives_the_unsharded_result_and_gradients(ranks, routing, algorithm):
    ranks(2).run(layer, routing, algorithm)


def second_derivatives(world, algorithm):
    def of_gradients_norm(y, *inputs):
        grads = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)

    x, ids, *others = layer_inputs(world, "even", torch.float32)
    wide = [torch.cat(parts).double().requires_grad_() for parts in (x, *others)]
    wanted = of_gradients_norm(unsharded(wide[0], torch.cat(ids), *wide[1:], "silu"), *wide)
    ours = [tensor.clone().requires_grad_() for tensor in own(world, x, *others)]
    y = tw.moe(ours[0], *own(world, ids), *ours[1:], world, algorithm=algorithm)
    for got, whole, parts in zip(of_gradients_norm(y, *ours), wanted, (x, *others), strict=True):
        assert_near(got, whole.split([*map(len, parts)])[world.rank], (algorithm, torch.float32))


def test_second_derivatives(ranks):
    ranks(2).run(second_derivatives, "sequential")


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(ranks, activation):
    ranks(2).run(layer, "even", "sequential", activation, torch.float32, 16)


def in_fp8(world, algorithm, hidden, **how):
    """Each block and each group of a token has its own size, so that a wrong scale shows."""

    def uneven(tensor):
        sizes = 2.0 ** (torch.arange(tensor[..., ::128].numel()) % 5).view(tensor[..., ::128].shape) / 8
        return tensor * sizes.repeat_interleave(128, -1)[..., : tensor.shape[-1]].to(tensor.dtype)

    def rounded(tensor, group=128):
        return fp8.dequantize(*tw.quantize(tensor, group=group), group)

    x, ids, weights, *experts = layer_inputs(world, "even", torch.float32, hidden, 128, tokens=5, top_k=2)
    x, ids, weights = (each[0 if how else world.rank] for each in (x, ids, weights))
    x, experts = uneven(x), [uneven(torch.cat(parts).mT.contiguous()).mT.contiguous() for parts in experts]
    gate_up, down = (rounded(weight, fp8.BLOCK) for weight in experts)
    gate, up = torch.einsum("th,tkih->tki", rounded(x), gate_up[ids]).chunk(2, -1)
    wanted = torch.einsum("tki,tkhi,tk->th", rounded(ACTIVATIONS["silu"](gate) * up), down[ids], weights)

    ours = [weight.chunk(world.size)[world.rank].to(world.device) for weight in experts]
    (gate_up, gate_up_scale), (down, down_scale) = (tw.quantize(weight, group=fp8.BLOCK) for weight in ours)
    inputs = [tensor.to(world.device) for tensor in (x, ids, weights)]
    how |= {"gate_up_scale": gate_up_scale, "down_scale": down_scale, "algorithm": algorithm}
    assert_near(
        tw.moe(*inputs, gate_up, down, world, **how), wanted.double(), (algorithm, torch.float8_e4m3fn)
    )
    with pytest.raises(ValueError, match=r"down_scale must be \(3, \d, 1\)"):
        tw.moe(*inputs, gate_up, down, world, gate_up_scale=gate_up_scale)


def test_experts_in_fp8(ranks):
    ranks(2).run(in_fp8, "sequential", 144)


def more_in_fp8(world):
    in_fp8(world, "overlapped", 1024)
    in_fp8(world, "auto", 256, replicated=True)


@pytest.mark.slow
def test_experts_in_fp8_overlapped_and_on_one_batch(ranks):
    ranks(2).run(more_in_fp8)


def by_hand(world):
    def from_its_parts(x, ids, weights, gate_up, down, world, **how):
        rows, routed = tw.dispatch(x, ids, world, experts=3 * world.size, align=4)
        gate, up = torch._grouped_mm(rows, gate_up.mT, routed.offsets).chunk(2, -1)
        results = torch._grouped_mm(ACTIVATIONS["silu"](gate) * up, down.mT, routed.offsets)
        return tw.combine(results, weights, routed, world)

    layer(world, "skipped slots", "auto", call=from_its_parts)


def clamped(product):
    """gpt-oss's gate: the two projections' columns alternate."""
    gate, up = product[..., ::2].clamp(max=1), product[..., 1::2].clamp(-1, 1)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def biased(world, algorithm, activation, replicated, routing="even", dtype=torch.float32, **shape):
    """The weights are stored transposed, as gpt-oss's are."""
    x, ids, weights, *experts = map(torch.cat, layer_inputs(world, routing, dtype, **shape))
    generator, counts = torch.Generator().manual_seed(2), [len(own) for own in batch(world, routing)[0]]
    experts += [torch.randn(weight.shape[:2], generator=generator).to(dtype) for weight in experts]
    wide = [tensor.double().requires_grad_() for tensor in (x, weights, *experts)]
    first = torch.einsum("th,tkih->tki", wide[0], wide[2][ids]) + wide[4][ids]
    gate, up = first.chunk(2, -1)
    gated = activation(first) if callable(activation) else ACTIVATIONS[activation](gate) * up
    results = torch.einsum("tki,tkhi->tkh", gated, wide[3][ids]) + wide[5][ids]
    whole = (results * torch.where(ids >= 0, wide[1], 0)[..., None]).sum(1)
    whole.square().sum().backward()

    def our_tokens(tensor):
        return tensor if replicated else tensor.split(counts)[world.rank]

    def our_parts(x, weights, *experts):
        return [our_tokens(x), our_tokens(weights), *(each.chunk(world.size)[world.rank] for each in experts)]

    ours = [tensor.to(world.device, copy=True) for tensor in our_parts(x, weights, *experts)]
    ours[2:4] = [weight.mT.contiguous().mT for weight in ours[2:4]]
    x, weights, gate_up, down, gate_up_bias, down_bias = (tensor.requires_grad_() for tensor in ours)
    how = {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "activation": activation}
    how |= {"replicated": replicated, "algorithm": algorithm}
    y = tw.moe(x, our_tokens(ids).to(world.device), weights, gate_up, down, world, **how)
    y.square().sum().backward()
    wanted = [our_tokens(whole.detach()), *our_parts(*(tensor.grad for tensor in wide))]
    for index, got in enumerate([y.detach(), *(tensor.grad for tensor in ours)]):
        assert_near(got, wanted[index], (index, algorithm, activation, routing, dtype))


def with_biases(world, algorithm, replicated):
    biased(world, algorithm, "silu", replicated, "skipped slots", hidden=7, width=5)
    biased(world, algorithm, clamped, replicated)


@pytest.mark.parametrize("replicated", [False, True])
@pytest.mark.parametrize("algorithm", ["sequential", "unfused"])
def test_biases_and_any_gate_on_each_ranks_own_batch_or_on_one_for_all(ranks, algorithm, replicated):
    ranks(2).run(with_biases, algorithm, replicated)


def replicated_batches(world, algorithm):
    for routing in ROUTINGS:
        biased(world, algorithm, clamped, True, routing, hidden=7, width=5)
    biased(world, algorithm, "silu", True, dtype=torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sequential", "unfused"])
def test_one_batch_for_all_ranks_with_every_routing(ranks, algorithm):
    ranks(3).run(replicated_batches, algorithm)


def in_panels(world):
    """With tiles of 16 columns, the second GEMM makes three panels."""
    everyones = layer_inputs(world, "even", torch.bfloat16, hidden=96, width=16)
    inputs, config = own(world, *everyones), tw.Config(block_n=16)
    how = {"config": config, "down_bias": inputs[4][..., 0]}
    wanted = tw.moe(*inputs, world, algorithm="sequential", **how)
    assert_same_bits(tw.moe(*inputs, world, algorithm="overlapped", **how), wanted)


def test_overlap_changes_no_bit(ranks):
    ranks(2).run(in_panels)


def more_than_the_workspace(world):
    layer(world, "even", "overlapped", tokens=40, hidden=520, width=8, top_k=1)


@pytest.mark.slow
def test_overlap_takes_a_batch_that_the_workspace_cannot_hold(ranks):
    ranks(2, heap_size=1024, workspace_size=1 << 16).run(more_than_the_workspace)


def scaled(world):
    x, ids, _ = own(world, *batch(world, "even"))
    x, scale = x.to(torch.float8_e4m3fn), x[:, :2].float()
    how = {"experts": 3 * world.size, "align": 4}
    rows, routed = tw.dispatch(x, ids, world, scale=scale, **how)
    assert rows.dtype == x.dtype
    assert_same_bits(rows.float(), tw.dispatch(x.float(), ids, world, **how)[0])
    assert_same_bits(routed.scale, tw.dispatch(scale, ids, world, **how)[0])


def test_scales_travel_with_their_rows(ranks):
    ranks(2).run(scaled)


def odd_sizes(world):
    layer(world, "even", "sequential", hidden=7, width=5)


def test_any_hidden_size_and_width(ranks):
    ranks(2).run(odd_sizes)


def with_odd_strides(x, ids, weights, gate_up, down, world, **how):
    x, ids, weights, gate_up = (torch.stack([t, t], -1)[..., 1] for t in (x, ids, weights, gate_up))
    return tw.moe(x, ids, weights, gate_up, torch.nn.functional.pad(down, (1, 0))[..., 1:], world, **how)


@pytest.mark.parametrize("algorithm", ["sequential", "unfused"])
def test_any_strides(ranks, algorithm):
    ranks(2).run(layer, "even", algorithm, "silu", torch.float32, None, with_odd_strides)


def in_bf16(world, algorithm, tokens):
    shape = {"tokens": tokens, "hidden": 136, "width": 72}
    layer(world, "even", algorithm, dtype=torch.bfloat16, max_tokens=tokens, **shape)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 20, 130])
@pytest.mark.parametrize("algorithm", ["sequential", "overlapped"])
def test_every_tile(ranks, algorithm, tokens):
    ranks(2).run(in_bf16, algorithm, tokens)


@pytest.mark.slow
def test_auto_trains_in_bf16_with_experts_that_get_no_row(ranks):
    ranks(2).run(in_bf16, "auto", 1)


def compiled(world, algorithm, dtype, max_tokens, dynamic):
    torch.compiler.reset()
    call = torch.compile(tw.moe, fullgraph=max_tokens is not None, dynamic=dynamic, backend="aot_eager")
    layer(world, "even", algorithm, dtype=dtype, max_tokens=max_tokens, call=call)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("algorithm", "dtype", "max_tokens", "dynamic"),
    [
        ("sequential", torch.bfloat16, 9, False),
        ("sequential", torch.float32, 9, True),
        ("unfused", torch.float32, None, False),
    ],
)
def test_the_layer_compiles_and_with_max_tokens_whole(ranks, algorithm, dtype, max_tokens, dynamic):
    ranks(2).run(compiled, algorithm, dtype, max_tokens, dynamic)


def replayed(world):
    x, ids, weights, *experts = own(world, *layer_inputs(world, "even", torch.bfloat16))

    def step():
        return tw.moe(x, ids, weights, *experts, world, max_tokens=9)

    step()
    graph = world.capture(step)
    for routing in ("one expert", "skipped slots", "even"):
        ids.copy_(batch(world, routing, seed=1)[1][world.rank])
        graph.replay()
        assert_same_bits(graph.result, step(), routing)


@pytest.mark.gpu
def test_a_graph_replays_with_new_routing(ranks):
    ranks(2).run(replayed)


def first_token(world, tokens):
    x, ids, weights, gate_up, down = (
        torch.cat(parts) for parts in layer_inputs(SimpleNamespace(size=2), "even", torch.bfloat16)
    )
    experts = [whole.chunk(world.size)[world.rank] for whole in (gate_up, down)]
    inputs = [tensor.to(world.device) for tensor in (x[:tokens], ids[:tokens], weights[:tokens], *experts)]
    return tw.moe(*inputs, world, config=tw.Config(batch_invariant=True))[0]


def test_a_token_has_the_same_bits_on_any_number_of_ranks_and_in_any_batch(ranks):
    first, *rest = (ranks(size).run(first_token, tokens)[0] for size, tokens in [(1, 1), (2, 16), (3, 5)])
    for result in rest:
        assert_same_bits(result, first)


def with_a_fault(world, folder, expert, tokens, max_tokens):
    ids = torch.zeros(tokens if world.rank else 1, 2, dtype=torch.int64, device=world.device)
    ids[-1, -1] = expert * world.rank
    try:
        tw.dispatch(
            torch.ones(len(ids), 8, device=world.device), ids, world, experts=4, max_tokens=max_tokens
        )
        world.barrier()
    except tw.TilewireError as error:
        (folder / str(world.rank)).write_text(str(error))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((4, 1, None), "rank 1 routed a token to expert 4; ids must be from 0 to 3"),
        ((-(2**32), 2, 4), "rank 1 routed a token to expert -4294967296"),
        ((0, 5, 4), "rank 1 has 5 tokens to dispatch, and max_tokens is 4"),
    ],
)
def test_a_bad_id_or_too_many_tokens_is_an_error_on_every_rank(mode, tmp_path, arguments, message):
    with pytest.raises(tw.TilewireError, match=message):
        tw.spawn(with_a_fault, 2, args=(tmp_path, *arguments), mode=mode, heap_size=1 << 20)
    assert all(message in (tmp_path / rank).read_text() for rank in "01")


def with_a_bad_replicated_id(world):
    x, ids, weights, *experts = own(world, *layer_inputs(world, "even", torch.float32))
    tw.moe(x[:1], ids[:1] * 0 + 6, weights[:1], *experts, world, replicated=True)
    world.barrier()


def test_a_bad_id_is_an_error_where_no_token_travels(mode):
    with pytest.raises(tw.TilewireError, match="to expert 6; ids must be from 0 to 5"):
        tw.spawn(with_a_bad_replicated_id, 2, mode=mode, heap_size=1 << 20)


def refusals(world):
    x, ids, weights, gate_up, down = own(world, *layer_inputs(world, "one expert", torch.float32))
    rows, routed = tw.dispatch(x, ids, world, experts=6, align=4, max_tokens=9)
    of_one_rank = routed._replace(places=routed.places[:1])
    for kind, message, call in [
        (
            ValueError,
            "5 experts do not divide among 2",
            lambda: tw.dispatch(x, ids, world, experts=5, max_tokens=9),
        ),
        (TypeError, "experts must be an integer", lambda: tw.dispatch(x, ids, world, experts=6.0)),
        (ValueError, "up to 1,024 experts", lambda: tw.dispatch(x, ids, world, experts=4096)),
        (TypeError, "ids is torch.float32", lambda: tw.dispatch(x, weights, world, experts=6, max_tokens=9)),
        (ValueError, r"x must be \(T, H\) and ids", lambda: tw.dispatch(x[1:], ids, world, experts=6)),
        (ValueError, "as dispatch gave them", lambda: tw.combine(rows[1:], weights, routed, world)),
        (ValueError, "weights must be", lambda: tw.combine(rows, weights[1:], routed, world)),
        (ValueError, "scale must be", lambda: tw.dispatch(x, ids, world, experts=6, scale=weights[1:])),
        (ValueError, "down_bias must be", lambda: tw.moe(x, ids, weights, gate_up, down, world, down_bias=x)),
        (TypeError, "route must be the one", lambda: tw.combine(rows, weights, None, world)),
        (ValueError, "made in another world", lambda: tw.combine(rows, weights, of_one_rank, world)),
        (ValueError, "gate_up must be", lambda: tw.moe(x, ids, weights, down, gate_up, world)),
        (
            ValueError,
            "activation must be",
            lambda: tw.moe(x, ids, weights, gate_up, down, world, activation="elu"),
        ),
    ]:
        with pytest.raises(kind, match=message):
            call()
    ids.fill_(-1)  # the route must not depend on it any more
    return tw.combine(rows, torch.ones_like(weights), routed, world).cpu(), 3 * x.cpu()


def test_bad_arguments_are_named_and_leave_the_world_usable(ranks):
    for got, wanted in ranks(2).run(refusals):
        torch.testing.assert_close(got, wanted)


def loads_the_compiler(world):
    tw.moe(*own(world, *layer_inputs(world, "even", torch.float32, tokens=1)), world)
    return "torch._dynamo" in sys.modules


@pytest.mark.slow
@pytest.mark.cpu
def test_inference_leaves_the_compiler_unloaded():
    """In a program of its own, as the tests' ranks start with it."""
    program = "import tilewire as tw; from tests.test_moe import loads_the_compiler; "
    program += "print(tw.spawn(loads_the_compiler, 1, mode='cpu', heap_size=1 << 20))"
    root = Path(__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=root, text=True) == "[False]\n"
