"""The collectives, with sizes and bandwidths as nccl-tests defines them.

`size` is the larger of a rank's input and output, rounded down to equal parts. The algorithm bandwidth is
size / time. The bus bandwidth scales that to what each link must carry, so it compares across rank counts.
"""

from abc import abstractmethod
from collections.abc import Iterator
from functools import reduce
from typing import Any, ClassVar

import torch

from tilewire import ops
from tilewire.bench.baselines import Exchange
from tilewire.bench.data import Check, Inputs
from tilewire.bench.options import Options
from tilewire.bench.workload import Contenders, Figures, Operation, PickFastest, Timings, gb_per_second, total
from tilewire.ops.fp8 import OCP_TYPES, fp8_types
from tilewire.runtime import Timing, World

_FP8_ROUNDING = 2**-4


def bandwidths(message: torch.Tensor, bus_factor: float, timing: Timing) -> Figures:
    algorithm = gb_per_second(message.nbytes, timing)
    return {"algbw_gb_s": algorithm, "busbw_gb_s": algorithm * bus_factor}


def fp8_type(world: World) -> torch.dtype:
    """Where the hardware has none, the operation says so."""
    return (fp8_types(world._launcher.hardware.arch) or OCP_TYPES)[0]


def without_fp8(timings: Timings) -> Figures:
    return {"plain_ms": timings["plain"].ms} if "plain" in timings else {}


class Collective(Operation):
    in_parts: ClassVar[bool] = True  # whether the message is cut into one part for each rank
    gives_one_part: ClassVar[bool] = False
    gets_one_part: ClassVar[bool] = False

    @abstractmethod
    def wanted(self, inputs: Inputs) -> torch.Tensor: ...

    def bus_factor(self, ranks: int) -> float:
        return (ranks - 1) / ranks

    def defaults(self, options: Options) -> Figures:
        if options.compress and not isinstance(self, Reduction):
            raise ValueError(
                f"{options.workload} has no --compress, which is for all-reduce and reduce-scatter"
            )
        return super().defaults(options) | {"size": 16 << 10 if options.mode == "cpu" else 64 << 20}

    def allocate(self) -> None:
        options, parts = self.options, self.world.size if self.in_parts else 1
        part = max(1, options.size // self.dtype.itemsize // parts)
        self.x = self.tensor(part if self.gives_one_part else part * parts, memory=options.input_memory)
        self.out = self.tensor(part if self.gets_one_part else part * parts, memory=options.output_memory)
        self.message = max(self.x, self.out, key=len)

    def fill(self, inputs: Inputs) -> None:
        self.x.copy_(inputs.exact("x", self.world.rank, self.x))

    def all_inputs(self, inputs: Inputs) -> Iterator[torch.Tensor]:
        """Every rank's, one at a time: together they may not fit."""
        return (inputs.exact("x", rank, self.x) for rank in range(self.world.size))

    def own_part(self, message: torch.Tensor) -> torch.Tensor:
        return message.view(self.world.size, -1)[self.world.rank].clone()

    def checks(self, inputs: Inputs) -> list[Check]:
        return [Check("result", self.out, self.wanted(inputs))]

    def call(self, **how: Any) -> object:
        return getattr(ops, self.operation)(self.x, self.world, out=self.out, **how)

    def used(self, subject: str) -> Figures:
        return super().used(subject) | {"size": self.message.nbytes}

    def figures(self, subject: str, timings: Timings) -> Figures:
        timing = timings[subject]
        return total(timing) | bandwidths(self.message, self.bus_factor(self.world.size), timing)


class Reduction(Collective):
    """With `--compress`, its baseline is the fastest algorithm without."""

    compressed_algorithm = "one_shot"

    def terms(self, inputs: Inputs, rank: int) -> torch.Tensor:
        """Those of -1, 0 and 1 survive compression, which leaves only the sum's own rounding to allow for."""
        x = inputs.exact("x", rank, self.x)
        return x.sign() if self.options.compress else x

    def fill(self, inputs: Inputs) -> None:
        self.x.copy_(self.terms(inputs, self.world.rank))

    def wanted(self, inputs: Inputs) -> torch.Tensor:
        total = reduce(torch.add, (self.terms(inputs, rank) for rank in range(self.world.size)))
        return self.own_part(total) if self.gets_one_part else total

    def checks(self, inputs: Inputs) -> list[Check]:
        if not self.options.compress:
            return super().checks(inputs)
        roundings = 1 if self.world.node is self.world else 1 + self.world.size  # nodes round their sums
        return [Check("result", self.out, self.wanted(inputs), roundings * _FP8_ROUNDING)]

    def usable(self) -> list[str]:
        return [self.compressed_algorithm] if self.options.compress else super().usable()

    def call(self, **how: Any) -> object:
        return super().call(compress=fp8_type(self.world) if self.options.compress else None, **how)

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        if not self.options.compress:
            return {}
        return {"plain": Exchange(self.operation, self.x, self.out).fastest(self.world, pick_fastest)[1]}

    def figures(self, subject: str, timings: Timings) -> Figures:
        return super().figures(subject, timings) | without_fp8(timings)


class AllReduce(Reduction):
    operation, in_parts = "all_reduce", False
    compressed_algorithm = "two_shot"

    def bus_factor(self, ranks: int) -> float:
        return 2 * (ranks - 1) / ranks


class AllGather(Collective):
    operation, gives_one_part = "all_gather", True

    def wanted(self, inputs: Inputs) -> torch.Tensor:
        return torch.cat(list(self.all_inputs(inputs)))


class ReduceScatter(Reduction):
    operation, gets_one_part = "reduce_scatter", True


class AllToAll(Collective):
    operation = "all_to_all"

    def wanted(self, inputs: Inputs) -> torch.Tensor:
        return torch.cat([self.own_part(x) for x in self.all_inputs(inputs)])


class Broadcast(Collective):
    operation, in_parts = "broadcast", False

    def bus_factor(self, ranks: int) -> float:
        return 1

    def wanted(self, inputs: Inputs) -> torch.Tensor:
        return inputs.exact("x", 0, self.x)
