# mypy: disable-error-code="attr-defined"
"""The methods of `Context` that move or reduce one tile.

Tiles are numbered by rows. Where `locks` signals, word t is written by its own rank alone, which releases it
as 1 once tile t is in its `src_view`; the ranks that sum the tile acquire it. The caller clears it.
"""

import triton
import triton.language as tl


@triton.jit
def _number(tile, view):
    return tile.pid_m * tl.cdiv(view.N, tile.block_n) + tile.pid_n


@triton.jit
def _widened(values):
    if values.dtype.is_floating() and values.dtype.primitive_bitwidth < 32:
        values = values.to(tl.float32)
    return values


@triton.jit
def _sum_when_ready(ctx, tile, src_view, lock):
    """Every rank adds the same values in the same order, and so gets the same bits."""
    source, mask = src_view.tile_ptr(tile)
    own = tile.data.to(source.dtype.element_ty)
    total = tl.zeros_like(_widened(own))
    for peer in range(ctx.world_size):
        part = own
        if peer != ctx.rank:
            while ctx.atomic_add(lock, 0, peer, sem="acquire") != 1:
                pass
            part = ctx.load(source, peer, mask)
        total += _widened(part)
    return total


@triton.jit
def _store_everywhere(ctx, target, values, mask):
    for step in range(ctx.world_size):
        ctx.store(target, values, (ctx.rank + step) % ctx.world_size, mask)


class TileCollectives:
    @triton.jit
    def all_reduce_atomic(self, tile, dst_view):
        """Add `tile.data` to `dst_view` on every rank, atomically. The sums are whole after a barrier."""
        target, mask = dst_view.tile_ptr(tile)
        for step in range(self.world_size):
            self.atomic_add(target, tile.data, (self.rank + step) % self.world_size, mask, "relaxed")

    @triton.jit
    def all_reduce_spinlock(self, tile, dst_view, locks):
        """As `all_reduce_atomic`, under a mutex. `locks` has a word for each tile, which is 0 while free."""
        target, mask = dst_view.tile_ptr(tile)
        lock = locks + _number(tile, dst_view)
        for step in range(self.world_size):
            peer = (self.rank + step) % self.world_size
            while self.atomic_cas(lock, 0, 1, peer, "acquire") != 0:
                pass
            self.store(target, _widened(self.load(target, peer, mask)) + _widened(tile.data), peer, mask)
            self.atomic_xchg(lock, 0, peer, sem="release")

    @triton.jit
    def all_reduce_one_shot(self, tile, src_view, dst_view, locks):
        """Write the sum of all ranks' tiles to this rank's `dst_view`.

        `locks` has a word for each tile, numbered by rows. Each rank first stores `tile.data` in its
        `src_view`, and then sets its own word to 1 with `sem="release"` and `scope="sys"`.
        """
        target, mask = dst_view.tile_ptr(tile)
        tl.store(target, _sum_when_ready(self, tile, src_view, locks + _number(tile, dst_view)), mask=mask)

    @triton.jit
    def all_reduce_two_shot(self, tile, src_view, dst_view, locks):
        """As `all_reduce_one_shot`, but rank t mod W sums tile t for all. Read the sums after a barrier."""
        number = _number(tile, dst_view)
        if number % self.world_size == self.rank:
            target, mask = dst_view.tile_ptr(tile)
            _store_everywhere(self, target, _sum_when_ready(self, tile, src_view, locks + number), mask)

    @triton.jit
    def all_reduce_ring(self, tile, src_view, dst_view):
        """Write the sum of the tile of every rank's `src_view` to this rank's `dst_view`.

        It waits for nothing, so a barrier must come first, and the two views must not overlap.
        """
        source, mask = src_view.tile_ptr(tile)
        total = _widened(self.load(source, 0, mask))
        for peer in range(1, self.world_size):
            total += _widened(self.load(source, peer, mask))
        target, mask = dst_view.tile_ptr(tile)
        tl.store(target, total, mask=mask)

    @triton.jit
    def reduce_scatter(self, tile, src_view, dst_view, locks):
        """As `all_reduce_one_shot`, but only the tile's owner gets the sum.

        Each rank owns a run of floor(tiles / W) tiles, and the last rank also owns the rest.
        """
        number = _number(tile, dst_view)
        run = dst_view.number_of_tiles(tile.block_m, tile.block_n) // self.world_size
        if (number >= self.rank * run) & (
            (number < (self.rank + 1) * run) | (self.rank == self.world_size - 1)
        ):
            self.all_reduce_one_shot(tile, src_view, dst_view, locks)

    @triton.jit
    def all_gather(self, tile, dst_view, dim: tl.constexpr):
        """Write `tile.data` into this rank's part of every rank's `dst_view`, which is cut along `dim`."""
        tl.static_assert(dim == 0 or dim == 1, "all_gather: dim must be 0 or 1")
        if dim == 0:
            rows = dst_view.M // self.world_size
            _, _, own = tile.layout(rows, dst_view.N)
            target, mask = dst_view.offset_tile_ptr(tile, self.rank * rows, 0, own)
        else:
            columns = dst_view.N // self.world_size
            _, _, own = tile.layout(dst_view.M, columns)
            target, mask = dst_view.offset_tile_ptr(tile, 0, self.rank * columns, own)
        _store_everywhere(self, target, tile.data, mask)

    @triton.jit
    def gather(self, tile, src_view, source_rank, hint=None):
        """The (block_m, block_n) tile of `source_rank`'s `src_view`, with zeros beyond the matrix."""
        source, mask = src_view.tile_ptr(tile)
        return self.load(source, source_rank, mask, 0)

    @triton.jit
    def all_to_all(self, tile, src_view, dst_view, N_per_rank):
        """Fill a tile of this rank's `dst_view`. A barrier must come first.

        Both views are (M, W * N_per_rank). Block s of rank r's columns is block r of rank s's `src_view`.
        """
        target, inside = dst_view.tile_ptr(tile)
        _, columns = tile.indices()
        first = tile.pid_n * tile.block_n
        last_peer = tl.minimum((first + tile.block_n - 1) // N_per_rank, self.world_size - 1)
        for peer in range(first // N_per_rank, last_peer + 1):
            theirs = inside & (columns // N_per_rank == peer)[None, :]
            source, mask = src_view.offset_tile_ptr(tile, 0, (self.rank - peer) * N_per_rank, theirs)
            self.get(source, target, peer, mask)
