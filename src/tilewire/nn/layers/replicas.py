"""Making sure that ranks start alike, which everything about a sharded model rests on."""

from collections.abc import Iterable

import torch
from torch import Tensor

from tilewire.runtime import World

_CHUNK_BYTES = 1 << 24
_ROW_BYTES = 1 << 12

States = dict[torch.Generator, Tensor]


def fingerprint(tensor: Tensor) -> int:
    """A hash of the bits that depends on their order, made where the tensor lies and in bounded memory."""
    if tensor.is_meta or tensor.layout != torch.strided or type(tensor) not in (Tensor, torch.nn.Parameter):
        return hash(tuple(tensor.shape))
    octets = tensor.detach().resolve_conj().resolve_neg().flatten().contiguous()
    octets = octets.as_strided(octets.shape, (1,)).view(torch.uint8)
    factors = torch.arange(_ROW_BYTES // 4, device=tensor.device) * 2654435762 + 1
    sums = []
    for chunk in octets.split(_CHUNK_BYTES):
        padded = torch.nn.functional.pad(chunk, (0, -len(chunk) % _ROW_BYTES)).clone()
        sums += (padded.view(torch.int32).view(-1, len(factors)) * factors).sum(1).tolist()
    return hash((*tensor.shape, *sums))


def require_same_weights(what: str, tensors: Iterable[tuple[str, Tensor]], world: World) -> None:
    """Collective."""
    if world.size == 1:
        return
    first, *others = world._exchange(what, {name: fingerprint(tensor) for name, tensor in tensors})
    for rank, theirs in enumerate(others, 1):
        if differing := [name for name in first | theirs if first.get(name) != theirs.get(name)]:
            more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
            remedy = (
                "ranks in split mode share torch's generator, so build the model before tw.spawn and pass it "
                "in args"
                if world.mode == "split"
                else "call torch.manual_seed(0) on every rank before building the model"
            )
            raise ValueError(
                f"{what}: ranks 0 and {rank} hold different values of {differing[0]}{more}, and all ranks "
                f"must start from the same weights; {remedy}, or load one checkpoint on every rank"
            )


def generators(world: World) -> list[torch.Generator]:
    """The host's default generator, and last that of the world's device."""
    on_device = [torch.cuda.default_generators[world.device.index]] if world.device.type == "cuda" else []
    return [torch.default_generator, *on_device]


def share_generators(world: World) -> States:
    """Collective. Give every rank the state of rank 0's, so that dropout on whole activations draws alike.

    It returns the states that it has replaced by different ones.
    """
    if world.size == 1 or world.mode == "split" or world._launcher.device.is_capturing():
        return {}
    own = {generator: generator.get_state() for generator in generators(world)}
    sent = [state.numpy() for state in own.values()] if world.rank == 0 else []  # arrays pickle quickly
    first = dict(zip(own, map(torch.from_numpy, world._exchange("sharing generators", sent)[0]), strict=True))
    differing = [generator for generator in own if not torch.equal(own[generator], first[generator])]
    set_states({generator: first[generator] for generator in differing})
    return {generator: own[generator] for generator in differing}


def set_states(states: States) -> None:
    for generator, state in states.items():
        generator.set_state(state)
