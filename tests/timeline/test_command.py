"""The command, its sources and the files that it writes."""

import csv
import gzip
import io
import itertools
import json
import os
import pty
import subprocess
import sys

import pytest

from tests.timeline.samples import (
    CSV,
    EVENTS,
    KINETO,
    LOG,
    NCCL,
    assert_scene,
    chrome,
    kernel,
    report_of,
    span,
)
from tilewire.cli import main
from tilewire.timeline import TraceError, analyze

COMMAND = [sys.executable, "-m", "tilewire", "overlap"]


@pytest.fixture
def overlap(tmp_path, monkeypatch, capsys):
    """Runs the command on a file named `trace` with this content."""
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments, status=0):
        (tmp_path / "trace").write_text(content)
        assert main(["overlap", "trace", *arguments]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def ranks(tmp_path):
    """Twelve ranks, large enough to be read in parallel. Rank 5 computes longest."""
    for rank in range(12):
        padding = span("aten::mm", 0, 1, "cpu_op", stack="x" * 20_000)
        extra = [kernel("extra", 400, 50)] if rank == 5 else []
        (tmp_path / f"rank-{rank}.json").write_text(chrome(*EVENTS, *extra, padding, rank=rank))
    return tmp_path


def test_json_is_what_analyze_returns(overlap):
    printed = overlap(KINETO, "--json", "--pairs", "--why", "--stream", "7", "--stream", "8", "--end", "1ms")
    assert json.loads(printed.out) == analyze("trace", pairs=True, why=True)
    assert_scene(json.loads(printed.out))


def test_tables(overlap):
    lines = [
        " ".join(line.split()) for line in overlap(LOG, "--pairs", "--why", "--top", "2").out.splitlines()
    ]
    assert lines[1] == (
        "1 pair of kernels overlaps, up to 2 at a time. "
        "Compute hides 45.5% of communication; 60.000 us is exposed."
    )
    assert lines[2] == "Perfect overlap could save at most 60.000 us, 28.5% of the span."
    assert "1 110.000 us 60.000 us - - - all_reduce not stated" in lines
    assert "1 100.0 100.0 100.0 100.0 100.0 100.0 100.0 50.0 compute gemm" in lines
    assert "and 1 more (--top 0 shows all)" in lines
    assert f"60.000 us 100.000 us {NCCL} unknown" in lines
    assert lines[-2].startswith("50.000 us at 50.000 us gemm (thread 7, iteration 0), 50.0% of it with nccl")


def test_a_baseline(overlap, tmp_path):
    (tmp_path / "before").write_text(chrome(*EVENTS, kernel("slow", 400, 89.5)))
    lines = [" ".join(line.split()) for line in overlap(KINETO, "--baseline", "before").out.splitlines()]
    assert (
        "389.500 us 210.500 us -46.0% 60.000 us 60.000 us same 129.500 us 40.000 us -69.1% whole run" in lines
    )
    assert "-89.500 us 89.500 us 0 ns 1 0 slow" in lines
    assert lines[-1].startswith("Against the baseline, over the run: span went from 389.500 us to 210.500 us")
    assert "write to another file" in overlap(KINETO, "--baseline", "before", "--csv", "before", status=1).err


def test_no_pairs_is_said(overlap):
    printed = overlap(chrome(kernel("k", 1, 1)), "--pairs").out
    assert "No kernels overlap." in printed
    assert "Overlapping pairs: none" in printed


def test_names_stay_text_in_the_terminal(overlap):
    name = "\x1b]0;title\x07[bold]:smile:\u202e"
    trace = chrome(kernel(name, 1, 5), kernel(name, 2, 5), kernel("k", 9, 1, cat=name))
    printed = overlap(trace, "--pairs")
    assert "\\x1b]0;title\\x07[bold]:smile:\\u202e" in printed.out
    assert "unknown category" in printed.err
    assert (printed.out + printed.err).replace("\n", "").isprintable()


def test_an_error_is_one_line(overlap):
    printed = overlap("hello", status=1)
    assert printed.out == ""
    assert printed.err.startswith("tilewire overlap: trace: unknown format")
    assert printed.err.count("\n") == 1


@pytest.mark.parametrize("flag", ["--csv", "--perfetto", "--html"])
def test_a_trace_is_never_overwritten(overlap, tmp_path, flag):
    assert "write to another file" in overlap(CSV, flag, "./trace", status=1).err
    assert (tmp_path / "trace").read_text() == CSV


def test_csv(overlap, tmp_path):
    trace = chrome(kernel('=cmd("a,b")', 1, 5), kernel("@k\nx", 2, 3))

    def rows(*arguments):
        overlap(trace, "--csv", "out.csv", *arguments)
        return list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text())))

    assert [(row["name"], row["total_ns"]) for row in rows()] == [
        ('\'=cmd("a,b")', "5000"),
        ("'@k\\nx", "3000"),
    ]
    assert [(row["b_name"], row["overlap_ns"], row["pct_of_a"]) for row in rows("--pairs")] == [
        ("'@k\\nx", "3000", "60.0")
    ]


