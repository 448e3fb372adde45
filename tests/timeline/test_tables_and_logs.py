"""CSV files and free-text logs, as people and programs really write them."""

import itertools

import pytest

from tests.timeline.samples import CSV, LOG, NCCL, assert_scene, device_of, names, report_of
from tilewire.text import Notes, find_table, read_lines
from tilewire.timeline import TraceError, analyze


def table(header, *rows):
    return "\n".join(
        [header, *(row.format(name) for row, name in zip(rows, ("gemm", NCCL, "relu"), strict=True))]
    )


TABLES = {
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ","),
    "tabs": CSV.replace(",", "\t"),
    "spaces and empty cells": CSV.replace(",", " , ").replace("\n", ",\n") + ",,,\n\n",
    "fence and title": f"```csv\nsep=,\nRun 7, 12 May\n\n{CSV}```\n",
    "header repeated": CSV + CSV.splitlines()[0],
    "units differ": table("Kernel,Start [ms],DurationNs", "{},0.1,100000", "{},0.15,110000", "{},.3,1.05E+4"),
    "seconds": table("op,begin in seconds,end_s", "{},1e-4,2e-4", "{},15e-5,26e-5", "{},3e-4,3.105e-4"),
    "micro sign": CSV.replace("us", "µs"),
    "row of units": table("Start,Duration,Name\nus,ms,", "100,0.1,{}", "150,0.11,{}", "300,0.0105,{}"),
    "units in cells": table("name,start,end", "{},100us,0.2 ms", "{},150 us,260000ns", "{},300µs,310.5 us"),
    "thousands": table(
        "name;start_ns;dur_ns", "{};1.100.000;100.000", "{};1.150.000;110.000", "{};1 300 000;10 500,0"
    ),
}


@pytest.mark.parametrize("case", TABLES)
def test_tables(case):
    assert_scene(report_of(TABLES[case]))


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (CSV + "k,#DIV/0!,1,7\n", "no usable timestamp, left out: line 5"),
        (CSV + "\nk,12", "do not fit the header, left out: line 6"),
        (CSV + "k,1,5,2,5,7\n", "do not fit the header, left out: line 5"),
        (CSV + '"k,400,1,7\nk,500,1,7\n', "do not fit the header, left out: line 5, line 6"),
        (CSV + "Total,550,220.5,\n", "totals, left out: line 5"),
        (CSV.replace("us", "µs").encode("cp1252"), "Windows-1252"),
    ],
    ids=range(6),
)
def test_tables_with_a_warning(content, warning):
    assert_scene(report_of(content), warning)


def test_the_caller_can_give_the_unit():
    report = report_of("name,start,end\nk,1,3\n", unit="ms")
    assert (report["devices"][0]["span_ns"], report["warnings"]) == (2_000_000, [])


UNITLESS_LOG = "Thread 1, iteration 0, k executed in 2{}. Kernel start: 1, end: 3\n"


@pytest.mark.parametrize(
    ("content", "option", "spans_ns"),
    [
        ("name,start,end\nk,1,3\n", "unit", {"s": 2 * 10**9, "ns": 2}),
        ("name,start,duration (ms)\nk,1,1\nk,3,1\n", "unit", {"s": 2_001_000_000, "ms": 3_000_000}),
        ("name,start_ms,duration\nk,1,2\n", "unit", {"us": 2000}),
        ("name,start,dur\nk,1 us,1 us\nk,1,2\n", "unit", {"us": 2000}),
        (UNITLESS_LOG.format(""), "unit", {"ms": 2_000_000}),
        ('name,start_us,dur_us\nk,0,"1,234"\n', "decimal", {".": 1_234_000, ",": 1234}),
        ("name;start_us;dur_us\nk;0;1,234\n", "decimal", {".": 1_234_000, ",": 1234}),
        ("name;start_us;dur_us\nk;0;1.234\n", "decimal", {".": 1234, ",": 1_234_000}),
        (
            "Thread 1, iteration 0, k executed in 1,234 us. Kernel start: 0 us, end: 1,234\n",
            "decimal",
            {".": 1_234_000, ",": 1234},
        ),
    ],
    ids=range(9),
)
def test_a_file_that_reads_two_ways_is_refused_until_an_option_decides(content, option, spans_ns):
    with pytest.raises(TraceError, match=rf"^<stream>: line \d: .* give --{option} "):
        report_of(content)
    assert {value: device_of(content, **{option: value})["span_ns"] for value in spans_ns} == spans_ns


