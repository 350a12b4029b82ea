"""Tells a file's format from its first bytes, and gives its arrays without loading them all."""

import contextlib
import mmap
import sys
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch

from gradsan.cli.torch_files import Arrays, read_archive, read_legacy

_LEGACY_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")


def arrays_in(path: Path) -> Arrays:
    with path.open("rb") as file:
        head = file.read(32)
    if path.suffix.lower() == ".distcp":  # it starts like a torch.save file, but is many of them in a row
        raise ValueError("it is a distributed checkpoint; convert its folder with torch's dcp_to_torch_save")
    if head.startswith(b"\x93NUMPY"):
        from gradsan.cli.numpy_files import read_npy

        return read_npy(path)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _read_zip(path)
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head:
        return read_legacy(path)
    if head[8:9] == b"{":
        return _read_safetensors(path)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer; fetch the file with `git lfs pull`")
    raise ValueError("it is not a safetensors, torch.save, .npy or .npz file" if head else "it is empty")


def _read_zip(path: Path) -> Arrays:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if min((member.header_offset for member in members), default=0) > 0:  # zipfile sees only the last
        raise ValueError("it is several zip archives in a row; save each to a file of its own")
    if any(member.filename.endswith("/constants.pkl") for member in members):
        raise ValueError("it is TorchScript, which is code; save the model's state_dict() and scan that")
    if any(member.filename.endswith("/data.pkl") for member in members):
        with _read_only_maps():
            yield from read_archive(path, mapped=_can_be_mapped(members))
    elif all(member.filename.lower().endswith(".npy") for member in members):
        from gradsan.cli.numpy_files import read_npz

        yield from read_npz(path)
    else:
        raise ValueError("it is a zip archive, but not one of torch.save or numpy.savez; unpack it")


def _can_be_mapped(members: list[zipfile.ZipInfo]) -> bool:
    """Torch would take a compressed member's bytes for its values, and swap another byte order's in place."""
    # The length tells "big" from "little". zipfile cannot read a member that torch saved with no checksum.
    order = next((m.file_size for m in members if m.filename.endswith("/byteorder")), len("little"))
    return order == len(sys.byteorder) and all(m.compress_type == zipfile.ZIP_STORED for m in members)


def _read_safetensors(path: Path) -> Arrays:
    from safetensors import safe_open

    with _read_only_maps(), safe_open(path, framework="pt") as file:
        for name in file.offset_keys():
            yield name, [file.get_tensor(name)]


@contextlib.contextmanager
def _read_only_maps() -> Iterator[None]:
    """Has torch.load and safetensors map files for reading only.

    Both map through UntypedStorage.from_file, whose map can be written to. That counts as memory, so
    Linux refuses it for a file larger than the machine's memory or the process's limit.
    """

    def from_file(filename: str, shared: bool = False, nbytes: int = 0) -> torch.UntypedStorage:
        with open(filename, "rb") as file:
            mapping = mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_READ)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()

    torch.UntypedStorage.from_file = staticmethod(from_file)  # type: ignore[method-assign]
    try:
        yield
    finally:
        del torch.UntypedStorage.from_file  # uncovers the one that it inherits
