"""The `tilewire` command: argument parsing and printing only."""

import argparse
import difflib
import importlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from tilewire._version import __version__
from tilewire.errors import TilewireError

# Each is a module here with `configure(parser)` and `run(args) -> int`. Only the one asked for is imported.
_COMMANDS = {
    "bench": "check and time an operation",
    "info": "show versions, devices and usable modes, and test peer access",
    "overlap": "show how kernels overlap in a profiler's file",
    "run": "run a GPU script as it is: on NVIDIA, on one card or on a CPU",
    "selftest": "check that everything works on this machine, and how fast",
    "tune": "measure an operation's algorithms, and keep the fastest",
}

_EXAMPLES = """\
examples:
  tilewire info
  tilewire selftest
  tilewire bench gemm-all-reduce -r 4
  tilewire overlap trace.json --html timeline.html
  tilewire run --check script.py
  tilewire bench --help"""


def _refuse(parser: argparse.ArgumentParser, unknown: list[str]) -> NoReturn:
    """Name the nearest flag to each that `parser` does not have."""
    flags = [
        flag
        for action in parser._actions
        if action.help != argparse.SUPPRESS
        for flag in action.option_strings
    ]
    by_name = {flag.lstrip("-").lower(): flag for flag in flags}
    mistyped = [word.partition("=")[0].lstrip("-").lower() for word in unknown if word.startswith("-")]
    nearest = [by_name[name] for word in mistyped for name in difflib.get_close_matches(word, by_name, n=1)]
    hint = f"; did you mean {' and '.join(nearest)}?" if nearest else ""
    parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")


def _refuse_unknown_long_flags(parser: argparse.ArgumentParser, words: list[str]) -> None:
    """argparse would take such a flag's value for the workload, if it came first, and refuse that."""
    given = [word.partition("=")[0] for word in words if word.startswith("--")]
    flags = parser._option_string_actions
    if unknown := [word for word in given if not any(flag.startswith(word) for flag in flags)]:
        _refuse(parser, unknown)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="tilewire", description="Multi-GPU Triton kernels.", epilog=_EXAMPLES, formatter_class=as_written
    )
    parser.add_argument("--version", action="version", version=f"tilewire {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, formatter_class=as_written)
        if words[:1] == [name]:
            command = importlib.import_module(f"{__name__}.{name}")
            command.configure(subparser)
            if name in ("bench", "tune"):
                _refuse_unknown_long_flags(subparser, words)
    args, unknown = parser.parse_known_args(words)
    if unknown:
        _refuse(commands.choices[args.command], unknown)
    try:
        return int(command.run(args))
    except (TilewireError, ValueError, OSError) as error:
        print(f"tilewire {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
