"""The fused GEMMs in fp8. Values are small whole numbers and scales powers of two, so results are exact."""

import dataclasses

import pytest
import torch

import tilewire as tw
from tests.compiling import absent_world
from tests.support import GEMM_OPERATIONS, assert_equal, assert_same_bits, exact, poisoned
from tests.test_matmuls import EVERY_ALGORITHM, SMALL_TILES, by_columns, plain, sliced
from tilewire.bench.driver import measure
from tilewire.bench.options import Options
from tilewire.ops import fp8
from tilewire.ops.matmul.local import local_matmul
from tilewire.ops.op import OPS

E4M3, E5M2 = fp8.OCP_TYPES
GROUPS = {
    "tensor": ("tensor", "tensor"),
    "row": (None, None),
    "mixed": (None, "tensor"),
    "block": (128, (128, 128)),
}


def scaled(world, shape, group, dtype, seed):
    """For each rank: its values, its own scales, and their product."""
    scale_shape = tw.quantize(torch.empty(shape), group=group)[1].shape
    scales = [2.0**power for power in exact(world, scale_shape, torch.float32, seed, group, largest=1)]
    values = exact(world, shape, dtype, seed, largest=1)
    return values, scales, [fp8.dequantize(*pair, group) for pair in zip(values, scales, strict=True)]


def check(
    world,
    operation,
    algorithm,
    a_shape,
    n,
    kind,
    *,
    dtypes=(E4M3, E4M3),
    out_dtype=None,
    bias=False,
    lay=plain,
    config=SMALL_TILES,
    fast_accum=False,
    **options,
):
    rank, a_shape, dtype = world.rank, list(a_shape), out_dtype or torch.bfloat16
    if operation == "matmul_reduce_scatter":
        a_shape[options.get("dim", -2)] *= world.size
    a, a_scale, whole_a = scaled(world, tuple(a_shape), GROUPS[kind][0], dtypes[0], "a")
    weight, weight_scale, whole_weight = scaled(world, (n, a_shape[-1]), GROUPS[kind][1], dtypes[1], "b")
    offset = exact(world, (n,), dtype, "bias")[0] if bias else torch.zeros(n, dtype=dtype)
    if operation == "all_gather_matmul":
        wanted = (torch.cat(whole_a, options.get("dim", -2)) @ whole_weight[rank].T + offset).to(dtype)
    else:
        adds = [operation == "matmul_all_gather" or other == 0 for other in range(world.size)]
        parts = [
            (x @ w.T + offset * add).to(dtype) for x, w, add in zip(whole_a, whole_weight, adds, strict=True)
        ]
        wanted = (
            torch.cat(parts, -1)
            if operation == "matmul_all_gather"
            else sum(part.float() for part in parts).to(dtype)
        )
    if operation == "matmul_reduce_scatter":
        wanted = wanted.tensor_split(world.size, options.get("dim", -2))[rank]
    a, a_scale, weight, weight_scale = (x[rank].to(world.device) for x in (a, a_scale, weight, weight_scale))
    got = getattr(tw, operation)(
        lay(a),
        lay(weight).T,
        world,
        a_scale=lay(a_scale) if a_scale.ndim else a_scale,
        b_scale=weight_scale.t(),
        bias=offset.to(world.device) if bias else None,
        out_dtype=out_dtype,
        fast_accum=fast_accum,
        out=poisoned(world, wanted) if bias else None,
        algorithm=algorithm,
        config=config,
        **options,
    )
    assert_equal(got, wanted, (operation, algorithm, a_shape, n, kind))


def kinds(world, operation, algorithm):
    wide = dataclasses.replace(SMALL_TILES, block_n=256, block_k=128)
    check(world, operation, algorithm, (36, 48), 48, "row", bias=True)
    check(world, operation, algorithm, (5, 264), 264, "block", config=wide, out_dtype=torch.float32)


@pytest.mark.parametrize(
    ("operation", "algorithm"),
    [
        pytest.param(*case, marks=() if case[1] == "pipelined" else pytest.mark.slow)
        for case in EVERY_ALGORITHM
    ],
)
def test_every_algorithm_with_scales_by_row_and_by_block(ranks, operation, algorithm):
    ranks(2).run(kinds, operation, algorithm)


