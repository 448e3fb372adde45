"""When and where a program runs."""

import triton
import triton.language as tl
from triton.language.extra import cuda

from tilewire.language.memory import linear_program_id
from tilewire.language.target import backend, clock, python_builtin
from tilewire.runtime import INTERPRETER

__all__ = ["get_cu_id", "get_xcc_id", "read_realtime"]

_INTERPRETER_SMS = tl.constexpr(INTERPRETER.sms)


@python_builtin
def _has_chiplets(_semantic=None):
    return tl.constexpr(bool(_semantic) and _semantic.builder.options.arch in ("gfx942", "gfx950"))


@triton.jit
def _amd_register(FIELD: tl.constexpr):
    return tl.inline_asm_elementwise("s_getreg_b32 $0, " + FIELD, "=s", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def read_realtime():
    """The device's clock as an int64, in ticks at the rate that `iris.hip.get_wall_clock_rate` gives."""
    return clock() // 10 if backend() == "hip" else clock()


@triton.jit
def get_cu_id():
    """The SM that runs this program, as an int32; on AMD, the compute unit within its shader array."""
    if backend() == "cuda":
        unit = cuda.smid()
    elif backend() == "hip":
        unit = _amd_register("hwreg(HW_REG_HW_ID, 8, 4)")
    else:
        unit = linear_program_id() % _INTERPRETER_SMS
    return unit


@triton.jit
def get_xcc_id():
    """The chiplet that runs this program, as an int32; 0 on a device that has only one."""
    return _amd_register("hwreg(HW_REG_XCC_ID, 0, 4)") if _has_chiplets() else tl.cast(0, tl.int32)
