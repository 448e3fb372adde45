"""The manual's programs run as they stand, its commands parse, and its links lead somewhere.

A block fenced as `python` is a whole program; one fenced as `py` is a fragment.
"""

import argparse
import importlib
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "examples" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(*languages):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, (language, code) in enumerate(
            re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.S | re.M)
        )
        if language in languages
    ]


@pytest.mark.slow
@pytest.mark.parametrize("program", blocks("python")[1:])
def test_a_program_runs(program, tmp_path):
    (path := tmp_path / "program.py").write_text(program)
    runpy.run_path(str(path), run_name="__main__")  # here, as a new Python would mostly be importing


@pytest.mark.slow
def test_the_first_program_prints_what_it_says_in_a_python_of_its_own(tmp_path):
    (program,) = blocks("python")[0].values
    (tmp_path / "program.py").write_text(program)
    done = subprocess.run([sys.executable, "program.py"], cwd=tmp_path, capture_output=True, text=True)
    assert program.endswith(f"  # {done.stdout}"), done.stderr


def test_every_fragment_is_python_and_every_command_parses():
    for block in blocks("py"):
        compile(block.values[0], block.id, "exec")
    text = "\n".join(block.values[0] for block in blocks("", "sh", "bash")).replace("\\\n", " ")
    commands = re.findall(r"^(?:\$ )?tilewire (\w+)([^\n&|]*)", text, re.M)
    assert len(commands) > 5
    for command, arguments in commands:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"tilewire.cli.{command}").configure(parser)
        parser.parse_args(shlex.split(arguments, comments=True))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "code", page.read_text(), flags=re.S)
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
