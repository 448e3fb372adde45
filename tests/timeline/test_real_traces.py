"""Real profiler files, against figures from an independent script. They lie beside the checkout."""

import json
from pathlib import Path

import pytest

from tests.timeline.samples import figures
from tilewire.timeline import TraceError, analyze

TRACES = Path(__file__).parents[3] / "shared" / "traces"
if not TRACES.is_dir():
    pytest.skip("needs ../shared/traces", allow_module_level=True)
EXPECTED = json.loads((TRACES / "expected.json").read_text())


@pytest.mark.parametrize("name", [name for name, devices in EXPECTED.items() if devices])
def test_figures_are_exact(name):
    report = analyze(TRACES / name, why=True)
    assert [figures(device, like=EXPECTED[name][0]) for device in report["devices"]] == EXPECTED[name]
    assert report["warnings"] == [] or name.endswith(".log")
    for device in report["devices"]:
        assert sum(row["pairs"] for row in device["name_pairs"]) == device["overlapping_pairs"]


@pytest.mark.parametrize(
    ("name", "kernels", "busy_ns"),
    [
        ("raptor.rpd.gz", 8948, 407_137_122),
        ("from_rpd.json", 29, 26_386_000),
        ("jax_attention.xplane.pb", 150, 12_133_127),
    ],
)
def test_further_formats(name, kernels, busy_ns):
    devices = analyze(TRACES.with_name("more-traces") / name, why=True)["devices"]
    assert [sum(device[key] for device in devices) for key in ("kernels", "busy_ns")] == [kernels, busy_ns]


def test_a_trace_of_the_cpu_alone_is_refused():
    with pytest.raises(TraceError, match="no GPU kernels"):
        analyze(TRACES / "kineto_cpu_only.json.gz")


def test_the_sycl_log():
    report = analyze(TRACES / "sycl_four_threads.log", pairs=True)
    (device,) = report["devices"]
    kernel1 = next(row for row in device["by_kernel"] if row["name"] == "kernel1")
    expected = {"count": 10, "mean_ns": 139_745_900, "min_ns": 139_259_000, "max_ns": 140_073_000}
    assert figures(kernel1, like=expected) == expected
    assert len(device["pairs"]) == 11
    rejoined, resolution = report["warnings"]
    assert rejoined.endswith("rejoined: line 44")
    assert "resolve only 1 ms" in resolution


def test_a_folder_of_ranks():
    devices = analyze(TRACES / "kineto_128ranks")["devices"]
    assert [(device["rank"], device["kernels"]) for device in devices] == [(0, 1154), (1, 1104)]


def test_steps_divide_a_trace_between_them():
    trace = TRACES / "kineto_nccl_ns.json.gz"
    assert [analyze(trace, step=step)["devices"][0]["kernels"] for step in (4, 5, 6)] == [900, 900, 900]


def test_nsys_shows_one_gpu_waiting_for_the_other():
    report = analyze(TRACES / "nsys_2gpu_nccl.sqlite", why=True)
    assert report["slowest_rank"]["device"] == 1
    assert report["devices"][0]["exposed_stretches"][0]["cause"] == "slower_rank"
