"""All-reduce, residual add and RMSNorm on `-m` tokens of `-n` values, against the three in a row."""

from typing import Any

import torch

from tilewire import ops
from tilewire.bench.baselines import Exchange
from tilewire.bench.data import Check, Inputs, tolerance
from tilewire.bench.options import Options
from tilewire.bench.workload import Contenders, Figures, Operation, PickFastest, Timings, total
from tilewire.bench.workloads.collectives import bandwidths
from tilewire.ops.collectives.all_reduce_rms_norm import reference
from tilewire.runtime import Stopwatch

_EPS = 1e-6


class AllReduceRmsNorm(Operation):
    operation = "all_reduce_rms_norm"

    def defaults(self, options: Options) -> Figures:
        m, n = (8, 512) if options.mode == "cpu" else (64, 8192)
        return super().defaults(options) | {"m": m, "n": n}

    def allocate(self) -> None:
        options, hidden = self.options, self.options.n
        tokens = max(1, options.size // self.dtype.itemsize // hidden) if options.size else options.m
        self.message = self.x = self.tensor(tokens, hidden, memory=options.input_memory)
        self.residual, self.weight = self.tensor(tokens, hidden), self.tensor(hidden)
        self.normed, self.added = (
            self.tensor(tokens, hidden, memory=options.output_memory) for _ in range(2)
        )
        self.reduced = self.intermediate(tokens, hidden)

    def fill(self, inputs: Inputs) -> None:
        self.x.copy_(inputs.exact("x", self.world.rank, self.x))
        self.residual.copy_(inputs.exact("residual", 0, self.residual))
        self.weight.copy_(inputs.normal("weight", 0, self.weight))

    def checks(self, inputs: Inputs) -> list[Check]:
        reduced = inputs.exact_sum("x", self.world.size, self.x)
        normed, added = reference([reduced], self.residual, self.weight, _EPS)
        return [Check("norm", self.normed, normed, tolerance(normed)), Check("residual", self.added, added)]

    def call(self, **how: Any) -> object:
        operands = (self.x, self.residual, self.weight, self.world)
        return ops.all_reduce_rms_norm(*operands, eps=_EPS, out=(self.normed, self.added), **how)

    def used(self, subject: str) -> Figures:
        return super().used(subject) | {"m": len(self.x), "size": self.x.nbytes}

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        exchange = Exchange("all_reduce", self.x, self.reduced)
        self.comm_algorithm, all_reduce = exchange.fastest(self.world, pick_fastest)

        def unfused(watch: Stopwatch) -> torch.Tensor:
            all_reduce(watch)
            torch.add(self.reduced, self.residual, out=self.added)
            return torch.nn.functional.rms_norm(self.added, self.weight.shape, self.weight, _EPS)

        return {"comm_alone": all_reduce, "unfused_baseline": unfused}

    def figures(self, subject: str, timings: Timings) -> Figures:
        timing, ranks = timings[subject], self.world.size
        figures = total(timing) | bandwidths(self.x, 2 * (ranks - 1) / ranks, timing)
        if unfused := timings.get("unfused_baseline"):
            figures |= {
                "comm_alone_ms": timings["comm_alone"].ms,
                "comm_alone_algorithm": self.comm_algorithm,
                # There is no GEMM to choose, so the two baselines are one.
                **dict.fromkeys(("unfused_ms", "vendor_unfused_ms"), unfused.ms),
                **dict.fromkeys(("speedup", "vendor_speedup"), unfused.ms / timing.ms),
            }
        return figures
