"""Compiling a launch with Triton, and knowing when two launches can share the result."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.runtime.jit import DependenciesFinder
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewire.runtime.device.base import Hardware
from tilewire.runtime.steps import Launch, holds_tensors

_add_callee: Any = getattr(DependenciesFinder, "_update_hash", None)


def prepare_compiler(hardware: Hardware) -> None:
    if hardware.arch.startswith("gfx"):
        # Triton takes a pointer to stay within 2 GiB of a small tensor, and `tw.remote` leaves it.
        triton.knobs.amd.use_buffer_ops = False
    if triton.__version__.startswith(("3.6.", "3.7.")):
        DependenciesFinder._update_hash = _hash_and_add_callee


def _hash_and_add_callee(finder: DependenciesFinder, callee: Any) -> None:
    """Before 3.8, a kernel's key counts a callee's constants only if another kernel has had it hashed.

    So a program that made its first calls in a new order would find none of its kernels on the disk.
    """
    hash(callee)
    _add_callee(finder, callee)


def _neutral(arg: Any) -> Any:
    """Triton compiles in the values within a tuple, so give it ones that say nothing but their type."""
    if not isinstance(arg, tuple):
        return arg
    named_tuple: Any = type(arg)
    fields = zip(arg, named_tuple.__annotations__.values(), strict=True)
    return named_tuple._make(
        2**33 + 1 if kind is tl.int64 else 3 if kind is tl.int32 else value for value, kind in fields
    )


def compile_launch(launch: Launch, args: tuple[Any, ...], hardware: Hardware) -> Any:
    for arg, parameter in zip(args, launch.kernel.params, strict=False):  # `kernel_key` relies on this
        assert type(arg) is not int or parameter.do_not_specialize, f"{parameter.name} needs an integer type"
    options = {"enable_fp_fusion": True, **launch.constants}
    if not hardware.arch.startswith("sm_"):
        options.pop("maxnreg", None)
    if launch.dependent and hardware.supports_pdl:
        options["launch_pdl"] = True
    return launch.kernel.run(*map(_neutral, args), grid=(1,), warmup=True, **options)


def _specialisation(arg: Any) -> Any:
    """What Triton compiles into a kernel of ours, whose integers all have a type and are not specialised."""
    if isinstance(arg, torch.Tensor):
        return arg.dtype, arg.data_ptr() % 16 == 0
    if isinstance(arg, TensorDescriptor):
        return arg.base.dtype, *arg.block_shape
    if holds_tensors(arg):
        return tuple([len(field) if type(field) is tuple else _specialisation(field) for field in arg])
    return arg is None


def kernel_key(launch: Launch, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Triton's own look-up of a compiled kernel costs more than its launch."""
    return (
        launch.kernel.fn,
        launch.dependent,
        launch.beside_gemm,
        *map(_specialisation, args),
        *launch.constants.values(),
    )