@pytest.mark.parametrize(
    ("content", "total_ns"),
    [
        ("name,start,end (ms)\nk,1,3\n", 2_000_000),
        ("name,start,end,duration_ms\nk,1,3,2000\n", 2 * 10**9),
        ("name,start_s,end_s,duration\nk,1,3,2000\n", 2 * 10**9),
        ("name,start,end\nk,1712195495505583001,1712195495505583008\n", 7),
        (UNITLESS_LOG.format(" ms"), 2_000_000),
        ("name\tstart_us\tdur_us\nk\t0\t1.234\n", 1234),
        ("name;start_us;end_us;dur_us\nk;900;1,200;300\n", 300_000),
        ("name;start_us;dur_us\n" + "k;0;1,234\n" * 1500 + "k;0;0,5\n", 1500 * 1234 + 500),
        ("name;start_us;dur_us\n" + "k;0;1\n" * 1500 + "k;0;0,5\n", 1_500_500),
        ("name;start_us;dur_us\nk;0;1,234\nk;1,234,567;1\n", 1_235_000),
    ],
    ids=range(10),
)
def test_units_and_decimal_marks_are_decided_from_the_file(content, total_ns):
    report = report_of(content)
    (row,) = report["devices"][0]["by_kernel"]
    assert row["total_ns"] == total_ns
    assert not any("left out" in warning for warning in report["warnings"])


def test_a_rank_that_needs_an_option_is_not_skipped(tmp_path):
    (tmp_path / "0.csv").write_text(CSV)
    (tmp_path / "1.csv").write_text(CSV.replace(" (us)", ""))
    with pytest.raises(TraceError, match=r"1.csv: .* give --unit"):
        analyze(tmp_path)


def test_timestamps_that_a_spreadsheet_rounded():
    assert "resolve only 10 s" in report_of("name,start_ns,dur_ns\nk,8.81933E+15,5\n")["warnings"][0]


def test_an_unquoted_name_keeps_its_commas():
    assert "gemm<1, 2>(int, int)" in names(device_of(CSV.replace("gemm", "gemm<1, 2>(int, int)")))


def test_the_table_reader_serves_other_tables(tmp_path):
    (tmp_path / "shapes.csv").write_bytes('Shapes\r\nm;note\r\n1,5;"a;\r\nb"\r\n\r\n2;c'.encode("utf-16"))
    found = find_table(read_lines(tmp_path / "shapes.csv", Notes()), lambda cells: "m" in cells)
    assert (found.header, list(found.rows)) == (["m", "note"], [(3, ["1,5", "a;\nb"]), (6, ["2", "c"])])


@pytest.mark.parametrize(
    "times",
    [
        "10.5 us. Kernel start: 3e+02 us, end: 3.105e+02",
        "10500 ns. Kernel start: 300000 nanoseconds, end: 310500 nsec",
        "about 10.5 µs. Kernel start: approximately 0.3 milliseconds, end: roughly 0.3105 ms.",
        "~10.5μs. Kernel start: ~ 0.0003 s, end: 0.0003105 seconds (queue 2)",
        "10.5 us. Kernel start: 300 us, end: 310.5 us on queue 2",
        "10,5 microseconds. Kernel start: 300,0 us, end: 310,5",
        "10,500 ns.  Kernel start:\t300 us, end: 310.5",
        "10,500 us. Kernel start: 300 us, end: 310,5",
    ],
)
def test_units_and_hedges_in_a_log(times):
    report = report_of(LOG.replace("10.5 us. Kernel start: 300 us, end: 310.5", times))
    assert_scene(report)
    assert report["devices"][0]["by_kernel"][-1]["total_ns"] == 10_500


