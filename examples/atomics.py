"""Share a work queue and a histogram through remote atomics: `python examples/atomics.py`.

Programs on all ranks draw chunks of the samples from one counter on rank 0, and count each sample on the
rank that owns its bin. Triton's atomics reach only this GPU unless they are given `scope="sys"`.
"""

import torch
import triton
import triton.language as tl

import tilewire as tw


@triton.jit
def count_samples(samples, chunks, next_chunk, bins, peers, BINS: tl.constexpr, CHUNK: tl.constexpr):
    queue = tw.remote(next_chunk, 0, peers)
    chunk = tl.atomic_add(queue, 1, sem="relaxed", scope="sys")
    while chunk < chunks:
        sample = tl.load(samples + chunk * CHUNK + tl.arange(0, CHUNK))
        counts = tw.remote(bins + sample % BINS, sample // BINS, peers)  # a rank for each element
        tl.atomic_add(counts, 1, sem="relaxed", scope="sys")
        chunk = tl.atomic_add(queue, 1, sem="relaxed", scope="sys")


def atomics(world, chunks=24):
    if not world.has_atomics:
        raise SystemExit("this link has no remote atomics; see message_passing.py for what always works")
    same_everywhere = torch.Generator().manual_seed(0)
    samples = torch.randint(16 * world.size, (chunks * 256,), generator=same_everywhere, dtype=torch.int32)
    next_chunk, bins = world.zeros(1, dtype=torch.int32), world.zeros(16, dtype=torch.int32)
    on_device = samples.to(world.device)
    world.launch(count_samples, (4,), on_device, chunks, next_chunk, bins, world.peers, BINS=16, CHUNK=256)
    world.barrier()

    assert bins.tolist() == samples.bincount().view(world.size, 16)[world.rank].tolist()
    return f"rank {world.rank} owns the bins of {sum(bins.tolist())} samples"


def main():
    print(*tw.spawn(atomics, ranks=3), sep="\n")


if __name__ == "__main__":
    main()
