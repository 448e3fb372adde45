"""A GEMM beside an unrelated transfer. Each rank does the whole GEMM, and `tflops` is for one rank."""

import dataclasses
import warnings
from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch

from tilewire.bench.baselines import UNFUSED_FORMS, Exchange, OwnKernels, Unfused, gemm_config
from tilewire.bench.data import Check, Inputs, tolerance
from tilewire.bench.kernels.transfers import tilewire_all_reduce_tiles, tilewire_all_scatter_tiles
from tilewire.bench.options import Options
from tilewire.bench.workload import (
    CONFIG_FIELDS,
    Contenders,
    Figures,
    PickFastest,
    Timings,
    Workload,
    round_up,
    total,
)
from tilewire.bench.workloads.fused import default_shape, tflops
from tilewire.ops.config import KernelConfig
from tilewire.ops.matmul.gemm import Gemm
from tilewire.ops.tuning.heuristics import MAX_PROGRAMS
from tilewire.ops.tuning.tiles import first_block
from tilewire.runtime import Contender, Launch, LaunchPlan, Phases, PlanBuilder, Stopwatch, plan_launch

_GEMM, _COMM = "gemm", "communication"
_WARPS = 8
_SMS_PER_COMM_PROGRAM = 8


class _Kernel(NamedTuple):
    programs: int
    plan: LaunchPlan


