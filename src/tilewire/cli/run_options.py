"""A run's options as flags, and warnings about them, for `tilewire bench` and `tilewire tune`."""

import argparse
import sys
from collections.abc import Iterable
from typing import Any

from tilewire import bench
from tilewire.bench import OPTIONS, Options, Parse, flag, truth
from tilewire.text import printable


def add_options(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    """Add these of a run's options, in every spelling."""
    options = {name: OPTIONS[name] for name in names}
    titles = dict.fromkeys(option.group for option in options.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, option in options.items():
        add = groups[option.group].add_argument
        how: dict[str, Any] = {"action": "store_const", "const": True}
        if option.parse is not truth:
            how = {"type": _argument_type(option.parse), "metavar": "FILE" if option.parse is str else "X"}
        shown = sorted(map(flag, (name, *option.aliases)), key=lambda spelling: spelling.startswith("--"))
        add(*shown, dest=name, help=option.help, **how)
        if kebabs := {spelling.replace("_", "-") for s in shown for spelling in (s, s.lower())} - set(shown):
            add(*sorted(kebabs), dest=name, help=argparse.SUPPRESS, **how)
        if getattr(Options, name) is True:
            add(f"--no-{name}", dest=name, action="store_const", const=False, help="do not")
            add(f"--no_{name}", dest=name, action="store_const", const=False, help=argparse.SUPPRESS)


def given_options(args: argparse.Namespace) -> dict[str, Any]:
    """Those that the command line sets."""
    return {name: value for name, value in vars(args).items() if name in OPTIONS and value is not None}


def warn(messages: Iterable[str]) -> None:
    for message in messages:
        print(f"warning: {printable(message)}", file=sys.stderr)


def warn_if_slow(todo: Iterable[Options]) -> None:
    if bench.is_main_process() and any(map(bench.is_slow_to_interpret, todo)):
        warn(["this size suits a GPU; on a CPU, Triton's interpreter may take minutes or hours"])


def _argument_type(parse: Parse) -> Parse:
    def convert(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{error}; got {text!r}") from None

    return convert
