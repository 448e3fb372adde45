"""Seeded fuzzing of the readers. TILEWIRE_FUZZ_ROUNDS makes it longer."""

import gzip
import json
import os
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.timeline.samples import TILE_TRACE_V1, report_of, write_nsys
from tests.timeline.test_archives import tar, zipped
from tests.timeline.test_databases import ROCPD, RPD
from tests.timeline.test_formats import FORMATS
from tests.timeline.test_protobuf import PFTRACE, XPLANE
from tilewire.timeline import TraceError
from tilewire.timeline.readers.json_repair import repair

ROUNDS = int(os.environ.get("TILEWIRE_FUZZ_ROUNDS", "60"))
MEMBERS = {"a.json": FORMATS["kineto"].encode(), "b.csv": FORMATS["csv"].encode()}
BINARY = {"rocpd": ROCPD, "rpd": RPD, "xplane": XPLANE, "pftrace": PFTRACE}
BINARY |= {"tar": tar(MEMBERS, "w"), "zip": zipped(MEMBERS)}
SPLINTERS = [
    *(bytes([byte]) for byte in b'"\\{}[],:;\n\r\0\xff.-e '),
    *(b"null", b"NaN", b"true", b"{}", b"[]", b"1e999", b"9" * 19, b"9" * 5000, b"4611686018427387", b"-1"),
    *(b"\\ud800", b"//", b"\x1b[31m", b"Thread 1, iteration 2, ", b"\xd9\xa3", b"\xc2\xb2"),
]


def mutate(data, rng):
    for _ in range(rng.randint(1, 3)):
        tokens = list(re.finditer(rb'"[^"]*"|[\d.]+|\w+|.|\Z', data))
        start, end = rng.choice(tokens).span()
        if rng.random() < 0.2:
            start = rng.randint(start, end)
            end = start + rng.choice([0, 1, 20, len(data)])
        data = data[:start] + rng.choice([rng.choice(SPLINTERS), rng.choice(tokens)[0], b""]) + data[end:]
    return data


@pytest.mark.parametrize(
    "form",
    [*FORMATS, "tile trace", "gzip", "sqlite", *(pytest.param(f, marks=pytest.mark.slow) for f in BINARY)],
)
def test_a_mutated_file_gives_consistent_figures_or_a_clear_error(form, tmp_path):
    others = {
        "tile trace": TILE_TRACE_V1.read_bytes,
        "gzip": lambda: gzip.compress(FORMATS["kineto"].encode(), mtime=0),
        "sqlite": lambda: write_nsys(tmp_path / "a.sqlite").read_bytes(),
    }
    original = others[form]() if form in others else BINARY.get(form) or FORMATS[form].encode()
    rng = random.Random(form)
    for _ in range(ROUNDS):
        try:
            report = report_of(mutate(original, rng), pairs=True, why=True)
        except TraceError as error:
            assert str(error).isprintable()
            continue
        assert json.loads(json.dumps(report, allow_nan=False)) == report
        for device in report["devices"]:
            assert device["busy_ns"] == device["compute_ns"] + device["exposed_comm_ns"]
            assert device["span_ns"] == device["busy_ns"] + device["idle_ns"]
            assert len(device["pairs"]) == device["overlapping_pairs"]
        if rng.random() < 0.2:
            for write in (report.write_csv, report.write_perfetto, report.write_html):
                write(tmp_path / "out")


texts = st.text('a"\\{}[],: \n/é\U0001f600', max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=3 * ROUNDS, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(texts, values, max_size=3), st.sampled_from([None, 1]), st.booleans())
def test_repair_leaves_valid_json_as_it_is(value, indent, ensure_ascii):
    text = json.dumps(value, indent=indent, ensure_ascii=ensure_ascii).encode()
    repaired, end, faults = repair(text + b", {}]", 0, depth=0)
    assert (json.loads(repaired), end, faults) == (value, len(text), set())
