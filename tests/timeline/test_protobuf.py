"""JAX's xplane.pb and Perfetto's .pftrace."""

import gzip
import io
import zlib

import pytest
from google.protobuf import proto

from tests.timeline.samples import SCENE_NS, TILE_TRACE_V1, assert_scene, device_of, names, report_of
from tests.timeline.test_formats import FORMATS
from tilewire.timeline import TraceError, analyze
from tilewire.timeline.readers import perfetto_packets, xplane

# The scene as rocprofv3 lays it out, with interned names and an incremental clock. It was serialised with
# Perfetto's own schema, so it checks our field numbers.
PFTRACE = TILE_TRACE_V1.with_name("scene.pftrace").read_bytes()


def serialised(kind, messages):
    file = io.BytesIO()
    for message in messages:
        file.write(b"\n")
        proto.serialize_length_prefixed(kind(**message), file)
    return file.getvalue()


def plane(name, lines, events, stats=("correlation_id", "step_num")):
    def metadata(names):
        return [{"key": key, "value": {"name": name.encode()}} for key, name in enumerate(names)]

    return {
        "name": name,
        "lines": lines,
        "event_metadata": metadata(events),
        "stat_metadata": metadata(stats),
    }


def line(name, *events):
    """An event is a name's key, a start, an end, a statistic's key and its value."""
    rows = [
        {
            "metadata_id": key,
            "offset_ps": (start - 50) * 1000,
            "duration_ps": (end - start) * 1000,
            "stats": [{"metadata_id": stat, "int64_value": value}],
        }
        for key, start, end, stat, value in events
    ]
    return {"name": name, "timestamp_ns": 50, "events": rows}


GEMM, ALL_REDUCE, RELU = ((n, start, end, 0, n) for n, (_, start, end, _) in enumerate(SCENE_NS))
GPU_LINES = [line(b"Stream #7(Compute)", GEMM, RELU), line(b"Stream #8", ALL_REDUCE), line(b"XLA Ops", GEMM)]
HOST_LINE = line(b"python", (0, 280_000, 299_000, 1, 4), (1, 295_000, 296_000, 0, 2))
XPLANE = serialised(
    xplane.MESSAGES["XPlane"],
    [
        plane(b"/device:GPU:2", GPU_LINES, [row[0] for row in SCENE_NS]),
        plane(b"/host:CPU", [HOST_LINE], ["train", "relu"]),
    ],
)


def packets(*messages):
    return serialised(perfetto_packets.MESSAGES["TracePacket"], messages)


def edge(time, track, name=None, writer=1):
    event = {"type": 1, "name": name.encode()} if name else {"type": 2}
    return {
        "timestamp": time,
        "trusted_packet_sequence_id": writer,
        "track_event": {"track_uuid": track, **event},
    }


@pytest.mark.parametrize(
    "content",
    [
        XPLANE,
        XPLANE + b"\x22\4node",
        PFTRACE,
        gzip.compress(PFTRACE),
        packets({"compressed_packets": zlib.compress(PFTRACE)}),
    ],
    ids=["xplane", "xplane with a host name", "pftrace", "gzipped", "compressed packets"],
)
def test_the_scene_with_its_launches_and_steps(content):
    report = report_of(content, why=True)
    assert_scene(report)
    (device,) = report["devices"]
    assert (device["device"], device["origin_ns"]) == (2, 100_000)
    assert device["idle_stretches"][0]["evidence"].endswith("launched late, 35.000 us after it began")
    assert names(device_of(content, step=4)) == {"relu"}


def test_a_copy_in_a_pftrace_is_the_gpus():
    assert device_of(PFTRACE)["copy_ns"] == 20


@pytest.mark.parametrize("ending_writer", [1, 2])
def test_another_writers_pftrace_is_read_by_the_names_of_its_tracks(ending_writer):
    tracks = [(1, 0, b"GPU 0"), (7, 1, b"stream 7"), (8, 1, b"stream 8"), (2, 0, b"CPU"), (3, 2, b"main")]
    trace = packets(
        *({"track_descriptor": {"uuid": uuid, "parent_uuid": up, "name": name}} for uuid, up, name in tracks),
        edge(0, 3, "loop"),
        edge(900_000, 3),
        *(e for name, a, b, s in SCENE_NS for e in (edge(a, s, name), edge(b, s, writer=ending_writer))),
    )
    assert_scene(report_of(trace))


@pytest.mark.parametrize("content", [XPLANE, PFTRACE], ids=["xplane", "pftrace"])
def test_a_truncated_file_keeps_what_precedes_the_cut(content):
    assert_scene(report_of(content[:-5]), "protobuf data is truncated")


def test_compressed_packets_are_under_the_limits():
    with pytest.raises(TraceError, match="500 times its size"):
        report_of(
            packets({"compressed_packets": zlib.compress(packets({"track_event": {"name": bytes(9 << 20)}}))})
        )


def test_jaxs_folder_counts_once(tmp_path):
    (tmp_path / "node.xplane.pb").write_bytes(XPLANE)
    (tmp_path / "node.trace.json.gz").write_bytes(gzip.compress(FORMATS["xla"].encode()))
    assert_scene(analyze(tmp_path), "node.trace.json.gz: it is the same recording")
