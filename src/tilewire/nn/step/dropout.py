"""Random draws that differ between ranks for shards, and stay alike for whole tensors.

In a step, all ranks' generators are in one state. For a stretch of the forward pass in which only shards are
drawn for, each rank seeds its generator differently, and afterwards puts the common state back. A stretch
lies between two events: modules being entered or left.
"""

import threading

import torch
from torch import Tensor, nn

from tilewire.nn.layers.replicas import generators, set_states, share_generators
from tilewire.runtime import World


class _Thread(threading.local):
    common: tuple[object, torch.Generator, Tensor] | None = None


_thread = _Thread()

# Between steps a program may seed each rank, or draw on one. Such a rank follows rank 0 only for the step, or
# it would repeat its own draws.
follow_rank_0, stop_following = map(torch.compiler.disable, (share_generators, set_states))


@torch.compiler.disable
def fork(world: World) -> None:
    """The seed is a common draw, so a checkpoint that restores the generators gets it again."""
    if world.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    seed, generator = int(torch.randint(1 << 62, (), device="cpu")), generators(world)[-1]
    _thread.common = (_pass(), generator, generator.get_state())
    generator.manual_seed(seed + world.rank)


@torch.compiler.disable
def join() -> None:
    if _thread.common is not None:
        (forked_in, generator, state), _thread.common = _thread.common, None
        if forked_in == _pass():  # otherwise a checkpoint has stopped early, and has restored the state
            generator.set_state(state)


def drop_own(dropout: nn.Dropout, x: Tensor, world: World) -> Tensor:
    """A compiled graph cannot seed a generator, so it draws for all ranks, and each takes its own."""
    return nn.functional.dropout(x.expand(world.size, *x.shape), dropout.p, dropout.training)[world.rank]


def _pass() -> object:
    node = torch._C._current_autograd_node()
    return node and node._sequence_nr()
