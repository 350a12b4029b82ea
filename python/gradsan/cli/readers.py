"""Tells a file's format from its first bytes, and gives its arrays without loading them all."""

import importlib
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from gradsan.cli import shards
from gradsan.cli.archives import Members, tar_members, zip_members
from gradsan.cli.entries import Entries, NotACheckpoint, UnknownFormat, failing, part_named
from gradsan.cli.safetensors_files import read_safetensors
from gradsan.cli.streams import Stream, part_of, unpacked
from gradsan.cli.suffixes import may_pass_over
from gradsan.cli.torch_files import read_archive, read_pickles

_MAX_ARCHIVE_DEPTH = 8
_HEAD_BYTES = 512
_SAFETENSORS = re.compile(rb'.{4}\0{4}\s*\{\s*["}]', re.DOTALL)
_PICKLE = re.compile(rb"\x80[\2-\5]")
_DECOMPRESSORS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma"}  # a Python may lack some


def entries_in(path: Path) -> Entries:
    with path.open("rb") as file:
        if path.suffix.lower() == ".distcp":
            yield from _read_distributed(file, shards.items_in(path))
        else:
            yield from _read(file, path.stem, depth=0)


def _read(stream: Stream, stem: str, depth: int) -> Entries:
    if depth > _MAX_ARCHIVE_DEPTH:
        raise ValueError(f"it lies more than {_MAX_ARCHIVE_DEPTH} archives deep")
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    if _SAFETENSORS.match(head):  # first, since it starts with a length that may look like any mark
        yield from read_safetensors(unpacked(stream))
    elif head.startswith(b"\x93NUMPY"):
        from gradsan.cli.numpy_files import read_npy

        yield from read_npy(stream, stem)
    elif head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        yield from _read_zip(unpacked(stream), stem, depth)
    elif _PICKLE.match(head):
        yield from read_pickles(unpacked(stream), stem)
    elif head[257:263] in (b"ustar\0", b"ustar "):
        yield from _read_members("tar", tar_members(stream), depth)
    elif module := next((name for mark, name in _DECOMPRESSORS.items() if head.startswith(mark)), None):
        with importlib.import_module(module).open(stream) as decompressed:
            yield from _read(decompressed, stem, depth + 1)
    elif head.startswith(b"version https://git-lfs"):
        raise UnknownFormat("it is a Git LFS pointer; fetch the file with `git lfs pull`")
    else:
        raise UnknownFormat(
            "it is not a safetensors, torch.save, pickle or NumPy file" if head else "it is empty"
        )


def _read_zip(view: memoryview, stem: str, depth: int) -> Entries:
    listed = list(zip_members(view))
    members = dict(listed)
    folder = next(iter(members), "").partition("/")[0]
    if f"{folder}/constants.pkl" in members:
        raise ValueError("it is TorchScript, which is code; save the model's state_dict() and scan that")
    if f"{folder}/archive_format" in members:
        raise NotACheckpoint("it is an archive of torch.export; save the model's state_dict() and scan that")
    if f"{folder}/data.pkl" in members and {f"{folder}/version", f"{folder}/.data/version"} & members.keys():
        yield from read_archive(folder, set(members), lambda name: unpacked(members[name]()), stem)
    elif all(name.lower().endswith(".npy") for name in members):  # numpy.savez
        for name, open_member in listed:
            key = name[: -len(".npy")]
            yield from part_named(key, _read_member(name, open_member, key, depth))
    else:
        yield from _read_members("zip", iter(listed), depth)


def _read_members(kind: str, members: Members, depth: int) -> Entries:
    """An archive is read as a folder is. What it passes over is told only if it holds a checkpoint."""
    checkpoints, passed_over, indexes = set(), {}, {}
    for name, open_member in members:
        path = PurePosixPath(name)
        try:
            if shards.INDEX.fullmatch(path.name):
                indexes[path] = shards.indexed_shards(open_member())
                continue
            for inner_name, pieces in _read_member(name, open_member, path.stem, depth):
                yield f"{path}/{inner_name}", pieces
        except NotACheckpoint as refusal:
            passed_over[path] = str(refusal)
            continue
        except Exception as error:
            yield str(path), failing(error)
        checkpoints.add(path)
    if not checkpoints and not indexes:
        raise NotACheckpoint(f"it is a {kind} archive without a checkpoint")
    missing, spare = shards.check(checkpoints, indexes)
    for path in missing:
        yield str(path), failing(ValueError(shards.MISSING))
    for path, reason in (passed_over | dict.fromkeys(spare, shards.SPARE_INDEX)).items():
        yield str(path), failing(NotACheckpoint(reason))


def _read_member(name: str, open_member: Callable[[], Stream], stem: str, depth: int) -> Entries:
    try:
        with open_member() as stream:
            yield from _read(stream, stem, depth + 1)
    except NotACheckpoint as refusal:
        raise refusal if may_pass_over(name, refusal) else ValueError(str(refusal)) from None


def _read_distributed(file: Stream, items: list[shards.Item]) -> Entries:
    """A file of torch.distributed.checkpoint: one torch.save after another, with the names kept elsewhere."""
    view = unpacked(file) if file.peek(1) else memoryview(b"")
    if view and not items:
        raise ValueError("the .metadata beside it does not list it; is it left from an earlier save?")
    for offset, length, name in items:
        if _SAFETENSORS.match(view[offset : offset + _HEAD_BYTES]):  # that format has all tensors at the end
            yield from read_safetensors(view[offset:])
            return
        yield from part_named(name, _read_item(view, offset, length, name))


def _read_item(view: memoryview, offset: int, length: int, name: str) -> Entries:
    item = part_of(view, offset, length)
    if bytes(item[:2]) != b"PK":
        raise ValueError("it is damaged, or was compressed by an extension")
    for inner_name, pieces in _read_zip(item, "", depth=0):
        yield f"{name}.{inner_name}" if inner_name else name, pieces
