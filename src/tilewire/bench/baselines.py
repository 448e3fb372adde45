"""What a GEMM with communication is measured against: each half at its fastest, and the two in a row."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilewire import ops
from tilewire.bench import cublas, nccl
from tilewire.bench.workload import Contenders, Figures, PickFastest, Timings, usable_algorithms
from tilewire.ops.config import KernelConfig
from tilewire.ops.matmul import local
from tilewire.ops.matmul.common import by_vendor, vendor_can_run
from tilewire.ops.matmul.scaled import with_scales
from tilewire.ops.tuning.heuristics import resolve_config
from tilewire.runtime import Contender, Stopwatch, World

# The forms of "one half after the other" that are timed. The fastest gives `unfused_ms`.
UNFUSED_FORMS = ("vendor_unfused", "our_unfused", "own_unfused")


class OwnKernels(NamedTuple):
    """The two kernels of a workload that brings its own, each set up to run alone."""

    gemm: Contender
    transfer: Contender


class Scales(NamedTuple):
    """The arguments of a GEMM in fp8."""

    a_scale: torch.Tensor
    b_scale: torch.Tensor
    fast_accum: bool


@dataclass(frozen=True)
class Exchange:
    """A collective on its own, from `sent` into `received`."""

    operation: str
    sent: torch.Tensor
    received: torch.Tensor
    dim: int = 0
    scales: "Exchange | None" = None  # those of fp8 rows, which go first

    def fastest(self, world: World, pick_fastest: PickFastest, **rivals: Contender) -> tuple[str, Contender]:
        collective, where = getattr(ops, self.operation), {"dim": self.dim} if self.dim else {}

        def contender(algorithm: str) -> Contender:
            return lambda _: collective(self.sent, world, out=self.received, algorithm=algorithm, **where)

        forms = {
            name: contender(name) for name in usable_algorithms(world, self.operation, self.sent)
        } | rivals
        winner = pick_fastest(forms)
        if self.scales is None:
            return winner, forms[winner]
        _, first = self.scales.fastest(world, pick_fastest)
        return winner, lambda watch: (first(watch), forms[winner](watch))


@dataclass
class Unfused:
    """One rank's `product = a @ b`, and the collective that comes after it or, if it makes `a`, before."""

    a: torch.Tensor
    b: torch.Tensor
    product: torch.Tensor
    exchange: Exchange
    scales: Scales | None = None
    comm_algorithm: str | None = None

    def contenders(
        self, world: World, pick_fastest: PickFastest, own: OwnKernels | None = None
    ) -> Contenders:
        """A workload's `own` kernels compete too, or their being faster would pass for overlap."""
        comm = None
        if self.exchange.sent is not self.exchange.received:  # one rank has nothing to exchange
            rivals = {"tiles": own.transfer} if own else {}
            self.comm_algorithm, comm = self.exchange.fastest(world, pick_fastest, **rivals)
        # Only now is a gathered `a` filled, and zeros multiply faster.
        vendor = self._vendor(world, pick_fastest) if vendor_can_run(world._launcher) else None
        gemms = {"vendor": vendor} if vendor else {}
        gemms["our"] = self._ours(world, pick_fastest, own)
        contenders = {f"{whose}_gemm": gemm for whose, gemm in gemms.items()}
        if comm is None:
            return contenders | {f"{whose}_unfused": gemm for whose, gemm in gemms.items()}
        contenders["comm_alone"] = comm
        contenders |= {f"{whose}_unfused": self._in_a_row(gemm, comm) for whose, gemm in gemms.items()}
        if own:  # what is fastest alone need not be so after the other half
            contenders["own_unfused"] = self._in_a_row(*own)
        if nccl.serves(world) and not self.scales:
            nccl.join(world)
            with_nccl = self.with_nccl(world.size)
            contenders["nccl_unfused"] = lambda _: with_nccl()
        return contenders

    def _in_a_row(self, gemm: Contender, comm: Contender) -> Contender:
        first, second = (comm, gemm) if self.exchange.received is self.a else (gemm, comm)
        return lambda watch: (first(watch), second(watch))

    def _ours(self, world: World, pick_fastest: PickFastest, own: OwnKernels | None) -> Contender:
        scales = self.scales._asdict() if self.scales else {}

        def by_default(_: Stopwatch) -> None:
            local.local_matmul(self.a, self.b, world, out=self.product, **scales)

        if own is None:
            return by_default
        forms = {"default tiles": by_default, "the workload's tiles": own.gemm}
        return forms[pick_fastest(forms)]

    def _vendor(self, world: World, pick_fastest: PickFastest) -> Contender | None:
        """In a partition, torch's choice of kernel competes with cuBLAS's best few for that many SMs."""
        if self.scales:
            a, (b,) = with_scales(
                "matmul", self.a, [self.b], self.scales.a_scale, [self.scales.b_scale], self.scales.fast_accum
            )
            call = by_vendor(world._launcher.hardware.arch, a, b, None, self.product)
            return None if call is None else lambda _: call[0](*call[1:])

        def by_torch(_: Stopwatch) -> None:
            torch.mm(self.a, self.b, out=self.product)

        if world.mode != "split" or world.size == 1 or self.a.dtype not in cublas.DATA_TYPES:
            return by_torch
        candidates = cublas.Candidates(self.a, self.b.T, self.product, world._launcher.hardware.sms)

        def by_cublas(algorithm: object) -> Contender:
            return lambda _: candidates.run(algorithm)

        forms = {f"cuBLAS {i}": by_cublas(algorithm) for i, algorithm in enumerate(candidates.algorithms)}
        forms["torch"] = by_torch
        return forms[pick_fastest(forms)]

    def with_nccl(self, ranks: int) -> Callable[[], torch.Tensor]:
        """As a PyTorch program does it: in ordinary memory, and in place where NCCL works in place."""
        exchange, product = self.exchange, torch.empty_like(self.product)
        sent = product if exchange.sent is self.product else exchange.sent.clone()
        collective = nccl.collective(exchange.operation, sent, exchange.dim, ranks)

        def gather_then_multiply() -> torch.Tensor:
            return torch.mm(collective(), self.b, out=product)

        def multiply_then_exchange() -> torch.Tensor:
            torch.mm(self.a, self.b, out=product)
            return collective()

        return gather_then_multiply if exchange.received is self.a else multiply_then_exchange

    def figures(self, total_ms: float, timings: Timings) -> Figures:
        return unfused_figures(total_ms, timings, self.comm_algorithm)


