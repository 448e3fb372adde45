"""Many mixed calls with skewed ranks and fresh data, every result checked, while watching memory.

    python benchmarks/soak.py [--calls 1000000] [--ranks 8] [--mode split]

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

GEMMS = {
    "matmul_all_reduce": lambda a, b, rank: matmul_all_reduce.reference(a, b),
    "matmul_reduce_scatter": matmul_reduce_scatter.reference,
    "all_gather_matmul": lambda a, b, rank: all_gather_matmul.reference(a, b[rank]),
    "matmul_all_gather": lambda a, b, rank: matmul_all_gather.reference(a, b),
}
COLLECTIVES = {
    "all_reduce": lambda xs, rank: all_reduce.reference(xs),
    "reduce_scatter": reduce_scatter.reference,
    "all_gather": lambda xs, rank: all_gather.reference(xs),
    "all_to_all": all_to_all.reference,
    "broadcast": lambda xs, rank: broadcast.reference(xs),
}
BATCHES = 3
EAGER_EVERY = 200
READINGS = 20
K = 16  # with values from -2 to 2, sums over 8 ranks stay exact in bf16
HEAD = 64
RUN = 32  # values that are drawn together; a hash for each would take longer than the calls
TILES = tw.Config(block_m=32, block_n=32, block_k=32, group_m=2)


class Soak:
    def __init__(self, world):
        self.world = world
        self.draws, self.wrong, self.checked = torch.zeros(3, dtype=torch.int64, device=world.device)
        self.shared = world.zeros(64 * world.size * 512, dtype=torch.bfloat16)
        runs = torch.randint(-1, 2, (1 << 16, RUN), generator=torch.Generator().manual_seed(0))
        self.runs = runs.to(world.device, torch.bfloat16)
        self.fp8 = next(iter(fp8_types(world._launcher.hardware.arch)), None)
        self.on_gpu = world.mode != "cpu"

    def dawdle(self, cycles):
        torch.cuda._sleep(cycles) if self.on_gpu else time.sleep(cycles * 1e-6)

    def fresh(self, *shape):
        """Every rank's input, new at each call and replay: a hash of a counter on the device picks it."""
        self.draws += 1
        count = self.world.size * torch.Size(shape).numel()
        index = torch.arange(-(-count // RUN), device=self.world.device).add_(self.draws, alpha=1_000_003)
        picked = self.runs.index_select(0, (index * 0x2545F4914F6CDD1D >> 40) % len(self.runs))
        return list(picked.view(-1)[:count].view(self.world.size, *shape))

    def holders(self, count):
        """A rank for each of `count` things, which changes from call to call."""
        return (torch.arange(count, device=self.world.device) + self.draws) % self.world.size

    def own(self, xs, symmetric):
        x = xs[self.world.rank]
        return self.shared[: x.numel()].view_as(x).copy_(x) if symmetric else x

    def cases(self):
        """Each takes rows, columns and whether to use the heap, and gives a result and what it must be."""
        for name, op in OPS.items():
            if name in GEMMS:
                check = partial(self.gemm, name)
            else:
                check = partial(self.collective, name) if name in COLLECTIVES else getattr(self, name)
            yield from (partial(check, algorithm=algorithm) for algorithm in op.algorithms)
        yield from (partial(self.dispatch, algorithm=name) for name in ("one_shot", "low_latency"))
        yield from (partial(self.moe, algorithm="overlapped"), partial(self.moe, replicated=True))
        yield from (partial(self.attention, algorithm=name) for name in ("ulysses", "all_gather", "ring"))
        yield self.uneven_all_to_all
        if self.fp8:
            for name in GEMMS:
                yield from (partial(self.gemm, name, fp8=True, algorithm=a) for a in OPS[name].algorithms)
            yield from (self.compress, partial(self.all_reduce_rms_norm, quantize=self.fp8))

    def collective(self, name, rows, columns, symmetric, **options):
        xs = self.fresh(rows, columns)
        got = getattr(tw, name)(self.own(xs, symmetric), self.world, **options)
        return got, COLLECTIVES[name](xs, self.world.rank)

    def gemm(self, name, rows, columns, symmetric, fp8=False, **options):
        rank, a, b = self.world.rank, self.fresh(rows, K), self.fresh(K, columns)
        operands = a[rank], b[rank]
        if fp8:
            scales = [scale.abs() + 1 for scale in self.fresh(rows, 1)]
            operands = [x.to(self.fp8) for x in operands]
            options |= {"a_scale": scales[rank].float(), "b_scale": b[0].new_ones(1, columns).float()}
            a = [x * scale for x, scale in zip(a, scales, strict=True)]
        wanted = GEMMS[name](a, b, rank)
        if symmetric and wanted.numel() <= len(self.shared):
            options["out"] = self.shared[: wanted.numel()].view_as(wanted)
        return getattr(tw, name)(*operands, self.world, config=None if fp8 else TILES, **options), wanted

    def uneven_all_to_all(self, rows, columns, symmetric):
        world, xs = self.world, self.fresh(rows, columns)
        sizes = [columns - sum(range(world.size)), *range(1, world.size)]
        got = tw.all_to_all(self.own(xs, symmetric), world, scatter_dim=1, scatter_sizes=sizes)
        return got, torch.cat(xs).split(sizes, 1)[world.rank]

    def compress(self, rows, columns, symmetric):
        """One rank has a term for each value, so that none is rounded."""
        terms = [x * (self.holders(columns) == rank) for rank, x in enumerate(self.fresh(rows, columns))]
        got = tw.all_reduce(self.own(terms, symmetric), self.world, compress=self.fp8)
        return got, all_reduce.reference(terms)

    def all_reduce_rms_norm(self, rows, columns, symmetric, **options):
        xs = self.fresh(rows, columns)
        x, weight = self.own(xs, symmetric), xs[0].new_ones(columns)
        _, residual = tw.all_reduce_rms_norm(x, xs[0], weight, self.world, **options)
        return residual, all_reduce.reference(xs) + xs[0]

    def merge_attention(self, rows, columns, symmetric, **options):
        """One rank has the keys of each row, so the result is exact."""
        xs, holders = self.fresh(rows, columns), self.holders(rows)
        lse = torch.where(holders == self.world.rank, 1.0, -torch.inf)
        wanted = torch.stack(xs).gather(0, holders[None, :, None].expand(1, rows, columns))[0]
        return tw.merge_attention(self.own(xs, symmetric), lse, self.world, **options), wanted

    def attention(self, rows, columns, symmetric, **options):
        """One rank's keys outweigh all others in each head, and its values are the same for all tokens."""
        world, shape = self.world, (1, self.world.size, rows, HEAD)
        values = torch.stack(self.fresh(world.size, HEAD)) + 2
        holders, q = self.holders(world.size), values.new_ones(shape)
        k, v = q * 64 * (holders == world.rank)[:, None, None], q * values[world.rank, :, None]
        wanted = q * values.gather(0, holders[None, :, None].expand(1, -1, HEAD))[0, :, None]
        return tw.attention(q, k, v, world, **options), wanted

    def routed(self, rows, columns, rank):
        """Tokens with a new routing at each replay. A slot's weight is its expert's id."""
        ids = (self.fresh(rows, 4, 4)[rank].sum(-1).long() + rank) % (2 * self.world.size + 1) - 1
        return self.fresh(rows, columns)[rank], ids, ids.clamp(min=0).sum(1, keepdim=True)

    def dispatch(self, rows, columns, symmetric, **options):
        world, (x, ids, total) = self.world, self.routed(rows, columns, self.world.rank)
        sent, route = tw.dispatch(x, ids, world, experts=2 * world.size, max_tokens=rows, **options)
        return tw.combine(sent, ids.float(), route, world, **options), x * total

    def moe(self, rows, columns, symmetric, **options):
        """Each expert repeats the relu of 64 columns."""
        x, ids, total = self.routed(rows, columns, 0 if "replicated" in options else self.world.rank)
        source = torch.arange(columns, device=x.device) % 64
        first = torch.eye(64, columns, dtype=x.dtype, device=x.device)
        experts = first.repeat(2, 2, 1), first[source, :64].repeat(2, 1, 1)
        options |= {"activation": "relu", "max_tokens": rows, "config": TILES}
        return tw.moe(x, ids, ids.float(), *experts, self.world, **options), x[:, source].relu() * total

    def batch(self, seed):
        """Every algorithm once, in an order and at sizes that ranks share, with delays that they do not."""
        shared, own = random.Random(seed), random.Random(f"{seed} {self.world.rank}")
        cases = list(self.cases())
        for case in shared.sample(cases, len(cases)):
            is_small = getattr(case, "keywords", {}).get("algorithm") == "low_latency"
            rows = self.world.size * shared.randint(1, 16 if is_small else 64)
            self.dawdle(own.choice([1, 1, 1, 5_000, 50_000]))
            got, wanted = case(rows, shared.choice([264, 512]), shared.random() < 0.5)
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
    batches, start = -(-calls // len(list(state.cases()))), time.monotonic()
    graphs = state.capture() if state.on_gpu else None
    for index in range(batches):
        state.dawdle(own.choice([1, 500_000]))
        seed = order.randrange(BATCHES)
        graphs[seed].replay() if graphs and index % EAGER_EVERY else state.batch(seed)
        if index == 0 or (index + 1) * READINGS // batches > index * READINGS // batches:
            wrong = sum(world._sync_and_gather("a reading", state.wrong.item()))
            if world.rank == 0:
                memory = ", ".join(f"{where} {mib:,} MiB" for where, mib in state.memory().items())
                seconds = time.monotonic() - start
                print(f"{state.checked.item():,} calls, {wrong} wrong, {seconds:.0f} s: {memory}", flush=True)
    return state.checked.item(), state.wrong.item()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--mode", choices=["split", "gpu", "cpu"], default="split")
    args = parser.parse_args()
    if args.calls < 1:
        parser.error(f"--calls must be at least 1; got {args.calls}")
    if args.mode != "cpu" and not torch.cuda.is_available():
        parser.error(f"--mode {args.mode} needs a GPU; on a CPU, try --mode cpu --ranks 2 --calls 100")
    timeout = 10 if args.mode == "split" else 300  # processes compile, or interpret, out of step
    options = {"mode": args.mode, "heap_size": 1 << 26, "timeout": timeout, "compile_ahead": False}
    results = tw.spawn(soak, args.ranks, args=(args.calls,), **options)
    checked, wrong = results[0][0], sum(wrong for _, wrong in results)
    device = "CPU" if args.mode == "cpu" else torch.cuda.get_device_name()
    print(f"{device}, {args.mode} mode, {args.ranks} ranks: {checked:,} calls checked on each, {wrong} wrong")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
