"""The few primitives whose code depends on where a kernel runs: NVIDIA, AMD or the interpreter."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer
from triton.language.extra.hip import memrealtime

_F = TypeVar("_F", bound=Callable[..., Any])


class Emulator(Protocol):
    """What the interpreter provides in place of instructions that Triton has no portable form of."""

    def load(self, ptr: tl.tensor, mask: tl.tensor, sem: str, scope: str) -> tl.tensor:
        """An atomic load (not a read-modify-write). Masked elements read as 0."""

    def store(self, ptr: tl.tensor, value: tl.tensor, mask: tl.tensor, sem: str, scope: str) -> None:
        """An atomic store (not a read-modify-write)."""

    def expect(self, flag: tl.tensor, wanted: tl.tensor) -> None:
        """The loads of `flag` that follow wait for `wanted`, so the checker lets them see nothing later."""

    def clock(self) -> tl.tensor:
        """Monotonic nanoseconds, as an int64 scalar."""

    def pause(self, flag: tl.tensor, wanted: tl.tensor, seen: tl.tensor, late: tl.tensor) -> None:
        """Let other programs run: this one can do nothing until a `late` flag differs from `seen`."""

    def check_remote(self, ptr: tl.tensor, peer: tl.tensor, peers: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        """The `ptr` and `peer` to translate in place of these, so that a stray access is an error."""


_emulator: Emulator


def install(emulator: Emulator) -> None:
    global _emulator
    _emulator = emulator


def python_builtin(fn: _F) -> _F:
    """Let kernels call `fn` as plain Python: at compile time on a GPU, where it is given `_semantic`."""
    fn.__triton_builtin__ = True  # type: ignore[attr-defined]
    return fn


@python_builtin
def emulate(name: str, *args: Any) -> Any:
    return getattr(_emulator, name)(*(arg.value if isinstance(arg, tl.constexpr) else arg for arg in args))


@python_builtin
def backend(_semantic: Any = None) -> tl.constexpr:
    """ "cuda", "hip" or "cpu": the target being compiled for, whichever driver is active."""
    return tl.constexpr(_semantic.builder.options.backend_name if _semantic else "cpu")


@python_builtin
def hopper_or_later(_semantic: Any = None) -> tl.constexpr:
    return tl.constexpr(backend(_semantic) == "cuda" and int(_semantic.builder.options.arch[2:]) >= 90)


@python_builtin
def on_hopper(_semantic: Any = None) -> tl.constexpr:
    return tl.constexpr(backend(_semantic) == "cuda" and _semantic.builder.options.arch == "sm90")


@python_builtin
def threads(_semantic: Any = None) -> tl.constexpr:
    options = _semantic and _semantic.builder.options
    return tl.constexpr(options.num_warps * options.warp_size if options else 1)


@triton.constexpr_function
def _predicated(access: str, sem: str, scope: str, bits: int) -> str:
    operands = "$0, [$1]" if access == "ld" else "[$1], $3"
    return (
        f"{{ .reg .pred on; setp.ne.b32 on, $2, 0; mov.b{bits} $0, 0; "
        f"@on {access}.{sem}.{scope}.global.b{bits} {operands}; }}"
    )


@triton.constexpr_function
def _registers(access: str, bits: int) -> str:
    word = "l" if bits == 64 else "r"
    return f"=&{word},l,r" + ("" if access == "ld" else f",{word}")


@triton.jit
def _instruction(TEXT: tl.constexpr):
    tl.inline_asm_elementwise(TEXT + " mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def atomic_load(ptr, mask, SEM: tl.constexpr, SCOPE: tl.constexpr):
    """A true load, because a link without atomics would let a read-modify-write lose a peer's store."""
    BITS: tl.constexpr = ptr.dtype.element_ty.primitive_bitwidth
    mask = tl.cast(mask, tl.int1)
    if backend() == "cuda":
        seen = tl.inline_asm_elementwise(
            _predicated("ld", SEM, SCOPE, BITS),
            _registers("ld", BITS),
            [ptr.to(tl.int64), mask.to(tl.int32)],
            ptr.dtype.element_ty,
            is_pure=False,
            pack=1,
        )
    elif backend() == "hip":
        seen = tl.atomic_add(ptr, 0, mask=mask, sem=SEM, scope=SCOPE)
    else:
        seen = emulate("load", ptr, mask, SEM, SCOPE)
    return seen


