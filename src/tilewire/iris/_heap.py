"""`ctx.heap`: the world's symmetric heap, with Iris's names and errors."""

from typing import Any

import torch

from tilewire.errors import HeapExhausted
from tilewire.iris._lifetime import Worlds
from tilewire.runtime import whole_number


class Heap:
    """The symmetric heap of a context. `bases` is where each rank's lies in this process."""

    def __init__(self, worlds: Worlds) -> None:
        self._worlds = worlds
        heaps = worlds.world._launcher.device.heaps
        self.bases = [heap.data_ptr() for heap in heaps]
        self._start, self._nbytes = self.bases[worlds.world.rank], heaps[worlds.world.rank].nbytes

    def allocate(self, num_elements: int, dtype: torch.dtype, alignment: int = 1024) -> torch.Tensor:
        """A symmetric (num_elements,) tensor, whose offset is a multiple of `alignment`. Collective."""
        nbytes = whole_number("num_elements", num_elements, 0) * dtype.itemsize
        if whole_number("alignment", alignment, 1) & (alignment - 1):
            raise ValueError(f"alignment must be a power of two; got {alignment}")
        # Only a block shows where it lies. One with too little padding is given back, alike on every rank.
        padding = 0
        while True:
            block = self._make("empty", padding + max(nbytes, 1), dtype=torch.uint8)
            skipped = (self._start - block.data_ptr()) % alignment
            if skipped <= padding:
                return block[skipped : skipped + nbytes].view(dtype)
            padding = skipped
            del block

    def is_symmetric(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor`, of any shape, lies on this rank's heap. An empty one always does."""
        return tensor.numel() == 0 or 0 <= tensor.data_ptr() - self._start < self._nbytes

    on_symmetric_heap = owns_tensor = is_symmetric

    @property
    def allocator(self) -> "Heap":
        """The heap is its own allocator."""
        return self

    def _make(self, factory: str, *args: Any, **options: Any) -> torch.Tensor:
        try:
            return self._worlds.keep_open_for(getattr(self._worlds.world, factory)(*args, **options))
        except HeapExhausted as error:
            raise MemoryError(str(error)) from None
