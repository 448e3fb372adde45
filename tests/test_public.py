"""Pins what the manual shows, so that programs that follow it keep working. Anything else may change.

A line of fixtures/public.txt is one of these:

    tw.broadcast(x, world, *, src=0)   every call of this form still binds, with these defaults
    world.rank                         the attribute exists
    algorithms of all_reduce: ring     each name runs
    tilewire bench: --plot             the command's help lists each word
    keys of latency: round_trips       the JSON has each key
"""

import ast
import functools
import inspect
import io
import json
import re
from pathlib import Path

import pytest
import torch

import tilewire as tw
from docs import make_api
from tilewire import cli

pytestmark = pytest.mark.cpu

TEXT = (Path(__file__).parent / "fixtures" / "public.txt").read_text()
NAMES = re.findall(r"^(\w+\.[\w.]+)(\(.*\))?$", TEXT, re.MULTILINE)
LOG = b"name,start_ns,end_ns\ngemm,0,100\nncclKernel,50,200\ngemm,300,400\n"
SIZES = {
    "gemm-all-reduce": "-m 16 -n 16 -k 16",
    "gemm-all-reduce-independent": "-m 16 -n 16 -k 16",
    "all-reduce-rms-norm": "-m 2 -n 16",
    "all-reduce": "--size 1KiB",
    "load": "--size 1KiB",
    "all-load": "--size 1KiB",
    "latency": "",
}


def listed(opening):
    found = {}
    for subject, words in re.findall(rf"^{opening} (.*):(.*)$", TEXT, re.MULTILINE):
        found.setdefault(subject, []).extend(words.split())
    return found


ALGORITHMS, COMMANDS, KEYS = listed("algorithms of"), listed("tilewire"), listed("keys of")


def test_every_line_is_of_a_known_form():
    lines = [line for line in TEXT.splitlines() if line and not line.startswith("#")]
    lists = [line for line in lines if re.match("(algorithms of|tilewire|keys of) .*:", line)]
    assert len(NAMES) + len(lists) == len(lines)
    assert {subject.partition(".")[0] for subject in KEYS} == {*SIZES, "every workload", "overlap"}


def accepts(function, pinned):
    """Whether the shortest and the longest call of the `pinned` form bind as before, and defaults hold."""
    form, signature = ast.parse(f"def f{pinned}: pass").body[0].args, inspect.signature(function)
    positional = [arg.arg for arg in (*form.posonlyargs, *form.args)]
    named = [arg.arg for arg in (*form.args, *form.kwonlyargs)]
    defaults = dict(zip(reversed(positional), reversed(form.defaults), strict=False))
    keywords = {arg.arg: default for arg, default in zip(form.kwonlyargs, form.kw_defaults, strict=True)}
    defaults |= {name: default for name, default in keywords.items() if default}
    more_args, more_keywords = [0] * 9 * bool(form.vararg), {"anything": 0} if form.kwarg else {}
    try:
        by_position = signature.bind_partial(*positional, *more_args, **more_keywords).arguments
        signature.bind_partial(*form.posonlyargs, **dict.fromkeys(named))
        required = dict.fromkeys(keywords.keys() - defaults.keys())
        signature.bind(*(name for name in positional if name not in defaults), **required)
        now = {name: signature.parameters[name].default for name in defaults}
    except (TypeError, KeyError):
        return False
    return list(by_position)[: len(positional)] == positional and all(
        ast.unparse(defaults[name]) in ("...", repr(getattr(value, "value", value)))
        for name, value in now.items()
    )


@pytest.mark.parametrize(
    ("function", "accepted"),
    [
        (lambda a, b=1, *, c=2: 0, True),
        (lambda a, b=1, new=0, c=2: 0, True),
        (lambda a, new=0, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, new: 0, False),
        (lambda renamed, b=1, *, c=2: 0, False),
        (lambda a, /, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=3: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_a_signature_may_grow_but_not_change(function, accepted):
    assert accepts(function, "(a, b=1, *, c=2)") == accepted


def broken_names(world):
    x = torch.ones(2)
    roots = {
        "tw": tw,
        "iris": tw.iris,
        "world": world,
        "ctx": tw.iris.iris(world=world),
        "stream": world.stream(),
        "work": tw.all_reduce(x, world, async_op=True),
        "timing": tw.do_bench(x.sum, world, warmup=0, repeat=1),
        "report": tw.timeline.analyze(io.BytesIO(LOG)),
    }
    broken = []
    for name, parameters in NAMES:
        root, *path = name.split(".")
        value = functools.reduce(getattr, path, roots[root])
        if parameters and not (
            accepts(function := getattr(value, "fn", value), parameters) and function.__doc__
        ):
            broken.append(name + parameters)
    return broken


def test_names_signatures_and_their_docstrings(ranks):
    assert ranks(2).run(broken_names) == [[], []]


def run_algorithms(world, operation):
    x = torch.ones(16, 16)
    others = (x,) if "matmul" in operation else (x, x[0]) if "norm" in operation else ()
    others = (x[0],) if operation == "merge_attention" else others
    call = functools.partial(getattr(tw, operation), x, *others, world)
    for algorithm in ALGORITHMS[operation]:
        torch.testing.assert_close(call(algorithm=algorithm), call())
    assert hasattr(torch.ops.tilewire, operation)


@pytest.mark.parametrize("operation", ALGORITHMS)
def test_algorithms(ranks, operation):
    ranks(2).run(run_algorithms, operation)


def help_of(capsys, *command):
    with pytest.raises(SystemExit):
        cli.main([*command, "--help"])
    return capsys.readouterr().out.split("examples:")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_lists_the_flags_and_shows_examples(command, capsys):
    options, examples = help_of(capsys, command)
    assert set(COMMANDS[command]) - set(re.findall(r"[\w-]+", options)) == set()
    assert f"  tilewire {command}" in examples


def test_the_first_help_shows_examples(capsys):
    assert "  tilewire bench" in help_of(capsys)[1]


@pytest.mark.parametrize("workload", SIZES)
def test_keys_of_a_benchmark(workload, tmp_path):
    path = tmp_path / "result.json"
    assert (
        cli.main(f"bench {workload} {SIZES[workload]} --mode cpu --repeat 1 --output_file {path}".split())
        == 0
    )
    assert {*KEYS["every workload"], *KEYS[workload]} - json.loads(path.read_text()).keys() == set()


@pytest.mark.parametrize("subject", [subject for subject in KEYS if subject.startswith("overlap")])
def test_keys_of_an_analysis(subject):
    value = tw.timeline.analyze(io.BytesIO(LOG), pairs=True, why=True)
    for key in subject.split(".")[1:]:
        value = value[key][0] if isinstance(value[key], list) else value[key]
    assert set(KEYS[subject]) - value.keys() == set()


def test_every_public_function_and_class_has_a_docstring():
    values = dict(item for prefix in make_api.MODULES for item in make_api.public_objects(prefix))
    assert len(values) > 100
    assert [name for name, value in values.items() if not inspect.getdoc(make_api.function_of(value))] == []


def test_the_api_reference_is_up_to_date():
    assert make_api.PAGE.read_text() == make_api.render(), "run `python docs/make_api.py`"
