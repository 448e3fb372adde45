"""What all layers with a sharded weight have in common: their parameters, and saving and loading them."""

import threading
from collections.abc import Callable, Iterator
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layout import Layout
from tilewire.runtime import World, require_world

_FORMAT = 1  # of the note in a state dict's metadata

before_first_layer: list[Callable[[], None]] = []  # each is called once, and then removed

_layers = WeakSet["ParallelLayer"]()
_layers_lock = threading.Lock()


class ParallelLayer(nn.Module):
    world: World
    _layouts: dict[str, Layout]  # of the parameters that differ between ranks
    _packed_parts: tuple[int, ...] = ()  # of plain shards, where DTensors are cut as one part
    _mesh: DeviceMesh | None = None
    _name = "a sharded layer"  # in its model, for errors that a backward pass raises

    def _adopt(self, whole: nn.Module, world: World) -> None:
        require_world(world)
        nn.Module.__init__(self)
        self.world, self._layouts, self.training = world, {}, whole.training
        self._whole_type = type(whole)
        if hasattr(whole, "_is_hf_initialized"):
            self._is_hf_initialized = whole._is_hf_initialized
        self._remember()

    def _adopt_as_it_is(self, whole: nn.Module, world: World) -> None:
        """With all its attributes, for a layer that is still of its class."""
        self._adopt(whole, world)
        vars(self).update({name: value for name, value in vars(whole).items() if name not in vars(self)})
        vars(self).pop("forward", None)
        for name in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
            vars(self)[name] = vars(whole)[name].copy()

    def _remember(self) -> None:
        with _layers_lock:
            while before_first_layer:
                before_first_layer.pop()()
            _layers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._remember()

    @classmethod
    def _of(cls, *arguments: Any, **options: Any) -> Self:
        """This rank's share of a layer, which the caller compares between ranks."""
        layer = cls.__new__(cls)
        layer._shard(*arguments, **options)
        return layer

    def _shard(self, *arguments: Any, **options: Any) -> None:
        raise NotImplementedError

    def _compute(self, *arguments: Any, **options: Any) -> Tensor:
        """The part of `forward` that reads the parameters."""
        raise NotImplementedError

    def _new_whole(self) -> nn.Module:
        """A newly initialised layer of the kind that this one is a shard of."""
        raise NotImplementedError

    def _own(self, name: str, whole: Tensor | None, layout: Layout | None = None) -> None:
        """Register a copy of this rank's share of `whole`; without `layout`, of all of it."""
        if whole is None:
            self.register_parameter(name, None)
            return
        values = meshes.local(whole).detach()
        if layout:
            self._layouts[name], values = layout, layout.take(values, self.world)
        device = values.device if values.is_meta else self.world.device
        values = values.to(device, memory_format=torch.contiguous_format, copy=True)
        self.register_parameter(name, nn.Parameter(values, whole.requires_grad))

    def _shards(self) -> Iterator[tuple[str, Tensor, Layout]]:
        for name, layout in self._layouts.items():
            yield name, getattr(self, name), layout

    @torch.no_grad()
    def _copy_from(self, whole: nn.Module) -> None:
        for name in whole._parameters.keys() & dict(self.named_parameters(recurse=False)).keys():
            parameter = self.get_parameter(name)
            parameter.copy_(self._fit(getattr(whole, name), parameter, self._layouts.get(name), None))

    def reset_parameters(self) -> None:
        """Take this rank's share of a new whole layer. Ranks must draw alike."""
        self._copy_from(self._new_whole())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Plain shards say what they are too: as DTensors if there is a mesh, and in the metadata."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        plain = [item for item in self._shards() if not isinstance(item[1], DTensor)]
        if plain and hasattr(destination, "_metadata"):
            note = {"format": _FORMAT, "rank": self.world.rank, "ranks": self.world.size}
            destination._metadata[prefix[:-1]]["tilewire"] = note
        if plain and not keep_vars and (mesh := self._mesh or meshes.default_mesh(self.world)):
            for name, shard, layout in plain:
                if len(layout.parts) > 1:  # no placement describes it, so each rank saves all of it
                    destination[prefix + name] = layout.join(shard.detach(), self.world)
                else:
                    destination[prefix + name] = meshes.distribute(shard, mesh, layout)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool, *lists: Any
    ) -> None:
        """It takes whole tensors, DTensors, and the shards that this rank saved."""
        for name, parameter in self.named_parameters(recurse=False):
            if isinstance(given := state_dict.get(prefix + name), Tensor):
                try:
                    own = self._fit(given, parameter, self._layouts.get(name), local_metadata.get("tilewire"))
                except _AnotherRanks as other:
                    lists[-1].append(
                        f"{prefix}{name} is the shard of rank {other.args[0]} of {other.args[1]}, and this "
                        f"is rank {self.world.rank} of {self.world.size}; load each rank's own file, or "
                        "save the whole model with tw.nn.full_state_dict(model)"
                    )
                    return
                state_dict[prefix + name] = own
        super()._load_from_state_dict(state_dict, prefix, local_metadata, strict, *lists)

    def _fit(self, given: Tensor, parameter: Tensor, layout: Layout | None, note: Any) -> Tensor:
        """`given` in the form of `parameter`. One of the wrong shape is left for torch to report."""
        world, is_distributed = self.world, meshes.is_on_world(parameter)
        if isinstance(given, DTensor):
            if not meshes.is_on_world(given) or given.device_mesh.ndim > 1:
                return given
            if layout:
                self._require_own(given.device_mesh.get_coordinate()[0], given.device_mesh.size())  # type: ignore[index]
            given = given.to_local()
        elif not layout or given.shape == (
            parameter.shape if is_distributed else layout.whole_shape(parameter)
        ):
            if layout and not is_distributed:
                given = layout.take(given, world).clone(memory_format=torch.contiguous_format)
            return meshes.distribute_like(parameter, given) if given.shape == parameter.shape else given
        else:
            if note:
                self._require_own(note["rank"], note["ranks"])
            if self._packed_parts and given.shape == meshes.local(parameter).shape:
                unit = sum(self._packed_parts) // sum(layout.parts)  # a scale serves a block of features
                packed = Layout(layout.dim, tuple(part // unit for part in self._packed_parts))
                whole = packed.join(given.to(world.device), world)
                given = layout.take(whole, world).clone(memory_format=torch.contiguous_format)
        if is_distributed and self._mesh and given.shape == meshes.local(parameter).shape:
            return meshes.distribute(given, self._mesh, layout)
        return given

    def _require_own(self, rank: int, ranks: int) -> None:
        if (rank, ranks) != (self.world.rank, self.world.size):
            raise _AnotherRanks(rank, ranks)


class _AnotherRanks(Exception):
    pass


def require_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model)}")


def parallel_layers(model: nn.Module) -> list[ParallelLayer]:
    require_model(model)
    return [layer for layer in model.modules() if isinstance(layer, ParallelLayer)]


def all_parallel_layers() -> list[ParallelLayer]:
    """Those of every model in this process."""
    with _layers_lock:
        return list(_layers)