@triton.jit
def atomic_store(ptr, value, mask, SEM: tl.constexpr, SCOPE: tl.constexpr):
    """A true store. Every thread that holds an element stores it: see `one_per_thread`."""
    value, mask = tl.cast(value, ptr.dtype.element_ty), tl.cast(mask, tl.int1)
    BITS: tl.constexpr = ptr.dtype.element_ty.primitive_bitwidth
    if backend() == "cuda":
        tl.inline_asm_elementwise(
            _predicated("st", SEM, SCOPE, BITS),
            _registers("st", BITS),
            [ptr.to(tl.int64), mask.to(tl.int32), value],
            ptr.dtype.element_ty,
            is_pure=False,
            pack=1,
        )
    elif backend() == "hip":
        tl.atomic_xchg(ptr, value, mask=mask, sem=SEM, scope=SCOPE)
    else:
        emulate("store", ptr, value, mask, SEM, SCOPE)


@triton.jit
def _in_rows(x, ROWS: tl.constexpr):
    if len(x.shape) == 1:  # noqa: SIM108
        row = x[None, :]
    else:  # as integers, because Triton 3.6 cannot reshape pointers for AMD
        row = tl.reshape(x.to(tl.int64), (1, x.numel)).to(x.dtype)
    return tl.broadcast_to(row, (ROWS, x.numel))


@triton.jit
def one_per_thread(ptr, value, mask):
    """Broadcast the three to one shape in which no two threads hold the same unmasked element.

    Triton copies a scalar or a small block to every warp and takes the copies to be equal. For a flag
    they are not: warps would disagree about leaving a spin, and each would repeat a store.
    """
    ptr, value = tl.broadcast(ptr + tl.zeros((1,), tl.int32), tl.cast(value, ptr.dtype.element_ty))
    ptr, mask = tl.broadcast(ptr, tl.cast(mask, tl.int1))
    value = tl.broadcast_to(value, ptr.shape)
    if ptr.numel < threads():
        ROWS: tl.constexpr = threads() // ptr.numel
        first_row = tl.arange(0, ROWS)[:, None] == 0
        ptr, value, mask = _in_rows(ptr, ROWS), _in_rows(value, ROWS), _in_rows(mask, ROWS) & first_row
    return ptr, value, mask


@triton.jit
def uniform(x):
    """One thread's value of a scalar that threads may see differently, so that all take one branch."""
    if backend() != "cpu":
        x = tl.sum(tl.where(tl.arange(0, threads()) == 0, x, 0)).to(x.dtype)
    return x


@triton.jit
def first_thread():
    """True in one thread of the program. On other targets, scalar atomics keep to one anyway."""
    if backend() == "cuda":
        first = (
            tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, is_pure=True, pack=1) == 0
        )
    else:
        first = tl.cast(True, tl.int1)
    return first


@triton.jit
def clock():
    """Nanoseconds on the device's clock."""
    if backend() == "cuda":
        now = globaltimer()
    elif backend() == "hip":
        now = memrealtime() * 10  # it ticks at 100 MHz
    else:
        now = emulate("clock")
    return now


@triton.jit
def nap():
    """Leave the link and the SM's issue slots to others between two polls."""
    if backend() == "cuda":
        _instruction("nanosleep.u32 200;")


@triton.jit
def quiet_barrier():
    """`tl.debug_barrier`, for a loop that must stay pipelined: Triton pipelines none in which it sees one."""
    if backend() == "cuda":
        _instruction("bar.sync 0;")
    else:
        tl.debug_barrier()


# A loop that never repeats. ptxas moves nothing across it.
_SCHEDULING_BARRIER = tl.constexpr("""{ .reg .pred p; .reg .b32 bytes;
    AGAIN: mov.u32 bytes, %dynamic_smem_size; setp.eq.u32 p, bytes, 1;
    @p nanosleep.u32 1; @p bra.uni AGAIN; }""")


@triton.jit
def fma_before_next_dot(x, y, z):
    """`x * y + z`. Otherwise ptxas starts the next `dot` first, and spills as it holds both products."""
    if hopper_or_later():
        z = tl.inline_asm_elementwise(
            "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [x, y, z], tl.float32, False, 1
        )
        _instruction(_SCHEDULING_BARRIER)
    else:
        z += x * y
    return z


@triton.jit
def finish_descriptor_stores():
    """Before Triton 3.8, a release does not cover tensor-descriptor stores that are still in flight."""
    if hopper_or_later():
        _instruction("cp.async.bulk.wait_group 0;")


@triton.jit
def fence_descriptor_loads():
    """Order later tensor-descriptor loads, which use another memory proxy, after an acquire."""
    if hopper_or_later():
        _instruction("fence.proxy.async.global;")


@triton.jit
def launch_dependents():
    """Let the next kernel on the stream start beside this one, if it is a dependent launch (PDL)."""
    if hopper_or_later():
        _instruction("griddepcontrol.launch_dependents;")


@triton.jit
def wait_for_primary():
    """Keep a dependent launch alive until its primary has ended, so that the stream's order holds."""
    if hopper_or_later():
        _instruction("griddepcontrol.wait;")
