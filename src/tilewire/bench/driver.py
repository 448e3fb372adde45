"""The one driver, on every rank: check a workload, time it beside its baselines, and check it again."""

import contextlib
import dataclasses
import secrets
import warnings
from collections.abc import Iterator
from contextlib import ExitStack

import torch
import triton

from tilewire import interpreter
from tilewire._version import __version__
from tilewire.bench.catalog import WORKLOADS
from tilewire.bench.data import Inputs
from tilewire.bench.options import Options
from tilewire.bench.results import Result, blank_result
from tilewire.bench.traces import is_traced, trace_path
from tilewire.bench.workload import Contenders, Figures, Timings, Workload
from tilewire.ops.matmul.common import vendor_can_run
from tilewire.runtime import Contender, Stopwatch, Timing, World, compare_times, time_once

_REPETITIONS_TO_PICK = 5

Verdict = dict[str, bool]  # by check: whether it held on every rank


@contextlib.contextmanager
def _on_the_whole_card(world: World) -> Iterator[None]:
    """For references, where a partition is too small for cuBLAS. No rank has work queued."""
    if vendor_can_run(world._launcher):
        yield
        return
    with torch.cuda.Stream() as stream:
        yield
        stream.synchronize()


def measure(world: World, options: Options) -> Result:
    """Run one configuration with one algorithm. Collective; every rank gets the same flat result.

    The world stands in for the options that describe the ranks. `runner.settings_for` makes one that fits.
    """
    (result,) = compare(world, options)
    return result


def compare(world: World, options: Options) -> list[Result]:
    """`measure` for several algorithms, which are timed in turn, against one set of baselines."""
    kind, on_cpu = WORKLOADS[options.workload].load(), world.mode == "cpu"
    if world.node is not world and not kind.spans_nodes:
        raise ValueError(f"{options.workload} runs within one machine, and these ranks are on several")
    options = dataclasses.replace(options, num_ranks=world.size, mode=world.mode, link=world.link)
    options = options.with_defaults(warmup=1 if on_cpu else 3, repeat=3 if on_cpu else 25)
    with _collecting_warnings(world) as warned:
        workload = kind(options, world)
        results = _Trial(workload).run()
    common = blank_result(workload.options) | _environment(world) | {"warnings": "\n".join(warned)}
    return [common | result for result in results]


