"""Running configurations one after another, on as few sets of ranks as they allow."""

import contextlib
import dataclasses
import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, cast

import torch

from tilewire._launchers import launched_as_rank
from tilewire.bench import nccl
from tilewire.bench.catalog import WORKLOADS
from tilewire.bench.driver import compare
from tilewire.bench.options import Options
from tilewire.bench.results import Result, blank_result
from tilewire.bench.traces import with_own_traces
from tilewire.errors import TilewireError
from tilewire.runtime import (
    Ranks,
    Settings,
    World,
    aligned,
    init,
    make_settings,
    resolve_mode,
    under_launcher,
)

_MIB = 1 << 20

Job = Callable[[World, Options], Any]


class _DryRunWorld:
    """Stands in for a world, and adds up what a workload would put on the heap."""

    device = torch.device("meta")

    def __init__(self, options: Options) -> None:
        self.size, self.link, self.heap_bytes = options.num_ranks, options.link, 0

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self.heap_bytes += aligned(tensor.nbytes)
        return tensor


def settle_ranks(options: Options) -> Options:
    """The same options, with the number of ranks and the mode decided."""
    gpus, mode = torch.cuda.device_count(), options.mode or "auto"
    if process := launched_as_rank():
        ranks = process.size
        if options.sms_per_rank:
            raise ValueError(
                "--sms_per_rank divides one GPU among ranks that we start; run it without a launcher"
            )
        if options.num_ranks not in (None, ranks):
            raise ValueError(
                f"-r {options.num_ranks} differs from the launcher's {ranks} ranks; leave -r out"
            )
    else:
        ranks = options.num_ranks or max(2, 0 if mode == "cpu" else gpus)
        if mode == "auto" and (options.sms_per_rank or (0 < gpus < ranks and not torch.version.hip)):
            mode = "split"
    return dataclasses.replace(options, num_ranks=ranks, mode=resolve_mode(mode))


def is_slow_to_interpret(options: Options) -> bool:
    """Whether a size that was meant for a GPU is about to run on a CPU."""
    on_cpu = options.mode == "cpu" or (options.mode in (None, "auto") and not torch.cuda.device_count())
    product = math.prod(length or 128 for length in (options.m, options.n, options.k))
    product *= (options.heads or 1) * (options.top_k or 1)
    return on_cpu and (product > 1 << 33 or (options.size or 0) > 64 * _MIB)


def settings_for(configurations: Sequence[Options]) -> Settings:
    """For one world that serves all of these, which agree about the ranks. Raises if one cannot run."""
    heap = message = 0
    for options in map(settle_ranks, configurations):
        dry_run = _DryRunWorld(options)
        workload = WORKLOADS[options.workload].load()(options, cast(World, dry_run))
        heap, message = max(heap, dry_run.heap_bytes), max(message, workload.message.nbytes)
    # Pinning host memory is slow, so this is the least workspace that is as fast as the default 512 MiB:
    # half of it, up to 96 MiB, stages three rounds of a message, and the rest holds a GEMM's product.
    workspace = min(512 * _MIB, max(64 * _MIB, min(6 * message, 192 * _MIB), 2 * message))
    heap = options.heap_size or heap + _MIB
    return make_settings(  # each configuration has one token count
        options.mode, options.link, heap, workspace, sms_per_rank=options.sms_per_rank, compile_ahead=False
    )


def run_all(configurations: Sequence[Options]) -> Iterator[list[Result]]:
    """Each configuration's results, as it ends. One that fails gives a result with its `error`.

    If none can start, the first one's reason is raised.
    """
    configurations = with_own_traces(configurations)
    errors = {options: _setup_error(options) for options in configurations}
    if all(errors.values()):
        raise ValueError(errors[configurations[0]])
    with _Sweep() as sweep:
        for index, options in enumerate(configurations):
            if error := errors[options]:
                yield [_failure(options, error)]
            else:
                yield sweep.run(options, (o for o in configurations[index:] if not errors[o]))
    nccl.leave()


class _Sweep(contextlib.ExitStack):
    """Keeps a set of ranks for as long as it serves."""

    def __init__(self) -> None:
        super().__init__()
        self._served: list[Options] = []
        self._refused: set[Settings] = set()

    def run(self, options: Options, remaining: Iterable[Options]) -> list[Result]:
        try:
            if options not in self._served:
                self._restart(options, remaining)
            return list(self._run(compare, options))
        except Exception as error:
            self._served = []  # any failure ends a world
            return [_failure(options, error)]

    def _restart(self, options: Options, remaining: Iterable[Options]) -> None:
        self.close()
        alike = [o for o in remaining if _world_of(o) == _world_of(options)]
        size, shared, own = settle_ranks(options).num_ranks, settings_for(alike), settings_for([options])
        if shared not in self._refused:
            try:
                self._run, self._served = self.enter_context(start_ranks(size, shared)), alike
                return
            except Exception:
                if shared == own:
                    raise
                self._refused.add(shared)  # a later row asks for too much, and only that one should fail
        self._run, self._served = self.enter_context(start_ranks(size, own)), [options]


def _setup_error(options: Options) -> Exception | None:
    try:
        settings_for([options])
    except (ValueError, RuntimeError) as error:  # torch raises the latter for a size that overflows
        return error
    return None


def _world_of(options: Options) -> tuple[Any, ...]:
    options = settle_ranks(options)
    return options.num_ranks, options.mode, options.link, options.heap_size, options.sms_per_rank


@contextlib.contextmanager
def start_ranks(size: int, settings: Settings) -> Iterator[Callable[[Job, Options], Any]]:
    """New ranks, or the launcher's. Gives a function that runs a job on all, and returns one's result."""
    if not under_launcher():
        with Ranks(size, settings) as ranks:
            ranks.run(World.barrier)  # so that a failure to start is raised here
            yield lambda job, options: ranks.run(job, options)[0]
        return
    sizes = {"heap_size": settings.heap_size, "workspace_size": settings.workspace_size}
    with init(mode=settings.mode, link=settings.link, compile_ahead=False, **sizes) as world:  # type: ignore[arg-type]
        world.barrier()

        def run(job: Job, options: Options) -> Any:
            try:
                return job(world, options)
            except BaseException as error:
                world._abandon(error)  # now, because peers may be waiting for this rank
                raise

        yield run


def _failure(options: Options, error: Exception) -> Result:
    if options.debug:
        message = "".join(traceback.format_exception(error))
    elif isinstance(error, ValueError | TilewireError):
        message = str(error)
    else:
        message = f"{type(error).__name__}: {error}"
    return blank_result(options) | {"success": False, "error": message}
