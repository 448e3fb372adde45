"""Iris's timer, which times one rank. `tw.do_bench` releases all ranks together and takes the slowest."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tilewire import interpreter
from tilewire.iris._environment import on_gpu
from tilewire.runtime import one_of, whole_number

_FLUSH_BYTES = 256 << 20
_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
    "all": list,
}


def _nothing() -> None:
    pass


def _time_on_gpu(fn: Callable[[], Any]) -> Callable[[], float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    fn()
    end.record()

    def read() -> float:
        end.synchronize()
        return float(start.elapsed_time(end))

    return read


def _time_on_cpu(fn: Callable[[], Any]) -> Callable[[], float]:
    start = time.perf_counter()
    fn()
    interpreter.current_stream().synchronize()
    elapsed = (time.perf_counter() - start) * 1e3
    return lambda: elapsed


def do_bench(
    fn: Callable[[], Any],
    barrier_fn: Callable[[], Any] = _nothing,
    preamble_fn: Callable[[], Any] = _nothing,
    n_warmup: int = 25,
    n_repeat: int = 100,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Milliseconds that `fn()` takes on this rank's current stream, over `n_repeat` runs.

    One priming run and `n_warmup` more come first. Before each run come `barrier_fn`, `preamble_fn`, on a GPU
    a flush of the cache, and `barrier_fn` again. `return_mode` is "mean", "median", "min" or "max" for a
    float, or "all" for a list. `quantiles` takes precedence, and gives a list, or a float if there is one.
    """
    one_of("return_mode", return_mode, tuple(_SUMMARIES))
    untimed, timed = 1 + whole_number("n_warmup", n_warmup, 0), whole_number("n_repeat", n_repeat, 1)
    if quantiles is not None and not all(0 <= quantile <= 1 for quantile in quantiles):
        raise ValueError(f"quantiles must be from 0 to 1; got {quantiles!r}")
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda") if on_gpu() else None
    runs = []
    for _ in range(untimed + timed):
        barrier_fn()
        preamble_fn()
        if flush is not None:
            flush.zero_()
        barrier_fn()
        runs.append(_time_on_cpu(fn) if flush is None else _time_on_gpu(fn))
    barrier_fn()
    times = [read() for read in runs[untimed:]]
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    values = np.quantile(times, quantiles).tolist()
    return values[0] if len(values) == 1 else values
