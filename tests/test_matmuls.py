from unittest import mock

import pytest
import torch

import tilewire as tw
from tests.support import (
    ALGORITHMS,
    GEMM_OPERATIONS,
    assert_equal,
    assert_same_bits,
    exact,
    forget_calls,
    poisoned,
)
from tests.test_collectives import WORLDS
from tilewire.ops.matmul import (
    all_gather_matmul,
    common,
    descriptors,
    matmul_all_gather,
    matmul_all_reduce,
    matmul_reduce_scatter,
)

EVERY_ALGORITHM = [
    (operation, algorithm) for operation in GEMM_OPERATIONS for algorithm in ALGORITHMS[operation]
]
FUSED = [case for case in EVERY_ALGORITHM if case[1] != "unfused"]
# Several tiles for each program, at sizes that the interpreter gets through.
SMALL_TILES = tw.Config(block_m=32, block_n=32, block_k=32, group_m=2, gemm_sms=2)


def plain(tensor):
    return tensor


def check(
    world,
    operation,
    algorithm,
    a_shape,
    n,
    dtype=torch.bfloat16,
    *,
    bias=False,
    lay_a=plain,
    lay_b=plain,
    symmetric_out=False,
    config=SMALL_TILES,
    seed=0,
    **options,
):
    """`a_shape` is what one rank holds of a split dimension: it is made W times as long where need be."""
    rank, a_shape = world.rank, list(a_shape)
    if operation == "matmul_reduce_scatter":
        a_shape[options.get("dim", -2)] *= world.size
    # Sums stay below 256, which even bf16 holds exactly, in any order.
    a, b = (
        exact(world, shape, dtype, operation, algorithm, seed, i, largest=1)
        for i, shape in enumerate([a_shape, (a_shape[-1], n)])
    )
    columns = n * world.size if operation == "matmul_all_gather" else n
    offset = exact(world, (columns,), dtype, "bias")[0] if bias else None
    wanted = {
        "matmul_all_reduce": lambda: matmul_all_reduce.reference(a, b, offset),
        "matmul_reduce_scatter": lambda: matmul_reduce_scatter.reference(a, b, rank, bias=offset, **options),
        "all_gather_matmul": lambda: all_gather_matmul.reference(a, b[rank], bias=offset, **options),
        "matmul_all_gather": lambda: matmul_all_gather.reference(a, b, offset),
    }[operation]()
    out = poisoned(world, wanted, symmetric_out)
    operands = lay_a(a[rank].to(world.device)), lay_b(b[rank].to(world.device))
    offset = offset.to(world.device) if bias else None
    got = getattr(tw, operation)(
        *operands, world, bias=offset, out=out, algorithm=algorithm, config=config, **options
    )
    assert got is out
    assert_equal(out, wanted, (operation, algorithm, a_shape, n, dtype, options))


def sizes(world, operation, algorithm):
    if algorithm == "atomic" and not world.has_atomics:
        with pytest.raises(ValueError, match=r"needs world\.has_atomics.*'two_shot'"):
            check(world, operation, algorithm, (8, 8), 8)
        return
    rows = 70 if operation in ("matmul_all_reduce", "matmul_all_gather") else 70 // world.size
    for a_shape, n in [((rows, 40), 72), ((1, 8), 8)]:
        check(world, operation, algorithm, a_shape, n)


@pytest.mark.parametrize(("operation", "algorithm"), EVERY_ALGORITHM)
@pytest.mark.parametrize(("size", "link"), WORLDS)
def test_every_algorithm_in_every_world(ranks, size, link, operation, algorithm):
    ranks(size, link=link).run(sizes, operation, algorithm)


def by_columns(tensor):
    return tensor.mT.contiguous().mT


def sliced(tensor):
    wide = tensor.new_zeros(*tensor.shape[:-1], 2 * tensor.shape[-1] + 3)
    return wide[..., 3::2].copy_(tensor)


