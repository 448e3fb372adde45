"""The slices in Perfetto's protobuf. Its schema is protos/perfetto/trace in google/perfetto."""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tilewire.text import Notes
from tilewire.timeline.errors import TraceError
from tilewire.timeline.readers.builder import Builder
from tilewire.timeline.readers.chunks import CHUNK_BYTES
from tilewire.timeline.readers.protobuf import first_fields, message_classes, text
from tilewire.timeline.readers.unpack import check_size

MESSAGES = message_classes({
    "TracePacket": {
        "clock_snapshot": (6, "ClockSnapshot"), "timestamp": (8, "uint64"),
        "trusted_packet_sequence_id": (10, "uint32"), "track_event": (11, "TrackEvent"),
        "interned_data": (12, "InternedData"), "sequence_flags": (13, "uint32"),
        "incremental_state_cleared": (41, "bool"), "compressed_packets": (50, "bytes"),
        "timestamp_clock_id": (58, "uint32"), "trace_packet_defaults": (59, "Defaults"),
        "track_descriptor": (60, "TrackDescriptor"), "zstd_compressed_packets": (133, "bytes"),
    },
    "ClockSnapshot": {"clocks": (1, "repeated Clock")},
    "Clock": {
        "clock_id": (1, "uint32"), "timestamp": (2, "uint64"), "is_incremental": (3, "bool"),
        "unit_multiplier_ns": (4, "uint64"),
    },
    "Defaults": {"track_event_defaults": (11, "TrackEvent"), "timestamp_clock_id": (58, "uint32")},
    "TrackEvent": {
        "category_iids": (3, "repeated uint64"), "debug_annotations": (4, "repeated DebugAnnotation"),
        "type": (9, "int32"), "name_iid": (10, "uint64"), "track_uuid": (11, "uint64"),
        "categories": (22, "repeated bytes"), "name": (23, "bytes"),
    },
    "DebugAnnotation": {
        "name_iid": (1, "uint64"), "uint_value": (3, "uint64"), "int_value": (4, "int64"),
        "string_value": (6, "bytes"), "name": (10, "bytes"), "string_value_iid": (17, "uint64"),
    },
    "InternedData": {
        "event_categories": (1, "repeated Interned"), "event_names": (2, "repeated Interned"),
        "debug_annotation_names": (3, "repeated Interned"),
        "debug_annotation_string_values": (29, "repeated Interned"),
    },
    "Interned": {"iid": (1, "uint64"), "name": (2, "bytes")},
    "TrackDescriptor": {
        "uuid": (1, "uint64"), "name": (2, "bytes"), "process": (3, "Process"), "thread": (4, "Thread"),
        "parent_uuid": (5, "uint64"), "static_name": (10, "bytes"),
    },
    "Process": {"pid": (1, "int32"), "process_name": (6, "bytes")},
    "Thread": {"pid": (1, "int32"), "tid": (2, "int64"), "thread_name": (5, "bytes")},
})  # fmt: skip

_SLICE_BEGIN, _SLICE_END = 1, 2
_STATE_CLEARED = 0x1
_BOOT_TIME = 6  # the clock of a packet that names none
_SEQUENCE_CLOCKS = range(64, 128)
_PACKETS_SAMPLED = 8


class Slice(NamedTuple):
    track: int
    category: str
    name: str
    args: dict[str, int | str]
    start: int
    end: int = 0


@dataclass
class _Clock:
    offset: int = 0
    """What to add to a reading, in nanoseconds, to get the time since boot."""
    unit: int = 1
    last: int | None = None
    """Set if packets give only the difference from the reading before."""


@dataclass
class _Sequence:
    """What one writer's packets leave out, because an earlier one said it."""

    clock: int = _BOOT_TIME
    track: int = 0
    clocks: dict[int, _Clock] = field(default_factory=dict)
    interned: dict[tuple[str, int], str] = field(default_factory=dict)


def is_perfetto(head: bytes) -> bool:
    """The format has no magic number, so its first packets must parse, and have fields that we know."""
    packets = itertools.islice(first_fields([head], MESSAGES["TracePacket"], Notes()), _PACKETS_SAMPLED)
    telling = (
        "trusted_packet_sequence_id",
        "track_descriptor",
        "compressed_packets",
        "zstd_compressed_packets",
    )
    return any(packet.HasField(name) for packet in packets for name in telling)


