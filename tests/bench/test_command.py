"""`tilewire bench`, as a user runs it."""

import argparse
import csv
import json
import os
import subprocess
import sys

import pytest

from tests.bench.test_stored_results import SCHEMA_1
from tilewire import bench
from tilewire.bench import plot, runner, tuning
from tilewire.bench.options import OPTIONS, Options
from tilewire.bench.results import blank_result
from tilewire.cli import main
from tilewire.cli.bench import configure
from tilewire.cli.bench_tables import print_results

QUICK = "-m 64 -n 64 -k 64 --warmup 0 --repeat 1"


@pytest.fixture
def command(mode, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line):
        return main(["bench", *line.split(), "--mode", mode]), *capsys.readouterr()

    return run


def torchrun(line, folder, program="-m tilewire"):
    launcher = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node 2"
    words = f"{launcher} {program} {line} --mode cpu".split()
    return subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)


def parse(line):
    configure(parser := argparse.ArgumentParser())
    return vars(parser.parse_args(["latency", *line.split()]))


def test_the_main_job(command, mode, tmp_path):
    status, out, _ = command(f"gemm-all-reduce -r 4 {QUICK} --output_file result.json")
    result = json.loads((tmp_path / "result.json").read_text())
    assert (status, result["success"], result["world_size"]) == (0, True, 4)
    assert result["requested_algorithm"] == ("two_shot" if mode == "cpu" else "auto")
    assert OPTIONS.keys() <= result.keys()
    assert all(word in out for word in ("total", "unfused", "vendor's unfused", "floor", "passed"))
    assert [word in out for word in ("speedup", "TFLOP/s", "hidden")] == [mode != "cpu"] * 3
    assert ("measure Triton's interpreter" in out) == (mode == "cpu")
    if mode == "cpu":
        first, second = result["kernels"].split(", ")
        assert ("gemm" in first, "all_reduce" in second) == (True, True)
        assert out.endswith(f"Ran {first} and {second} on 4 ranks. Every rank's result was right.\n")


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("where", ["cpu", "split"])
def test_only_a_gpus_table_has_speedup_efficiency_and_tflops(where, count, capsys):
    measured = {
        "speedup": 1.25,
        "overlap_efficiency": 0.5,
        "comm_hidden": 0.25,
        "kernels": "k",
        "mode": where,
    }
    print_results([bench.load(SCHEMA_1)[0] | measured | {"success": False}] * count)
    out = capsys.readouterr().out
    labels = ["speedup", "TFLOP/s", *["efficiency", "hidden"] * (count == 1)]
    assert {label in out for label in labels} == {where != "cpu"}
    assert out.endswith("A result was WRONG.\n") == ((where, count) == ("cpu", 1))


def test_the_sum_is_printed_in_words(command, tmp_path):
    status, out, err = command(
        f"gemm-all-scatter-independent {QUICK} --comm-sms 1000 -v -b -t -d --no-baselines"
    )
    assert status == 0
    assert "total = gemm + communication - overlap + idle" in out
    assert '"gemm_experiments": 1' in out
    assert err.count("warning: comm_sms=1000 could deadlock") == 1
    assert (tmp_path / "tile_trace.json").exists()


def test_a_sweep_saves_each_row_and_outlives_failed_ones(command, tmp_path, monkeypatch):
    started, saved, real_ranks, real_save = [], [], runner.Ranks, bench.save
    monkeypatch.setattr(runner, "Ranks", lambda *args: started.append(args) or real_ranks(*args))
    monkeypatch.setattr(
        bench, "save", lambda p, rows, **how: saved.append(len(rows)) or real_save(p, rows, **how)
    )
    (tmp_path / "rows.csv").write_text("M;N\n16;32\n32;33\n32;32\n1024;1024\n16;16\n")

    status, out, err = command(
        f"gemm-all-scatter --csv rows.csv {QUICK} --heap_size 64K --output_file out.csv --plot out.svg"
    )
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["success"] for row in rows] == ["True", "False", "True", "False", "True"]
    assert "splits -n 33 among 2 ranks" in rows[1]["error"]
    assert "raise heap_size" in rows[3]["error"]
    assert (status, saved, len(started)) == (1, [1, 2, 3, 4, 5], 2)  # only the fourth row ended its ranks
    assert out.count("ERROR") == 2
    assert "run 2: " in err
    assert "floor (perfect overlap)" in (tmp_path / "out.svg").read_text()