def perfetto_spans(report, tmp_path):
    report.write_perfetto(tmp_path / "out.json")
    return [
        event
        for event in json.loads((tmp_path / "out.json").read_text())["traceEvents"]
        if event["ph"] == "X"
    ]


def test_perfetto_marks_overlap_and_keeps_crossing_kernels_apart(tmp_path):
    spans = perfetto_spans(report_of(chrome(*EVENTS, kernel("crossing", 305, 10.001))), tmp_path)
    assert {(event["name"], event["ts"], event["dur"]) for event in spans} >= {
        ("hidden communication", 50, 50),
        ("exposed communication", 100, 60),
        ("kernels overlap", 205, 5.5),
        ("crossing", 205, 10.001),
    }
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(spans) if a["tid"] == b["tid"])
    with pytest.raises(TraceError, match="written by --perfetto"):
        analyze(tmp_path / "out.json")


@pytest.mark.parametrize(("later_ns", "drawn_at"), [(30_000, 30), (10**12, 0)])
def test_ranks_share_a_clock_only_if_they_ran_together(tmp_path, later_ns, drawn_at):
    traces = (chrome(kernel("k", 500, 100), baseTimeNanoseconds=10**18 + ns) for ns in (0, later_ns))
    assert [event["ts"] for event in perfetto_spans(report_of(*traces), tmp_path)] == [0, drawn_at]


def test_a_folder_is_read_in_order_and_other_files_are_skipped(ranks):
    (ranks / "notes.txt").write_text("hello")
    (ranks / ".hidden").write_text("hello")
    progress = []
    report = analyze([ranks, ranks / "rank-3.json"], progress=lambda *counts: progress.append(counts))
    assert [device["rank"] for device in report["devices"]] == list(range(12))
    among_others, (alone,) = report["devices"][3], analyze(ranks / "rank-3.json")["devices"]
    assert [device["collectives"][0].pop("wait_ns") for device in (among_others, alone)] == [0, None]
    assert among_others == alone
    assert [warning.split(":")[0] for warning in report["warnings"]] == [f"skipped {ranks / 'notes.txt'}"]
    assert progress == [(done, 13) for done in range(14)]


def test_two_outputs_never_share_a_file(overlap, tmp_path):
    assert "a file of their own" in overlap(KINETO, "--csv", "out", "--html", "./out", status=1).err
    assert not (tmp_path / "out").exists()


def test_bad_sources(tmp_path):
    with pytest.raises(TraceError, match="the folder has no files"):
        analyze(tmp_path)
    with pytest.raises(FileNotFoundError):
        analyze(tmp_path / "missing.json")
    with pytest.raises(TypeError, match="binary mode"):
        analyze(io.StringIO(KINETO))
    with pytest.raises(TypeError, match="a path or a binary file, not dict"):
        analyze({"traceEvents": []})
    (tmp_path / "a.txt").write_text("hello")
    (tmp_path / "b.json").write_text(KINETO[:30])
    with pytest.raises(TraceError, match=r"^\S+b.json: the file breaks off.*no file in"):
        analyze(tmp_path)


def test_on_a_terminal_a_job_gets_a_progress_bar_and_tables_that_fit(ranks):
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "60", "NO_COLOR": "1"}
    with subprocess.Popen([*COMMAND, ranks], stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        screen = b""
        try:
            while chunk := os.read(reader, 1 << 16):
                screen += chunk
        except OSError:  # how a closed terminal reads on Linux
            pass
    os.close(reader)
    assert process.returncode == 0
    assert b"12/12" in screen
    assert screen.count(b"Kernels (us)") == 1
    assert b"Slowest: rank 5" in screen
    assert b"  compute  gemm\r\n" in screen


def test_standard_input_without_torch():
    script = (
        "from tilewire.cli import main; import sys; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    )
    command = [sys.executable, "-c", script, "overlap", "-", "--json"]
    done = subprocess.run(command, input=gzip.compress(KINETO.encode()), capture_output=True, check=True)
    assert_scene(json.loads(done.stdout))


def test_only_json_needs_msgspec_and_the_table_reader_needs_no_numpy():
    script = f"""
import io, sys
sys.modules["msgspec"] = None
import tilewire.text
assert "numpy" not in sys.modules
print(tilewire.timeline.analyze(io.BytesIO({CSV.encode()!r}))["devices"][0]["kernels"])
tilewire.timeline.analyze(io.BytesIO({KINETO.encode()!r}))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "3\n"
    assert done.stderr.endswith("pip install msgspec\n")