class Packets:
    def __init__(self, builder: Builder) -> None:
        self.tracks: dict[int, Any] = {}
        """The descriptors so far, by uuid."""
        self._builder = builder
        self._sequences: defaultdict[int, _Sequence] = defaultdict(_Sequence)
        self._clocks = {_BOOT_TIME: _Clock()}
        self._packed = self._unpacked = 0

    def slices(self, chunks: Iterator[bytes]) -> Iterator[Slice]:
        """One writer's slices on a track nest in the file's order. Those that writers share nest by time."""
        stacks: defaultdict[tuple[int, int], list[Slice]] = defaultdict(list)
        ends = []
        for writer, is_begin, edge in self._edges(chunks):
            stack = stacks[writer, edge.track]
            if is_begin:
                stack.append(edge)
            elif stack:
                yield stack.pop()._replace(end=edge.start)
            else:
                ends.append((False, edge))
        shared: defaultdict[int, list[Slice]] = defaultdict(list)
        begins = [(True, edge) for stack in stacks.values() for edge in stack]
        for is_begin, edge in sorted(ends + begins, key=lambda pair: pair[1].start):
            if is_begin:
                shared[edge.track].append(edge)
            elif shared[edge.track]:
                yield shared[edge.track].pop()._replace(end=edge.start)
            else:
                self._builder.lose("end events with no beginning, left out")
        self._builder.lose("begin events with no end, left out", times=sum(map(len, shared.values())))

    def _edges(self, chunks: Iterator[bytes]) -> Iterator[tuple[int, bool, Slice]]:
        for packet in self._packets(chunks):
            writer = packet.trusted_packet_sequence_id
            sequence = self._update(packet, writer)
            time, event = self._time(packet, sequence), packet.track_event
            if event.type not in (_SLICE_BEGIN, _SLICE_END) or time is None:
                continue
            interned = sequence.interned
            categories = [text(name) for name in event.categories]
            categories += [interned.get(("event_categories", iid), "") for iid in event.category_iids]
            name = text(event.name) or interned.get(("event_names", event.name_iid), "")
            args = dict(_annotation(each, interned) for each in event.debug_annotations)
            track = event.track_uuid if event.HasField("track_uuid") else sequence.track
            yield writer, event.type == _SLICE_BEGIN, Slice(track, ",".join(categories), name, args, time)

    def _packets(self, chunks: Iterator[bytes]) -> Iterator[Any]:
        kind, notes = MESSAGES["TracePacket"], self._builder.notes
        for packet in first_fields(chunks, kind, notes):
            if packet.zstd_compressed_packets:
                raise TraceError("its packets are compressed with zstd; record it with deflate or with none")
            if packet.compressed_packets:
                yield from first_fields(self._inflate(packet.compressed_packets), kind, notes)
            else:
                yield packet

    def _inflate(self, packed: bytes) -> Iterator[bytes]:
        self._packed += len(packed)
        stream = zlib.decompressobj()
        try:
            while data := stream.decompress(packed, CHUNK_BYTES):
                self._unpacked += len(data)
                check_size(self._packed, self._unpacked)
                yield data
                packed = stream.unconsumed_tail
        except zlib.error as error:
            self._builder.notes.add_cut(f"compressed packets are damaged ({error}), and are lost")

    def _update(self, packet: Any, writer: int) -> _Sequence:
        if packet.sequence_flags & _STATE_CLEARED or packet.incremental_state_cleared:
            self._sequences[writer] = _Sequence(clocks=self._sequences[writer].clocks)
        sequence = self._sequences[writer]
        if packet.HasField("trace_packet_defaults"):
            defaults = packet.trace_packet_defaults
            sequence.clock = defaults.timestamp_clock_id or _BOOT_TIME
            sequence.track = defaults.track_event_defaults.track_uuid
        for table, entries in packet.interned_data.ListFields():
            sequence.interned |= {(table.name, entry.iid): text(entry.name) for entry in entries}
        if packet.HasField("track_descriptor"):
            self.tracks[packet.track_descriptor.uuid] = packet.track_descriptor
        if packet.HasField("clock_snapshot"):
            self._synchronise(packet.clock_snapshot.clocks, sequence)
        return sequence

    def _synchronise(self, readings: Any, sequence: _Sequence) -> None:
        """A snapshot reads several clocks at one instant."""
        now = {each.clock_id: each.timestamp * (each.unit_multiplier_ns or 1) for each in readings}
        known = (now[key] + clock.offset for key, clock in self._clocks.items() if key in now)
        since_boot = next(known, next(iter(now.values()), 0))
        for each in readings:
            clocks = sequence.clocks if each.clock_id in _SEQUENCE_CLOCKS else self._clocks
            last = each.timestamp if each.is_incremental else None
            clocks[each.clock_id] = _Clock(
                since_boot - now[each.clock_id], each.unit_multiplier_ns or 1, last
            )

    def _time(self, packet: Any, sequence: _Sequence) -> int | None:
        if not packet.HasField("timestamp"):
            return None
        key, reading = packet.timestamp_clock_id or sequence.clock, int(packet.timestamp)
        clock = sequence.clocks.get(key) or self._clocks.get(key) or _Clock()
        if clock.last is not None:
            reading = clock.last = clock.last + reading
        return reading * clock.unit + clock.offset


def _annotation(annotation: Any, interned: dict[tuple[str, int], str]) -> tuple[str, int | str]:
    name = text(annotation.name) or interned.get(("debug_annotation_names", annotation.name_iid), "")
    shared = interned.get(("debug_annotation_string_values", annotation.string_value_iid))
    return name, text(annotation.string_value) or shared or annotation.uint_value or annotation.int_value
