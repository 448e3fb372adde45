"""Small models and inputs that are the same on every rank, even where ranks share torch's generator."""

import os
import zlib
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

BATCH, TOKENS, WIDTH = 2, 16, 64
MLP_PLAN = {"up": "colwise", "down": "rowwise"}


def random(world, *shape, seed=0):
    generator = torch.Generator().manual_seed(zlib.crc32(repr((shape, seed)).encode()))
    return torch.randn(shape, generator=generator).to(world.device)


def seeded(world, model):
    for name, parameter in model.named_parameters():
        parameter.data = random(world, *parameter.shape, seed=name) / 8
    return model


def own(world, tensor, dim):
    return tensor.chunk(world.size, dim)[world.rank]


def assert_close(got, wanted, case=None, tolerance=1e-4):
    """To within a fraction of the largest value: sums in another order differ most where they cancel."""
    atol = tolerance * wanted.abs().max().item()
    torch.testing.assert_close(got, wanted, rtol=0, atol=atol, msg=lambda text: f"{case}: {text}")


def has_nccl(world):
    """It refuses two ranks on one card."""
    return world.mode == "gpu" and torch.cuda.device_count() >= world.size


def gather_one_by_one(outputs, inputs, group, async_op=True):
    """gloo's coalesced gather, which DTensor uses, would read CUDA tensors as the host's memory."""
    group = dist.ProcessGroup.unbox(group)
    for out, x in zip(outputs, inputs, strict=True):
        work = group.allgather([list(out.view(group.size(), x.numel()))], [x.flatten()])
        work.wait()
    return work.boxed()


@contextmanager
def process_group(world, folder, backend=None):
    """torch.distributed on the ranks of `world`, for as long as the block lasts, as a launcher sets it up."""
    launcher = {"RANK": world.rank, "WORLD_SIZE": world.size, "GLOO_SOCKET_IFNAME": "lo"}
    launcher["LOCAL_RANK"] = world.rank if world.mode == "cpu" else world.device.index
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, {name: str(x) for name, x in launcher.items()}))
        if world.mode == "gpu" and not has_nccl(world):
            stack.enter_context(mock.patch.object(dist, "ProcessGroupNCCL", dist.ProcessGroupGloo))
            operators = stack.enter_context(torch.library._scoped_library("c10d", "IMPL"))
            operators.impl("allgather_into_tensor_coalesced_", gather_one_by_one, "CUDA")
        dist.init_process_group(
            backend or f"cpu:gloo,cuda:{'nccl' if has_nccl(world) else 'gloo'}",
            init_method=f"file://{folder}/store_of_{world.size}",
            timeout=timedelta(seconds=120),
            rank=world.rank,
            world_size=world.size,
        )
        try:
            yield
            dist.barrier()
        finally:
            dist.destroy_process_group()


class Mlp(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, bias=bias)
        self.up, self.down = nn.Linear(WIDTH, WIDTH, bias), nn.Linear(WIDTH, WIDTH, bias)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Attention(nn.Module):
    """With a packed QKV weight, grouped queries, a norm of each head, and reshapes by the head count."""

    def __init__(self, heads=4, kv_heads=2):
        super().__init__()
        self.num_heads, self.num_kv_heads, self.head_dim = heads, kv_heads, WIDTH // heads
        self.qkv = nn.Linear(WIDTH, (heads + 2 * kv_heads) * self.head_dim)
        self.q_norm, self.out = nn.RMSNorm(self.head_dim), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        counts = [self.num_heads, self.num_kv_heads, self.num_kv_heads]
        q, k, v = self.qkv(x).view(*x.shape[:2], sum(counts), self.head_dim).transpose(1, 2).split(counts, 1)
        mixed = nn.functional.scaled_dot_product_attention(
            self.q_norm(q), k, v, is_causal=True, enable_gqa=True
        )
        return self.out(mixed.transpose(1, 2).flatten(2))
