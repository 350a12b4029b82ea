"""Gives the bytes of a file, or of a file within a file, without copying them into memory."""

import io
import mmap
import os
import shutil
import tempfile
from typing import Any

Stream = Any  # binary, at its start, with `seek` and `peek`: a file, an archive's member or a decompressor

_SMALL_BYTES = 2**24


class _Window(io.RawIOBase):
    def __init__(self, view: memoryview) -> None:
        self.view, self.position = view, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, len(self.view))[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        part = self.view[self.position : self.position + len(buffer)]
        buffer[: len(part)] = part
        self.position += len(part)
        return len(part)


def stream_of(view: memoryview) -> Stream:
    return io.BufferedReader(_Window(view))


def part_of(view: memoryview, start: int, size: int) -> memoryview:
    if start < 0 or size < 0:
        raise ValueError("it is damaged: a size or an offset is negative")
    if start + size > len(view):
        raise ValueError(f"it is cut short by {start + size - len(view):,} bytes")
    return view[start : start + size]


def view_of(stream: Stream) -> memoryview | None:
    """All of a stream's bytes, if they lie in a file as they are."""
    raw = getattr(stream, "raw", None)
    if isinstance(raw, io.FileIO):
        # Linux counts a map that can be written to as memory, and refuses it for a large file.
        return memoryview(mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ))
    return raw.view if isinstance(raw, _Window) else None


def unpacked(stream: Stream) -> memoryview:
    """All of a stream's bytes. A large compressed stream is unpacked into a temporary file."""
    if (view := view_of(stream)) is not None:
        return view
    start = stream.read(_SMALL_BYTES)
    if len(start) < _SMALL_BYTES:
        return memoryview(start)
    with tempfile.TemporaryFile() as file:
        file.write(start)
        shutil.copyfileobj(stream, file)
        file.flush()
        return unpacked(file)
