"""Bad arguments are refused with their values, before anything is sent, so the world stays usable."""

import pytest
import torch

import tilewire as tw


def refusals(world):
    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=world.device)

    x, w = ones(4, 6), world
    for kind, message, call in [
        (TypeError, r"x must be a tensor; got <class 'list'>", lambda: tw.all_reduce([1], w)),
        (TypeError, r"world must be a tw.World.*got <class 'int'>", lambda: tw.all_reduce(x, 3)),
        (
            ValueError,
            r"x is on meta, but this rank runs on.*x.to\(world.device\)",
            lambda: tw.all_reduce(x.to("meta"), w),
        ),
        (TypeError, r"x is torch.float64; use torch.float16 or", lambda: tw.all_reduce(x.double(), w)),
        (
            ValueError,
            r"op must be one of 'sum', 'avg', 'min', 'max'; got 'prod'",
            lambda: tw.all_reduce(x, w, op="prod"),
        ),
        (
            ValueError,
            r"algorithm='tree' does not exist; use one of 'auto', ",
            lambda: tw.all_reduce(x, w, algorithm="tree"),
        ),
        (
            ValueError,
            r"takes up to 262,144 bytes, and this is 400,000",
            lambda: tw.all_reduce(ones(100_000), w, algorithm="low_latency"),
        ),
        (ValueError, r"out must be \(4, 6\).*got \(6, 4\)", lambda: tw.all_reduce(x, w, out=ones(6, 4))),
        (TypeError, r"out must be.*float32.*got.*float16", lambda: tw.all_reduce(x, w, out=x.half())),
        (TypeError, r"config must be a tw.Config", lambda: tw.all_reduce(x, w, config=5)),
        (ValueError, r"shape \(4, 6\) has no dimension 2", lambda: tw.all_gather(x, w, dim=2)),
        (
            ValueError,
            r"dimension 0 of shape \(4, 6\) does not divide among 3 ranks",
            lambda: tw.reduce_scatter(x, w),
        ),
        (ValueError, r"does not divide among 3 ranks; pad it", lambda: tw.all_to_all(x, w)),
        (ValueError, r"src must be from 0 to 2; got 3", lambda: tw.broadcast(x, w, src=3)),
        (ValueError, r"b \(K, N\); got \(4, 6\) and \(4, 6\)", lambda: tw.matmul_all_reduce(x, x, w)),
        (TypeError, r"b is torch.float16; use torch.float32", lambda: tw.matmul_all_reduce(x, x.T.half(), w)),
        (
            ValueError,
            r"each output column, \(4,\); got \(6,\)",
            lambda: tw.matmul_all_reduce(x, x.T, w, bias=ones(6)),
        ),
        (
            ValueError,
            r"column, \(12,\) or \(4,\); got \(6,\)",
            lambda: tw.matmul_all_gather(x, x.T, w, bias=ones(6)),
        ),
        (ValueError, r"dim=-1 is K", lambda: tw.matmul_reduce_scatter(x, x.T, w, dim=-1)),
        (
            ValueError,
            r"bias must be a list of 2",
            lambda: tw.all_gather_matmul(x, [x.T, x.T], w, bias=ones(4)),
        ),
        (ValueError, r"got \(4, 6\), \(4, 6\) and \(4,\)", lambda: tw.all_reduce_rms_norm(x, x, ones(4), w)),
    ]:
        with pytest.raises(kind, match=message):
            call()
    return tw.all_reduce(x, world)[0, 0].item()


def test_operations_quote_what_is_wrong(ranks):
    assert ranks(3).run(refusals) == [3, 3, 3]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"block_m": 96}, "block_m must be a power of two; got 96"),
        ({"block_k": 8}, "block_k must be from 16 to 256; got 8"),
        ({"gemm_sms": 0}, "gemm_sms must be at least 1; got 0"),
    ],
)
def test_a_config_is_checked_when_made(fields, message):
    with pytest.raises(ValueError, match=message):
        tw.Config(**fields)
