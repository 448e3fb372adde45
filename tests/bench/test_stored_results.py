"""What version 0.1.0 stored still opens. It wrote the fixture itself, on a CPU, with `targets.run_one`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tilewire import bench

pytestmark = pytest.mark.cpu

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SCHEMA_1 = Path(__file__).parents[1] / "fixtures" / "results-v1.json"
MOVED = ("unfused_ms", "speedup", "overlap_efficiency")


def test_schema_1_opens_whole_with_its_baseline_as_the_vendors():
    stored = json.loads(SCHEMA_1.read_text())
    assert {old.get("schema") for old in stored} == {1, None}
    for old, new in zip(stored, bench.load(SCHEMA_1), strict=True):
        assert new.get("schema") == (2 if "schema" in old else None)
        for key in old.keys() - {"schema"}:
            assert new[f"vendor_{key}" if key in MOVED else key] == old[key]
        if "vendor_gemm_ms" in old:
            assert [new[key] for key in (*MOVED, "comm_hidden")] == [None] * 4
        else:
            assert [new.get(key) for key in MOVED] == [old.get(key) for key in MOVED]


def test_an_upgraded_result_is_saved_and_opened_unchanged(tmp_path):
    first = bench.load(SCHEMA_1)[:1]
    bench.save(str(path := tmp_path / "one.json"), first, as_list=False)
    assert bench.load(path) == first


@pytest.mark.parametrize(
    ("text", "message"), [('{"schema": 3}', "has schema 3"), ("[1]", "neither a result"), ("{", "line 1")]
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, text, message):
    (path := tmp_path / "bad.json").write_text(text)
    with pytest.raises(ValueError, match=f"bad.json: .*{message}"):
        bench.load(path)


def script(name, *args):
    done = subprocess.run([sys.executable, BENCHMARKS / name, *args], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_table_of_targets_passes_no_old_speedup_off_as_a_new_one():
    (old,) = [r for r in json.loads(SCHEMA_1.read_text()) if r["tag"] == "fused"]
    table = script("targets.py", "--load", SCHEMA_1)
    assert "`gemm-all-reduce`, device link: `speedup`, every shape and rank count | not measured" in table
    assert f"| device link, `vendor_speedup` | {old['speedup']:.2f} |" in table


@pytest.mark.slow
def test_the_projection_draws_schema_1(tmp_path):
    stored = json.loads(SCHEMA_1.read_text())
    stored[0] |= {"m": 3840, "n": 3840, "k": 4352}  # the plot has places only for the targets' shapes
    (path := tmp_path / "results.json").write_text(json.dumps(stored))
    assert "projected `speedup`" in script("projection.py", path, "--plot", tmp_path / "plot.svg")
    assert "speedup over the vendor's unfused" in (tmp_path / "plot.svg").read_text()
