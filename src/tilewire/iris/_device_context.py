"""The device functions again, as methods of a value that knows the caller and the heap bases."""

import triton
import triton.language as tl

from tilewire.iris import _device as device
from tilewire.iris._aggregates import aggregate, as_field
from tilewire.iris._events import DeviceTracing
from tilewire.iris._tile_collectives import TileCollectives
from tilewire.language.target import python_builtin

# The tensor that `get_device_context` gives: the rank, the rank count, each heap's base, whether tracing
# is on, the address of its table, then zeros.
BASES_AT = tl.constexpr(2)
TRACING_WORDS = 17


@aggregate
class Context(TileCollectives):
    """Made in a kernel by `Context.initialize`. Its methods take only the peer's rank.

    The fields are `rank`, `world_size`, `heap_bases` (a pointer to W addresses) and `tracing`.
    """

    rank: tl.constexpr | tl.tensor
    world_size: tl.constexpr | tl.tensor
    heap_bases: tl.tensor
    tracing: DeviceTracing

    @python_builtin
    def __init__(self, rank, world_size, heap_bases, tracing):
        self.rank, self.world_size = as_field(rank), as_field(world_size)
        self.heap_bases, self.tracing = heap_bases, tracing

    @staticmethod
    @triton.jit
    def initialize(context_tensor, rank, world_size, tracing=False):
        """The context of `rank`, from `get_device_context()`. Both numbers may be run-time values."""
        heap_bases = context_tensor + BASES_AT
        if tracing:
            table = tl.load(heap_bases + tl.load(context_tensor + 1) + 1).to(tl.pointer_type(tl.uint64))
        else:
            table = context_tensor  # never read
        return Context(rank, world_size, heap_bases, DeviceTracing(tracing, table))

    @triton.jit
    def load(self, pointer, from_rank, mask=None, other=None, cache_modifier=None, volatile=False, hint=None):
        """What `from_rank` holds at `pointer`, in the shape of `pointer`."""
        return device.load(
            pointer, self.rank, from_rank, self.heap_bases, mask, other, cache_modifier, volatile
        )

    @triton.jit
    def store(self, pointer, value, to_rank, mask=None, cache_modifier=None, hint=None):
        """Write `value` at `pointer` on `to_rank`."""
        device.store(pointer, value, self.rank, to_rank, self.heap_bases, mask, hint, cache_modifier)

    @triton.jit
    def get(
        self,
        from_ptr,
        to_ptr,
        from_rank,
        mask=None,
        other=None,
        load_cache_modifier=None,
        store_cache_modifier=None,
        hint=None,
    ):
        """Copy `from_ptr` on `from_rank` to the caller's `to_ptr`, a block of the same shape."""
        values = self.load(from_ptr, from_rank, mask, other, load_cache_modifier)
        tl.store(to_ptr, values, mask=mask, cache_modifier=store_cache_modifier)

    @triton.jit
    def put(
        self,
        from_ptr,
        to_ptr,
        to_rank,
        mask=None,
        other=None,
        load_cache_modifier=None,
        store_cache_modifier=None,
        hint=None,
    ):
        """Copy the caller's `from_ptr` to `to_ptr` on `to_rank`, a block of the same shape."""
        values = tl.load(from_ptr, mask=mask, other=other, cache_modifier=load_cache_modifier)
        self.store(to_ptr, values, to_rank, mask, store_cache_modifier)

    @triton.jit
    def copy(
        self,
        src_ptr,
        dst_ptr,
        from_rank,
        to_rank,
        mask=None,
        other=None,
        load_cache_modifier=None,
        store_cache_modifier=None,
        hint=None,
    ):
        """Copy `src_ptr` on `from_rank` to `dst_ptr` on `to_rank`, a block of the same shape."""
        values = self.load(src_ptr, from_rank, mask, other, load_cache_modifier)
        self.store(dst_ptr, values, to_rank, mask, store_cache_modifier)

    @triton.jit
    def atomic_add(self, pointer, val, to_rank, mask=None, sem=None, scope=None, hint=None):
        """`iris.atomic_add` on `to_rank`; returns the old values, in the shape of `pointer`."""
        return device.atomic_add(pointer, val, self.rank, to_rank, self.heap_bases, mask, sem, scope)

    @triton.jit
    def atomic_sub(self, pointer, val, to_rank, mask=None, sem=None, scope=None, hint=None):
        """`iris.atomic_sub` on `to_rank`; returns the old values, in the shape of `pointer`."""
        return device.atomic_sub(pointer, val, self.rank, to_rank, self.heap_bases, mask, sem, scope)

    @triton.jit
    def atomic_xchg(self, pointer, val, to_rank, mask=None, sem=None, scope=None, hint=None):
        """`iris.atomic_xchg` on `to_rank`; returns the old values, in the shape of `pointer`."""
        return device.atomic_xchg(pointer, val, self.rank, to_rank, self.heap_bases, mask, sem, scope)

    @triton.jit
    def atomic_xor(self, pointer, val, to_rank, mask=None, sem=None, scope=None, hint=None):
        """`iris.atomic_xor` on `to_rank`; returns the old values, in the shape of `pointer`."""
        return device.atomic_xor(pointer, val, self.rank, to_rank, self.heap_bases, mask, sem, scope)

    @triton.jit
    def atomic_and(self, pointer, val, to_rank, mask=None, sem=None, scope=None, hint=None):
        """`iris.atomic_and` on `to_rank`; returns the old values, in the shape of `pointer`."""
        return device.atomic_and(pointer, val, self.rank, to_rank, self.heap_bases, mask, sem, scope)

    @triton.jit
    def atomic_or(self, pointer, val, to_rank, mask=None, sem=None, scope=None, hint=None):
        """`iris.atomic_or` on `to_rank`; returns the old values, in the shape of `pointer`."""
        return device.atomic_or(pointer, val, self.rank, to_rank, self.heap_bases, mask, sem, scope)

    @triton.jit
    def atomic_min(self, pointer, val, to_rank, mask=None, sem=None, scope=None, hint=None):
        """`iris.atomic_min` on `to_rank`; returns the old values, in the shape of `pointer`."""
        return device.atomic_min(pointer, val, self.rank, to_rank, self.heap_bases, mask, sem, scope)

    @triton.jit
    def atomic_max(self, pointer, val, to_rank, mask=None, sem=None, scope=None, hint=None):
        """`iris.atomic_max` on `to_rank`; returns the old values, in the shape of `pointer`."""
        return device.atomic_max(pointer, val, self.rank, to_rank, self.heap_bases, mask, sem, scope)

    @triton.jit
    def atomic_cas(self, pointer, cmp, val, to_rank, sem=None, scope=None, hint=None):
        """`iris.atomic_cas` on `to_rank`; returns the old values, in the shape of `pointer`."""
        return device.atomic_cas(pointer, cmp, val, self.rank, to_rank, self.heap_bases, sem, scope)
