"""Every operation's algorithms: when each can run, and the bytes that it sends over the link."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from tilewire.ops._problem import Problem
from tilewire.runtime import PACKETS_PER_PEER, Launcher

LARGEST_PACKET_MESSAGE = 4 * PACKETS_PER_PEER
# A whole GEMM and a whole collective, one after the other: the vendor's GEMM, or ours.
ONE_AFTER_THE_OTHER = ("unfused", "sequential")

Obstacle = Callable[[Problem, Launcher], str | None]


@dataclass(frozen=True)
class Algorithm:
    # The mean, over ranks, of the bytes sent to other ranks, for each byte that one rank contributes.
    traffic: Callable[[int], Fraction]
    obstacle: Obstacle = lambda problem, launcher: None
    # `auto` takes only those that add in fp32 in rank order, so that its choice never shows in a sum.
    automatic: bool = True


def _to_everyone(ranks: int) -> Fraction:
    return Fraction(ranks - 1)


def _scattered(ranks: int) -> Fraction:
    return Fraction(ranks - 1, ranks)


def _scattered_and_gathered(ranks: int) -> Fraction:
    return 2 * _scattered(ranks)


def _needs_atomics(problem: Problem, launcher: Launcher) -> str | None:
    if launcher.has_atomics:
        return None
    return f"needs world.has_atomics, which is False with link={launcher.link!r}"


def _needs_small_words(problem: Problem, launcher: Launcher) -> str | None:
    if problem.dtype.itemsize > 4:
        return f"takes types of up to 4 bytes, and this is {problem.dtype}"
    if problem.input_bytes > LARGEST_PACKET_MESSAGE:
        return f"takes up to {LARGEST_PACKET_MESSAGE:,} bytes, and this is {problem.input_bytes:,}"
    return None


def _needs_sum(problem: Problem, launcher: Launcher) -> str | None:
    return None if problem.option("op") == "sum" else f"takes op='sum', and this is {problem.option('op')!r}"


ALGORITHMS: dict[str, dict[str, Algorithm]] = {
    "all_reduce": {
        "low_latency": Algorithm(lambda ranks: 2 * _to_everyone(ranks), _needs_small_words),
        "one_shot": Algorithm(_to_everyone),
        "two_shot": Algorithm(_scattered_and_gathered),
        "ring": Algorithm(_scattered_and_gathered, automatic=False),
        "pipelined": Algorithm(_scattered_and_gathered, _needs_sum),
    },
    "reduce_scatter": {"one_shot": Algorithm(_scattered), "pipelined": Algorithm(_scattered, _needs_sum)},
    "all_gather": {"one_shot": Algorithm(_to_everyone), "pipelined": Algorithm(_to_everyone)},
    "all_to_all": {"one_shot": Algorithm(_scattered)},
    "broadcast": {"one_shot": Algorithm(_scattered)},
    "all_reduce_rms_norm": {
        "one_shot": Algorithm(_to_everyone),
        "two_shot": Algorithm(_scattered_and_gathered),
    },
    "matmul_all_reduce": {
        # Or whatever their all-reduce sends.
        **dict.fromkeys(ONE_AFTER_THE_OTHER, Algorithm(_scattered_and_gathered)),
        "atomic": Algorithm(_to_everyone, _needs_atomics, automatic=False),
        "one_shot": Algorithm(_to_everyone),
        "two_shot": Algorithm(_scattered_and_gathered),
        "pipelined": Algorithm(_scattered_and_gathered),
    },
    "matmul_reduce_scatter": dict.fromkeys(
        (*ONE_AFTER_THE_OTHER, "overlapped", "pipelined"), Algorithm(_scattered)
    ),
    "all_gather_matmul": {
        **dict.fromkeys((*ONE_AFTER_THE_OTHER, "overlapped", "pipelined"), Algorithm(_to_everyone)),
        "pull": Algorithm(_to_everyone),  # for each column of tiles
    },
    "matmul_all_gather": dict.fromkeys(
        (*ONE_AFTER_THE_OTHER, "epilogue", "specialized", "producer_consumer", "overlapped", "pipelined"),
        Algorithm(_to_everyone),
    ),
}


def usable(problem: Problem, launcher: Launcher) -> list[str]:
    algorithms = ALGORITHMS[problem.operation].items()
    return [name for name, algorithm in algorithms if not algorithm.obstacle(problem, launcher)]


def automatic(problem: Problem, launcher: Launcher) -> list[str]:
    return [name for name in usable(problem, launcher) if ALGORITHMS[problem.operation][name].automatic]


def require_usable(problem: Problem, name: str, launcher: Launcher) -> None:
    algorithm = ALGORITHMS[problem.operation].get(name)
    obstacle = algorithm.obstacle(problem, launcher) if algorithm else "does not exist"
    if obstacle:
        choices = ", ".join(map(repr, ["auto", *usable(problem, launcher)]))
        raise ValueError(f"{problem.operation}: algorithm={name!r} {obstacle}; use one of {choices}")


def link_bytes(problem: Problem, algorithm: str, ranks: int) -> Fraction:
    """The bytes that one rank sends to the others, on average."""
    contributed = (problem.collective() if problem.is_gemm else problem).input_bytes
    return contributed * ALGORITHMS[problem.operation][algorithm].traffic(ranks)