def awkward(world, operation, algorithm):
    def case(*args, **options):
        check(world, operation, algorithm, *args, **options)

    split = tw.Config(block_m=16, block_n=64, block_k=64, split_k=3)
    case((4, 32), 16, "tensor", fast_accum=True)
    case((2, 3, 21), 7, "mixed", dtypes=(E5M2, E4M3), out_dtype=torch.float16, bias=True)
    case((9, 330), 136, "block", config=split, bias=True)
    case((9, 200), 24, "row", config=split, lay=by_columns)
    case((3, 130), 8, "block", lay=sliced, dtypes=(E5M2, E5M2))
    case((4, 512), 128, "block", config=None)  # a shape that the vendor's GEMM takes
    for a_shape, n in [((0, 16), 16), ((8, 0), 16), ((8, 16), 0)]:
        case(a_shape, n, "row", bias=True)
    if operation in ("matmul_reduce_scatter", "all_gather_matmul"):
        case((2, 3, 144), 24, "block", dim=0)


@pytest.mark.slow
@pytest.mark.parametrize(("operation", "algorithm"), EVERY_ALGORITHM)
def test_awkward_shapes_types_and_strides(ranks, operation, algorithm):
    ranks(2).run(awkward, operation, algorithm)


def in_pieces(world, operation, algorithm):
    k, n = (256, 16) if operation == "all_gather_matmul" else (144, 128)
    check(
        world,
        operation,
        algorithm,
        (2, 140, k),
        n,
        "block",
        config=tw.Config(block_m=64, block_n=128, block_k=128),
    )


@pytest.mark.slow
@pytest.mark.parametrize("operation", GEMM_OPERATIONS)
def test_scales_follow_their_rows_into_pieces_and_onto_one_rank(ranks, operation):
    ranks(2, heap_size=1024, workspace_size=1 << 16).run(in_pieces, operation, "pipelined")
    ranks(1).run(kinds, operation, "auto")


def gathered(world, algorithm):
    a, a_scale, whole_a = scaled(world, (2, 5, 32), "tensor", E4M3, "a")
    weights = [[x[world.rank] for x in scaled(world, (n, 32), None, E4M3, "b")] for n in (48, 16)]
    products, (values, scales) = tw.all_gather_matmul(
        a[world.rank].to(world.device),
        [weight.T.to(world.device) for weight, _, _ in weights],
        world,
        a_scale=a_scale[world.rank].to(world.device),
        b_scale=[scale.T.to(world.device) for _, scale, _ in weights],
        bias=[None, torch.zeros(16, dtype=torch.bfloat16, device=world.device)],
        return_gathered=True,
        algorithm=algorithm,
        config=SMALL_TILES,
    )
    assert_same_bits(values, torch.cat(a, 1))
    assert_equal(values.float() * scales, torch.cat(whole_a, 1))
    for product, (_, _, weight) in zip(products, weights, strict=True):
        assert_equal(product, (torch.cat(whole_a, 1) @ weight.T).bfloat16())


@pytest.mark.parametrize("algorithm", OPS["all_gather_matmul"].algorithms)
def test_each_ranks_own_scale_is_gathered_with_its_rows(ranks, algorithm):
    ranks(3).run(gathered, algorithm)


def not_finite(world, group):
    x = torch.ones(16, 256, device=world.device)
    x[1], x[2, 200], x[3, 3] = 0, torch.inf, torch.nan
    (a, a_scale), (weight, scale) = (
        tw.quantize(*pair[:1], group=pair[1]) for pair in zip((x, x[4:12] * 2), GROUPS[group], strict=True)
    )
    got = tw.matmul_all_reduce(a, weight.T, world, a_scale=a_scale, b_scale=scale.t(), algorithm="two_shot")
    return got[:5, 0].tolist()


@pytest.mark.parametrize("group", ["tensor", "row", "block"])
def test_an_infinity_or_a_nan_spoils_only_its_own_row(ranks, group):
    for column in ranks(2).run(not_finite, group):
        assert column == pytest.approx([1024, 0, torch.nan, torch.nan, 1024], nan_ok=True)


