"""Many mixed calls with skewed ranks and fresh data, every result checked, while watching memory.

    python benchmarks/soak.py [--calls 100000] [--ranks 8] [--mode split]

On a GPU most calls are replayed from graphs, which let ranks drift further apart than threads that meet at
each launch can; one batch in 200 runs eagerly. In `cpu` mode all do, and TILEWIRE_CHECK=1 checks for races.
"""

import argparse
import random
import resource
import sys
import time
from functools import partial

import torch

import tilewire as tw
from tilewire.ops.collectives import all_gather, all_reduce, all_to_all, broadcast, reduce_scatter
from tilewire.ops.fp8 import fp8_types
from tilewire.ops.matmul import all_gather_matmul, matmul_all_gather, matmul_all_reduce, matmul_reduce_scatter
from tilewire.ops.op import OPS

CASES = [(operation, algorithm) for operation, op in OPS.items() for algorithm in op.algorithms]
CASES += [("dispatch", "one_shot"), ("dispatch", "low_latency"), ("moe", "overlapped"), ("compress", "auto")]
BATCHES = 3
EAGER_EVERY = 200
READINGS = 10  # of memory
K = 16  # with values from -1 to 1, sums over 8 ranks stay exact in bf16
TILES = tw.Config(block_m=32, block_n=32, block_k=32, group_m=2)