def unfused_figures(total_ms: float, timings: Timings, comm_algorithm: str | None) -> Figures:
    if "our_unfused" not in timings:
        return {}
    ms = {name: timing.ms for name, timing in timings.items()}
    gemm, comm = min(ms.get("vendor_gemm", math.inf), ms["our_gemm"]), ms.get("comm_alone")
    unfused, floor = min(ms[form] for form in UNFUSED_FORMS if form in ms), max(gemm, comm or 0)
    saved = unfused - total_ms
    figures = {
        "vendor_gemm_ms": ms.get("vendor_gemm"),
        "our_gemm_ms": ms["our_gemm"],
        "gemm_alone_ms": gemm,
        "comm_alone_ms": comm,
        "comm_alone_algorithm": comm_algorithm,
        "unfused_ms": unfused,
        "floor_ms": floor,
        "speedup": unfused / total_ms,
        "overlap_efficiency": saved / (unfused - floor) if comm and unfused > floor else None,
        "comm_hidden": saved / comm if comm else None,
        "vendor_unfused_ms": ms.get("vendor_unfused"),
        "vendor_speedup": ms["vendor_unfused"] / total_ms if "vendor_unfused" in ms else None,
    }
    if "nccl_unfused" in ms:
        figures |= {"nccl_unfused_ms": ms["nccl_unfused"], "nccl_speedup": ms["nccl_unfused"] / total_ms}
    return figures


def gemm_config(world: World, a: torch.Tensor, b: torch.Tensor, config: ops.Config) -> KernelConfig:
    """For our GEMM on its own. It waits for nothing, so any number of programs is safe."""
    launcher, problem = world._launcher, local.infer(1, a, b, None)
    settled = resolve_config(problem, local.OP.algorithms["sequential"], config, launcher)
    return settled._replace(gemm_sms=config.gemm_sms or launcher.hardware.sms)
