"""All-reduce, residual add and RMSNorm on `-m` tokens of `-n` values, against the three in a row.

With `--datatype fp8` the result is quantized, and `--scaling block` gives it a scale for each 128 of a row.
"""

from functools import cached_property
from typing import Any

import torch

from tilewire import ops
from tilewire.bench.baselines import Exchange
from tilewire.bench.data import Check, Inputs, tolerance
from tilewire.bench.options import Options
from tilewire.bench.workload import Contenders, Figures, Operation, PickFastest, Timings, total
from tilewire.bench.workloads.collectives import bandwidths, fp8_type, without_fp8
from tilewire.ops import fp8
from tilewire.ops.collectives.all_reduce_rms_norm import reference
from tilewire.ops.op import cdiv
from tilewire.runtime import Stopwatch

_EPS = 1e-6
_FP8_STEP, _SCALE_TOLERANCE = 2**-3, 2**-11  # a norm that differs in its last bit may round the other way


class AllReduceRmsNorm(Operation):
    operation, takes_fp8 = "all_reduce_rms_norm", True

    def defaults(self, options: Options) -> Figures:
        m, n = (8, 512) if options.mode == "cpu" else (64, 8192)
        if options.scaling and (options.datatype != "fp8" or options.scaling == "tensor"):
            raise ValueError("the norm takes --scaling row or block, with --datatype fp8")
        return super().defaults(options) | {
            "m": m,
            "n": n,
            "scaling": "row" if options.datatype == "fp8" else None,
        }

    def allocate(self) -> None:
        options, hidden = self.options, self.options.n
        tokens = max(1, options.size // self.dtype.itemsize // hidden) if options.size else options.m
        self.message = self.x = self.tensor(tokens, hidden, memory=options.input_memory)
        self.residual, self.weight = self.tensor(tokens, hidden), self.tensor(hidden)
        self.normed, self.added = (
            self.tensor(tokens, hidden, memory=options.output_memory) for _ in range(2)
        )
        self.reduced = self.intermediate(tokens, hidden)
        self.group = fp8.GROUP if options.scaling == "block" else None
        self.scale = self.tensor(tokens, cdiv(hidden, self.group or hidden), dtype=torch.float32)

    @cached_property
    def quantized(self) -> torch.Tensor:
        return self.tensor(*self.x.shape, dtype=fp8_type(self.world))

    def fill(self, inputs: Inputs) -> None:
        self.x.copy_(inputs.exact("x", self.world.rank, self.x))
        self.residual.copy_(inputs.exact("residual", 0, self.residual))
        self.weight.copy_(inputs.normal("weight", 0, self.weight))

    def checks(self, inputs: Inputs) -> list[Check]:
        reduced = inputs.exact_sum("x", self.world.size, self.x)
        normed, added = reference([reduced], self.residual, self.weight, _EPS)
        checks = [Check("residual", self.added, added)]
        if not self.options.scaling:
            return [Check("norm", self.normed, normed, tolerance(normed)), *checks]
        q, scale = fp8.by_torch(normed, self.group, self.quantized.dtype)
        return [
            Check("norm", self.quantized, q, _FP8_STEP),
            Check("scale", self.scale, scale, _SCALE_TOLERANCE),
            *checks,
        ]

    def plain(self, **how: Any) -> object:
        operands, how = (
            (self.x, self.residual, self.weight, self.world),
            {"out": (self.normed, self.added)} | how,
        )
        return ops.all_reduce_rms_norm(*operands, eps=_EPS, **how)

    def call(self, **how: Any) -> object:
        if self.options.scaling:
            how |= {
                "quantize": self.quantized.dtype,
                "group": self.group,
                "out": ((self.quantized, self.scale), self.added),
            }
        return self.plain(**how)

    def used(self, subject: str) -> Figures:
        return super().used(subject) | {"m": len(self.x), "size": self.x.nbytes}

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        exchange = Exchange("all_reduce", self.x, self.reduced)
        self.comm_algorithm, all_reduce = exchange.fastest(self.world, pick_fastest)

        def unfused(watch: Stopwatch) -> object:
            all_reduce(watch)
            torch.add(self.reduced, self.residual, out=self.added)
            normed = torch.nn.functional.rms_norm(self.added, self.weight.shape, self.weight, _EPS)
            return (
                fp8.quantize(normed, group=self.group, dtype=self.quantized.dtype)
                if self.options.scaling
                else normed
            )

        plain: Contenders = {"plain": lambda _: self.plain()} if self.options.scaling else {}
        return {"comm_alone": all_reduce, "unfused_baseline": unfused} | plain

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
        return figures | without_fp8(timings)
