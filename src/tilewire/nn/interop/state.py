"""A sharded model's weights as those of the whole model."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from tilewire.nn.check.isolation import replaced
from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layer import ParallelLayer, parallel_layers


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """`model.state_dict()` with every sharded weight whole again, as the unsharded model would load it.

    Collective; every rank gets all of it, as plain tensors.
    """
    return gathered_state(model, ())


def gathered_state(model: nn.Module, left_out: Iterable[Tensor]) -> dict[str, Any]:
    shards = {
        id(own): (layer, layout) for layer in parallel_layers(model) for _, own, layout in layer._shards()
    }
    state, wholes = model.state_dict(keep_vars=True), {}
    unwanted = set(map(id, left_out))
    for key in [key for key, own in state.items() if id(own) in unwanted]:
        del state[key]
    for key, own in state.items():
        # By identity, since wrappers such as activation checkpointing's leave their names out of the keys.
        if isinstance(own, Tensor) and id(own) not in wholes:
            whole = meshes.without_data_parallelism(own)
            if id(own) in shards:
                layer, layout = shards[id(own)]
                whole = layout.join_weights(whole, layer.world)
            wholes[id(own)] = (own, whole)
        state[key] = wholes[id(own)][1] if isinstance(own, Tensor) else own
    for note in getattr(state, "_metadata", {}).values():
        note.pop("tilewire", None)
    return state


@contextmanager
def made_whole(module: nn.Module) -> Iterator[None]:
    """The module with plain and whole parameters. What is written to them is kept. Collective."""
    own = {name: p for name, p in module._parameters.items() if p is not None and not p.is_meta}
    layouts = module._layouts if isinstance(module, ParallelLayer) else {}
    wholes = {}
    with ExitStack() as stack:
        for name, parameter in own.items():
            values = meshes.without_data_parallelism(parameter)
            if isinstance(module, ParallelLayer) and name in layouts:
                values = layouts[name].join_weights(values, module.world)
            wholes[name] = nn.Parameter(values, requires_grad=False)
            if getattr(parameter, "_is_hf_initialized", False):
                wholes[name]._is_hf_initialized = True  # type: ignore[attr-defined]
            stack.enter_context(replaced(module._parameters, name, wholes[name]))
        yield
    for name, parameter in own.items():
        if isinstance(module, ParallelLayer):
            parameter.copy_(module._fit(wholes[name], parameter, layouts.get(name), None))
        else:
            parameter.copy_(meshes.distribute_like(parameter, wholes[name]))
