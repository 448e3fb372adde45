"""`tilewire bench`: its arguments, and what it writes."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tilewire import bench
from tilewire._files import is_stream
from tilewire.bench import OPTIONS, WORKLOADS, Options, Result
from tilewire.cli.run_options import add_options, given_options, warn, warn_if_slow
from tilewire.text import printable

_DESCRIPTION = """\
Check a workload on every rank, and time it beside its baselines.
Runs on GPUs, on partitions of one GPU, on a CPU, or under torchrun.

workloads:
""" + "\n".join(f"  {name:30}{entry.summary}" for name, entry in WORKLOADS.items())

_EXAMPLES = """\
Every option also has a kebab-case spelling, such as --blk-m.

examples:
  tilewire bench gemm-all-reduce -r 4
  tilewire bench gemm-all-scatter -m 4096 -n 8192 -k 8192 --algorithm all --plot algorithms.png
  tilewire bench all-reduce --size 1KiB:1GiB --graph 20 --output_file sizes.csv
  tilewire bench gemm-all-reduce-independent --csv shapes.csv --output_file results.json
  tilewire bench gemm-reduce-scatter --trace_file tiles.json && tilewire overlap tiles.json
  torchrun --nproc-per-node 8 -m tilewire bench all-gather-gemm"""


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments."""
    parser.usage, parser.description, parser.epilog = "%(prog)s WORKLOAD [options]", _DESCRIPTION, _EXAMPLES
    parser.add_argument("workload", choices=WORKLOADS, metavar="WORKLOAD", help="one of those above")
    add_options(parser, OPTIONS)


def run(args: argparse.Namespace) -> int:
    """Run every configuration, write what was asked for, and return the exit status."""
    is_main = bench.is_main_process()
    given = given_options(args)
    todo, messages = bench.configurations(args.workload, given), list[str]()
    if args.csv is not None:
        todo, messages = bench.read_sweep(args.csv, args.workload, given)
    if is_main:
        _check_files(args, todo)
        warn(messages)

    warn_if_slow(todo)
    results: list[Result] = []
    is_sweep = bool(args.csv) or len(todo) > 1
    as_list = is_sweep or "," in (args.algorithm or "") or args.algorithm == "all"
    streams = bool(args.output_file) and is_stream(Path(args.output_file))  # then it is written once
    try:
        with _progress_bar(len(todo), shown=is_main and is_sweep) as advance:
            for finished in bench.run_all(todo):
                results += finished
                if is_main and args.output_file and not streams:
                    bench.save(args.output_file, results, as_list=as_list)
                advance()
    finally:  # an interrupted sweep still shows what it has
        if is_main and results:
            if streams:
                bench.save(args.output_file, results, as_list=as_list)
            _report(results, args)
    bench.wait_for_the_report()
    return int(any(map(bench.failed, results)))


def _check_files(args: argparse.Namespace, todo: list[Options]) -> None:
    written = [("output_file", args.output_file), ("plot", args.plot)]
    for path in dict.fromkeys(options.trace_file for options in todo):
        if path is not None:  # as it was given, before a number is put in its name
            bench.require_writable("trace_file", path)
    written += [("trace_file", path) for path in bench.trace_paths(todo)]
    owners = {Path(args.csv).resolve(): "csv"} if args.csv else {}
    for option, path in written:
        if path is not None:
            bench.require_writable(option, path)
            if (owner := owners.setdefault(Path(path).resolve(), option)) != option:
                raise ValueError(f"--{option} {path!r} would overwrite the file of --{owner}")
    if args.plot:
        bench.require_drawable(args.plot, todo)


def _report(results: list[Result], args: argparse.Namespace) -> None:
    from tilewire.cli.bench_tables import print_results

    print_results(results)
    warn(list(dict.fromkeys(line for result in results for line in result["warnings"].splitlines())))
    for number, result in enumerate(results, 1):
        if result["error"]:
            message = "\n".join(map(printable, result["error"].splitlines()))
            print(f"tilewire bench: {f'run {number}: ' * (len(results) > 1)}{message}", file=sys.stderr)
    if args.plot and any("total_ms" in result for result in results):
        bench.draw(args.plot, results)


@contextlib.contextmanager
def _progress_bar(total: int, *, shown: bool) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), Progress.get_default_columns()[-1])
    with Progress(
        *columns, console=console, transient=True, disable=not (shown and console.is_terminal)
    ) as bar:
        task = bar.add_task("measuring", total=total)

        def advance() -> None:
            bar.advance(task)
            if shown and not console.is_terminal:  # a log gets lines in place of a bar
                print(f"{bar.tasks[0].completed:.0f} of {total} done", file=sys.stderr)

        yield advance