def test_a_row_too_large_for_memory_fails_alone(command, tmp_path, monkeypatch):
    heaps, real_ranks = [], runner.Ranks
    monkeypatch.setattr(runner, "Ranks", lambda n, how: heaps.append(how.heap_size) or real_ranks(n, how))
    (tmp_path / "rows.csv").write_text("size\n64\n1000000GiB\n64\n128\n")
    command("all-reduce -r 1 --csv rows.csv --input_memory symmetric --no-benchmark --output_file out.json")
    results = json.loads((tmp_path / "out.json").read_text())
    assert [result["success"] for result in results] == [True, False, True, True]
    assert [heap > 1 << 40 for heap in heaps] == [True, False, True, False]


def test_a_range_of_sizes_gives_a_list_and_a_curve_for_each_algorithm(command, tmp_path):
    status, _, _ = command("all-gather --size 1KiB:4KiB --algorithm all --repeat 1 --output_file out.json")
    results = json.loads((tmp_path / "out.json").read_text())
    assert status == 0
    assert [result["size"] for result in results] == [1024, 1024, 2048, 2048, 4096, 4096]
    curves = {line.get_label(): list(line.get_ydata()) for line in plot.chart(results).axes[0].lines}
    assert curves == {
        name: [r["total_ms"] for r in results if r["algorithm"] == name] for name in ("one_shot", "pipelined")
    }


def test_long_labels_leave_room_for_the_bars():
    columns = ("m", "n", "k", "m_comm", "n_comm", "num_ranks", "graph", "distribution", "only_gemm")
    timed = {"device": "CPU", "mode": "cpu", "total_ms": 2, "total_min_ms": 1, "total_max_ms": 3}
    blank = blank_result(Options("load")) | timed
    figure = plot.chart([blank | {name: i << row for i, name in enumerate(columns, 1000)} for row in (1, 2)])
    figure.draw_without_rendering()
    first, second = (label.get_window_extent() for label in figure.axes[0].get_yticklabels())
    assert figure.axes[0].get_position().width > 0.5
    assert first.x0 >= 0 and not first.overlaps(second)


@pytest.mark.slow
@pytest.mark.cpu
def test_under_torchrun_rank_0_alone_prints_and_a_sweep_goes_on(tmp_path):
    (tmp_path / "rows.csv").write_text("size,algorithm\n1KiB,auto\n1MiB,low_latency\n2KiB,ring\n")
    # Python's slow exit would hide a rank that leaves too early.
    (tmp_path / "hasty.py").write_text("import os, tilewire.cli\nos._exit(tilewire.cli.main())\n")
    line = "bench all-reduce --csv rows.csv --output_file out.json --plot out.svg"
    done = torchrun(line, tmp_path, "hasty.py")
    results = json.loads((tmp_path / "out.json").read_text())
    assert [(r["success"], r.get("world_size")) for r in results] == [(True, 2), (False, None), (True, 2)], (
        done.stderr
    )
    assert done.stdout.count("validation") == 1
    assert done.returncode != 0
    assert (tmp_path / "out.svg").read_text().endswith("</svg>\n")  # rank 1's exit did not cut it short


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("all-reduce -k 4", "all-reduce has no use for -k; it takes --size"),
        ("all-reduce --algorithm fast", "no algorithm 'fast'; use auto, "),
        ("gemm-reduce-scatter -r 3 -m 64", "splits -m 64 among 3 ranks; use a multiple of 3, such as 66"),
        ("gemm-all-reduce-independent --gemm_only --only-comm", "exclude each other"),
        ("latency -r 1", "at least 2 ranks"),
        ("load --output_file absent/out.json", "a folder that exists"),
        ("load --output_file absent/", "a folder that exists"),
        ("load --output_file dangling.json", "a folder that exists"),
        ("load --csv rows.csv --output_file rows.csv", "would overwrite the file of --csv"),
        ("load -t --output_file tile_trace.json", "'tile_trace.json' would overwrite the file of --output"),
        ("load --size 64:128 --trace_file t.json --output_file t_2.json", "'t_2.json' would overwrite"),
        ("all-reduce --algorithm all --trace_file t.json --output_file t_ring.json", "would overwrite"),
        ("load --csv=", "--csv needs the name of a file"),
        ("load --csv absent.csv", "absent.csv"),
        ("load --plot out.txt", "--plot must end in .png"),
        ("load --plot out.png --no-benchmark", "--plot draws times"),
    ],
)
def test_bad_input_is_named_before_any_rank_starts(command, tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(runner, "Ranks", lambda *args: pytest.fail("ranks were started"))
    (tmp_path / "rows.csv").write_text("size\n64\n")
    (tmp_path / "dangling.json").symlink_to("absent/out.json")
    status, _, err = command(line)
    assert status == 1
    assert message in err


@pytest.mark.parametrize(
    ("flags", "file"),
    [("--output_file out.json", "--output_file 'out.json'"), ("-t", "--trace_file 'tile_trace.json'")],
)
def test_a_folder_that_cannot_be_written_is_named_at_once(command, monkeypatch, flags, file):
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # no permission stops root
    status, out, err = command(f"load {flags}")
    assert (status, out) == (1, "")
    assert f"cannot write {file}: no permission" in err


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("gemm-all-reduce -m 4096 -n 8192 -k 8192", True),
        ("attention -m 32768 --heads 32", True),
        ("moe -m 128 -n 7168 -k 2048 --experts 64 --top_k 8", True),
        ("load --size 1KiB:1GiB", True),
        ("merge-attention -m 32 --heads 64", False),
        ("load", False),
    ],
)
def test_a_size_for_a_gpu_gets_a_warning_before_it_is_interpreted(command, monkeypatch, line, warns):
    monkeypatch.setattr(runner, "run_all", lambda todo: [])
    assert ("may take minutes or hours" in command(line)[2]) == warns


