"""Pins the public interface. It may grow; a line that changes or goes would break someone's program.

After adding to it, run `python -m tests.test_public` and commit the new lines.
"""

import argparse
import contextlib
import enum
import importlib
import inspect
import io
import json
import re
import tempfile
from pathlib import Path

import pytest
import triton

import tilewire as tw
from tilewire import cli
from tilewire.iris._heap import Heap
from tilewire.iris._namespaces import Collectives, FusedGemms

pytestmark = pytest.mark.cpu

PINNED = Path(__file__).parent / "fixtures" / "public.txt"
RUNS = {
    "gemm-all-reduce": "-m 16 -n 16 -k 16",
    "all-reduce": "--size 1KiB",
    "all-reduce-rms-norm": "-m 2 -n 16",
    "gemm-all-reduce-independent": "-m 16 -n 16 -k 16",
    "load": "--size 1KiB",
    "latency": "",
}


def members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tilewire")]
    for member in {m for base in ours for m in vars(base) if not m.startswith("_")}:
        yield f"{name}.{member}", inspect.getattr_static(kind, member)


def public_objects():
    for module in (tw, tw.nn, tw.timeline, tw.iris, tw.iris.ccl, tw.iris.ops, tw.iris.hip):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            if inspect.isclass(value):
                yield from members(f"{module.__name__}.{name}", value)
    for name, kind in [("ccl", Collectives), ("ops", FusedGemms), ("heap", Heap)]:
        yield from members(f"tilewire.iris.Iris.{name}", kind)


def function_of(value):
    for kind, attribute in [
        (staticmethod | classmethod, "__func__"),
        (triton.JITFunction, "fn"),
        (property, "fget"),
    ]:
        if isinstance(value, kind):
            value = getattr(value, attribute)
    return value


def parameters(name, value):
    """One line each, so that a new argument is a new line. Only the caller's side of a class counts."""
    made_by_us = value in (tw.World, tw.Work, tw.Graph, tw.Timing) if inspect.isclass(value) else False
    inherits_them = inspect.isclass(value) and issubclass(value, BaseException | dict | enum.Enum)
    if made_by_us or inherits_them or not callable(value):
        return
    for place, parameter in enumerate(inspect.signature(value).parameters.values()):
        position = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else place
        shown = re.sub(r" at 0x\w+", "", str(parameter.replace(annotation=parameter.empty)))
        yield f"{name}({position}: {shown})"


def keys(prefix, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(prefix, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from keys(f"{prefix}.{key}", item)


def interface():
    for name, value in public_objects():
        yield name
        yield from parameters(name, function_of(value))
    for command in cli._COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"tilewire.cli.{command}").configure(parser)
        for action in parser._actions:
            yield from (
                f"tilewire {command} {word}" for word in action.option_strings or action.choices or ()
            )
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        result, trace = Path(folder, "result.json"), Path(folder, "trace.json")
        for workload, size in RUNS.items():
            traced = f"--trace_file {trace}" * (workload == "gemm-all-reduce")
            line = f"bench {workload} {size} {traced} --mode cpu --repeat 1 --output_file {result}"
            assert cli.main(line.split()) == 0
            yield from keys(f"JSON of {workload}", json.loads(result.read_text()))
        yield from keys("JSON of a tile trace", json.loads(trace.read_text()))
        log = Path(folder, "kernels.csv")
        log.write_text("name,start_ns,end_ns\ngemm,0,100\nncclKernel,50,200\ngemm,300,400\n")
        yield from keys("JSON of overlap", dict(tw.timeline.analyze(log, pairs=True, why=True)))


def test_the_interface_is_as_pinned():
    pinned, found = set(PINNED.read_text().splitlines()), set(interface())
    assert sorted(pinned - found) == [], "these are permanent"
    assert sorted(found - pinned) == [], "these are new: see this file's docstring"


def test_every_public_function_and_class_has_a_docstring():
    values = {name: function_of(value) for name, value in public_objects()}
    described = {
        name: inspect.getdoc(value)
        for name, value in values.items()
        if inspect.isfunction(value) or inspect.isclass(value)
    }
    assert len(described) > 100
    inherited = ("extra_repr", "type")  # torch's and Triton's own hooks
    assert [name for name, doc in described.items() if not doc and not name.endswith(inherited)] == []


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_help_shows_examples(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    assert f"  tilewire {command}" in capsys.readouterr().out.partition("examples:")[2]


def test_the_first_help_shows_examples(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--help"])
    assert "  tilewire bench" in capsys.readouterr().out.partition("examples:")[2]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(set(interface()))))
