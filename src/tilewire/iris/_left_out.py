"""The parts of Iris that this layer leaves out, and what to use in their place."""

from typing import NoReturn

_RAW_POINTER = "use torch.as_tensor on an object with a __cuda_array_interface__"
_INSTEAD = {
    "experimental": "write Gluon kernels in Triton, with iris.Context or tw.remote",
    "use_gluon": "leave it False, and the Triton kernels of tw.all_gather and tw.all_to_all run",
    "bench": "use the `tilewire bench` command, or tw.do_bench",
    "tracing": "mark spans with tw.span_begin and tw.span_end, inside `with ctx.world.trace(path)`",
    "tensor_creation": "use the context's own factories, such as ctx.zeros",
    "tensor_from_ptr": _RAW_POINTER,
    "CUDAArrayInterface": _RAW_POINTER,
}
LEFT_OUT_EXPORTS = _INSTEAD.keys() - {"use_gluon"}


def explain(name: str) -> str:
    return f"tilewire leaves out Iris's `{name}`; {_INSTEAD[name]}"


def refuse(name: str) -> NoReturn:
    raise NotImplementedError(explain(name))


class Tracing:
    """`ctx.tracing`, which is always off."""

    enabled = False

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse("tracing")
