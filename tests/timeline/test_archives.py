"""Archives of ranks, and folders that hold one recording more than once."""

import gzip
import io
import tarfile
import zipfile

import pytest

from tests.timeline.samples import (
    CSV,
    EVENTS,
    KINETO,
    ROCPROF_JSON,
    SCENE_FIGURES,
    assert_scene,
    chrome,
    figures,
    kernel,
    report_of,
    write_nsys,
)
from tilewire.timeline import TraceError, analyze
from tilewire.timeline.readers import archives, unpack


def tar(members, mode="w:gz"):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if content is None:
                member.type, member.linkname = tarfile.SYMTYPE, "elsewhere.json"
            member.size = len(content or b"")
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return packed.getvalue()


def rank(number):
    return chrome(*EVENTS, rank=number).encode()


each_packing = pytest.mark.parametrize("pack", [tar, zipped])


@pytest.mark.parametrize(
    "pack", [tar, zipped, lambda members: tar(members, "w")], ids=["tar.gz", "zip", "tar"]
)
def test_an_archive_is_read_like_a_folder(pack, tmp_path):
    members = {"./run/r10.json.gz": gzip.compress(rank(10)), "run/r2.json": rank(2), "run/notes": b"hello"}
    members |= {"__MACOSX/run/r2.json": b"\0\5", "run/._r2.json": b"\0\5"}
    (tmp_path / "ranks").write_bytes(pack(members))
    for name, report in (
        (tmp_path / "ranks", analyze(tmp_path / "ranks")),
        ("<stream>", report_of(pack(members))),
    ):
        assert [(d["file"], d["rank"], figures(d)) for d in report["devices"]] == [
            (f"{name}/run/r2.json", 2, SCENE_FIGURES),
            (f"{name}/run/r10.json.gz", 10, SCENE_FIGURES),
        ]
        assert [warning.split(": ")[0] for warning in report["warnings"]] == [f"skipped {name}/run/notes"]


@each_packing
def test_nothing_is_written_where_a_member_points(pack, tmp_path, monkeypatch):
    export = write_nsys(tmp_path / "export").read_bytes()
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    report = report_of(pack({"../up.sqlite": export, str(tmp_path / "absolute.sqlite"): export}))
    assert [figures(device) for device in report["devices"]] == [SCENE_FIGURES] * 2
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["export", "here"]


def test_a_link_is_not_followed():
    assert_scene(report_of(tar({"link.json": None, "a.json": rank(0)})), "links or devices, skipped: 1")


def test_an_archive_is_never_overwritten(tmp_path):
    (tmp_path / "ranks.zip").write_bytes(zipped({"a.json": rank(0)}))
    with pytest.raises(ValueError, match="write to another file"):
        analyze(tmp_path / "ranks.zip").write_html(tmp_path / "ranks.zip")


def test_a_truncated_archive_keeps_the_members_before_the_cut():
    long = chrome(*(kernel(f"k{n**3}", n, 1) for n in range(500)), rank=1).encode()
    report = report_of(tar({"0.json": rank(0), "1.json": long})[:-2000])
    assert figures(report["devices"][0]) == SCENE_FIGURES
    assert any("1.json is truncated" in warning for warning in report["warnings"])


@each_packing
def test_the_limits_hold_for_all_members_together(pack, monkeypatch):
    # Each member is within the limits, and so is the archive if its members are left packed.
    members = {f"{n}.json.gz": gzip.compress(rank(n) + b" " * (3 << 20)) for n in range(4)}
    with pytest.raises(TraceError, match="500 times its size"):
        report_of(pack(members))
    monkeypatch.setattr(unpack, "MAX_UNPACKED_BYTES", 5 << 20)
    with pytest.raises(TraceError, match=r"1.json.gz: it unpacks to more than the limit of \d GiB"):
        report_of(pack(members))
    monkeypatch.setattr(archives, "MAX_MEMBERS", 1)
    with pytest.raises(TraceError, match="limit of 1 members"):
        report_of(pack(members))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (zipped({"[Content_Types].xml": b"<Types/>"}), "save it as CSV"),
        (zipped({}), "has no files"),
        (zipped({"a.json": rank(0)}, zipfile.ZIP_BZIP2), "other than deflate"),
        (tar({"inner.zip": zipped({"a.json": rank(0)})}), "an archive inside an archive"),
        (tar({"a.json": rank(0), "b.csv": b"name,start,end\nk,1,2\n"}), r"b.csv: line 2.*give --unit"),
        (tar({"notes": b"hello", "a.json": chrome().encode()}), r"^<stream>/a.json: no GPU kernels"),
    ],
    ids=range(6),
)
def test_refusals(content, cause):
    with pytest.raises(TraceError, match=cause):
        report_of(content)


@pytest.mark.parametrize(
    ("kept", "content", "repeat", "other"),
    [
        ("results.json", ROCPROF_JSON, "kernel_trace.csv", CSV.encode()),
        ("trace.json", KINETO, "all.tar.gz", tar({"trace.json": KINETO.encode()})),
    ],
    ids=["another format", "an archive"],
)
def test_a_recording_that_a_folder_holds_twice_counts_once(tmp_path, kept, content, repeat, other):
    (tmp_path / kept).write_text(content)
    (tmp_path / repeat).write_bytes(other)
    assert_scene(analyze(tmp_path), f"{repeat}: it is the same recording as {tmp_path / kept}")


def test_an_nsys_report_is_not_exported_again(tmp_path):
    write_nsys(tmp_path / "run.sqlite")
    (tmp_path / "run.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report")
    assert_scene(analyze(tmp_path))
