"""`tilewire run` as a command: arguments, statuses and processes. Its scripts here need no torch."""

import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tilewire import cli

pytestmark = pytest.mark.cpu

COMMAND = [sys.executable, "-m", "tilewire", "run", "--mode", "cpu"]

# It leaves a grandchild that ignores signals in a session of its own, and prints both numbers.
STUBBORN = """
import os, subprocess, sys, time
child = subprocess.Popen(["sh", "-c", "trap '' INT TERM; exec sleep 60"], start_new_session=True)
try:
    os.write(1, f"{os.getpid()} {child.pid}\\n".encode())
    if os.environ.get("RANK") == os.environ.get("FAILING_RANK", "none"):
        time.sleep(0.3)
        sys.exit(3)
    time.sleep(60)
finally:
    time.sleep(0.2)
    os.write(1, b"cleaned up\\n")
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (path := tmp_path / "script.py").write_text(text)
        return path

    return write


def run(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)


def survivors(pids):
    return [pid for pid in pids if Path(f"/proc/{pid}").exists()]


@pytest.mark.parametrize(
    ("ending", "status"), [("pass", 0), ("exit(7)", 7), ("1 / 0", 1), ("os.kill(os.getpid(), 9)", 137)]
)
def test_the_scripts_status_is_the_commands(script, ending, status):
    assert run(script(f"import os\n{ending}")).returncode == status


def test_a_script_runs_as_under_python(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import builtins; builtins.CUSTOM = 1")
    path = script(
        "import sys; print(__name__, sys.argv, sys.path[0], input(), CUSTOM, 'torch' in sys.modules)"
    )
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    }
    words = [str(path), "-r", "--", "--help", "a b"]
    done = run(*words, input="typed\n", env=environment)
    assert done.stdout == f"__main__ {words} {tmp_path} typed 1 False\n"
    assert len(done.stderr.splitlines()) == 1


def test_ranks_get_torchruns_variables(script):
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT"
    done = run(
        "-r", 3, script(f"import os; print(' '.join(map(os.getenv, {names.split()})) + '\\n', end='')")
    )
    rows = sorted(line.split() for line in done.stdout.splitlines())
    assert rows == [[rank, rank, "3", "3", "127.0.0.1", rows[0][-1]] for rank in "012"]


def test_a_failing_rank_ends_every_process(script):
    done = run("-r", 2, script(STUBBORN), env=os.environ | {"FAILING_RANK": "1"}, timeout=30)
    pids = [word for word in done.stdout.split() if word.isdigit()]
    assert (done.returncode, len(pids), survivors(pids)) == (3, 4, [])


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_ends_every_process(script, number, status):
    command = [*COMMAND, "-r", "2", script(STUBBORN)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=heed_ctrl_c
    ) as running:
        pids = (running.stdout.readline() + running.stdout.readline()).decode().split()
        running.send_signal(number)
        assert (running.wait(30), len(pids), survivors(pids)) == (status, 4, [])


def heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell makes its background jobs ignore it


def test_ctrl_c_at_a_terminal_lets_the_script_clean_up(script):
    terminal, theirs = pty.openpty()

    def log_in():
        heed_ctrl_c()
        os.login_tty(theirs)

    with (
        subprocess.Popen([*COMMAND, script(STUBBORN)], preexec_fn=log_in) as running,
        os.fdopen(terminal, "rb", 0) as screen,
    ):
        screen.readline()
        pids = screen.readline().decode().split()
        time.sleep(0.1)
        os.write(terminal, b"\x03")
        assert (running.wait(30), len(pids), survivors(pids)) == (130, 2, [])
        os.write(theirs, b"end\n")
        assert b"cleaned up" in b"".join(iter(screen.readline, b"end\r\n"))
    os.close(theirs)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing.py"], "there is no script 'missing.py'"),
        (["--check", "--mode", "gpu", __file__], "runs on a CPU only"),
        (["-r", "2", "--mode", "split", __file__], "use --mode gpu"),
    ],
)
def test_bad_arguments_start_nothing(words, message, capsys):
    assert cli.main(["run", *words]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "ending"),
    [
        ("bench all-reduce --dtype bf16", "--dtype; did you mean --datatype?"),
        ("tune -r 2 --dtype bf16 all-reduce", "--dtype; did you mean --datatype?"),
        ("bench all-reduce --dtype=bf16", "did you mean --datatype?"),
        ("overlap trace.json --htlm page.html", "did you mean --html?"),
        ("run --chek script.py", "did you mean --check?"),
        ("info --zzz", "unrecognized arguments: --zzz"),
        ("run -r 0 script.py", "at least 1; got '0'"),
    ],
)
def test_a_mistyped_flag_leads_to_the_right_one(words, ending, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(words.split())
    assert capsys.readouterr().err.endswith(f"{ending}\n")
