"""Write your own GEMM that communicates: `python examples/fused_gemm.py`.

Each rank multiplies by its own columns of B, and stores every tile into all ranks' outputs as soon as it is
finished. `tw.matmul_all_gather` is the tuned form of this.
"""

import torch
import triton
import triton.language as tl

import tilewire as tw

BLOCK_M, BLOCK_N, BLOCK_K = 128, 128, 64


@triton.jit
def gemm_all_gather(
    a,
    b,
    out,
    m,
    n,
    k,
    peers,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    me, ranks = tw.rank(peers), tw.size(peers)
    tiles_m, tiles_n = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    tw.barrier(peers)  # every rank has begun this launch, so it is done with its last output
    for tile in range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0)):
        tile_m, tile_n = tw.tile_coords(tile, tiles_m, tiles_n, 8)
        product = tw.gemm_tile(a, b, tile_m * BLOCK_M, tile_n * BLOCK_N, k, A_T, B_T).to(out.dtype.element_ty)
        rows = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        columns = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        at = (rows.to(tl.int64) * ranks + me) * n + columns
        for distance in range(ranks):  # each rank starts at a different peer, which spreads the traffic
            theirs = tw.remote(out, (me + distance) % ranks, peers)
            tl.store(theirs + at, product, mask=(rows < m) & (columns < n))
    tw.barrier(peers)  # the programs with this id have all stored their tiles


def fused_gemm(world, m=304, n=144, k=192):
    # Small whole numbers make the product exact.
    same_everywhere = torch.Generator().manual_seed(0)
    a = torch.randint(-2, 3, (m, k), generator=same_everywhere).float()
    b = torch.randint(-2, 3, (k, world.size * n), generator=same_everywhere).float()
    own_b = b[:, world.rank * n : (world.rank + 1) * n]
    left, a_t = tw.gemm_operand(a.to(world.device, torch.float16), (BLOCK_M, BLOCK_K))
    right, b_t = tw.gemm_operand(own_b.to(world.device, torch.float16), (BLOCK_K, BLOCK_N))
    out = world.zeros(m, world.size * n, dtype=torch.float16)
    world.launch(gemm_all_gather, (4,), left, right, out, m, n, k, world.peers, a_t, b_t, BLOCK_M, BLOCK_N)

    assert torch.equal(out.cpu().float(), a @ b)
    return f"rank {world.rank} holds the whole {tuple(out.shape)} product"


def main():
    print(*tw.spawn(fused_gemm, ranks=2), sep="\n")


if __name__ == "__main__":
    main()
