"""Message classes for the few fields that we read of a schema, and a file of them as a stream."""

from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, proto
from google.protobuf.message import DecodeError

from tilewire.text import Notes
from tilewire.timeline.errors import TraceError
from tilewire.timeline.readers.chunks import ChunkFile

FIRST_FIELD = b"\n"  # the tag of a message in field 1

_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(schema: dict[str, dict[str, tuple[int, str]]]) -> dict[str, Any]:
    """`schema` gives each field's number and type, such as `(4, "repeated XEvent")`, by message and name.

    Generated modules would tie us to one release of protobuf. Text is declared as bytes: it may be damaged.
    """
    file = descriptor_pb2.FileDescriptorProto(name="trace.proto")
    for name, fields in schema.items():
        message = file.message_type.add(name=name)
        for field_name, (number, declared) in fields.items():
            kind = declared.removeprefix("repeated ")
            label = _Field.LABEL_OPTIONAL if kind == declared else _Field.LABEL_REPEATED
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in schema:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in schema}


def first_fields(chunks: Iterable[bytes], kind: Any, notes: Notes, *, then: bytes = b"") -> Iterator[Any]:
    """One by one, the messages in the repeated field 1 of a file, which the tags in `then` may follow."""
    file: Any = ChunkFile(chunks)
    try:
        while (tag := file.read(1)) == FIRST_FIELD and (
            message := proto.parse_length_prefixed(kind, file)
        ) is not None:
            yield message
        if tag in then:
            return
    except TraceError:  # from the chunks; it is a ValueError too
        raise
    except (DecodeError, ValueError):
        pass
    notes.add_cut("the protobuf data is truncated or damaged, and the rest is lost")


def text(value: bytes) -> str:
    return value.decode(errors="replace")
