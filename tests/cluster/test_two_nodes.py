"""A world of two torchrun agents with two ranks each."""

import json
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import tilewire as tw
from tests import test_all_to_all, test_compression, test_moe, test_scaled_matmuls
from tests.attention import test_attention, test_merge
from tests.cluster.launching import job_folder, torchrun
from tests.support import GEMM_OPERATIONS, assert_equal, assert_same_bits, exact, poisoned
from tests.torch.models import MLP_PLAN, Mlp, random
from tests.torch.test_layers import check_model, with_twin
from tilewire import cli
from tilewire.ops.collectives import all_reduce, all_reduce_rms_norm, all_to_all, reduce_scatter
from tilewire.ops.matmul import common

pytestmark = pytest.mark.slow

CHUNKS_OF_16 = tw.Config(block_m=16)


def inputs(world, shape, *seed, dtype=torch.float32):
    """Every rank's input on the CPU, and this rank's on its device."""
    everyones = exact(world, shape, dtype, *seed)
    return everyones, everyones[world.rank].to(world.device)


def check_collectives(world):
    rank, size = world.rank, world.size
    xs, x = inputs(world, (size, 3, 2 * size))
    for op in ("sum", "avg", "max"):
        assert_equal(tw.all_reduce(x, world, op=op), all_reduce.reference(xs, op), op)
    large = x.new_full((size,), 40000, dtype=torch.float16)  # a node's sum would overflow
    assert_equal(tw.all_reduce(large, world, op="avg"), large.cpu())
    for dim in (0, -1):
        assert_equal(tw.reduce_scatter(x, world, dim=dim), reduce_scatter.reference(xs, rank, dim), dim)
        assert_equal(tw.all_gather(x, world, dim=dim), torch.cat(xs, dim), dim)
    assert_equal(tw.all_to_all(x.mT, world), all_to_all.reference([x.mT for x in xs], rank))
    for src in (0, size - 1):
        assert_equal(tw.broadcast(x, world, src=src), xs[src], src)

    out = poisoned(world, xs[0], symmetric=True)
    assert tw.all_reduce(x, world, out=out, algorithm="two_shot", async_op=True).wait() is out
    assert_equal(tw.all_reduce(out, world, out=out), size * sum(xs))
    assert_equal(tw.all_gather(x[0, 0, 0], world), torch.stack(xs)[:, 0, 0, 0])
    assert tw.all_reduce(x[:0], world).shape == x[:0].shape

    residual, weight = xs[0].to(world.device), xs[1][0, 0].to(world.device)
    wanted = all_reduce_rms_norm.reference(xs, xs[0], xs[1][0, 0])
    got = tw.all_reduce_rms_norm(x, residual, weight, world, out=(x, None))
    torch.testing.assert_close(got, wanted, check_device=False)


def check_matmuls(world, **how):
    rank, size, (bs, b) = world.rank, world.size, inputs(world, (8, 12), "b")
    (bias, *_), _ = inputs(world, (12,), "bias")
    how |= {"bias": bias.to(world.device)}
    all_a, a = inputs(world, (2, 20 * size, 8))
    total = sum(a @ b for a, b in zip(all_a, bs, strict=True)) + bias
    assert_equal(tw.matmul_all_reduce(a, b, world, **how), total)
    assert_equal(tw.matmul_reduce_scatter(a, b, world, **how), total.chunk(size, 1)[rank])
    assert_equal(
        tw.matmul_all_gather(a, b, world, **how),
        torch.cat([a @ b + bias for a, b in zip(all_a, bs, strict=True)], -1),
    )
    whole, how["bias"] = torch.cat(all_a, 1), [how["bias"], None]
    (first, second), gathered = tw.all_gather_matmul(a, [b, -b], world, return_gathered=True, **how)
    for got, wanted in [(first, whole @ bs[rank] + bias), (second, -whole @ bs[rank]), (gathered, whole)]:
        assert_equal(got, wanted)


