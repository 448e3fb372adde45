"""The parts of Iris that this layer leaves out, and what to use in their place."""

from typing import NoReturn

_RAW_POINTER = "use torch.as_tensor on an object with a __cuda_array_interface__"
_TRITON = "write Gluon kernels in Triton, with iris.Context or tw.remote"
_INSTEAD = {
    "experimental": _TRITON,
    "gluon": _TRITON,
    "use_gluon": "leave it False, and the Triton kernels of tw.all_gather and tw.all_to_all run",
    "bench": "use the `tilewire bench` command, or tw.do_bench",
    "trace=True": "make the call inside `with ctx.world.trace(path)`",
    "tensor_creation": "use the context's own factories, such as ctx.zeros",
    "tensor_from_ptr": _RAW_POINTER,
    "CUDAArrayInterface": _RAW_POINTER,
}
LEFT_OUT_EXPORTS = _INSTEAD.keys() - {"use_gluon", "trace=True"}


def explain(name: str) -> str:
    return f"tilewire leaves out Iris's `{name}`; {_INSTEAD[name]}"


def refuse(name: str) -> NoReturn:
    raise NotImplementedError(explain(name))
