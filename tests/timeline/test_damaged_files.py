"""Invalid JSON, truncated files, files that are not traces, and the limits."""

import gzip
import io
import json
import tracemalloc

import pytest

from tests.timeline.samples import (
    EVENTS,
    KINETO,
    ROCPROF_JSON,
    assert_scene,
    chrome,
    database,
    device_of,
    kernel,
    named,
    names,
    report_of,
    span,
    write_nsys,
)
from tilewire.timeline import TraceError, analyze
from tilewire.timeline.readers import unpack


@pytest.mark.parametrize("victim", [b"gemm", b"relu"], ids=["first", "last"])
@pytest.mark.parametrize(
    ("written", "meant", "warning"),
    [
        (b"a\x01\tb\nc", "a\x01\tb\nc", "a control character"),
        (b"a\xff\xfeb", "a\ufffd\ufffdb", "not UTF-8"),
        (rb"C:\Users\tmp\new", r"C:\Users\tmp\new", "an unescaped backslash"),
        (b"dir\\", "dir\\", "an unescaped backslash"),
        (b'say "hi"', 'say "hi"', "an unescaped quote"),
        (b'f<"a", "b">({"c"}: "")', 'f<"a", "b">({"c"}: "")', "an unescaped quote"),
        (b'{\\"a\\": 1}, {\\"b\\": \x01', '{"a": 1}, {"b": \x01', "a control character"),
        (rb"\ud83d\ude00 \ud83d", "\U0001f600 \ufffd", None),
        pytest.param(b"}, {" + b"[" * 200, "}, {" + "[" * 200, None, id="brackets"),
    ],
)
def test_damaged_names(victim, written, meant, warning):
    report = report_of(KINETO.encode().replace(victim, written))
    assert_scene(report, warning)
    assert meant in names(report["devices"][0])


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("}}]", "}},]", "a trailing comma"),
        ('"stream": 8}', '"stream": 8,}', "a trailing comma"),
        ("}}]", "}}, {}]", None),
        ("}}, {", "}}\n{", None),
        ('"ts": 150, "dur": 110', '"ts": "150", "dur": "1.1e2"', "times written as strings"),
        ('"stream": 8', '"stream": 8, "occupancy": nan, "group": , "rate": -inf', "missing, NaN or infinite"),
        ('"args": {"device": 0, "stream": 8}', '"args": [1]', None),
        ("}}, {", '}}, 5, {"ph": "X", "name": {}}, {', "damaged beyond repair"),
        ("}}, {", '}}, {"ph": "X", "ts": 1 ]]?,\n{', "damaged beyond repair"),
        ("}}]}", "}}", "truncated"),
        ("}}]}", "}}, }]}", "damaged at byte"),
        ("}}]}", "}}" + "\0" * 50_000, "truncated"),
        ("}}]}", "}}]}\nDone.", "text after the end"),
        (
            '{"traceEvents"',
            '{"stackFrames": {"1": {"a": [[], [1]]}}, "path": "C:\\x", "traceEvents"',
            "backslash",
        ),
    ],
    ids=range(14),
)
def test_damaged_structure(old, new, warning):
    assert old in KINETO
    assert_scene(report_of(KINETO.replace(old, new)), warning)


@pytest.mark.parametrize("times", [{"ts": None}, {"dur": None}, {"ts": "n/a"}, {"dur": -1}, {"ts": 1e30}])
def test_kernels_without_usable_times_are_left_out(times):
    assert_scene(report_of(chrome(*EVENTS, kernel("lost", 1, 1) | times)), "left out: 1")


def test_a_timestamp_of_zero_is_missing_only_far_from_the_others():
    assert device_of(chrome(kernel("a", 0, 5), kernel("b", 9, 5)))["kernels"] == 2
    report = report_of(chrome(kernel("a", 0, 5), kernel("b", 1.7e15, 5)))
    assert report["devices"][0]["span_ns"] == 5000
    assert "no usable timestamp" in report["warnings"][0]


def test_every_truncation_keeps_the_events_before_it():
    ends = [KINETO.index(json.dumps(event)) + len(json.dumps(event)) for event in EVENTS]
    for size in range(ends[0], len(KINETO)):
        report = report_of(KINETO[:size])
        assert report["devices"][0]["kernels"] == sum(end <= size for end in ends)
        assert "truncated" in report["warnings"][0]


def test_truncated_rocprofv3_json():
    report = report_of(ROCPROF_JSON[: ROCPROF_JSON.rindex("dispatch_info")])
    assert report["devices"][0]["kernels"] == 2
    assert "truncated" in report["warnings"][0]


def test_gzip_that_is_truncated_damaged_or_joined():
    packed = gzip.compress(chrome(*(kernel(f"k{n**3}", n, 1) for n in range(5000))).encode())
    for content, warning in ((packed[:-9000], "gzip data is truncated"), (packed[:-8] + bytes(8), "damaged")):
        report = report_of(content)
        assert 2500 < report["devices"][0]["kernels"] < 5000
        assert warning in report["warnings"][0]
    assert_scene(
        report_of(gzip.compress(KINETO[:99].encode()) + gzip.compress(KINETO[99:].encode()) + bytes(9))
    )


