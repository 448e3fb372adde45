"""A world as a `DeviceMesh`, and tensors on it as DTensors."""

import functools
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.distributed_c10d import _world as process_groups
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from tilewire.nn.layers.layout import Layout
from tilewire.runtime import World, init

NAME = "tp"
_WORKSPACE_SIZE = 256 << 20
# To a gradient that a backward function is given: Python's, and in torch 2.11 the engine's.
_OWN_REFERENCES = 2 if torch.__version__.startswith("2.11.") else 1


def has_process_group(world: World) -> bool:
    """In `split` mode ranks are threads, and a process group would be the same for all of them."""
    return world.mode != "split" and dist.is_available() and dist.is_initialized()


def global_ranks(world: World) -> list[int]:
    """What torch.distributed calls the world's ranks. Collective."""
    return world._exchange("finding the process group", dist.get_rank())


def find_mesh(world: World) -> DeviceMesh | None:
    """The mesh of the world's ranks, if torch.distributed knows them. Collective."""
    if not has_process_group(world):
        return None
    ranks = global_ranks(world)
    return _mesh_of(ranks, world.device.type) if len(set(ranks)) == world.size else None


def world_of(mesh: DeviceMesh) -> World:
    """For a model that torch has sharded. It lasts as long as the process, and its heap holds no tensor."""
    return _world_of(mesh.get_group(), "cpu" if mesh.device_type == "cpu" else "gpu")


@functools.cache
def _world_of(group: Any, mode: str) -> World:
    return init(group=group, mode=mode, heap_size=1 << 20, workspace_size=_WORKSPACE_SIZE)


def default_mesh(world: World) -> DeviceMesh | None:
    """The mesh of the default group, if that is the world. It asks no other rank."""
    if has_process_group(world) and (dist.get_rank(), dist.get_world_size()) == (world.rank, world.size):
        return _mesh_of(list(range(world.size)), world.device.type)
    return None


def _mesh_of(ranks: list[int], device_type: str) -> DeviceMesh:
    """FSDP2 joins only meshes that are cut from equal grids, so this one is cut from a grid of all ranks."""
    groups = (group for group, members in process_groups.pg_group_ranks.items() if list(members) == ranks)
    group = next(groups, None) or dist.new_group(ranks, use_local_synchronization=True)
    size, stride = len(ranks), ranks[1] - ranks[0] if len(ranks) > 1 else 1
    if stride > 0 and dist.get_world_size() % (size * stride) == 0:
        grid = torch.arange(dist.get_world_size(), device="cpu").view(-1, size, stride)
        root = DeviceMesh(device_type, grid, mesh_dim_names=("outer", NAME, "inner"), _init_backend=False)
        root._dim_group_names = [group.group_name] * root.ndim  # only that of NAME is ever used
        root._pg_registry = {group.group_name: group}
        if root[NAME].mesh.tolist() == ranks:
            return root[NAME]
    return DeviceMesh.from_group(group, device_type, mesh_dim_names=(NAME,))


def distribute(own: Tensor, mesh: DeviceMesh, layout: Layout | None = None) -> DTensor:
    """A DTensor that shares the memory of a shard, or without `layout` that of a whole tensor."""
    placement, shape = (Shard(layout.dim), layout.whole_shape(own)) if layout else (Replicate(), own.shape)
    stride = torch.empty(shape, device="meta").stride() if layout else own.stride()
    return DTensor.from_local(own.detach(), mesh, [placement], shape=shape, stride=stride)


def distribute_like(like: Tensor, whole: Tensor) -> Tensor:
    """A copy of this rank's part of `whole`, placed as `like` is. It asks no other rank."""
    if not isinstance(like, DTensor) or isinstance(whole, DTensor):
        return whole
    shape, offset = compute_local_shape_and_global_offset(like.shape, like.device_mesh, like.placements)
    own = whole.detach()[tuple(slice(start, start + n) for start, n in zip(offset, shape, strict=True))]
    own = own.to(like.device_mesh.device_type, memory_format=torch.contiguous_format, copy=True)
    return DTensor.from_local(own, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor, with its gradient."""
    if not isinstance(tensor, DTensor):
        return tensor
    if is_dynamo_compiling():
        return tensor.to_local()
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor._local_tensor
    own: Tensor = _local(tensor) if tensor.is_leaf else tensor.to_local()
    return own


class _Local(torch.autograd.Function):
    """A parameter's `to_local`, at a fraction of its cost on the host."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor) -> Tensor:
        ctx.parameter, ctx.materialize_grads = parameter, False
        return parameter._local_tensor.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> DTensor | None:
        if grad is None:
            return None
        parameter, spec = ctx.parameter, ctx.parameter._spec
        if _is_shared(grad):  # autograd will add to it in place, and cannot see that through a DTensor
            grad = grad.clone()
        if grad.requires_grad or not parameter._local_tensor.is_contiguous():
            return DTensor.from_local(grad, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
        whole = DTensor.__new__(DTensor, grad.contiguous(), spec, requires_grad=False)  # `__init__` is slow
        if not _would_only_be_stored(grad, parameter):
            return whole
        parameter.grad = whole  # autograd would detach it first, which is most of a DTensor's cost here
        return None


def _is_shared(grad: Any) -> bool:
    """Python holds one reference to a view's base here, and so does the view."""
    return bool(grad._use_count() > _OWN_REFERENCES or (grad._is_view() and grad._base._use_count() > 2))


def _would_only_be_stored(grad: Tensor, parameter: DTensor) -> bool:
    """Whether autograd would make it `.grad` with no sum, cast, hook or wait for another stream."""
    return (
        torch.autograd._is_checkpoint_valid()  # it is false in `autograd.grad`, and with `inputs=`
        and parameter.grad is None
        and parameter.requires_grad
        and parameter.grad_dtype is grad.dtype
        and not (parameter._backward_hooks or parameter._post_accumulate_grad_hooks)
        and not (grad.is_cuda and torch._C._cuda_getCurrentRawStream(grad.get_device()))
    )


# Without the Python around them, which serves only functorch and `vjp`.
_local = super(torch.autograd.Function, _Local).apply
_Local._backward_cls.apply = _Local.backward  # type: ignore[attr-defined]


def without_data_parallelism(tensor: Tensor) -> Tensor:
    """This rank's tensor as it was before FSDP2 cut it further. Collective."""
    if not isinstance(tensor, DTensor):
        return tensor.detach()
    mesh = tensor.device_mesh
    if mesh.mesh_dim_names == (NAME,):
        return local(tensor.detach())
    whole = [Replicate()] * mesh.ndim
    kept = [*whole[1:], tensor.placements[-1]] if is_on_world(tensor) else whole
    return cast(DTensor, tensor.detach()).redistribute(placements=kept).to_local()


def is_on_world(tensor: Tensor) -> bool:
    """Whether it is a DTensor that describes tensor parallelism, and not only FSDP2's."""
    return isinstance(tensor, DTensor) and (tensor.device_mesh.mesh_dim_names or ())[-1:] == (NAME,)