def check_attention(world):
    size = world.size
    sink = 30 + torch.arange(size, dtype=torch.float32)
    test_merge.check(world, (3, size, 8), sink=sink, lse_base=2)
    test_merge.check(world, (3, size, 8), sink=sink, scatter_dim=1)
    for uneven in (False, True):
        test_all_to_all.random_exchanges(world, 0, uneven, turns=3)
    for algorithm in ("ulysses", "all_gather", "ring"):
        test_attention.check(world, algorithm, causal=True, layout="zigzag", heads=(size, 2))


def check_fp8(world):
    """Returns what must have the same bits on all ranks."""
    xs, fp8 = test_compression.uneven(world, 3, 100 * world.size), torch.float8_e4m3fn
    x, wanted = xs[world.rank].to(world.device), xs.float().sum(0)
    total = tw.all_reduce(x, world, compress=fp8).cpu()
    share = tw.reduce_scatter(x, world, dim=1, compress=fp8).cpu()
    for got, exact_sum in [(total, wanted), (share, wanted.chunk(world.size, 1)[world.rank])]:
        assert 0.01 < (got - exact_sum).norm() / exact_sum.norm() < 0.06
    test_compression.norm(world, 264, 128)
    return total.flatten()


def check_experts(world):
    test_moe.there_and_back(world, "even", align=4)
    test_moe.there_and_back(world, "skipped slots", max_tokens=12, algorithm="low_latency")
    test_moe.scaled(world)
    for operation in GEMM_OPERATIONS:
        test_scaled_matmuls.check(
            world,
            operation,
            "auto",
            (2, 18, 136),
            24,
            "block",
            config=CHUNKS_OF_16,
            bias=True,
            out_dtype=torch.float32,
        )
    test_scaled_matmuls.gathered(world, "auto")
    test_moe.by_hand(world)
    test_moe.layer(world, "even", "overlapped")
    test_moe.biased(world, "unfused", "silu", replicated=True)


def operations(init):
    with init() as world:
        check_collectives(world)
        check_matmuls(world, config=CHUNKS_OF_16)
        check_attention(world)
        check_experts(world)
        check_model(world, *with_twin(world, Mlp(), MLP_PLAN, True), sliced=True)
        with pytest.raises(ValueError, match="algorithm must be one of 'auto', 'hierarchical'"):
            tw.all_reduce(random(world, 4), world, algorithm="fast")
        return torch.cat([tw.all_reduce(random(world, 1000, seed=world.rank), world).cpu(), check_fp8(world)])


def a_node_for_each_rank(init):
    """Between more than two nodes an all-reduce takes two transfers."""
    with mock.patch.dict(os.environ, GROUP_RANK=os.environ["RANK"]), init() as world:
        check_collectives(world)
        check_matmuls(world, config=CHUNKS_OF_16)
        test_attention.check(world, "ring", causal=True)
        test_moe.there_and_back(world, "one rank sends")
        total = tw.all_reduce(random(world, 1000, seed=world.rank), world).cpu()
        return world.node.size, torch.cat([total, check_fp8(world)])


def uneven_nodes(init):
    with mock.patch.dict(os.environ, GROUP_RANK=str(os.environ["RANK"] == "3")):
        init()


@contextmanager
def logging_rounds(world):
    """For each round of the pipeline: the bytes sent between nodes, and the GEMMs beside them."""
    rounds, carrying = [], world._network.carrying

    @contextmanager
    def logged(transfers):
        with (
            carrying(transfers),
            mock.patch.object(common, "vendor_gemm", wraps=common.vendor_gemm) as gemms,
        ):
            yield
        rounds.append((sum(transfer.sent.nbytes for transfer in transfers), gemms.call_count))

    with mock.patch.object(world._network, "carrying", logged):
        yield rounds


@triton.jit
def swap_with(inbox, flag, peers, DISTANCE: tl.constexpr):
    span = tw.span_begin(peers)
    partner = tw.rank(peers) ^ DISTANCE
    tl.store(tw.remote(inbox, partner, peers), 10 * tw.size(peers) + tw.rank(peers))
    tw.signal(flag, tw.epoch(peers), partner, peers)
    tw.wait(flag, tw.epoch(peers), peers)
    tw.span_end(span, peers, "comm", "swap")


