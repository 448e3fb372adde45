"""The merge of partial attention for `-m` sequences that each decode one token."""

import math
from typing import Any

import torch
from torch import Tensor

from tilewire import ops
from tilewire.bench.baselines import Exchange
from tilewire.bench.data import Check, Inputs, tolerance
from tilewire.bench.kernels.merge import tilewire_local_merge_gathered
from tilewire.bench.options import Options
from tilewire.bench.workload import (
    Contenders,
    Figures,
    Operation,
    PickFastest,
    Timings,
    round_up,
    total,
)
from tilewire.kernels.chunks import padded
from tilewire.ops.attention import local, merge
from tilewire.ops.op import cdiv
from tilewire.ops.tuning.cost_model import usable
from tilewire.runtime import Stopwatch


class MergeAttention(Operation):
    operation, checked_baselines = "merge_attention", ("unfused_baseline",)

    def defaults(self, options: Options) -> Figures:
        m, heads, head_dim = (4, 4, 16) if options.mode == "cpu" else (32, 64, 128)
        return super().defaults(options) | {"m": m, "heads": heads, "head_dim": head_dim}

    def allocate(self) -> None:
        """`x` and `lse` are parts of one message, so that the baseline gathers both in one call."""
        options = self.options
        self.out = self.tensor(options.m, options.heads, options.head_dim, memory=options.output_memory)
        self.lse_start = round_up(self.out.numel(), 8)
        lse_room = round_up(options.m * options.heads, 4) * 4 // self.dtype.itemsize
        self.message = self.tensor(self.lse_start + lse_room, memory=options.input_memory)
        self.x, self.lse = self.parts(self.message)
        self.gathered = self.tensor(self.world.size * len(self.message))

    def parts(self, message: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.out.shape
        lse = message[self.lse_start :].view(torch.float32)[: shape[0] * shape[1]]
        return message[: shape.numel()].view(shape), lse.view(shape[:2])

    def partial_of(self, inputs: Inputs, rank: int) -> tuple[Tensor, Tensor]:
        return inputs.normal("o", rank, self.x), inputs.normal("lse", rank, self.lse)

    def fill(self, inputs: Inputs) -> None:
        for part, values in zip((self.x, self.lse), self.partial_of(inputs, self.world.rank), strict=True):
            part.copy_(values)

    def checks(self, inputs: Inputs) -> list[Check]:
        o, lse = zip(*(self.partial_of(inputs, rank) for rank in range(self.world.size)), strict=True)
        return [Check("result", self.out, merge.reference(o, lse), tolerance(self.out))]

    def call(self, **how: Any) -> object:
        return ops.merge_attention(self.x, self.lse, self.world, out=self.out, **how)

    def usable(self) -> list[str]:
        problem = merge.infer(self.world.size, self.x, self.lse, None, None, math.e, False)
        return [*usable(problem, ops.Config(), self.world._launcher)]

    def used(self, subject: str) -> Figures:
        return super().used(subject) | {"size": self.x.nbytes}

    def merge_gathered(self) -> None:
        rows, width, stride = self.lse.numel(), self.x.shape[-1], len(self.message)
        constants = {"O_STRIDE": stride, "LSE_STRIDE": self.message.nbytes // 4, "RANKS": self.world.size}
        constants |= {"WIDTH": width, "ROWS": max(1, 1024 // padded(width))}
        args = (self.out, *self.parts(self.gathered), rows)
        local.launch(
            self.world, tilewire_local_merge_gathered, cdiv(rows, constants["ROWS"]), args, constants
        )

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        _, all_reduce = Exchange("all_reduce", self.x, self.out).fastest(self.world, pick_fastest)
        gather = Exchange("all_gather", self.message, self.gathered)
        self.comm_algorithm, all_gather = gather.fastest(self.world, pick_fastest)

        def unfused(watch: Stopwatch) -> None:
            all_gather(watch)
            self.merge_gathered()

        return {"all_reduce": all_reduce, "comm_alone": all_gather, "unfused_baseline": unfused}

    def figures(self, subject: str, timings: Timings) -> Figures:
        figures = total(timings[subject])
        if unfused := timings.get("unfused_baseline"):
            figures |= {
                "all_reduce_ms": timings["all_reduce"].ms,
                "comm_alone_ms": timings["comm_alone"].ms,
                "comm_alone_algorithm": self.comm_algorithm,
                "unfused_ms": unfused.ms,
                "speedup": unfused.ms / timings[subject].ms,
            }
        return figures