@pytest.mark.parametrize(
    "name", ["f<a, b>(int, Thread 5)", "step 2 started. again", "行列積", "a executed in b"]
)
def test_any_kernel_name_in_a_log(name):
    assert name in names(device_of(LOG.replace("gemm", name)))


FIELDS = [
    "Thread ",
    "7",
    ", iteration ",
    "0",
    ", ",
    "gemm",
    " executed in ",
    "100",
    " us. Kernel start: ",
    "100",
]
FIELDS += [" us, end: ", "200"]
OTHER_LINES = LOG.splitlines(keepends=True)[1:]


@pytest.mark.parametrize(
    "prefix", ["", "[rank0]: ", "0: ", "[1,0]<stdout>:", "2026-01-01 10:00:00 \x1b[1mINFO\x1b[0m "]
)
def test_a_record_cut_between_any_two_fields_is_rejoined(prefix):
    for cut in range(1, len(FIELDS)):
        text = "".join([*FIELDS[:cut], OTHER_LINES[0], OTHER_LINES[1], *FIELDS[cut:], "\n"])
        report = report_of("".join(prefix + line for line in text.splitlines(keepends=True)))
        assert_scene(report, "rejoined: line 1")
        assert len(report["warnings"]) == 1


def test_a_record_cut_twice_is_rejoined():
    for first, second in itertools.combinations(range(1, len(FIELDS)), 2):
        parts = [
            *FIELDS[:first],
            OTHER_LINES[0],
            *FIELDS[first:second],
            OTHER_LINES[1],
            *FIELDS[second:],
            "\n",
        ]
        assert_scene(report_of("".join(parts)), "rejoined: line 1")


@pytest.mark.parametrize(
    "line",
    [
        "Thread 1, iteration 2, k executed in soon us. Kernel start: 1 us, end: 2\n",
        "Thread 1, iteration 2, k executed in 1 us. Kernel start: 1 us, end: 2 minutes\n",
        "Thread 1, iteration 2, k executed in 1 us. Kernel start: 1.2.3 us, end: 2\n",
        "Thread 1, iteration 2, k executed in 1 us. Kernel start: 400 us, end: 40\n",
        "Thread 1, iteration 2, k executed in Thread 3, iteration 0, j started.\n",
        "Thread 1, iteration 2, k executed in 5 us.\n",
        "Thread 1, iteration 2, k exec",
        "140044 us. Kernel start: 1 us, end: 2\n",
    ],
)
def test_a_line_that_cannot_be_read_is_reported(line):
    assert_scene(report_of(LOG + line), "left out: line 4")


def test_statistics_use_the_printed_duration_and_intervals_the_timestamps():
    report = report_of(
        "Thread 1, iteration 0, k executed in 1387 us. Kernel start: 1.7145e+08 us, end: 1.71451e+08"
    )
    (device,) = report["devices"]
    assert (device["by_kernel"][0]["mean_ns"], device["busy_ns"]) == (1_387_000, 1_000_000)
    assert "resolve only 1 ms" in report["warnings"][0]


def test_ranks_in_one_log_are_separate_devices():
    log = "".join(f"[rank{rank}]: {line}" for line in LOG.splitlines(keepends=True) for rank in (10, 2))
    assert [(d["rank"], d["overlapping_pairs"]) for d in report_of(log)["devices"]] == [(2, 1), (10, 1)]


def test_a_pattern_reads_other_logs():
    pattern = r"gpu(?P<device>\d) (?P<name>\S+) @(?P<start>\S+) \+(?P<duration>[\d.]+)(?P<unit>\w+)"
    records = ["gemm @100 +100us", f"{NCCL} @150000 +110000ns", "relu @300 +10.5us", "k @x +1us"]
    log = "\ngpu1 ".join(["hello", *records])
    report = report_of(log, pattern=pattern)
    assert_scene(report, "cannot be read, left out: line 5")
    assert report["devices"][0]["device"] == 1
    with pytest.raises(TraceError, match="no line matches --pattern"):
        report_of(LOG, pattern=pattern)