def test_truncated_sqlite(tmp_path):
    whole = write_nsys(tmp_path / "a.sqlite", [("k", n + 1, n + 2, 7) for n in range(3000)]).read_bytes()
    report = report_of(whole[:-8192])
    assert 2000 < report["devices"][0]["kernels"] < 3000
    assert "rows of CUPTI_ACTIVITY_KIND_KERNEL are lost" in report["warnings"][0]


class Trickle(io.BytesIO):
    """A pipe that gives a little at a time, so that buffers end in awkward places."""

    def read(self, size=-1):
        return super().read(min(size, 4099))


def test_damage_scattered_through_a_long_trace_loses_nothing():
    events = [
        kernel("BAD" if n % 97 == 0 else "}, {", n, 1, shapes=[{"a": 1}, {"b": 2}]) for n in range(6000)
    ]
    events[3000]["args"]["stack"] = "frame " * 50_000
    report = analyze(Trickle(chrome(*events).replace("BAD", 'a "b"').encode()))
    assert {row["name"]: row["count"] for row in report["devices"][0]["by_kernel"]} == {
        "}, {": 5938,
        'a "b"': 62,
    }
    assert report["warnings"] == ["<stream>: invalid JSON repaired (an unescaped quote): 62"]


def test_host_events_are_not_kept(tmp_path):
    def peak_bytes(host_events):
        filler = json.dumps(span("aten::mm", 1, 1, "cpu_op", shapes="x" * 400)) + ","
        (tmp_path / "a.json").write_text(KINETO.replace("[", "[" + filler * host_events, 1))
        tracemalloc.start()
        try:
            assert_scene(analyze(tmp_path / "a.json"))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(80_000) < 1.25 * peak_bytes(20_000)


REFUSALS = {
    "empty": (lambda: b" \n", "the file is empty"),
    "prose": (lambda: b"Dear diary,\nno kernels today.\n", "unknown format"),
    "binary": (lambda: bytes(range(256)) * 99, "unknown format"),
    "other JSON": (lambda: b'{"name": "x", "rows": [{"a": 1}]}', "not a trace"),
    "no events": (lambda: chrome(), "no GPU kernels"),
    "Kineto on the CPU": (
        lambda: chrome(span("aten::mm", 1, 1, "cpu_op"), span("x", 1, 1, "new")),
        "no GPU kernels",
    ),
    "XLA on the CPU": (lambda: chrome(named(0, "/host:CPU"), span("dot", 1, 1)), "no GPU kernels"),
    "only copies": (lambda: chrome(kernel("Memcpy HtoD", 1, 1, cat="gpu_memcpy")), "no GPU kernels"),
    "tile trace of waits": (
        lambda: chrome(span("wait", 1, 1, "wait"), tilewire={"format": "tile-trace", "version": 1}),
        "no compute or comm spans: copy engines",
    ),
    "cut in its header": (lambda: '{"schemaVersion": 1, "deviceProp', "breaks off before any GPU kernels"),
    "cut in its events": (lambda: '{"traceEvents": [{"ph": "X", "na', "breaks off before any GPU kernels"),
    "cut gzip": (lambda: gzip.compress(KINETO.encode())[:5], "breaks off before any GPU kernels"),
    "header alone": (lambda: "name,start,end\n", "no rows under its header"),
    "summary table": (lambda: "Total Time (ns),Duration,Name\n1,1,k\n", "no start column"),
    "nsys without kernels": (lambda: database("CREATE TABLE StringIds (id)"), "no GPU kernels"),
    "no time that can be read": (
        lambda: "name,start_ns,end_ns\nk,12:00,12:01\n",
        r"^<stream>: kernels with no usable",
    ),
    "no row that fits": (lambda: "name,start_ns,end_ns\nk;1;2\n", r"^<stream>: rows that do not fit"),
    "no kernel that ends": (lambda: chrome(kernel("k", 5, -1)), r"^<stream>: kernels that end before"),
    "other SQLite": (lambda: database("CREATE TABLE users (id)"), "not an Nsight Systems export"),
    "bad SQLite": (lambda: b"SQLite format 3\0" + b"x" * 999, "truncated or damaged"),
    "cut zip": (lambda: b"PK\3\4....", "the zip archive is truncated"),
    "gzipped twice": (lambda: gzip.compress(gzip.compress(b"x")), "gzipped twice"),
    "deep arrays": (lambda: "[" * 1_000_000, "nested deeper than the limit of 100"),
    "deep objects": (lambda: '{"a":' * 100_000, "nested deeper"),
    "deep event": (
        lambda: KINETO.replace('"stream": 7', '"a": ' + "[" * 101 + "]" * 101, 1),
        "nested deeper",
    ),
    "huge event": (lambda: KINETO.replace("gemm", "x" * (9 << 20)), "larger than the limit of 8 MiB"),
    "huge line": (lambda: "x" * (3 << 20), "longer than the limit of 1 MiB"),
    "bomb": (lambda: gzip.compress(b"[{}") + gzip.compress(bytes(1 << 22)) * 9000, "500 times its size"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_is_one_line_that_names_the_cause(case):
    content, cause = REFUSALS[case]
    with pytest.raises(TraceError, match=cause) as raised:
        report_of(content())
    assert str(raised.value).isprintable()


def test_the_limit_on_unpacked_size(monkeypatch):
    monkeypatch.setattr(unpack, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(TraceError, match="unpacks to more than the limit"):
        report_of(gzip.compress(KINETO.encode()))
