"""Inputs whose results are known exactly, for functions that run on the ranks."""

import zlib

import torch

from tilewire.ops.op import OPS

ALGORITHMS = {name: list(op.algorithms) for name, op in OPS.items()}
GEMM_OPERATIONS = [name for name, op in OPS.items() if "sequential" in op.algorithms]


def exact(world, shape, dtype, *seed, largest=8):
    """Every rank's input: small whole numbers, which differ by rank and by `seed`."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr((shape, *seed)).encode()))
    whole = torch.randint(-largest, largest + 1, (world.size, *shape), generator=generator)
    return list(whole.to(dtype).unbind())


def poisoned(world, like, symmetric=False):
    """An output that no operation could leave unwritten and still pass."""
    out = world.empty_like(like) if symmetric else torch.empty_like(like, device=world.device)
    out.view(-1).view(torch.uint8).copy_(torch.full((like.nbytes,), 0x7F, dtype=torch.uint8))
    return out


def on_heap(world, tensor):
    return world.empty_like(tensor).copy_(tensor)


def assert_same_bits(got, wanted, case=None):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), case
    got, wanted = (t.detach().cpu().contiguous().view(-1).view(torch.uint8) for t in (got, wanted))
    assert torch.equal(got, wanted), f"{case}: {int((got != wanted).sum())} of {len(got)} bytes differ"


def assert_equal(got, wanted, case=None):
    """Zero tolerance, but 0.0 equals -0.0: a GEMM may give either."""
    torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=0, msg=lambda text: f"{case}: {text}")


def forget_calls(world):
    world._launcher.choices.clear()
    world._launcher.plans.clear()