class Independent(Workload):
    checked_baselines = UNFUSED_FORMS
    kernel: ClassVar[Any]
    vectors_in_flight: ClassVar[int]  # for each thread, from each source

    @abstractmethod
    def make_exchange(self) -> Exchange: ...

    @abstractmethod
    def transferred(self, inputs: Inputs) -> torch.Tensor: ...

    def defaults(self, options: Options) -> Figures:
        shape = default_shape(options)
        transfer = {"m_comm": options.m or shape["m"], "n_comm": options.n or shape["n"]}
        return shape | transfer | {"datatype": "bf16", "distribution": 0, "schedule": "concurrent"}

    def allocate(self) -> None:
        options = self.options
        pitch = round_up(options.k, 16 // self.dtype.itemsize)  # or the GEMM would read an aligned copy
        self.a, self.weight = (self.tensor(rows, pitch)[:, : options.k] for rows in (options.m, options.n))
        self.product = self.tensor(options.m, options.n)
        self.message = self.tensor(options.m_comm, options.n_comm, memory="symmetric")
        self.exchange = self.make_exchange()
        self.unfused = Unfused(self.a, self.weight.T, self.product, self.exchange)
        self.both = not (options.only_gemm or options.only_comm)
        self.concurrent = self.both and options.schedule == "concurrent"

    def fill(self, inputs: Inputs) -> None:
        rank = self.world.rank
        self.a.copy_(inputs.normal("a", rank, self.a))
        self.weight.copy_(inputs.normal("weight", rank, self.weight, self.options.k**-0.5))
        self.exchange.sent.copy_(inputs.exact("x", rank, self.exchange.sent))

    def checks(self, inputs: Inputs) -> list[Check]:
        checks = []
        if _GEMM in self.launches:
            checks.append(Check("gemm", self.product, self.a @ self.weight.T, tolerance(self.product)))
        if _COMM in self.launches:
            checks.append(Check("comm", self.message, self.transferred(inputs)))
        return checks

    @cached_property
    def settled(self) -> KernelConfig:
        """Side by side, the two kernels share out the SMs, so that neither queues behind the other."""
        options, sms = self.options, self.world._launcher.hardware.sms
        comm_sms = options.comm_sms or (max(1, sms // _SMS_PER_COMM_PROGRAM) if self.concurrent else sms)
        # A transfer's program waits for its peer programs on the other ranks, so all must be resident.
        most = min(sms, MAX_PROGRAMS)
        if comm_sms > most and not options.only_gemm:
            warnings.warn(
                f"comm_sms={comm_sms} could deadlock on a rank's {sms} SMs; using {most}", stacklevel=1
            )
        comm_sms = min(comm_sms, most)
        gemm_sms = options.gemm_sms or (max(1, sms - comm_sms) if self.concurrent else sms)
        if self.concurrent and gemm_sms + comm_sms > sms:
            sharing = f"{gemm_sms} + {comm_sms} programs share a rank's {sms} SMs"
            warnings.warn(f"{sharing}, so a kernel's time may include waiting for one", stacklevel=1)
        config = dataclasses.replace(self.config(), gemm_sms=gemm_sms)
        return gemm_config(self.world, self.a, self.weight.T, config)._replace(comm_sms=comm_sms)

    @cached_property
    def launches(self) -> dict[str, _Kernel]:
        launches = {}
        if not self.options.only_comm:
            launches[_GEMM] = self._gemm(self.settled)
        if not self.options.only_gemm:
            launches[_COMM] = self._transfer(self.settled, primary=self.concurrent)
        return launches

    def _gemm(self, settled: KernelConfig) -> _Kernel:
        plan = PlanBuilder(self.world._launcher)
        launch = Gemm(plan, settled, self.a[None], self.weight.T, None).alone(self.product[None])
        plan.call(launch)
        return _Kernel(launch.programs, plan.build())

    def _transfer(self, settled: KernelConfig, *, primary: bool = False) -> _Kernel:
        x, full_vector = self.exchange.sent, 16 // self.dtype.itemsize
        vector = 1 if x.shape[1] % full_vector else full_vector
        block_n, strip = first_block(settled.block_n), _WARPS * 32 * self.vectors_in_flight * vector
        constants = {
            "RANKS": self.world.size,
            "IN_RUNS": self.options.distribution == 1,
            "BLOCK_M": settled.block_m,
            "BLOCK_N": block_n,
            "ROWS": min(settled.block_m, strip // block_n),
            "VECTOR": vector,
            "num_warps": _WARPS,
            "num_stages": 1,
            "maxnreg": 255,  # left to itself, ptxas spills to fit two programs on an SM
        }
        args = (x, self.message, *self.message.shape, settled.group_m)
        launch = Launch(self.kernel, settled.comm_sms, args, constants, primary=primary)
        return _Kernel(launch.programs, plan_launch(self.world._launcher, launch, signature=1))

    def subjects(self) -> Contenders:
        return {self.options.workload: self._side_by_side if self.concurrent else self._in_turn}

    def _in_turn(self, watch: Stopwatch) -> None:
        self.world._launcher.begin()
        for name in self.launches:
            self._run(name, watch)

    def _side_by_side(self, watch: Stopwatch) -> None:
        launcher = self.world._launcher
        launcher.begin()
        current, side = launcher.device.current_stream(), launcher.side_stream(1)
        side.wait_stream(current)
        self._run(_GEMM, watch)
        with side:
            self._run(_COMM, watch)
        current.wait_stream(side)

    def _run(self, name: str, watch: Stopwatch) -> None:
        with watch.phase(name):
            self.launches[name].plan()

    def used(self, subject: str) -> Figures:
        used = {option: getattr(self.settled, field) for option, field in CONFIG_FIELDS.items()}
        used |= {"gemm_sms": None, "comm_sms": None}
        for name, launch in self.launches.items():
            side, (registers, spills) = "gemm" if name == _GEMM else "comm", _registers(launch.plan)
            used |= {f"{side}_sms": launch.programs, f"{side}_registers": registers, f"{side}_spills": spills}
        return used

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        if not self.both:
            return {}
        launcher, settled = self.world._launcher, self.settled
        if self.concurrent:  # in a row, each kernel has all the SMs
            sms = launcher.hardware.sms
            config = dataclasses.replace(self.config(), gemm_sms=sms)
            settled = gemm_config(self.world, self.a, self.weight.T, config)
            settled = settled._replace(comm_sms=min(sms, MAX_PROGRAMS))

        def alone(kernel: _Kernel) -> Contender:
            return lambda _: kernel.plan()

        own = OwnKernels(alone(self._gemm(settled)), alone(self._transfer(settled)))
        return self.unfused.contenders(self.world, pick_fastest, own)

    def figures(self, subject: str, timings: Timings) -> Figures:
        timing = timings[subject]
        figures = total(timing) | account(timing.ms, timing._phases[timing.samples.index(timing.ms)])
        figures |= {f"{name}_experiments": len(timing.samples) for name in self.launches}
        figures["tflops"] = None if self.options.only_comm else tflops(self.options, timing.ms)
        return figures | self.unfused.figures(timing.ms, timings)


def account(total_ms: float, phases: Phases) -> Figures:
    """Divide one repetition by the timestamps of its one or two phases."""
    (first_start, first_end), *second = sorted(phases.values())
    overlap = sum(max(0.0, min(first_end, end) - start) for start, end in second)
    between = sum(max(0.0, start - first_end) for start, _ in second)
    after = total_ms - max(end for _, end in phases.values())
    lengths = {f"{name}_ms": end - start for name, (start, end) in phases.items()}
    return lengths | {"overlap_ms": float(overlap), "idle_ms": first_start + between + after}


def _registers(plan: LaunchPlan) -> tuple[int | None, int | None]:
    """And spills. The interpreter has neither."""
    (kernel,) = plan.kernels
    return (kernel.compiled.n_regs, kernel.compiled.n_spills) if kernel else (None, None)


class BesideAllScatter(Independent):
    kernel, vectors_in_flight = tilewire_all_scatter_tiles, 8

    def make_exchange(self) -> Exchange:
        options = self.options
        width = options.n_comm // self.world.size if options.only_gemm else self.share("n_comm")
        own_columns = self.intermediate(options.m_comm, width)
        return Exchange("all_gather", own_columns, self.message, dim=1)

    def transferred(self, inputs: Inputs) -> torch.Tensor:
        return torch.cat([inputs.exact("x", rank, self.exchange.sent) for rank in range(self.world.size)], 1)


class BesideAllReduce(Independent):
    kernel, vectors_in_flight = tilewire_all_reduce_tiles, 4

    def make_exchange(self) -> Exchange:
        return Exchange("all_reduce", self.tensor(*self.message.shape, memory="symmetric"), self.message)

    def transferred(self, inputs: Inputs) -> torch.Tensor:
        return inputs.exact_sum("x", self.world.size, self.message)
