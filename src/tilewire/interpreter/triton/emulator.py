"""The interpreter's side of `tilewire.language.target.Emulator`."""

import time

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle as Handle

from tilewire.interpreter.core.access import Provenance
from tilewire.interpreter.core.modes import Mode
from tilewire.interpreter.core.scheduler import scheduler
from tilewire.interpreter.core.validation import translatable
from tilewire.interpreter.core.work import Watch
from tilewire.interpreter.triton.lanes import Lanes
from tilewire.interpreter.triton.numbers import shaped_like
from tilewire.interpreter.triton.pointers import Pointer, provenance_of


class Emulator:
    def load(self, ptr: tl.tensor, mask: tl.tensor, sem: str, scope: str) -> tl.tensor:
        flag, wanted = scheduler.program.expected
        wanted = wanted if flag is ptr else None
        return shaped_like(ptr, Lanes(ptr.handle, mask.handle).atomic_load(Mode("load", sem, scope), wanted))

    def store(self, ptr: tl.tensor, value: tl.tensor, mask: tl.tensor, sem: str, scope: str) -> None:
        Lanes(ptr.handle, mask.handle).atomic_store(Mode("store", sem, scope), value.handle)

    def expect(self, flag: tl.tensor, wanted: tl.tensor) -> None:
        scheduler.program.expected = flag, wanted.handle

    def clock(self) -> tl.tensor:
        return tl.tensor(Handle(np.array([time.monotonic_ns()]), tl.int64), tl.int64)

    def pause(self, flag: tl.tensor, wanted: tl.tensor, seen: tl.tensor, late: tl.tensor) -> None:
        lanes = Lanes(flag.handle, late.handle)
        for loop in scheduler.program.loops:
            loop.paused = True
        is_counted = scheduler.program.expected[0] is flag  # and not tagged
        least = lanes.of(wanted.handle) if is_counted else None
        scheduler.pause([Watch(lanes.addresses, lanes.of(seen.handle), least)])

    def check_remote(self, ptr: tl.tensor, peer: tl.tensor, peers: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        known = peers.handle.data.item()  # the table; or a heap's base, which is all that an Iris kernel has
        heap = next((heap for heap in scheduler.heaps if known == heap.table or known in heap.bases), None)
        if heap is None:
            raise ValueError("tw.remote: the last argument must be `world.peers` of an open world")
        caller = heap.rank if known == heap.table else heap.bases.index(known)
        addresses, ranks = translatable(heap, ptr.handle.data, caller, peer.handle.data)
        provenance = Provenance(provenance_of(ptr.handle.dtype).bounds, heap)
        pointers = Handle(addresses, Pointer(ptr.dtype.element_ty, provenance))
        if addresses.shape != ptr.handle.data.shape:  # it has been broadcast against a block of ranks
            ptr = shaped_like(peer, Handle(addresses, ptr.dtype))
        return tl.tensor(pointers, ptr.type), tl.tensor(Handle(ranks, tl.int32), peer.type)
