"""Decode from a paged cache that is split between the ranks: `python examples/flash_decode.py`.

A sequence's pages are dealt to the ranks in turn, so ranks hold unequal parts of it, and of a short one some
hold nothing. Each attends to its own pages, and `tw.merge_attention` joins the results.
"""

import torch
import triton
import triton.language as tl
from torch.nn.functional import scaled_dot_product_attention

import tilewire as tw

HEADS, KV_HEADS, DIM, PAGE = 8, 2, 64, 16
LENGTHS = [70, 5, 33]


@triton.jit
def decode(
    o,
    lse,
    q,
    keys,
    values,
    page_table,
    lengths,
    scale,
    pages_each,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
):
    # A program serves one sequence's heads that share a head of keys. A page is [kv heads, PAGE, DIM].
    sequence, kv_head, kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    members, slots, dims = tl.arange(0, 16), tl.arange(0, PAGE), tl.arange(0, DIM)  # `dot` needs 16 rows
    rows, in_group = (sequence * kv_heads + kv_head) * GROUP + members, members < GROUP
    queries = tl.load(q + rows[:, None] * DIM + dims, mask=in_group[:, None], other=0.0)
    top, total = tl.full((16,), float("-inf"), tl.float32), tl.zeros((16,), tl.float32)
    weighted = tl.zeros((16, DIM), tl.float32)

    length = tl.load(lengths + sequence)
    for index in range(tl.cdiv(length, PAGE)):
        page, filled = tl.load(page_table + sequence * pages_each + index), index * PAGE + slots < length
        at = ((page * kv_heads + kv_head) * PAGE + slots[:, None]) * DIM + dims
        k = tl.load(keys + at, mask=filled[:, None], other=0.0)
        v = tl.load(values + at, mask=filled[:, None], other=0.0)
        logits = tl.where(filled, tl.dot(queries, k.T) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(logits, 1))
        weights, decay = tl.exp(logits - new_top[:, None]), tl.exp(top - new_top)
        weighted = weighted * decay[:, None] + tl.dot(weights.to(v.dtype), v)
        top, total = new_top, total * decay + tl.sum(weights, 1)

    # With no keys these are NaN and -inf, which is what the merge expects.
    tl.store(o + rows[:, None] * DIM + dims, weighted / total[:, None], mask=in_group[:, None])
    tl.store(lse + rows, top + tl.log(total), mask=in_group)


def own_cache(world, sequences):
    """This rank's pages, as [keys or values, page, kv heads, PAGE, DIM], their table, and its lengths."""
    held = [sequence.split(PAGE, 2)[world.rank :: world.size] for sequence in sequences]
    pages_each = max(1, *map(len, held))
    table = torch.randperm(len(held) * pages_each).view(len(held), pages_each)
    cache = torch.full((2, table.numel(), KV_HEADS, PAGE, DIM), torch.nan, dtype=torch.float16)
    for pages, places in zip(held, table, strict=True):
        for page, place in zip(pages, places, strict=False):
            cache[:, place, :, : page.shape[2]] = page
    lengths = torch.tensor([sum(page.shape[2] for page in pages) for pages in held])
    return cache.to(world.device), table.to(world.device), lengths.to(world.device)


def flash_decode(world):
    generator = torch.Generator().manual_seed(0)
    queries = torch.randn(len(LENGTHS), HEADS, DIM, generator=generator).half()
    sequences = [torch.randn(2, KV_HEADS, length, DIM, generator=generator).half() for length in LENGTHS]
    q, ((keys, values), table, lengths) = queries.to(world.device), own_cache(world, sequences)

    o, lse = torch.empty_like(q), torch.empty(q.shape[:2], device=world.device)
    arguments = (o, lse, q, keys, values, table, lengths, DIM**-0.5, table.shape[1])
    world.launch(decode, (len(q), KV_HEADS), *arguments, HEADS // KV_HEADS, DIM, PAGE)
    merged = tw.merge_attention(o, lse, world)

    for got, query, sequence in zip(merged.cpu(), queries, sequences, strict=True):
        wanted = scaled_dot_product_attention(query[:, None].float(), *sequence.float(), enable_gqa=True)
        torch.testing.assert_close(got.float(), wanted[:, 0], rtol=2e-3, atol=2e-3)
    return f"rank {world.rank} holds {lengths.tolist()} of {LENGTHS} tokens, and agrees with torch"


def main():
    print(*tw.spawn(flash_decode, ranks=3), sep="\n")


if __name__ == "__main__":
    main()