def errors_over_a_long_k(world):
    torch.manual_seed(0)
    (a, a_scale), (b, b_scale) = (tw.quantize(torch.rand(512, 32768, device=world.device)) for _ in range(2))
    wanted, scales = (
        (a.double() * a_scale) @ (b.double() * b_scale).T,
        {"a_scale": a_scale, "b_scale": b_scale.T},
    )
    results = [
        local_matmul(a, b.T, world, **scales, config=tw.Config(split_k=1), out_dtype=torch.float32),
        local_matmul(
            a, b.T, world, **scales, config=tw.Config(split_k=1), out_dtype=torch.float32, fast_accum=True
        ),
        torch._scaled_mm(a, b.T, *(torch.ones((), device=world.device),) * 2, out_dtype=torch.float32)
        * a_scale
        * b_scale.T,
    ]
    return [float((result - wanted).norm() / wanted.norm()) for result in results]


@pytest.mark.gpu
def test_the_default_is_as_accurate_as_torchs_over_a_long_k(ranks):
    ((ours, fast, torchs),) = ranks(1).run(errors_over_a_long_k)
    print(f"errors at K = 32768: {ours:.2e}, with fast_accum {fast:.2e}, torch {torchs:.2e}")
    assert ours <= 1.05 * torchs and ours < fast


def compiled(world):
    def layer(x, weight):
        (a, a_scale), (b, b_scale) = tw.quantize(x), tw.quantize(weight)
        y = tw.all_gather_matmul(a, b.T, world, a_scale=a_scale, b_scale=b_scale.T)
        a, a_scale = tw.quantize(y)
        return tw.matmul_reduce_scatter(
            a, b.T, world, a_scale=a_scale, b_scale=b_scale.T, out_dtype=torch.float32
        )

    x, weight = (
        exact(world, shape, torch.bfloat16, "compiled")[world.rank].to(world.device)
        for shape in [(4, 32), (32, 32)]
    )
    wanted = layer(x, weight)
    assert_same_bits(torch.compile(layer, fullgraph=True, backend="aot_eager")(x, weight), wanted)


@pytest.mark.slow
def test_it_compiles_whole(ranks):
    ranks(2).run(compiled)


@pytest.mark.parametrize(
    ("workload", "scaling"),
    [
        ("gemm-all-reduce", "block"),
        ("gemm-reduce-scatter", "row"),
        ("gemm-all-scatter", "tensor"),
        ("all-gather-gemm", "tensor"),
        ("all-gather-gemm", "block"),
    ],
)
@pytest.mark.slow
def test_the_benchmarks_check_fp8_and_its_baselines(ranks, workload, scaling):
    options = Options(workload, m=32, n=256, k=1024, datatype="fp8", scaling=scaling, repeat=1, warmup=0)
    for result in ranks(2).run(measure, options):
        assert result["success"] and result["speedup"] > 0, result["warnings"]


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize("operation", GEMM_OPERATIONS)
def test_errors_give_the_shapes_that_are_allowed(operation):
    world, a, b = absent_world("sm_90"), blank(8, 300, dtype=E4M3), blank(300, 200, dtype=E4M3)
    allowed = r"one element each, \(8, 1\) and \(1, 200\) by row, or \(8, 3\) and \(3, 2\) by block"
    for scales in [
        {},
        {"a_scale": blank(8, 1)},
        {"a_scale": blank(8), "b_scale": blank(200)},
        {"a_scale": blank(8, 3), "b_scale": blank(1, 200)},
        {"a_scale": blank(8, 3), "b_scale": blank(2, 3)},
    ]:
        with pytest.raises(ValueError, match=allowed):
            getattr(tw, operation)(a, b, world, **scales)
    one = {"a_scale": blank(), "b_scale": blank()}
    for operands, options, message in [
        (
            (a, b),
            one | {"a_scale": blank(dtype=torch.bfloat16)},
            "a_scale is torch.bfloat16; use torch.float32",
        ),
        ((a, b), one | {"out_dtype": E4M3}, "out_dtype is torch.float8_e4m3fn"),
        ((a, b), one | {"bias": blank(200)}, "bias is torch.float32; use torch.bfloat16"),
        ((a, b.bfloat16()), one, "b is torch.bfloat16; use torch.float8_e4m3fn"),
        ((a.bfloat16(), b.bfloat16()), one, "are for fp8, but a is torch.bfloat16"),
    ]:
        with pytest.raises(TypeError, match=message):
            getattr(tw, operation)(*operands, world, **options)
    with pytest.raises(TypeError, match=r"which gfx942 lacks; use torch\.float8_e4m3fnuz"):
        getattr(tw, operation)(a, b, absent_world("gfx942"), **one, algorithm="sequential")
