"""The tutorial, and what a notebook needs of `tw.spawn`, in a real Jupyter kernel."""

import html
import re
from pathlib import Path

import nbformat
import pytest
from jupyter_client.manager import start_new_kernel

from tests.timeline.test_page import CHROMIUM

pytestmark = pytest.mark.slow

TUTORIAL = Path(__file__).parents[1] / "examples" / "tutorial.ipynb"


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(folder))
        manager, client = start_new_kernel(cwd=str(folder))
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def run_cell(kernel, source, on_print=lambda text: None):
    """What the cell shows: its prints, its error's traceback, and its value by media type."""
    shown = {"stdout": "", "stderr": "", "error": ""}

    def note(message):
        content = message["content"]
        if message["msg_type"] == "stream":
            shown[content["name"]] += content["text"]
            on_print(shown["stdout"])
        elif message["msg_type"] == "error":
            shown["error"] = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
        elif message["msg_type"] == "execute_result":
            shown.update(content["data"])

    kernel[1].execute_interactive(source, output_hook=note, stop_on_error=False, timeout=200)
    return shown


@pytest.fixture(scope="module")
def tutorial(kernel):
    cells = nbformat.read(TUTORIAL, as_version=4).cells
    return [run_cell(kernel, cell.source) for cell in cells if cell.cell_type == "code"]


def test_the_tutorial_shows_what_it_says(tutorial):
    assert [cell["error"] for cell in tutorial] == [""] * 6
    _, store, race, mended, _, trace = tutorial
    assert sorted(store["stdout"].splitlines()) == ["rank 0 received 101", "rank 1 received 100"]
    assert (
        "tl.store(tw.remote(inbox, right, peers) + i" in race["stdout"]
        and "tl.load(inbox + i)" in race["stdout"]
    )
    assert mended["text/plain"] == "[301.0, 300.0]"
    assert '"multiply"' in html.unescape(trace["text/html"])


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_timeline_draws_in_its_cell(tutorial):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=CHROMIUM).new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.set_content(tutorial[-1]["text/html"])
        page.frames[1].wait_for_selector("#figures table")
        assert page.frames[1].evaluate("timeline.rows.length") > 2 and not problems


def test_an_error_shows_the_lines_of_its_cells(kernel, tutorial):
    run_cell(kernel, "class Refusal(Exception): pass\ndef helper():\n    raise Refusal('not today')")
    error = run_cell(kernel, "def main(world):\n    return 1 + helper()\ntw.spawn(main, 2)")["error"]
    assert "return 1 + helper()" in error and "raise Refusal('not today')" in error
    assert "Refusal: not today\n(raised on rank" in error


def test_a_cell_that_is_run_again_is_what_runs(kernel, tutorial):
    run_cell(kernel, "def read(world):\n    x = world.zeros(1)\n    put[(1,)](x)\n    return x.item()")
    for value in 1.0, 2.0:
        run_cell(kernel, f"@triton.jit\ndef put(x):\n    N: tl.constexpr = {value}\n    tl.store(x, N)")
        assert run_cell(kernel, "tw.spawn(read, 1)")["text/plain"] == f"[{value}]"


def test_an_interrupt_ends_the_ranks_and_not_the_notebook(kernel, tutorial):
    def interrupt_once_both_run(printed):
        if printed.count("\n") == 2:
            kernel[0].interrupt_kernel()

    source = "import os, time\ntw.spawn(lambda world: (print(os.getpid()), time.sleep(150)), 2)"
    shown = run_cell(kernel, source, interrupt_once_both_run)
    assert "KeyboardInterrupt" in shown["error"]
    assert [Path(f"/proc/{pid}").exists() for pid in shown["stdout"].split()] == [False, False]
    assert run_cell(kernel, "tw.spawn(lambda world: world.rank, 2)")["text/plain"] == "[0, 1]"
