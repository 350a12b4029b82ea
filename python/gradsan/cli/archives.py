"""Opens the members of zip and tar archives where they lie. Nothing is extracted under its name."""

import functools
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterator

from gradsan.cli.streams import Stream, part_of, stream_of, view_of

Members = Iterator[tuple[str, Callable[[], Stream]]]  # each file's name, and what opens it

_ZIP_END_BYTES = 22 + 0xFFFF  # the last record, with the longest comment
_ZIP_HEADER = struct.Struct("<4s22xHH")  # a mark, and the lengths of the name and the extras that follow


def zip_members(view: memoryview) -> Members:
    archive = zipfile.ZipFile(stream_of(view))
    # Of several archives in a row, zipfile sees only the last.
    if min((member.header_offset for member in archive.infolist()), default=0) > 0:
        raise ValueError("it is several zip archives in a row; save each to a file of its own")
    # A wrong length in the directory makes zipfile leave out the members after it, without a word.
    end_record = bytes(view[-_ZIP_END_BYTES:]).rpartition(b"PK\x05\x06")[2]
    if int.from_bytes(end_record[6:8], "little") not in (len(archive.infolist()) % 2**16, 0xFFFF):
        raise zipfile.BadZipFile("its directory has lost members")

    def open_member(member: zipfile.ZipInfo) -> Stream:
        if member.flag_bits & 1:
            raise ValueError("it is encrypted")
        if member.compress_type != zipfile.ZIP_STORED:
            return archive.open(member)
        # zipfile would copy the bytes, and refuse a member that torch saved with no checksum.
        mark, *lengths = _ZIP_HEADER.unpack(part_of(view, member.header_offset, _ZIP_HEADER.size))
        if mark != b"PK\x03\x04":
            raise zipfile.BadZipFile("a member has no header")
        start = member.header_offset + _ZIP_HEADER.size + sum(lengths)
        return stream_of(part_of(view, start, member.file_size))

    for member in archive.infolist():
        if not member.is_dir():
            yield member.filename, functools.partial(open_member, member)


def tar_members(stream: Stream) -> Members:
    """A member must be read before the next is asked for: a compressed stream is slow to rewind."""
    view = view_of(stream)

    def open_member(member: tarfile.TarInfo) -> Stream:
        if view is None or member.issparse():
            return archive.extractfile(member)
        return stream_of(part_of(view, member.offset_data, member.size))

    with tarfile.open(fileobj=stream, mode="r:") as archive:
        for member in archive:
            if member.isfile():
                yield member.name, functools.partial(open_member, member)
        stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a bad header for the end
        raise tarfile.ReadError("the archive has no end mark")
