"""Exchange the edges of a grid at every step, with no barrier: `python examples/halo_exchange.py`.

Heat spreads over a torus, of which each rank holds a band of rows. A buffer that is used again needs two
signals: "ready" lets its owner read it, and "consumed" lets the neighbour write it again.
"""

import torch
import triton
import triton.language as tl

import tilewire as tw

ROWS, WIDTH, STRIP = 16, 1024, 512


@triton.jit(do_not_specialize=["step"])
def diffuse(
    new, old, halo, ready, consumed, step, peers, ROWS: tl.constexpr, WIDTH: tl.constexpr, STRIP: tl.constexpr
):
    # A program owns a strip of columns, and a flag of each kind for each side: 0 is above, 1 is below.
    strip, sides = tl.program_id(0), tl.arange(0, 2)
    columns = strip * STRIP + tl.arange(0, STRIP)
    me, ranks = tw.rank(peers), tw.size(peers)
    above, below = (me + ranks - 1) % ranks, (me + 1) % ranks
    neighbours, ours, theirs = tl.where(sides == 0, above, below), 2 * strip + sides, 2 * strip + 1 - sides

    tw.wait(consumed + ours, step - 1, peers)
    tw.put(halo + WIDTH + columns, old + columns, above, peers)
    tw.put(halo + columns, old + (ROWS - 1) * WIDTH + columns, below, peers)
    tw.signal(ready + theirs, step, neighbours, peers)

    tw.wait(ready + ours, step, peers)
    top, bottom = tl.load(halo + columns), tl.load(halo + WIDTH + columns)
    tw.signal(consumed + theirs, step, neighbours, peers)

    rows = tl.arange(0, ROWS)[:, None]
    line = old + rows * WIDTH
    north = tl.where(rows > 0, tl.load(line - WIDTH + columns, mask=rows > 0), top)
    south = tl.where(rows < ROWS - 1, tl.load(line + WIDTH + columns, mask=rows < ROWS - 1), bottom)
    west, east = tl.load(line + (columns + WIDTH - 1) % WIDTH), tl.load(line + (columns + 1) % WIDTH)
    tl.store(new + rows * WIDTH + columns, (north + south + west + east) * 0.25)


def halo_exchange(world, steps=4):
    # Small whole numbers keep a few steps exact.
    grid = torch.randint(16, (world.size * ROWS, WIDTH), generator=torch.Generator().manual_seed(0)).float()
    band, strips = slice(world.rank * ROWS, (world.rank + 1) * ROWS), WIDTH // STRIP
    old, new = grid[band].to(world.device, copy=True), torch.empty(ROWS, WIDTH, device=world.device)
    halo = world.empty(2, WIDTH)
    ready, consumed = world.zeros(2, strips, 2, dtype=torch.int32)
    for step in range(1, steps + 1):
        world.launch(
            diffuse, (strips,), new, old, halo, ready, consumed, step, world.peers, ROWS, WIDTH, STRIP
        )
        old, new = new, old

    for _ in range(steps):
        grid = (grid.roll(1, 0) + grid.roll(-1, 0) + grid.roll(1, 1) + grid.roll(-1, 1)) / 4
    assert torch.equal(old.cpu(), grid[band])
    return f"rank {world.rank} agrees with torch after {steps} steps"


def main():
    print(*tw.spawn(halo_exchange, ranks=3), sep="\n")


if __name__ == "__main__":
    main()
