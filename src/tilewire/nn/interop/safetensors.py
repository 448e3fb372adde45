"""Loading a whole model's safetensors into a sharded model, one tensor at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from tilewire.nn.layers import mesh as meshes
from tilewire.nn.layers.layer import ParallelLayer, parallel_layers
from tilewire.nn.layers.quantized import SCALE
from tilewire.nn.plan.styles import tied_weights

_INDEX = "model.safetensors.index.json"


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def load_safetensors(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Load an unsharded model's weights into a sharded one. No rank holds more than one of them whole.

    `path` is a safetensors file, or a folder that `save_pretrained` wrote. A model on the meta device is
    moved to its world's device. If a weight is missing or has another shape, it raises a `ValueError` and
    changes nothing. It needs the `safetensors` package.
    """
    if not (layers := parallel_layers(model)):
        raise ValueError("the model has no sharded layers; call tw.nn.parallelize first")
    files = {name: (file, shape) for file in _files(Path(path)) for name, shape in _shapes(file)}
    targets = _targets(model, files, Path(path))
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        _materialise(model, layers[0].world.device)
    for name, key in targets.items():
        with _opened(files[key][0]) as file:
            _load(model, name, file.get_tensor(key))


def _files(path: Path) -> list[Path]:
    if (path / _INDEX).is_file():
        try:
            names = msgspec.json.decode((path / _INDEX).read_text("utf-8-sig"), type=_Index).weight_map
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise ValueError(f"{path / _INDEX} is no index of safetensors files: {error}") from None
        return [path / name for name in sorted(set(names.values()))]
    return [path / "model.safetensors" if path.is_dir() else path]


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is no complete safetensors file: {error}") from None


def _shapes(path: Path) -> list[tuple[str, list[int]]]:
    with _opened(path) as file:
        return [(name, file.get_slice(name).get_shape()) for name in file.keys()]  # noqa: SIM118


def _targets(model: nn.Module, files: dict[str, tuple[Path, list[int]]], path: Path) -> dict[str, str]:
    """The key in the files for each tensor of the model. Tied weights are saved once."""
    aliases = {name: names for names in tied_weights(model) for name in names}
    prefix = f"{getattr(model, 'base_model_prefix', '')}."  # which a base model's files lack
    targets, missing, state = {}, [], model.state_dict(keep_vars=True)
    for name, own in state.items():
        keys = [
            key for alias in (name, *aliases.get(name, ())) for key in (alias, alias.removeprefix(prefix))
        ]
        if (key := next((key for key in keys if key in files), None)) is None:
            missing.append(name)
        elif files[key][1] != list(shape := _whole_shape(model, name, own)):
            raise ValueError(f"{key} is {tuple(files[key][1])} in {path}, and {tuple(shape)} in the model")
        elif key + SCALE in files and name + SCALE not in state:
            raise ValueError(
                f"{key} has scales in {path}, and the model has none for it; before sharding, give the model "
                "its fp8 layers with transformers.integrations.replace_with_fp8_linear"
            )
        else:
            targets[name] = key
    if missing:
        more = f" and {len(missing) - 1} more of the model's tensors" if missing[1:] else ""
        raise ValueError(
            f"{path} lacks {missing[0]}{more}; the names in it must be those of the model's state_dict(), as "
            "save_pretrained(..., save_original_format=False) writes them"
        )
    return targets


def _owner(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    prefix, _, own = name.rpartition(".")
    return model.get_submodule(prefix), own


def _whole_shape(model: nn.Module, name: str, tensor: Tensor) -> torch.Size:
    owner, own = _owner(model, name)
    layout = owner._layouts.get(own) if isinstance(owner, ParallelLayer) else None
    return layout.whole_shape(tensor) if layout else tensor.shape


def _materialise(model: nn.Module, device: torch.device) -> None:
    """No file holds a buffer that is not persistent, so the model must compute it again."""
    ties = tied_weights(model)
    unsaved = [
        module
        for module in model.modules()
        if any(getattr(module._buffers.get(n), "is_meta", False) for n in module._non_persistent_buffers_set)
    ]
    initialise: Any = getattr(model, "_init_weights", None)
    if not initialise and (stuck := [m for m in unsaved if not hasattr(m, "reset_parameters")]):
        raise ValueError(
            f"{type(stuck[0]).__name__} has a buffer on the meta device that no file holds; give it a method "
            "reset_parameters(), or make that buffer on a real device"
        )
    model._apply(lambda x: torch.empty_like(x, device=device) if x.is_meta else x.to(device))
    for first, *others in ties:
        for owner, own in (_owner(model, name) for name in others):
            setattr(owner, own, model.get_parameter(first))
    for module in unsaved:
        initialise(module) if initialise else module.reset_parameters()  # type: ignore[operator]


@torch.no_grad()
def _load(model: nn.Module, name: str, whole: Tensor) -> None:
    owner, own = _owner(model, name)
    target = getattr(owner, own)
    if isinstance(owner, ParallelLayer):
        target.copy_(owner._fit(whole, target, owner._layouts.get(own), None))
    else:
        target.copy_(meshes.distribute_like(target, whole))
