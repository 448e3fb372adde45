"""The members of tar and zip archives, as streams. A member's name is a label and never a path."""

import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, cast

from tilewire.text import Notes
from tilewire.timeline.errors import TooLarge, TraceError, UnknownFormat
from tilewire.timeline.readers.chunks import ChunkFile, read_chunks
from tilewire.timeline.readers.unpack import check_size

MAX_MEMBERS = 100_000

Member = tuple[str, Iterator[bytes]]
"""A name and its content, which must be read before the next member is asked for."""

_ENCRYPTED = 0x1
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError)


class Allowance:
    """The limits on unpacking, for all members together and through any gzip inside them."""

    def __init__(self, packed_bytes: Callable[[], int]) -> None:
        self._packed_bytes, self._unpacked = packed_bytes, 0

    def spend(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._unpacked += len(chunk)
            check_size(self._packed_bytes(), self._unpacked)
            yield chunk


def tar_members(chunks: Iterator[bytes], notes: Notes) -> Iterator[Member]:
    try:
        with tarfile.open(fileobj=cast(IO[bytes], ChunkFile(chunks)), mode="r|") as archive:
            for count, member in enumerate(archive, start=1):
                _check_count(count)
                if member.isfile() and (content := archive.extractfile(member)):
                    yield member.name, _until_damaged(content, member.name, notes)
                elif not member.isdir():
                    notes.count("members that are links or devices, skipped")
    except _DAMAGE as error:
        notes.add_cut(f"the tar archive is truncated or damaged ({error}), and later members are lost")


def zip_members(path: Path, notes: Notes) -> Iterator[Member]:
    try:
        archive = zipfile.ZipFile(path)
    except _DAMAGE as error:
        raise TraceError(f"the zip archive is truncated or damaged ({error})") from None
    with archive:
        members = [member for member in archive.infolist() if not member.filename.endswith("/")]
        _check_count(len(members))
        if not {"[Content_Types].xml", "META-INF/manifest.xml"}.isdisjoint(archive.namelist()):
            raise UnknownFormat("this is a spreadsheet or a document: save it as CSV")
        for member in members:
            if member.flag_bits & _ENCRYPTED:
                raise TraceError("the zip archive is encrypted: unpack it first")
            # For its other methods, zipfile cannot bound what one read unpacks to.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise TraceError("the zip archive uses a method other than deflate: unpack it first")
            try:
                with archive.open(member) as content:
                    yield member.filename, _until_damaged(content, member.filename, notes)
            except (*_DAMAGE, OSError) as error:
                notes.add_cut(f"{member.filename} is damaged ({error}), and is lost")


def _until_damaged(content: IO[bytes], name: str, notes: Notes) -> Iterator[bytes]:
    try:
        yield from read_chunks(content)
    except _DAMAGE as error:
        notes.add_cut(f"{name} is truncated or damaged ({error}), and its end is lost")


def _check_count(members: int) -> None:
    if members > MAX_MEMBERS:
        raise TooLarge(f"it has more than the limit of {MAX_MEMBERS:,} members")
