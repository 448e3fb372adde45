"""`tilewire overlap`: its arguments, and what it writes."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from tilewire import timeline
from tilewire.text import printable

_DESCRIPTION = """\
Show whether kernels overlapped, and where the time went.

Reads PyTorch, JAX, unitrace, tilewire and other Chrome traces; xplane.pb and .pftrace;
Nsight Systems reports, SQLite and CSV; rocprof databases, JSON and CSV; .rpd; any CSV with
name, start and end or duration; and thread logs. Formats are recognised by content, gzipped
or not. A folder, a tar archive or a zip archive may hold the ranks of a job."""

_EXAMPLES = r"""examples:
  tilewire overlap trace.json.gz
  tilewire overlap traces/ --why --html timeline.html
  tilewire overlap after/ --baseline before/
  tilewire overlap report.sqlite --device 0 --start 20ms --end 45ms --json
  ./app | tilewire overlap - --pairs
  tilewire overlap run.log --unit us --pattern '(?P<name>\w+) ran (?P<start>[\d.]+)-(?P<end>[\d.]+)'"""

# These go to `analyze` under the same names.
_FORWARDED = (
    *("pairs", "why", "top", "name", "device", "stream", "step", "start", "end"),
    *("baseline", "comm", "fused", "pattern", "unit", "decimal"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add this command's arguments."""
    parser.description, parser.epilog = _DESCRIPTION, _EXAMPLES
    parser.add_argument(
        "files",
        nargs="*",
        metavar="FILE",
        help="a trace, a folder or archive of ranks, or - for standard input",
    )

    add = parser.add_argument_group("reports").add_argument
    add("--baseline", action="append", metavar="FILE", help="compare with this earlier trace or folder")
    add("--pairs", action="store_true", help="list every overlapping pair of kernels")
    add("--why", action="store_true", help="give each large exposed or idle stretch a cause")
    add("--top", type=int, default=10, metavar="N", help="rows in each table; 0 for all (default: 10)")

    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--csv", metavar="FILE", help="write the kernels' statistics, or with --pairs the pairs")
    add("--perfetto", metavar="FILE", help="write a trace for ui.perfetto.dev")
    add("--html", metavar="FILE", help="write one page with a zoomable timeline")

    add = parser.add_argument_group("filters (the first four may be repeated)").add_argument
    add("--name", action="append", metavar="REGEX", help="keep kernels whose name has a match")
    add("--device", action="append", metavar="ID", help="keep this device")
    add("--stream", action="append", metavar="ID", help="keep this stream")
    add("--step", action="append", type=int, metavar="N", help="keep this profiler step or log iteration")
    add("--start", metavar="TIME", help="keep from this long after the first kernel, such as 20ms")
    add("--end", metavar="TIME", help="keep until this long after the first kernel")

    add = parser.add_argument_group("reading").add_argument
    add("--comm", action="append", metavar="REGEX", help="count these kernels as communication too")
    add("--fused", action="append", metavar="REGEX", help="count these kernels as fused too")
    add("--pattern", metavar="REGEX", help="read logs by the named groups name, start, and end or duration")
    add("--unit", help="ns, us, ms or s: for times in a CSV or log that states no unit")
    add("--decimal", metavar="MARK", help=". or ,: for a CSV or log whose numbers can be read in two ways")


def run(args: argparse.Namespace) -> int:
    """Analyse the files, write what was asked for, and return the exit status."""
    if not args.files and sys.stdin.isatty():
        raise ValueError("give a trace, a folder of ranks, or - for standard input; see --help")
    written = [Path(path).resolve() for path in (args.csv, args.perfetto, args.html) if path is not None]
    if len(set(written)) < len(written):
        raise ValueError("--csv, --perfetto and --html each need a file of their own")
    with _progress_bar() as progress:
        options = {name: getattr(args, name) for name in _FORWARDED}
        report = timeline.analyze(args.files or "-", progress=progress, **options)
    outputs = {report.write_csv: args.csv, report.write_perfetto: args.perfetto, report.write_html: args.html}
    for write, path in outputs.items():
        if path is not None:
            write(path)
    try:
        _print(report, args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, perhaps `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def _print(report: "timeline.Report", args: argparse.Namespace) -> None:
    if args.json:
        print(json.dumps(report, indent=2))
        return
    from tilewire.cli.overlap_tables import print_report

    try:
        print_report(report, top=args.top or None, every_device=args.why or args.pairs or not args.top)
    finally:  # last, where the eye rests
        for warning in report["warnings"]:
            print(f"warning: {printable(warning)}", file=sys.stderr)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("reading", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("")

    def advance(done: int, total: int) -> None:
        bar.update(task, completed=done, total=total)
        if total > 1:  # one file may be a program's output, still arriving beside its own messages
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
