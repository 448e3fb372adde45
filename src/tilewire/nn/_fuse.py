"""Running a model that torch or transformers has sharded on our fused operations."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from tilewire import ops
from tilewire.nn.interop import compiler
from tilewire.nn.layers.layer import require_model
from tilewire.nn.layers.mesh import local, world_of
from tilewire.nn.layers.operators import column_linear
from tilewire.ops.core import autocast, own_slice
from tilewire.runtime import World, require_world

_Model = TypeVar("_Model", bound=nn.Module)


@dataclass
class _Style:
    """What a `ColwiseParallel` or a `RowwiseParallel`, of either library, was told."""

    is_colwise: bool
    mesh: DeviceMesh
    takes: Placement
    gives: Placement
    gives_local: bool
    hooks: tuple[int, int] | None = None  # the keys of torch's two


def fuse(model: _Model, world: World | None = None) -> _Model:
    """Run the column-wise and row-wise `Linear` layers of `model` on fused operations, in place.

    Collective. `model` was sharded by torch's `parallelize_module`, or by `from_pretrained` with a
    `tp_plan`. Its parameters and results stay as they are. A layer whose features do not divide among the
    ranks is left alone. Without a `world`, one is made of the model's mesh, and lasts as long as the process.
    """
    require_model(model)
    linears = [
        m for m in model.modules() if isinstance(m, nn.Linear) and type(m).forward is nn.Linear.forward
    ]
    styles = {
        layer: style for layer in linears if (style := _torchs_style(layer) or _transformers_style(layer))
    }
    if not styles and not any(getattr(layer.forward, "func", None) is _forward for layer in linears):
        raise ValueError(
            "fuse found no Linear layer that parallelize_module or from_pretrained has sharded; to shard a "
            "model, call tw.nn.parallelize"
        )
    if world is not None:
        require_world(world)
        if any((s.mesh.get_local_rank(), s.mesh.size()) != (world.rank, world.size) for s in styles.values()):
            raise ValueError(f"{world} does not have the ranks of the model's mesh; leave it out")
    compiler.install()
    for layer, style in styles.items():
        if layer.weight.shape[not style.is_colwise] % style.mesh.size():
            continue
        if style.hooks:
            del layer._forward_pre_hooks[style.hooks[0]], layer._forward_hooks[style.hooks[1]]
        vars(layer)["forward"] = functools.partial(_forward, layer, style, world or world_of(style.mesh))
    return model


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def _torchs_style(layer: nn.Module) -> _Style | None:
    """A style leaves nothing behind but two hooks, which hold its options."""
    found = {}
    for name, hooks in ("input_fn", layer._forward_pre_hooks), ("output_fn", layer._forward_hooks):
        for key, hook in hooks.items():
            if isinstance(prepare := _closure(hook).get(name), functools.partial):
                found[prepare.func.__qualname__] = (key, prepare.args, _closure(hook)["device_mesh"])
    for kind in "ColwiseParallel", "RowwiseParallel":
        before, after = found.get(f"{kind}._prepare_input_fn"), found.get(f"{kind}._prepare_output_fn")
        if before and after:
            ((takes,), _), ((gives,), gives_local) = before[1], after[1]
            return _Style(
                kind == "ColwiseParallel", before[2], takes, gives, gives_local, (before[0], after[0])
            )
    return None


def _transformers_style(layer: nn.Module) -> _Style | None:
    """A style wraps `forward`."""
    closure = _closure(vars(layer).get("forward"))
    style: Any = closure.get("self")
    if (kind := type(style).__name__) not in ("ColwiseParallel", "RowwiseParallel"):
        return None
    options = style.input_layouts, style.output_layouts, style.use_local_output
    return _Style(kind == "ColwiseParallel", closure["mesh"], *options)


def _forward(layer: nn.Linear, style: _Style, world: World, input: Tensor) -> Tensor:
    x, takes = input, style.takes
    if isinstance(x, DTensor):
        takes = x.placements[0] if _is_even(x.placements[0], x, world) else Replicate()
        x = local(x if takes == x.placements[0] else x.redistribute(placements=[takes]))
    if not (takes.is_replicate() or type(takes) is Shard):
        x, takes = _placed(x, takes, Replicate(), style.mesh), Replicate()
    multiply = _multiply_colwise if style.is_colwise else _multiply_rowwise
    weight, bias = local(layer.weight), None if layer.bias is None else local(layer.bias)
    y, gives = multiply(x if x.ndim > 1 else x[None], weight, bias, takes, style, world)
    if x.ndim == 1:
        y = y[0]
    if style.gives_local and _dim(gives, y) == _dim(style.gives, y) and not style.gives.is_partial():
        return y
    result = DTensor.from_local(y, style.mesh, [gives]).redistribute(placements=[style.gives])
    return result.to_local() if style.gives_local else result


def _multiply_colwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, takes: Placement, style: _Style, world: World
) -> tuple[Tensor, Placement]:
    dim = _dim(takes, x)
    if dim is not None and dim != -1:
        return ops.all_gather_matmul(x, weight.T, world, dim=dim, bias=bias), Shard(-1)
    if dim == -1:
        x = ops.all_gather(x, world, dim=-1)
    if style.gives.is_replicate():
        return ops.matmul_all_gather(x, weight.T, world, bias=bias), Replicate()
    if x.requires_grad and torch.is_grad_enabled():
        return column_linear(autocast(x), autocast(weight), autocast(bias), world._name), Shard(-1)
    return nn.functional.linear(x, weight, bias), Shard(-1)


def _multiply_rowwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, takes: Placement, style: _Style, world: World
) -> tuple[Tensor, Placement]:
    if takes.is_replicate():
        x = own_slice(x, -1, world._name)
    elif _dim(takes, x) != -1:
        x = _placed(x, takes, Shard(-1), style.mesh)
    if (dim := _dim(style.gives, x)) not in (None, -1) and _is_even(style.gives, x, world):
        return ops.matmul_reduce_scatter(x, weight.T, world, dim=dim or 0, bias=bias), style.gives
    return ops.matmul_all_reduce(x, weight.T, world, bias=bias), Replicate()


def _dim(placement: Placement, x: Tensor) -> int | None:
    """The dimension that is divided, counted from the end."""
    return placement.dim % x.ndim - x.ndim if isinstance(placement, Shard) else None


def _is_even(placement: Placement, whole: Tensor, world: World) -> bool:
    dim = _dim(placement, whole)
    return placement.is_replicate() if dim is None else whole.shape[dim] % world.size == 0


def _placed(x: Tensor, before: Placement, after: Placement, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(x, mesh, [before]).redistribute(placements=[after]).to_local()