class Soak:
    def __init__(self, world):
        self.world = world
        self.draws, self.wrong, self.checked = torch.zeros(3, dtype=torch.int64, device=world.device)
        self.shared = world.zeros(64 * world.size * 512, dtype=torch.bfloat16)
        self.fp8 = next(iter(fp8_types(world._launcher.hardware.arch)), None)
        self.on_gpu = world.mode != "cpu"

    def dawdle(self, cycles):
        torch.cuda._sleep(cycles) if self.on_gpu else time.sleep(cycles * 1e-6)

    def fresh(self, *shape):
        """Every rank's input, new at each call and each replay: a hash of a counter on the device."""
        self.draws += 1
        index = torch.arange(self.world.size * torch.Size(shape).numel(), device=self.world.device)
        mixed = (index + self.draws * 1_000_003) * 0x2545F4914F6CDD1D
        return list(((mixed >> 40) % 3 - 1).bfloat16().view(self.world.size, *shape))

    def call(self, operation, algorithm, rows, columns, symmetric):
        world, rank, options = self.world, self.world.rank, {"algorithm": algorithm}
        if "matmul" in operation:
            a, b = self.fresh(rows, K), self.fresh(K, columns)
            wanted = {
                "matmul_all_reduce": lambda: matmul_all_reduce.reference(a, b),
                "matmul_reduce_scatter": lambda: matmul_reduce_scatter.reference(a, b, rank),
                "all_gather_matmul": lambda: all_gather_matmul.reference(a, b[rank]),
                "matmul_all_gather": lambda: matmul_all_gather.reference(a, b),
            }[operation]()
            if symmetric and wanted.numel() <= len(self.shared):
                options["out"] = self.shared[: wanted.numel()].view_as(wanted)
            return getattr(tw, operation)(a[rank], b[rank], world, config=TILES, **options), wanted
        xs = self.fresh(rows, columns)
        if operation == "compress":  # one rank has a term for each value, so that none is rounded
            holder = (torch.arange(columns, device=world.device) + self.draws) % world.size
            terms = [x * (holder == source) for source, x in enumerate(xs)]
            return tw.all_reduce(terms[rank], world, compress=self.fp8), all_reduce.reference(terms)
        if operation in ("dispatch", "moe"):
            return self.experts(operation, xs[rank], options)
        x = self.shared[: rows * columns].view(rows, columns).copy_(xs[rank]) if symmetric else xs[rank]
        if operation == "all_reduce_rms_norm":
            weight = xs[0][0].new_ones(columns)
            _, residual = tw.all_reduce_rms_norm(x, xs[0], weight, world, **options)
            return residual, all_reduce.reference(xs) + xs[0]
        if operation == "merge_attention":  # one rank has the keys of each row, so the result is exact
            holder = (torch.arange(rows, device=x.device) + self.draws) % world.size
            lse = torch.where(holder == rank, 1.0, -torch.inf)
            wanted = torch.stack(xs).gather(0, holder[None, :, None].expand(1, rows, columns))[0]
            return tw.merge_attention(x, lse, world, **options), wanted
        wanted = {
            "all_reduce": lambda: all_reduce.reference(xs),
            "reduce_scatter": lambda: reduce_scatter.reference(xs, rank),
            "all_gather": lambda: all_gather.reference(xs),
            "all_to_all": lambda: all_to_all.reference(xs, rank),
            "broadcast": lambda: broadcast.reference(xs),
        }[operation]()
        return getattr(tw, operation)(x, world, **options), wanted

    def experts(self, operation, x, options):
        """With a new routing at each replay. Each expert of `moe` repeats the relu of 64 columns."""
        world, (rows, columns) = self.world, x.shape
        ids = (self.fresh(rows, 4, 4)[world.rank].sum(-1).long() + world.rank) % (2 * world.size + 1) - 1
        weights, total = ids.float(), ids.clamp(min=0).sum(1, keepdim=True)
        if operation == "dispatch":
            sent, route = tw.dispatch(x, ids, world, experts=2 * world.size, max_tokens=rows, **options)
            return tw.combine(sent, weights, route, world, **options), x * total
        source = torch.arange(columns, device=x.device) % 64
        first = torch.eye(64, columns, dtype=x.dtype, device=x.device)
        experts = first.repeat(2, 2, 1), first[source, :64].repeat(2, 1, 1)
        y = tw.moe(
            x, ids, weights, *experts, world, activation="relu", max_tokens=rows, config=TILES, **options
        )
        return y, x[:, source].relu() * total

    def batch(self, seed):
        """Every algorithm once, in an order and at sizes that ranks share, with delays that they do not."""
        shared, own = random.Random(seed), random.Random(f"{seed} {self.world.rank}")
        for operation, algorithm in shared.sample(CASES, len(CASES)):
            rows = self.world.size * shared.randint(1, 16 if algorithm == "low_latency" else 64)
            self.dawdle(own.choice([1, 1, 1, 5_000, 50_000]))
            got, wanted = self.call(
                operation, algorithm, rows, shared.choice([264, 512]), shared.random() < 0.5
            )
            self.wrong += (got != wanted).any()
            self.checked += 1

    def capture(self):
        """A graph for each seed."""
        batches = [partial(self.batch, seed) for seed in range(BATCHES)]
        for batch in batches:
            batch()
        graphs = [self.world.capture(batch) for batch in batches]
        for batch in batches:  # a capture empties torch's cache, whose refilling would look like a leak
            batch()
        return graphs

    def memory(self):
        """In MiB."""
        on_host = {"host peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10}
        if not self.on_gpu:
            return on_host
        free, total = torch.cuda.mem_get_info()
        on_card = {"card": total - free, "torch's cache": torch.cuda.memory_reserved()}
        return {where: nbytes >> 20 for where, nbytes in on_card.items()} | on_host


def soak(world, calls):
    state, order, own = Soak(world), random.Random(0), random.Random(world.rank)
    graphs = state.capture() if state.on_gpu else None
    batches, start = -(-calls // len(CASES)), time.monotonic()
    for index in range(batches):
        state.dawdle(own.choice([1, 500_000]))
        seed = order.randrange(BATCHES)
        graphs[seed].replay() if graphs and index % EAGER_EVERY else state.batch(seed)
        if (index + 1) * READINGS // batches > index * READINGS // batches:
            world.barrier()
            if world.rank == 0:
                memory = ", ".join(f"{where} {mib:,} MiB" for where, mib in state.memory().items())
                print(
                    f"{state.checked.item():,} calls, {time.monotonic() - start:.0f} s: {memory}", flush=True
                )
    return state.checked.item(), state.wrong.item()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--mode", choices=["split", "gpu", "cpu"], default="split")
    args = parser.parse_args()
    if args.calls < 1:
        parser.error(f"--calls must be at least 1; got {args.calls}")
    timeout = 10 if args.mode == "split" else 300  # processes compile, or interpret, out of step
    options = {"mode": args.mode, "heap_size": 1 << 26, "timeout": timeout, "compile_ahead": False}
    results = tw.spawn(soak, args.ranks, args=(args.calls,), **options)
    checked, wrong = results[0][0], sum(wrong for _, wrong in results)
    device = "CPU" if args.mode == "cpu" else torch.cuda.get_device_name()
    print(f"{device}, {args.mode} mode, {args.ranks} ranks: {checked:,} calls checked on each, {wrong} wrong")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
