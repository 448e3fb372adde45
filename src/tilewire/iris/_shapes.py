"""Checking the 2-D shapes that `ccl` and `ops` take."""

import torch


def _require_tensor(operation: str, name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{operation}: {name} must be a tensor; got {type(tensor)}")


def matrix_shape(operation: str, name: str, tensor: torch.Tensor) -> tuple[int, int]:
    _require_tensor(operation, name, tensor)
    if tensor.ndim != 2:
        raise ValueError(f"{operation}: {name} must have two dimensions; got {tuple(tensor.shape)}")
    return tensor.shape[0], tensor.shape[1]


def require_shape(operation: str, name: str, tensor: torch.Tensor, *shape: int) -> None:
    _require_tensor(operation, name, tensor)
    if tensor.shape != shape:
        raise ValueError(f"{operation}: {name} must have shape {shape}; got {tuple(tensor.shape)}")
