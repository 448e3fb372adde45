"""`tilewire selftest`: its arguments, and what it prints."""

import argparse
import math
import sys
from collections import Counter
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tilewire import bench, selftest
from tilewire._files import replace_text
from tilewire.selftest import PLANTS, STEPS, Outcome, Status
from tilewire.text import printable

_DESCRIPTION = """\
Check that tilewire works on this machine: start-up, memory order, every algorithm, progress and speed.
Each step has its own processes and a time limit. The exit status is 1 if a step fails, or if none can run."""

_EXAMPLES = """\
examples:
  tilewire selftest --output_file selftest.json
  tilewire selftest --only order --order_seconds 600
  torchrun --nproc-per-node 8 -m tilewire selftest
  srun --ntasks-per-node 8 --gpus-per-node 8 tilewire selftest"""

_DAY = 86400
_STYLES = {Status.PASSED: "green", Status.SLOW: "yellow", Status.FAILED: "bold red", Status.NOT_RUN: "dim"}


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= _DAY:
        raise argparse.ArgumentTypeError(f"must be a positive number of seconds, up to a day; got {text!r}")
    return seconds


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description, parser.epilog = _DESCRIPTION, _EXAMPLES
    add = parser.add_argument
    add(
        "-r",
        "--num_ranks",
        "--num-ranks",
        type=int,
        metavar="N",
        help="default: one for each GPU; 3 on a CPU",
    )
    add("--mode", choices=("auto", "gpu", "split", "cpu"), default="auto")
    add("--link", choices=("device", "host"), default="device")
    add("--only", nargs="+", choices=STEPS, metavar="STEP", help=f"of {', '.join(STEPS)}")
    add(
        "--order_seconds",
        "--order-seconds",
        type=_seconds,
        default=8,
        metavar="S",
        help="how long to test memory order (default: 8)",
    )
    add(
        "--time_limit",
        "--time-limit",
        type=_seconds,
        default=30,
        metavar="S",
        help="for a step (default: 30); some get a multiple",
    )
    add("--plant", choices=PLANTS, help="plant a fault, to see the test fail")
    add(
        "--output_file",
        "--output-file",
        metavar="FILE",
        help="save a report as JSON, with no host or user names",
    )


def run(args: argparse.Namespace) -> int:
    options = selftest.settle(
        args.num_ranks, args.mode, args.link, args.order_seconds, args.time_limit, args.plant
    )
    names = [name for name in STEPS if name in (args.only or STEPS)]
    if args.plant and PLANTS[args.plant] not in names:
        raise ValueError(
            f"--plant {args.plant} is for the step {PLANTS[args.plant]}, which --only leaves out"
        )
    is_main, outcomes = bench.is_main_process(), dict[str, Outcome]()
    if is_main and args.output_file:
        bench.require_writable("output_file", args.output_file)
    try:
        for number, name in enumerate(names, 1):
            if is_main:
                print(f"[{number}/{len(names)}] {name}", file=sys.stderr, flush=True)
            outcome = outcomes[name] = selftest.run_step(name, options)
            if is_main:
                findings = printable(outcome.summary.partition("\n")[0])
                print(
                    f"    {outcome.status} ({outcome.seconds:.1f} s): {findings}", file=sys.stderr, flush=True
                )
    finally:  # an interrupted test still shows what it has
        if is_main and outcomes:
            _print(options, outcomes)
            if args.output_file:
                replace_text(Path(args.output_file), selftest.as_json(options, outcomes))
    selftest.wait_for_all()
    statuses = {outcome.status for outcome in outcomes.values()}
    return int(Status.FAILED in statuses or statuses == {Status.NOT_RUN})


def _print(options: selftest.Options, outcomes: dict[str, Outcome]) -> None:
    title = f"{options.ranks} ranks, mode={options.mode}, link={options.link}"
    table = Table("step", "result", "s", "findings", title=title, box=box.SIMPLE_HEAD)
    table.columns[2].justify, table.columns[3].overflow = "right", "fold"
    for name, outcome in outcomes.items():
        lines = list(map(printable, outcome.summary.splitlines()))
        if outcome.status in (Status.FAILED, Status.SLOW):
            lines.append(f"Remedy: {STEPS[name].remedy}")
        status = Text(outcome.status, _STYLES[outcome.status])
        table.add_row(name, status, f"{outcome.seconds:.1f}", Text("\n".join(lines)))
    Console().print(table)
    counts = Counter(outcome.status for outcome in outcomes.values())
    print(", ".join(f"{counts[status]} {status}" for status in Status if counts[status]), flush=True)
