"""The four GEMMs that communicate. `-m -n -k` are the whole problem, and so is `tflops`."""

from typing import Any, ClassVar

import torch

from tilewire import ops
from tilewire.bench.baselines import UNFUSED_FORMS, Exchange, Unfused
from tilewire.bench.data import Check, Inputs, tolerance
from tilewire.bench.options import Options
from tilewire.bench.workload import Contenders, Figures, Operation, PickFastest, Timings, round_up, total
from tilewire.ops.op import cdiv


def default_shape(options: Options) -> Figures:
    m, n, k = (128, 128, 256) if options.mode == "cpu" else (8192, 4608, 36864)
    # A rank's part keeps the 16-byte alignment of its rows, whatever the number of ranks.
    return {
        name: round_up(length, 8 * options.num_ranks) for name, length in zip("mnk", (m, n, k), strict=True)
    }


def tflops(options: Options, ms: float) -> float:
    return 2 * options.m * options.n * options.k / ms / 1e9


class FusedGemm(Operation):
    """`out = operation(x, weight.T)`. The weight is (N, K), as in `nn.Linear`."""

    checked_baselines = UNFUSED_FORMS
    algorithm_on_cpu: ClassVar[str] = "overlapped"
    weight: torch.Tensor
    out: torch.Tensor
    unfused: Unfused

    def defaults(self, options: Options) -> Figures:
        # `auto` would leave so small a problem unfused, and a CPU is here to try the fused kernels.
        algorithm = self.algorithm_on_cpu if options.mode == "cpu" else "auto"
        return super().defaults(options) | default_shape(options) | {"algorithm": algorithm}

    def make_tensors(self, x: tuple[int, int], columns: int, out: tuple[int, int]) -> None:
        self.x = self.tensor(*x, memory=self.options.input_memory)
        self.weight = self.tensor(columns, x[1])
        self.out = self.tensor(*out, memory=self.options.output_memory)

    def followed_by(self, collective: str, dim: int = 0) -> Unfused:
        product = self.intermediate(len(self.x), len(self.weight)) if self.world.size > 1 else self.out
        return Unfused(self.x, self.weight.T, product, Exchange(collective, product, self.out, dim))

    def x_of(self, inputs: Inputs, rank: int) -> torch.Tensor:
        return inputs.normal("x", rank, self.x)

    def weight_of(self, inputs: Inputs, rank: int) -> torch.Tensor:
        return inputs.normal("weight", rank, self.weight, self.options.k**-0.5)  # results have unit variance

    def fill(self, inputs: Inputs) -> None:
        self.x.copy_(self.x_of(inputs, self.world.rank))
        self.weight.copy_(self.weight_of(inputs, self.world.rank))

    def call(self, **how: Any) -> object:
        return getattr(ops, self.operation)(self.x, self.weight.T, self.world, out=self.out, **how)

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        return self.unfused.contenders(self.world, pick_fastest)

    def figures(self, subject: str, timings: Timings) -> Figures:
        ms = timings[subject].ms
        return (
            total(timings[subject]) | {"tflops": tflops(self.options, ms)} | self.unfused.figures(ms, timings)
        )


class SplitAlongK(FusedGemm):
    @property
    def shard_k(self) -> int:
        return cdiv(self.options.k, self.world.size)

    def x_of(self, inputs: Inputs, rank: int) -> torch.Tensor:
        x = super().x_of(inputs, rank)
        x[:, max(0, self.options.k - rank * self.shard_k) :] = 0  # past the end of K
        return x

    def check_rows(self, inputs: Inputs, rows: slice) -> list[Check]:
        wanted = torch.zeros_like(self.out, dtype=torch.float32)
        for rank in range(self.world.size):
            wanted += self.x_of(inputs, rank)[rows] @ self.weight_of(inputs, rank).T
        return [Check("result", self.out, wanted, tolerance(self.out, self.world.size))]


class GemmAllReduce(SplitAlongK):
    operation, algorithm_on_cpu = "matmul_all_reduce", "two_shot"

    def defaults(self, options: Options) -> Figures:
        # A heap across PCIe is no place for a GEMM's output.
        return super().defaults(options) | {
            "output_memory": "ordinary" if options.link == "host" else "symmetric"
        }

    def allocate(self) -> None:
        m, n = self.options.m, self.options.n
        self.make_tensors((m, self.shard_k), n, (m, n))
        self.unfused, self.message = self.followed_by("all_reduce"), self.out

    def checks(self, inputs: Inputs) -> list[Check]:
        return self.check_rows(inputs, slice(None))


class GemmReduceScatter(SplitAlongK):
    operation = "matmul_reduce_scatter"

    def allocate(self) -> None:
        m, n = self.options.m, self.options.n
        self.make_tensors((m, self.shard_k), n, (self.share("m"), n))
        self.unfused = self.followed_by("reduce_scatter")
        self.message = self.unfused.product

    def checks(self, inputs: Inputs) -> list[Check]:
        top = self.world.rank * len(self.out)
        return self.check_rows(inputs, slice(top, top + len(self.out)))


class GemmAllScatter(FusedGemm):
    operation = "matmul_all_gather"

    def allocate(self) -> None:
        m, n, k = self.options.m, self.options.n, self.options.k
        self.make_tensors((m, k), self.share("n"), (m, n))
        self.unfused, self.message = self.followed_by("all_gather", dim=1), self.out

    def x_of(self, inputs: Inputs, rank: int) -> torch.Tensor:
        return super().x_of(inputs, 0)  # every rank has the same activations

    def checks(self, inputs: Inputs) -> list[Check]:
        wanted = torch.cat([self.x @ self.weight_of(inputs, rank).T for rank in range(self.world.size)], 1)
        return [Check("result", self.out, wanted, tolerance(self.out))]


class AllGatherGemm(FusedGemm):
    operation = "all_gather_matmul"

    def allocate(self) -> None:
        m, k, columns = self.options.m, self.options.k, self.share("n")
        self.make_tensors((self.share("m"), k), columns, (m, columns))
        self.message = gathered = self.tensor(m, k) if self.world.size > 1 else self.x
        self.unfused = Unfused(gathered, self.weight.T, self.out, Exchange("all_gather", self.x, gathered))

    def checks(self, inputs: Inputs) -> list[Check]:
        wanted = torch.cat([self.x_of(inputs, rank) @ self.weight.T for rank in range(self.world.size)])
        return [Check("result", self.out, wanted, tolerance(self.out))]
