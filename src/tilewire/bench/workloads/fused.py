"""The four GEMMs that communicate. `-m -n -k` are the whole problem, and so is `tflops`."""

from typing import Any, ClassVar

import torch

from tilewire import ops
from tilewire.bench.baselines import UNFUSED_FORMS, Exchange, Scales, Unfused
from tilewire.bench.data import Check, Inputs, tolerance
from tilewire.bench.options import Options
from tilewire.bench.workload import Contenders, Figures, Operation, PickFastest, Timings, round_up, total
from tilewire.ops import fp8
from tilewire.ops.op import cdiv

_GROUPS: dict[str, tuple[fp8.Group, fp8.Group]] = {
    "tensor": ("tensor", "tensor"),
    "row": (None, None),
    "block": (fp8.GROUP, fp8.BLOCK),
}
_FAST_ACCUM_TOLERANCE = 4  # times the usual, as its error grows with K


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

    checked_baselines, takes_fp8 = UNFUSED_FORMS, True
    scales: Scales | None = None
    algorithm_on_cpu: ClassVar[str] = "overlapped"
    weight: torch.Tensor
    out: torch.Tensor
    unfused: Unfused

    def defaults(self, options: Options) -> Figures:
        # `auto` would leave so small a problem unfused, and a CPU is here to try the fused kernels.
        algorithm = self.algorithm_on_cpu if options.mode == "cpu" else "auto"
        if options.datatype != "fp8" and (options.scaling or options.fast_accum):
            raise ValueError("--scaling and --fast_accum need --datatype fp8")
        scaling = {"scaling": "row"} if options.datatype == "fp8" else {}
        return super().defaults(options) | default_shape(options) | scaling | {"algorithm": algorithm}

    def make_tensors(self, x: tuple[int, int], columns: int, out: tuple[int, int]) -> None:
        dtype = self.dtype
        if self.options.scaling:
            launcher = getattr(self.world, "_launcher", None)  # there is none while the heap is being sized
            dtype = ((launcher and fp8.fp8_types(launcher.hardware.arch)) or fp8.OCP_TYPES)[0]
            of_x, of_weight = map(self._scale_for, (x, (columns, x[1])), _GROUPS[self.options.scaling])
            self.scales = Scales(of_x, of_weight.t(), self.options.fast_accum)
        self.x = self.tensor(*x, memory=self.options.input_memory, dtype=dtype)
        self.weight = self.tensor(columns, x[1], dtype=dtype)
        self.out = self.tensor(*out, memory=self.options.output_memory)

    def _scale_for(self, shape: tuple[int, int], group: fp8.Group) -> torch.Tensor:
        """Those of each group of `x` lie side by side, as the vendor's GEMM wants."""
        like = fp8.by_torch(torch.empty(shape, device="meta"), group, fp8.OCP_TYPES[0])[1]
        return torch.empty_like(
            like.t().contiguous().t() if group == fp8.GROUP else like, device=self.world.device
        )

    def followed_by(self, collective: str, dim: int = 0) -> Unfused:
        product = self.intermediate(len(self.x), len(self.weight)) if self.world.size > 1 else self.out
        return Unfused(
            self.x, self.weight.T, product, Exchange(collective, product, self.out, dim), self.scales
        )

    def drawn_x(self, inputs: Inputs, rank: int) -> torch.Tensor:
        return inputs.normal("x", rank, torch.empty_like(self.x, dtype=self.dtype, device="meta"))

    def drawn_weight(self, inputs: Inputs, rank: int) -> torch.Tensor:
        like = torch.empty_like(self.weight, dtype=self.dtype, device="meta")
        return inputs.normal("weight", rank, like, self.options.k**-0.5)  # results have unit variance

    def _quantized(self, drawn: torch.Tensor, operand: int) -> tuple[torch.Tensor, torch.Tensor, fp8.Group]:
        group = _GROUPS[self.options.scaling][operand]
        return *ops.quantize(drawn, group=group, dtype=self.x.dtype), group

    def x_of(self, inputs: Inputs, rank: int) -> torch.Tensor:
        drawn = self.drawn_x(inputs, rank)
        return fp8.dequantize(*self._quantized(drawn, 0)) if self.scales else drawn

    def weight_of(self, inputs: Inputs, rank: int) -> torch.Tensor:
        drawn = self.drawn_weight(inputs, rank)
        return fp8.dequantize(*self._quantized(drawn, 1)) if self.scales else drawn

    def fill(self, inputs: Inputs) -> None:
        x, weight = self.drawn_x(inputs, self.world.rank), self.drawn_weight(inputs, self.world.rank)
        if self.scales:
            (x, of_x, _), (weight, of_weight, _) = self._quantized(x, 0), self._quantized(weight, 1)
            self.scales.a_scale.copy_(of_x)
            self.scales.b_scale.copy_(of_weight.t())
        self.x.copy_(x)
        self.weight.copy_(weight)

    def check(self, wanted: torch.Tensor, terms: int = 1) -> list[Check]:
        allowed = tolerance(self.out, terms) * (_FAST_ACCUM_TOLERANCE if self.options.fast_accum else 1)
        return [Check("result", self.out, wanted, allowed)]

    def call(self, **how: Any) -> object:
        scales = self.scales._asdict() if self.scales else {}
        return getattr(ops, self.operation)(self.x, self.weight.T, self.world, out=self.out, **scales, **how)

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

    def drawn_x(self, inputs: Inputs, rank: int) -> torch.Tensor:
        x = super().drawn_x(inputs, rank)
        x[:, max(0, self.options.k - rank * self.shard_k) :] = 0  # past the end of K
        return x

    def check_rows(self, inputs: Inputs, rows: slice) -> list[Check]:
        wanted = torch.zeros_like(self.out, dtype=torch.float32)
        for rank in range(self.world.size):
            wanted += self.x_of(inputs, rank)[rows] @ self.weight_of(inputs, rank).T
        return self.check(wanted, self.world.size)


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

    def drawn_x(self, inputs: Inputs, rank: int) -> torch.Tensor:
        return super().drawn_x(inputs, 0)  # every rank has the same activations

    def checks(self, inputs: Inputs) -> list[Check]:
        x = self.x_of(inputs, 0)
        return self.check(
            torch.cat([x @ self.weight_of(inputs, rank).T for rank in range(self.world.size)], 1)
        )


class AllGatherGemm(FusedGemm):
    operation = "all_gather_matmul"

    def allocate(self) -> None:
        m, k, columns = self.options.m, self.options.k, self.share("n")
        self.make_tensors((self.share("m"), k), columns, (m, columns))
        self.message = gathered = self.tensor(m, k, dtype=self.x.dtype) if self.world.size > 1 else self.x
        scales, first = self.scales, None
        if scales and self.world.size > 1:  # each rank has its own, even if that is one for its tensor
            own = scales.a_scale.contiguous()
            self.scales = scales._replace(a_scale=own)
            own = own if own.ndim else own.expand(len(self.x), 1)
            scales = scales._replace(a_scale=own.new_empty(m, own.shape[1]))
            first = Exchange("all_gather", own, scales.a_scale)
        exchange = Exchange("all_gather", self.x, gathered, scales=first)
        self.unfused = Unfused(gathered, self.weight.T, self.out, exchange, scales)

    def checks(self, inputs: Inputs) -> list[Check]:
        weight = self.weight_of(inputs, self.world.rank)
        return self.check(torch.cat([self.x_of(inputs, rank) @ weight.T for rank in range(self.world.size)]))