def methods(init):
    with init() as world:
        node, seen = world.node, {}
        seen["numbers"] = (world.rank, world.size, node.rank, node.size)
        seen["node's sum"] = tw.all_reduce(world.full((16,), float(world.rank)), node)[0].item()

        inbox, flag = world.zeros(1, dtype=torch.int32), world.zeros(1, dtype=torch.int32)
        with world.trace(job_folder() / "trace.json"):
            world.launch(swap_with, (1,), inbox, flag, world.peers, DISTANCE=1)
        seen["inbox"] = inbox.item()

        x, b = random(world, 48, 16), random(world, 16, 32)
        seen["samples"] = tw.do_bench(lambda: tw.all_reduce(x, world), world, warmup=1, repeat=2).samples
        for operation in (tw.matmul_all_reduce, tw.all_gather_matmul):
            with logging_rounds(world) as seen[operation.__name__]:
                operation(x, b, world, config=CHUNKS_OF_16)
        return seen


def graph(init):
    with init() as world:
        xs, x = inputs(world, (64,))
        tw.all_reduce(x, world)
        captured = world.capture(lambda: tw.all_reduce(x, world))
        x *= 3
        captured.replay()
        assert_equal(captured.result, 3 * sum(xs))
        return "replayed"


def bench(init):
    sizes = ["--size", "4096", "--warmup", "0", "--repeat", "1"]
    where = ["--mode", init.keywords["mode"], "--output_file", str(job_folder() / "bench.json")]
    return cli.main(["bench", "all-reduce", *sizes, *where])


@pytest.fixture(scope="module")
def job(mode, tmp_path_factory):
    scenarios = [operations, methods, uneven_nodes, bench, a_node_for_each_rank if mode == "cpu" else graph]
    return torchrun(scenarios, mode, tmp_path_factory.mktemp("job"), nodes=2, ranks_per_node=2)


def test_the_job_ends_cleanly(job):
    assert job.exit_codes == [0, 0], job.output


def test_every_operation_is_right_and_has_the_same_bits_on_all_ranks(job):
    first, *others = job.values(operations)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.cpu
def test_four_nodes(job):
    (size, first), *others = job.values(a_node_for_each_rank)
    assert size == 1
    for _, other in others:
        assert_same_bits(other, first)


def test_uneven_nodes_are_refused(job):
    assert all("the nodes hold ranks 0, 1, 2; rank 3." in error for error in job.errors(uneven_nodes))


def test_the_node_is_a_world_of_its_own(job):
    seen = [(own["numbers"], own["node's sum"]) for own in job.values(methods)]
    assert seen == [((0, 4, 0, 2), 1), ((1, 4, 1, 2), 1), ((2, 4, 0, 2), 5), ((3, 4, 1, 2), 5)]


def test_kernels_number_ranks_as_the_world_does_and_are_traced(job):
    assert [own["inbox"] for own in job.values(methods)] == [41, 40, 43, 42]
    events = json.loads((job.folder / "trace.json").read_text())["traceEvents"]
    assert [event["pid"] for event in events if event["name"] == "swap"] == [0, 1, 2, 3]


def test_all_ranks_get_the_same_timing(job):
    (samples,) = {own["samples"] for own in job.values(methods)}
    assert len(samples) == 2 and min(samples) > 0


def test_each_rank_sends_its_share_of_a_chunk_while_it_multiplies_another(job):
    product, operand = 16 * 32 * 4, 16 * 16 * 4  # bytes in a chunk
    for own in job.values(methods):
        share, signature = product // 2, (16, 0)
        assert own["matmul_all_reduce"] == [signature, (0, 1), (share, 1), (share, 1), (share, 0), (0, 0)]
        assert own["all_gather_matmul"] == [
            signature,
            (operand, 0),
            (operand, 1),
            (operand, 1),
            (0, 1),
            (0, 0),
        ]


def test_bench_runs_under_torchrun(job):
    assert not any(job.values(bench))
    result = json.loads((job.folder / "bench.json").read_text())
    assert (result["success"], result["world_size"], result["algorithm"]) == (True, 4, "hierarchical")


@pytest.mark.gpu
def test_a_graph_replays_across_nodes(job):
    assert job.values(graph) == ["replayed"] * 4
