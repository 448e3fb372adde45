"""Iris's device functions.

Pointers are scalars or blocks of the caller's own addresses, and values and masks broadcast against them.
In every function but `copy` the first rank is the caller and the second is the peer, whatever their names.
`hint` is accepted and never needed: the translation keeps what the compiler knows about a pointer.
"""

import triton
import triton.language as tl

from tilewire.language import layout
from tilewire.language.memory import displaced
from tilewire.language.target import backend, emulate


@triton.jit
def _translate(pointer, caller, peer, heap_bases):
    own = tl.load(heap_bases + caller).to(tl.int64)
    if backend() == "cpu":
        pointer, peer = emulate("check_remote", pointer, tl.cast(peer, tl.int32), own)
    return displaced(pointer, (tl.load(heap_bases + peer).to(tl.int64) - own) // layout.HEAP_ALIGNMENT)


@triton.jit
def _atomic_target(pointer, caller, peer, heap_bases, sem):
    if sem != "relaxed" and sem != "acquire":
        tl.debug_barrier()  # before Triton 3.9, a release covers only the writes of the thread that makes it
    return _translate(pointer, caller, peer, heap_bases)


@triton.constexpr_function
def _or_system(scope: str | None) -> str:
    return scope or "sys"


@triton.constexpr_function
def _unless_volatile(cache_modifier: str | None, volatile: bool) -> str:
    """ptxas refuses the two together, and a volatile load is not served from a cache anyway."""
    return "" if volatile else cache_modifier or ""


@triton.jit
def load(
    pointer,
    to_rank,
    from_rank,
    heap_bases,
    mask=None,
    other=None,
    cache_modifier=None,
    volatile=False,
    hint=None,
):
    """What `from_rank` holds at `pointer`, in the shape of `pointer`. The caller is `to_rank`."""
    source = _translate(pointer, to_rank, from_rank, heap_bases)
    MODIFIER: tl.constexpr = _unless_volatile(cache_modifier, volatile)
    return tl.load(source, mask=mask, other=other, cache_modifier=MODIFIER, volatile=volatile)


@triton.jit
def store(pointer, value, from_rank, to_rank, heap_bases, mask=None, hint=None, cache_modifier=None):
    """Write `value` at `pointer` on `to_rank`. The caller is `from_rank`."""
    target = _translate(pointer, from_rank, to_rank, heap_bases)
    tl.store(target, value, mask=mask, cache_modifier=cache_modifier)


@triton.jit
def get(
    from_ptr,
    to_ptr,
    from_rank,
    to_rank,
    heap_bases,
    mask=None,
    other=None,
    load_cache_modifier=None,
    store_cache_modifier=None,
    hint=None,
):
    """Copy `from_ptr` on `to_rank` to the caller's `to_ptr`, a block of the same shape in any memory.

    The caller is `from_rank`, though the data flows towards it.
    """
    values = load(from_ptr, from_rank, to_rank, heap_bases, mask, other, load_cache_modifier)
    tl.store(to_ptr, values, mask=mask, cache_modifier=store_cache_modifier)


@triton.jit
def put(
    from_ptr,
    to_ptr,
    from_rank,
    to_rank,
    heap_bases,
    mask=None,
    other=None,
    load_cache_modifier=None,
    store_cache_modifier=None,
    hint=None,
):
    """Copy the caller's `from_ptr`, in any memory, to `to_ptr` on `to_rank`, a block of the same shape."""
    values = tl.load(from_ptr, mask=mask, other=other, cache_modifier=load_cache_modifier)
    store(to_ptr, values, from_rank, to_rank, heap_bases, mask, hint, store_cache_modifier)


@triton.jit
def copy(
    src_ptr,
    dst_ptr,
    from_rank,
    to_rank,
    cur_rank,
    heap_bases,
    mask=None,
    other=None,
    load_cache_modifier=None,
    store_cache_modifier=None,
    hint=None,
):
    """Copy `src_ptr` on `from_rank` to `dst_ptr` on `to_rank`, a block of the same shape.

    The caller is `cur_rank`, which may be either of them or a third.
    """
    values = load(src_ptr, cur_rank, from_rank, heap_bases, mask, other, load_cache_modifier)
    store(dst_ptr, values, cur_rank, to_rank, heap_bases, mask, hint, store_cache_modifier)


@triton.jit
def atomic_add(pointer, val, from_rank, to_rank, heap_bases, mask=None, sem=None, scope=None, hint=None):
    """Add `val` at `pointer` on `to_rank`; returns the old values, in the shape of `pointer`.

    In every atomic the caller is `from_rank`, `sem` defaults to "acq_rel" and `scope` to "sys".
    """
    target = _atomic_target(pointer, from_rank, to_rank, heap_bases, sem)
    return tl.atomic_add(target, val, mask=mask, sem=sem, scope=_or_system(scope))


@triton.jit
def atomic_sub(pointer, val, from_rank, to_rank, heap_bases, mask=None, sem=None, scope=None, hint=None):
    """Subtract `val` at `pointer` on `to_rank`; returns the old values, in the shape of `pointer`."""
    negated = -tl.cast(val, pointer.dtype.element_ty)
    return atomic_add(pointer, negated, from_rank, to_rank, heap_bases, mask, sem, scope)


@triton.jit
def atomic_xchg(pointer, val, from_rank, to_rank, heap_bases, mask=None, sem=None, scope=None, hint=None):
    """Write `val` at `pointer` on `to_rank`; returns the old values, in the shape of `pointer`."""
    target = _atomic_target(pointer, from_rank, to_rank, heap_bases, sem)
    return tl.atomic_xchg(target, val, mask=mask, sem=sem, scope=_or_system(scope))


@triton.jit
def atomic_xor(pointer, val, from_rank, to_rank, heap_bases, mask=None, sem=None, scope=None, hint=None):
    """Exclusive-or `val` in at `pointer` on `to_rank`; returns the old values, in the shape of `pointer`."""
    target = _atomic_target(pointer, from_rank, to_rank, heap_bases, sem)
    return tl.atomic_xor(target, val, mask=mask, sem=sem, scope=_or_system(scope))


@triton.jit
def atomic_and(pointer, val, from_rank, to_rank, heap_bases, mask=None, sem=None, scope=None, hint=None):
    """And `val` in at `pointer` on `to_rank`; returns the old values, in the shape of `pointer`."""
    target = _atomic_target(pointer, from_rank, to_rank, heap_bases, sem)
    return tl.atomic_and(target, val, mask=mask, sem=sem, scope=_or_system(scope))


@triton.jit
def atomic_or(pointer, val, from_rank, to_rank, heap_bases, mask=None, sem=None, scope=None, hint=None):
    """Or `val` in at `pointer` on `to_rank`; returns the old values, in the shape of `pointer`."""
    target = _atomic_target(pointer, from_rank, to_rank, heap_bases, sem)
    return tl.atomic_or(target, val, mask=mask, sem=sem, scope=_or_system(scope))


@triton.jit
def atomic_min(pointer, val, from_rank, to_rank, heap_bases, mask=None, sem=None, scope=None, hint=None):
    """Keep at most `val` at `pointer` on `to_rank`; returns the old values, in the shape of `pointer`."""
    target = _atomic_target(pointer, from_rank, to_rank, heap_bases, sem)
    return tl.atomic_min(target, val, mask=mask, sem=sem, scope=_or_system(scope))


@triton.jit
def atomic_max(pointer, val, from_rank, to_rank, heap_bases, mask=None, sem=None, scope=None, hint=None):
    """Keep at least `val` at `pointer` on `to_rank`; returns the old values, in the shape of `pointer`."""
    target = _atomic_target(pointer, from_rank, to_rank, heap_bases, sem)
    return tl.atomic_max(target, val, mask=mask, sem=sem, scope=_or_system(scope))


@triton.jit
def atomic_cas(pointer, cmp, val, from_rank, to_rank, heap_bases, sem=None, scope=None, hint=None):
    """Write `val` where `to_rank` holds `cmp` at `pointer`; returns the old values, in its shape."""
    target = _atomic_target(pointer, from_rank, to_rank, heap_bases, sem)
    return tl.atomic_cas(target, cmp, val, sem=sem, scope=_or_system(scope))
