"""The bandwidth of bare remote accesses. A rank moves `size` bytes of int32 to or from each of its peers."""

import itertools
from typing import ClassVar

import torch

from tilewire.bench.data import Check, Inputs
from tilewire.bench.kernels.memory import VECTOR, tilewire_access
from tilewire.bench.options import Options
from tilewire.bench.workload import Contenders, Figures, Timings, Workload, gb_per_second, total
from tilewire.runtime import Contender, Launch, Stopwatch, plan_launch

_POISON = 1 << 30  # no input, and no sum of inputs
_WARPS = 8
_PROGRAMS_FOR_EACH_SM = 4


class Accesses(Workload):
    """Timed for one pair of ranks at a time, and checked with all ranks at work together."""

    access: ClassVar[str]
    shared: torch.Tensor
    own: torch.Tensor
    replaced: torch.Tensor | None = None

    def defaults(self, options: Options) -> Figures:
        return {"datatype": "int32", "size": 16 << 10 if options.mode == "cpu" else 64 << 20}

    def words(self, *rows: int, memory: str = "ordinary") -> torch.Tensor:
        vectors = max(1, self.options.size // (VECTOR.value * self.dtype.itemsize))
        return self.tensor(*rows, vectors * VECTOR.value, memory=memory)

    def fill(self, inputs: Inputs) -> None:
        self.message.copy_(inputs.exact("words", self.world.rank, self.message))

    def reached(self) -> list[int]:
        """The ranks whose words come here in one run."""
        return list(range(self.world.size))

    def check_rows(self, inputs: Inputs, rows: torch.Tensor, name: str = "result") -> Check:
        wanted = torch.full_like(rows, _POISON)
        for rank in self.reached():
            wanted[rank] = inputs.exact("words", rank, self.message)
        return Check(name, rows, wanted, before=_POISON)

    @property
    def programs(self) -> int:
        return self.options.comm_sms or _PROGRAMS_FOR_EACH_SM * self.world._launcher.hardware.sms

    def visit(self, first_peer: int, reach: int) -> Contender:
        block = _WARPS * 32 * 4 * VECTOR.value
        constants = {"ACCESS": self.access, "BLOCK": block, "num_warps": _WARPS, "num_stages": 1}
        args = (self.shared, self.own, self.replaced, len(self.message), first_peer, reach)
        plan = plan_launch(self.world._launcher, Launch(tilewire_access, self.programs, args, constants))
        return lambda _: plan()

    def pair(self, rank: int, peer: int) -> Contender:
        # Ranks that share a process must all make every launch, so the others launch one that does nothing.
        return self.visit(peer, int(self.world.rank == rank))

    def subjects(self) -> Contenders:
        def every_pair(watch: Stopwatch) -> None:
            for peer in range(self.world.size):
                self.pair(self.world.rank, peer)(watch)

        return {self.options.workload: every_pair}

    def timed(self, subjects: Contenders) -> Contenders:
        pairs = itertools.product(range(self.world.size), repeat=2)
        return {f"{rank}_to_{peer}": self.pair(rank, peer) for rank, peer in pairs}

    def used(self, subject: str) -> Figures:
        return {"size": self.message.nbytes, "comm_sms": self.programs}

    def figures(self, subject: str, timings: Timings) -> Figures:
        slowest, nbytes = max(timings.values(), key=lambda timing: timing.ms), self.message.nbytes
        matrix = {f"bandwidth_gb_s_{pair}": gb_per_second(nbytes, timing) for pair, timing in timings.items()}
        return total(slowest) | {"bandwidth_gb_s": gb_per_second(nbytes, slowest)} | matrix


class Load(Accesses):
    access = "load"

    def allocate(self) -> None:
        self.message = self.shared = self.words(memory="symmetric")
        self.own = self.words(self.world.size)

    def checks(self, inputs: Inputs) -> list[Check]:
        return [self.check_rows(inputs, self.own)]


class Store(Accesses):
    access = "store"

    def allocate(self) -> None:
        self.message = self.own = self.words()
        self.shared = self.words(self.world.size, memory="symmetric")

    def checks(self, inputs: Inputs) -> list[Check]:
        return [self.check_rows(inputs, self.shared)]


class Atomics(Accesses):
    def subjects(self) -> Contenders:
        if not self.world.has_atomics:
            raise ValueError(
                f"{self.options.workload} needs atomics, and --link {self.world.link} has none here"
            )
        return super().subjects()


class AtomicAdd(Atomics):
    access = "add"

    def allocate(self) -> None:
        self.message = self.own = self.words()
        self.shared = self.words(memory="symmetric")

    def checks(self, inputs: Inputs) -> list[Check]:
        wanted = _POISON + inputs.exact_sum("words", self.world.size, self.own)
        return [Check("sum", self.shared, wanted, before=_POISON)]


class AtomicExchange(Atomics, Store):
    access = "exchange"
    replaced: torch.Tensor

    def allocate(self) -> None:
        super().allocate()
        self.replaced = self.words(self.world.size)

    def checks(self, inputs: Inputs) -> list[Check]:
        replaced = Check("old values", self.replaced, torch.full_like(self.replaced, _POISON), before=0)
        return [*super().checks(inputs), replaced]


class AllAtOnce(Accesses):
    """Every rank works through the others, each starting with its neighbour. A lone rank takes itself."""

    def reached(self) -> list[int]:
        return [rank for rank in range(self.world.size) if rank != self.world.rank] or [0]

    def subjects(self) -> Contenders:
        return {self.options.workload: self.visit(self.world.rank + 1, len(self.reached()))}

    def timed(self, subjects: Contenders) -> Contenders:
        return subjects

    def figures(self, subject: str, timings: Timings) -> Figures:
        each = gb_per_second(len(self.reached()) * self.message.nbytes, timings[subject])
        return total(timings[subject]) | {
            "bandwidth_gb_s": each,
            "total_bandwidth_gb_s": each * self.world.size,
        }


class AllLoad(AllAtOnce, Load):
    pass


class AllStore(AllAtOnce, Store):
    pass
