"""The collectives against torch.distributed itself, which the references only claim to follow."""

import os

import pytest
import torch
import torch.distributed as dist

import tilewire as tw
from tests.support import assert_same_bits, exact
from tests.test_collectives import TYPES

pytestmark = pytest.mark.cpu

OPS = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}


def compare(world, rendezvous):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", rendezvous, rank=world.rank, world_size=world.size)
    for dtype in TYPES:
        x = exact(world, (2 * world.size, 5), dtype)[world.rank]
        for name, op in OPS.items():
            dist.all_reduce(whole := x.clone(), op)
            assert_same_bits(tw.all_reduce(x, world, op=name), whole, (dtype, name))
            dist.reduce_scatter(part := x.new_empty(2, 5), list(x.chunk(world.size)), op)
            assert_same_bits(tw.reduce_scatter(x, world, op=name), part, (dtype, name))
        dist.all_gather(parts := [torch.empty_like(x) for _ in range(world.size)], x)
        assert_same_bits(tw.all_gather(x, world), torch.cat(parts), dtype)
        dist.all_to_all_single(exchanged := torch.empty_like(x), x)
        assert_same_bits(tw.all_to_all(x, world), exchanged, dtype)
        dist.broadcast(copy := x.clone(), 1)
        assert_same_bits(tw.broadcast(x, world, src=1), copy, dtype)
    dist.destroy_process_group()


def test_results_match_torch_distributed(tmp_path):
    tw.spawn(compare, 3, args=((tmp_path / "store").as_uri(),), mode="cpu", heap_size=1 << 20)
