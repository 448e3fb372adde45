"""The time from `tw.signal` to the end of the `tw.wait` for its answer, for each pair of ranks."""

import itertools

import torch

from tilewire.bench.data import Check, Inputs
from tilewire.bench.kernels.memory import tilewire_round_trips
from tilewire.bench.options import Options
from tilewire.bench.workload import Contenders, Figures, Timings, Workload, total
from tilewire.runtime import Contender, Launch, Stopwatch, plan_launch


class Latency(Workload):
    def defaults(self, options: Options) -> Figures:
        return {"datatype": "int32"}

    def allocate(self) -> None:
        if self.world.size < 2:
            raise ValueError("latency needs at least 2 ranks")
        self.message = self.flags = self.tensor(self.world.size, memory="symmetric")
        self.sent = self.tensor(self.world.size)

    @property
    def trips(self) -> int:
        """Enough to make the launch a small part of the time, where ranks run at once."""
        mode, shared_cards = self.world.mode, self.world._launcher.hardware.ranks_per_card > 1
        return 2 if mode == "cpu" or (mode == "gpu" and shared_cards) else 256

    def fill(self, inputs: Inputs) -> None:
        self.flags.zero_()
        self.sent.zero_()

    def checks(self, inputs: Inputs) -> list[Check]:
        signals = torch.full_like(self.sent, 2 * self.trips)  # as the caller, and as the callee
        signals[self.world.rank] = 0
        return [
            Check("signals received", self.flags, signals, before=0),
            Check("signals sent", self.sent, signals, before=0),
        ]

    def pair(self, caller: int, callee: int) -> Contender:
        launch = Launch(
            tilewire_round_trips, 1, (self.flags, self.sent, caller, callee, self.trips), {"num_warps": 1}
        )
        plan = plan_launch(self.world._launcher, launch)
        return lambda _: plan()

    def pairs(self) -> Contenders:
        return {f"{a}_to_{b}": self.pair(a, b) for a, b in itertools.permutations(range(self.world.size), 2)}

    def subjects(self) -> Contenders:
        def every_pair(watch: Stopwatch) -> None:
            for pair in self.pairs().values():
                pair(watch)

        return {self.options.workload: every_pair}

    def timed(self, subjects: Contenders) -> Contenders:
        return self.pairs()

    def used(self, subject: str) -> Figures:
        return {"round_trips": self.trips}

    def figures(self, subject: str, timings: Timings) -> Figures:
        matrix = {f"latency_us_{pair}": timing.ms * 1e3 / self.trips for pair, timing in timings.items()}
        slowest = max(timings.values(), key=lambda timing: timing.ms)
        return total(slowest) | {"latency_us": max(matrix.values())} | matrix