def awkward(world, operation, algorithm):
    def case(*args, **options):
        check(world, operation, algorithm, *args, **options)

    for a_shape, n in [((0, 8), 8), ((8, 0), 8), ((8, 8), 0)]:
        case(a_shape, n, bias=True)
    case((1, 1), 1, bias=True)
    case((37, 13), 41, bias=True)
    case((16, 4352 // 8), 16, lay_a=by_columns, lay_b=by_columns, symmetric_out=True)
    case((5, 24), 16, lay_a=sliced, lay_b=sliced)
    case((2, 3, 16), 24)
    if operation in ("matmul_reduce_scatter", "all_gather_matmul"):
        case((2, 3, 16), 24, dim=0)


@pytest.mark.parametrize(("operation", "algorithm"), EVERY_ALGORITHM)
def test_awkward_shapes_and_strides(ranks, operation, algorithm):
    ranks(2).run(awkward, operation, algorithm)


def without_tma(world, operation, algorithm):
    forget_calls(world)
    with mock.patch.object(descriptors, "has_tma", return_value=False):
        for a_shape, n, lay in [((37, 48), 40, by_columns), ((2, 5, 13), 41, plain), ((16, 24), 8, plain)]:
            check(world, operation, algorithm, a_shape, n, bias=True, lay_a=lay, lay_b=lay, seed=1)
    forget_calls(world)


@pytest.mark.slow
@pytest.mark.parametrize(("operation", "algorithm"), FUSED)
def test_every_algorithm_is_right_by_pointers_as_on_a_gpu_without_tma(ranks, operation, algorithm):
    ranks(2).run(without_tma, operation, algorithm)


def default_tiles(world, operation, algorithm, dtype):
    check(
        world,
        operation,
        algorithm,
        (130, 72),
        264 if world.mode != "cpu" else 72,
        dtype,
        config=None,
        lay_b=by_columns,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("operation", "algorithm"), FUSED)
def test_other_types_with_the_default_tiles(ranks, operation, algorithm, dtype):
    ranks(2).run(default_tiles, operation, algorithm, dtype)


def in_pieces(world, operation, algorithm):
    config = tw.Config(block_m=64, block_n=128, block_k=64)
    k, n = (128, 16) if operation == "all_gather_matmul" else (16, 128)
    check(world, operation, algorithm, (2, 140, k), n, config=config)


@pytest.mark.slow
@pytest.mark.parametrize(("operation", "algorithm"), EVERY_ALGORITHM)
def test_the_heap_never_limits_a_product(ranks, operation, algorithm):
    ranks(2, heap_size=1024, workspace_size=1 << 16).run(in_pieces, operation, algorithm)


def with_a_tuned_collective(world, operation, algorithm):
    check(world, operation, "unfused", (32, 16), 64)
    launcher = world._launcher
    launcher.tuned = {str(launcher.last_choice.problem.collective): {"algorithm": algorithm, "config": {}}}
    forget_calls(world)
    with mock.patch.object(common, "vendor_gemm", wraps=common.vendor_gemm) as vendor:
        check(world, operation, "unfused", (32, 16), 64, seed=1)
    launcher.tuned = {}
    forget_calls(world)
    return launcher.last_choice.collective, launcher.heap_offset(vendor.call_args.args[3]) is not None


@pytest.mark.parametrize(
    ("operation", "algorithm"),
    [(f"matmul_{name}", "pipelined") for name in ("all_reduce", "reduce_scatter", "all_gather")]
    + [("matmul_reduce_scatter", "push")],
)
def test_a_product_stays_out_of_a_workspace_that_its_collective_takes(ranks, operation, algorithm):
    assert ranks(2).run(with_a_tuned_collective, operation, algorithm) == [(algorithm, False)] * 2


def several_weights(world, algorithm):
    a = exact(world, (2, 5, 20), torch.bfloat16, "a", largest=1)
    weights = [exact(world, (20, n), torch.bfloat16, "b", largest=1)[world.rank] for n in (48, 16, 16)]
    biases = [None, torch.ones(16, dtype=torch.bfloat16), None]
    got, gathered = tw.all_gather_matmul(
        a[world.rank].to(world.device),
        [weight.to(world.device) for weight in weights],
        world,
        bias=[bias if bias is None else bias.to(world.device) for bias in biases],
        return_gathered=True,
        algorithm=algorithm,
        config=SMALL_TILES,
    )
    assert_same_bits(gathered, torch.cat(a, 1))
    for result, weight, bias in zip(got, weights, biases, strict=True):
        assert_equal(result, all_gather_matmul.reference(a, weight, bias=bias))


@pytest.mark.parametrize("algorithm", ALGORITHMS["all_gather_matmul"])
def test_weights_share_one_gather(ranks, algorithm):
    ranks(3).run(several_weights, algorithm)


def rounding(world):
    """Partial products are exact here, and their sums are not."""
    generator = torch.Generator().manual_seed(1)
    a = list((torch.randn(world.size, 32, 16, generator=generator) * 100).bfloat16())
    identity = torch.eye(16, dtype=torch.bfloat16)
    wanted = matmul_all_reduce.reference(a, [identity] * world.size)
    assert not torch.equal(wanted, sum(a)), "rounding at each step would give the same"
    operands = a[world.rank].to(world.device), identity.to(world.device)
    for algorithm in ["unfused", "sequential", "one_shot", "two_shot", "pipelined"]:
        assert_equal(
            tw.matmul_all_reduce(*operands, world, algorithm=algorithm, config=SMALL_TILES), wanted, algorithm
        )


def test_partial_sums_are_added_in_fp32_in_rank_order(ranks):
    ranks(4).run(rounding)


def precision(world):
    a = torch.full((64, 32), 1 + 2**-20, device=world.device)
    b = torch.eye(32, device=world.device)
    results = []
    for allowed in [False, True]:
        torch.backends.cuda.matmul.allow_tf32 = allowed
        results.append(tw.matmul_all_reduce(a, b, world, algorithm="two_shot")[0, 0].item())
    torch.backends.cuda.matmul.allow_tf32 = False
    return results


@pytest.mark.gpu
def test_fp32_follows_torchs_tf32_setting(ranks):
    assert ranks(1).run(precision) == [[1 + 2**-20, 1.0]]