class _Trial:
    def __init__(self, workload: Workload) -> None:
        self._captured: list[Contender] = []
        self._workload, self._world, self._options = workload, workload.world, workload.options

    def run(self) -> list[Figures]:
        workload, options = self._workload, self._options
        self._fill()
        eager, results = workload.subjects(), {}
        for name, subject in eager.items():
            with ExitStack() as stack:
                is_interpreted = self._world.mode == "cpu"
                kernels = stack.enter_context(interpreter.record_launches()) if is_interpreted else []
                subject(Stopwatch(self._world))
            results[name] = workload.used(name) | {"kernels": ", ".join(dict.fromkeys(kernels)) or None}
        subjects = self._in_graphs(eager)
        verdicts = [self._validate(subjects)]
        if options.benchmark:
            baselines = self._in_graphs(workload.baselines(self._pick_fastest)) if options.baselines else {}
            timings = self._time(workload.timed(subjects) | baselines, options.warmup, options.repeat)
            checked = {name: baselines[name] for name in workload.checked_baselines if name in baselines}
            verdicts.append(self._validate(subjects | checked))
            for name in subjects:
                results[name] |= workload.figures(name, timings)
        for name, subject in eager.items():
            # A wrong baseline spoils every result that is compared with it.
            own = [v for found in verdicts for who, v in found.items() if who == name or who not in subjects]
            results[name] |= _success(own) | self._trace(subject, name if len(eager) > 1 else "")
        return list(results.values())

    def _fill(self) -> Inputs:
        # A new seed each time, so that nothing left over from an earlier run can pass for a result.
        inputs = Inputs(self._world._sync_and_gather("a seed", secrets.randbits(32))[0], self._world.device)
        self._workload.fill(inputs)
        self._world.barrier()
        return inputs

    def _validate(self, contenders: Contenders) -> dict[str, Verdict]:
        if not self._options.validate:
            return {}
        world, inputs = self._world, self._fill()
        with _on_the_whole_card(world):
            checks = self._workload.checks(inputs)
        verdicts: dict[str, Verdict] = {name: {} for name in contenders}
        for name, contender in contenders.items():
            for check in checks:
                check.poison()
            world.barrier()
            contender(Stopwatch(world))
            world.barrier()
            for check in checks:
                if wrong := check.count_wrong():
                    where = f"{name}: on rank {world.rank}, the {check.name}"
                    warnings.warn(
                        f"{where} has {wrong:,} wrong values of {check.got.numel():,}", stacklevel=1
                    )
                verdicts[name][check.name] = not any(world._sync_and_gather("a verdict", wrong))
        return verdicts

    def _in_graphs(self, contenders: Contenders) -> Contenders:
        return {name: self._in_graph(c) if self._options.graph else c for name, c in contenders.items()}

    def _in_graph(self, contender: Contender) -> Contender:
        world, calls = self._world, self._options.graph

        def back_to_back(watch: Stopwatch) -> None:
            for _ in range(calls):
                contender(watch)

        if world.mode == "cpu":
            warnings.warn(f"a CPU has no CUDA graphs, so the {calls} calls ran back to back", stacklevel=1)
            return back_to_back
        contender(Stopwatch(world))  # nothing can be loaded during a capture
        graph = world.capture(lambda: back_to_back(Stopwatch(world)))
        self._captured.append(contender)  # it may be all that keeps the graph's tensors alive
        return lambda _: graph.replay()

    def _time(self, contenders: Contenders, warmup: int, repeat: int) -> Timings:
        timings = compare_times(contenders, self._world, warmup=warmup, repeat=repeat)
        for name in (name for name, timing in timings.items() if timing._escaped):
            warnings.warn(
                f"{name} could not be queued ahead, so its time includes launch delays", stacklevel=1
            )
        if calls := self._options.graph:
            return {name: Timing(tuple(ms / calls for ms in t.samples)) for name, t in timings.items()}
        return timings

    def _pick_fastest(self, contenders: Contenders) -> str:
        repeat = 1 if self._world.mode == "cpu" else min(_REPETITIONS_TO_PICK, self._options.repeat)
        timings = self._time(self._in_graphs(contenders), 1, repeat)
        return min(timings, key=lambda name: timings[name].ms)

    def _trace(self, subject: Contender, label: str) -> Figures:
        world, options = self._world, self._options
        if not is_traced(options):
            return {}
        path = trace_path(options, label)
        with world.trace(path):  # kernels that record are other kernels, and this run loads them
            subject(Stopwatch(world))
        with world.trace(path):
            time_once(subject, world)
        return {"trace_tiles": True, "trace_file": path}


def _success(verdicts: list[Verdict]) -> Figures:
    if not verdicts:
        return {}
    held = {check: all(verdict[check] for verdict in verdicts) for check in verdicts[0]}
    sides = {f"success_{check}": held[check] for check in ("gemm", "comm") if check in held}
    return {"success": all(held.values()), **sides}


@contextlib.contextmanager
def _collecting_warnings(world: World) -> Iterator[list[str]]:
    """After the block, the list holds every rank's warnings, once each."""
    messages: list[str] = []
    with contextlib.ExitStack() as stack:
        caught = []
        if world.mode != "split" or world.rank == 0:  # threads share the filters, so one catches for all
            caught = stack.enter_context(warnings.catch_warnings(record=True))
            warnings.simplefilter("always", UserWarning)
        world.barrier()
        yield messages
        world.barrier()
        own = [str(warning.message) for warning in caught if warning.category is UserWarning]
    messages += dict.fromkeys(
        message for theirs in world._sync_and_gather("the warnings", own) for message in theirs
    )


def _environment(world: World) -> Figures:
    hardware, regions = world._launcher.hardware, world.node._heap._regions
    return {
        "world_size": world.size,
        "device": hardware.name,
        "total_sms": hardware.sms,
        "ranks_per_card": hardware.ranks_per_card,
        "heap_size": regions.heap_size,
        "workspace_size": regions.workspace_size,
        "tilewire_version": __version__,
        "torch_version": str(torch.__version__),
        "triton_version": triton.__version__,
        "cuda_version": torch.version.cuda,
        "hip_version": torch.version.hip,
    }
