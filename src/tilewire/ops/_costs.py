"""The cost model behind `algorithm="auto"`."""

from tilewire.ops._algorithms import usable
from tilewire.ops._problem import Problem
from tilewire.runtime._engine import Engine


def cheapest(problem: Problem, engine: Engine) -> str:
    names = usable(problem, engine)
    if problem.is_gemm:
        return "two_shot" if "two_shot" in names else "overlapped"
    if "low_latency" in names and problem.input_bytes <= 1 << 16:
        return "low_latency"
    return "two_shot" if "two_shot" in names else "one_shot"