def test_tuning_warns_of_such_a_size_too(monkeypatch, capsys):
    monkeypatch.setattr(tuning, "tune_all", lambda todo: [])
    main(["tune", "gemm-all-reduce", "-m", "4096", "-n", "8192", "-k", "28672", "--mode", "cpu"])
    assert "may take minutes or hours" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.cpu
def test_tune_joins_the_ranks_of_torchrun(tmp_path):
    done = torchrun("tune broadcast --size 64", tmp_path)
    assert (done.returncode, done.stdout.count("(kept)")) == (0, 1), done.stderr


def test_tune_suggests_only_flags_that_it_has(capsys):
    assert main(["tune", "all-reduce", "-m", "3"]) == 1
    assert capsys.readouterr().err.endswith("it takes --size, --datatype, --input_memory, --output_memory\n")


def test_a_mistyped_command_leaves_earlier_results_alone(command, tmp_path):
    (tmp_path / "out.json").write_text("earlier")
    assert command("all-reduce --algorithm fast --output_file out.json")[0] == 1
    assert (tmp_path / "out.json").read_text() == "earlier"


def test_a_replaced_file_keeps_its_mode_and_its_links(tmp_path):
    (path := tmp_path / "out.json").touch(0o600)
    (link := tmp_path / "link.json").symlink_to(path)
    bench.save(str(link), [], as_list=True)
    assert (path.read_text(), path.stat().st_mode & 0o777, link.is_symlink()) == ("[]\n", 0o600, True)


def test_results_on_redirected_output_come_once_and_leave_the_table(monkeypatch, capfd):
    def run_all(todo):
        return ([blank_result(options) | {"success": False, "error": "none ran"}] for options in todo)

    monkeypatch.setattr(runner, "run_all", run_all)
    main(["bench", "load", "--size", "64:128", "--output_file", "/proc/self/fd/1"])
    results, end = json.JSONDecoder().raw_decode(out := capfd.readouterr().out)
    assert ([result["size"] for result in results], out[end:].count("ERROR")) == ([64, 128], 2)


def test_flags_have_kebab_case_spellings():
    snake = "--BLK_M 32 --gsize_m 6 --m_comm 8 --num_ranks 8 --only_gemm --trace_tiles --heap_size 8589934592"
    assert parse(snake) == parse(snake.replace("_", "-")) == parse(snake.replace("_", "-").lower())
    assert parse("--gemm-only") == parse("--only_gemm") != parse("--comm_only")
    assert (parse("-v")["validate"], parse("--no-validate")["validate"]) == (True, False)


def test_help_shows_examples_without_loading_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tilewire", "bench", "--help"],
        capture_output=True,
        text=True,
    )
    assert "tilewire bench gemm-all-reduce -r 4" in done.stdout
    assert "tilewire.bench.catalog" in done.stderr
    assert "torch" not in done.stderr


def test_text_stays_text_in_csv(tmp_path):
    result = blank_result(Options("load", csv="=1+1.csv")) | {
        "error": "\x1b[31m\nred",
        "speedup": -1.5,
    }
    bench.save(str(path := tmp_path / "out.CSV"), [result], as_list=True)
    (row,) = csv.DictReader(path.read_text().splitlines())
    assert (row["csv"], row["error"], row["speedup"]) == ("'=1+1.csv", r"\x1b[31m; red", "-1.5")
