"""What a GEMM with communication is measured against: each half at its fastest, and the two in a row."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch

from tilewire import ops
from tilewire.bench import _cublas, _nccl
from tilewire.bench._workload import Contenders, Figures, Heat, Timings, usable_algorithms
from tilewire.ops._gemm import gemm_options, local_matmul
from tilewire.ops._heuristics import Tuning, tune
from tilewire.ops._problem import Problem
from tilewire.runtime import Contender, Stopwatch, World


@dataclass(frozen=True)
class Exchange:
    """A collective on its own, from `sent` into `received`."""

    operation: str
    sent: torch.Tensor
    received: torch.Tensor
    dim: int = 0

    def fastest(self, world: World, heat: Heat) -> tuple[str, Contender]:
        collective, where = getattr(ops, self.operation), {"dim": self.dim} if self.dim else {}

        def contender(algorithm: str) -> Contender:
            return lambda _: collective(self.sent, world, out=self.received, algorithm=algorithm, **where)

        winner = heat({name: contender(name) for name in usable_algorithms(world, self.operation, self.sent)})
        return winner, contender(winner)


@dataclass
class Halves:
    """One rank's `product = a @ b`, and the collective that comes after it or, if it makes `a`, before."""

    a: torch.Tensor
    b: torch.Tensor
    product: torch.Tensor
    exchange: Exchange
    comm_algorithm: str | None = None

    def contenders(self, world: World, heat: Heat) -> Contenders:
        tuning = gemm_tuning(world, self.a, self.b, ops.Config())
        comm = None
        if self.exchange.sent is not self.exchange.received:  # one rank has nothing to exchange
            self.comm_algorithm, comm = self.exchange.fastest(world, heat)
        vendor = self._vendor(world, heat)  # only now is a gathered `a` filled, and zeros multiply faster
        alone: Contenders = {
            "vendor_gemm": vendor,
            "our_gemm": lambda _: local_matmul(world._launcher, tuning, self.a, self.b, self.product),
        }
        if comm is None:
            return alone | {"unfused_baseline": vendor}
        first, second = (comm, vendor) if self.exchange.received is self.a else (vendor, comm)
        alone |= {"comm_alone": comm, "unfused_baseline": lambda watch: (first(watch), second(watch))}
        if _nccl.serves(world):
            _nccl.join(world)
            with_nccl = self.with_nccl(world.size)
            alone["nccl_unfused"] = lambda _: with_nccl()
        return alone

    def _vendor(self, world: World, heat: Heat) -> Contender:
        """In a partition, torch's choice of kernel races cuBLAS's best few for that many SMs."""

        def by_torch(_: Stopwatch) -> None:
            torch.mm(self.a, self.b, out=self.product)

        if world.mode != "split" or world.size == 1 or self.a.dtype not in _cublas.DATA_TYPES:
            return by_torch
        candidates = _cublas.Candidates(self.a, self.b.T, self.product, world._launcher.hardware.sms)

        def by_cublas(algorithm: object) -> Contender:
            return lambda _: candidates.run(algorithm)

        forms = {f"cuBLAS {i}": by_cublas(algorithm) for i, algorithm in enumerate(candidates.algorithms)}
        forms["torch"] = by_torch
        return forms[heat(forms)]

    def with_nccl(self, ranks: int) -> Callable[[], torch.Tensor]:
        """As a PyTorch program does it: in ordinary memory, and in place where NCCL works in place."""
        exchange, product = self.exchange, torch.empty_like(self.product)
        sent = product if exchange.sent is self.product else exchange.sent.clone()
        collective = _nccl.collective(exchange.operation, sent, exchange.dim, ranks)

        def gather_then_multiply() -> torch.Tensor:
            return torch.mm(collective(), self.b, out=product)

        def multiply_then_exchange() -> torch.Tensor:
            torch.mm(self.a, self.b, out=product)
            return collective()

        return gather_then_multiply if exchange.received is self.a else multiply_then_exchange

    def figures(self, total_ms: float, timings: Timings) -> Figures:
        if "unfused_baseline" not in timings:
            return {}
        ms = {name: timing.ms for name, timing in timings.items()}
        gemm, comm, unfused = (
            min(ms["vendor_gemm"], ms["our_gemm"]),
            ms.get("comm_alone"),
            ms["unfused_baseline"],
        )
        floor = max(gemm, comm or 0)
        figures = {
            "vendor_gemm_ms": ms["vendor_gemm"],
            "our_gemm_ms": ms["our_gemm"],
            "gemm_alone_ms": gemm,
            "comm_alone_ms": comm,
            "comm_alone_algorithm": self.comm_algorithm,
            "unfused_ms": unfused,
            "floor_ms": floor,
            "speedup": unfused / total_ms,
            "overlap_efficiency": (unfused - total_ms) / (unfused - floor)
            if comm and unfused > floor
            else None,
        }
        if "nccl_unfused" in ms:
            figures |= {"nccl_unfused_ms": ms["nccl_unfused"], "nccl_speedup": ms["nccl_unfused"] / total_ms}
        return figures


def gemm_tuning(world: World, a: torch.Tensor, b: torch.Tensor, config: ops.Config) -> Tuning:
    """For our GEMM on its own. It waits for nothing, so any number of programs is safe."""
    (m, k), n, launcher = a.shape, b.shape[1], world._launcher
    problem = Problem("matmul_all_reduce", a.dtype, (a.shape, b.shape), gemm_options(a, None), 1, m, n, k)
    tuning = tune(problem, "sequential", dataclasses.replace(config, gemm_sms=None, comm_sms=None), launcher)
    return dataclasses.replace(tuning, gemm_sms=config.gemm_sms or launcher.hardware.sms)
