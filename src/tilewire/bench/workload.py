"""What a workload declares, for the driver to check and time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch

from tilewire.bench.data import DTYPES, Check, Inputs
from tilewire.bench.options import Options, flag
from tilewire.ops import Config
from tilewire.ops.op import OPS, Problem, cdiv
from tilewire.ops.tuning.cost_model import usable
from tilewire.runtime import Contender, Timing, World

Figures = dict[str, Any]
Contenders = dict[str, Contender]
Timings = Mapping[str, Timing]
PickFastest = Callable[[Contenders], str]  # times each a few times, and names the fastest

_WITH_THE_VENDORS_GEMM = ("unfused", "hierarchical")

CONFIG_FIELDS = {
    "BLK_M": "block_m",
    "BLK_N": "block_n",
    "BLK_K": "block_k",
    "gsize_m": "group_m",
    "num_stages": "num_stages",
    "num_warps": "num_warps",
    "gemm_sms": "gemm_sms",
    "comm_sms": "comm_sms",
}


class Workload(ABC):
    """One configuration on one rank.

    `allocate` runs first on the meta device, before any rank exists, to check the options and size the heap.
    So it only makes tensors, and asks the world only for its size and link.
    """

    message: torch.Tensor  # the largest tensor that passes between ranks
    spans_nodes: ClassVar[bool] = False  # a kernel reaches only the ranks of its own machine
    takes_fp8: ClassVar[bool] = False
    checked_baselines: ClassVar[tuple[str, ...]] = ()  # those that must pass the subjects' checks

    def __init__(self, options: Options, world: World) -> None:
        self.options = options = options.with_defaults(**self.defaults(options))
        if options.datatype == "fp8" and not self.takes_fp8:
            raise ValueError(
                f"{options.workload} has no --datatype fp8, which is for the fused GEMMs and the norm"
            )
        self.world, self.dtype = world, DTYPES[options.datatype]
        self.allocate()

    @abstractmethod
    def defaults(self, options: Options) -> Figures:
        """Values for the options that were left open. The mode and the number of ranks are settled."""

    @abstractmethod
    def allocate(self) -> None: ...

    @abstractmethod
    def fill(self, inputs: Inputs) -> None:
        """Write new inputs, in place."""

    @abstractmethod
    def checks(self, inputs: Inputs) -> list[Check]:
        """What one run of a subject must make of those inputs."""

    @abstractmethod
    def subjects(self) -> Contenders:
        """What is measured. Each gives one result."""

    @abstractmethod
    def used(self, subject: str) -> Figures:
        """The settings that a subject used. It has just run."""

    @abstractmethod
    def figures(self, subject: str, timings: Timings) -> Figures: ...

    def timed(self, subjects: Contenders) -> Contenders:
        """What is timed in place of the subjects."""
        return subjects

    def baselines(self, pick_fastest: PickFastest) -> Contenders:
        return {}

    def tensor(self, *shape: int, memory: str = "ordinary", dtype: torch.dtype | None = None) -> torch.Tensor:
        if memory == "symmetric":
            return self.world.empty(shape, dtype=dtype or self.dtype)
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.world.device)

    def intermediate(self, *shape: int) -> torch.Tensor:
        """Between a baseline's two steps, where it is fastest: on the heap, unless that is across PCIe."""
        return self.tensor(*shape, memory="symmetric" if self.world.link == "device" else "ordinary")

    def share(self, option: str) -> int:
        """Each rank's part of a dimension."""
        length, ranks = getattr(self.options, option), self.world.size
        if length % ranks:
            raise ValueError(
                f"{self.options.workload} splits {flag(option)} {length} among {ranks} ranks; "
                f"use a multiple of {ranks}, such as {round_up(length, ranks)}"
            )
        return int(length // ranks)

    def asked_algorithms(
        self, known: Sequence[str], usable: Callable[[], Sequence[str]] | None = None
    ) -> list[str]:
        """The names in `--algorithm`, where "all" stands for the `usable` ones, or else the `known`."""
        names, allowed = self.options.algorithm.split(","), ("auto", *known, "all")
        if unknown := [name for name in names if name not in allowed]:
            raise ValueError(
                f"{self.options.workload} has no algorithm {unknown[0]!r}; use {', '.join(allowed)}"
            )
        return [
            each for name in names for each in ([name] if name != "all" else usable() if usable else known)
        ]

    def config(self) -> Config:
        return Config(**{field: getattr(self.options, option) for option, field in CONFIG_FIELDS.items()})


class Operation(Workload):
    """A public operation, with one subject for each algorithm that was asked for."""

    spans_nodes = True
    operation: ClassVar[str]
    x: torch.Tensor  # its first argument

    def __init__(self, options: Options, world: World) -> None:
        super().__init__(options, world)
        self.asked_algorithms([*OPS[self.operation].algorithms])

    def defaults(self, options: Options) -> Figures:
        return {
            "datatype": "bf16",
            "algorithm": "auto",
            "input_memory": "ordinary",
            "output_memory": "ordinary",
        }

    @abstractmethod
    def call(self, **how: Any) -> object:
        """Call the operation, with this `algorithm` and `config`."""

    def usable(self) -> list[str]:
        return usable_algorithms(self.world, self.operation, self.message)

    def subjects(self) -> Contenders:
        config = None if self.config() == Config() else self.config()  # any would set a tuned winner aside

        def subject(algorithm: str) -> Contender:
            return lambda _: self.call(algorithm=algorithm, config=config)

        asked = self.asked_algorithms([*OPS[self.operation].algorithms], self.usable)
        return {name: subject(name) for name in asked}

    def used(self, subject: str) -> Figures:
        choice = self.world._launcher.last_choice
        has_tiles = choice.problem.gemm and choice.algorithm not in _WITH_THE_VENDORS_GEMM
        settled = {option: getattr(choice.config, field) for option, field in CONFIG_FIELDS.items()}
        unused = {} if has_tiles else dict.fromkeys(settled.keys() - {"comm_sms"})
        return {"algorithm": choice.algorithm, "requested_algorithm": subject, **settled, **unused}


def usable_algorithms(world: World, operation: str, x: torch.Tensor) -> list[str]:
    """For a sum, where `x` is what the ranks exchange."""
    problem = Problem(OPS[operation], x.dtype, (x.shape,), (("op", "sum"),), outputs=())
    return [*usable(problem, Config(), world._launcher)]


def round_up(length: int, multiple: int) -> int:
    return cdiv(length, multiple) * multiple


def total(timing: Timing) -> Figures:
    return {"total_ms": timing.ms, "total_min_ms": timing.min_ms, "total_max_ms": timing.max_ms}


def gb_per_second(nbytes: float, timing: Timing) -> float:
    return nbytes / timing.ms / 1e6
