"""Which files a sharded checkpoint consists of, so that a missing one is noticed."""

import functools
import json
import os
import re
from collections import defaultdict
from pathlib import Path, PurePath
from typing import TypeVar

from gradsan.cli.pickled import load
from gradsan.cli.streams import Stream
from gradsan.cli.suffixes import has_checkpoint_suffix
from gradsan.compat.serialization import place_of_item

# A variant, such as fp16, goes after "index" in transformers and before it in older diffusers.
INDEX = re.compile(r"[^.].*\.(safetensors|bin)(\.\w+)?\.index(\.\w+)?\.json", re.IGNORECASE)
# Of torch.distributed.checkpoint. Saved without collectives, each rank has its own.
METADATA = re.compile(r"(__\d+)?\.metadata")
_NUMBERED = re.compile(r"(.*-)(0\d{4})(-of-(0+\d{4})\b.*)")
_WHOLE_MODEL = re.compile(r"((diffusion_)?pytorch_model|model|consolidated)(\.\w+)?\.(safetensors|bin)")
_MAX_INDEX_BYTES = 10**8

MISSING = "this shard is missing"
SPARE_INDEX = "its shards are absent, and the model is here in another form"

AnyPath = TypeVar("AnyPath", bound=PurePath)  # on a disk or in an archive
Item = tuple[int, int, str]  # its offset, length and name


def check(files: set[AnyPath], indexes: dict[AnyPath, set[str]]) -> tuple[list[AnyPath], list[AnyPath]]:
    """The shards that are missing from some files, and the indexes that belong to no file here.

    A download of one format, or of one variant, often brings the indexes of the others along.
    """
    listed = {index: {index.parent / name for name in names} for index, names in indexes.items()}
    with_model = {file.parent for file in files if _WHOLE_MODEL.fullmatch(file.name)}
    with_model |= {index.parent for index, shards in listed.items() if shards & files}
    spare = [
        index
        for index, shards in listed.items()
        if INDEX.fullmatch(index.name) and index.parent in with_model and not shards & files
    ]
    expected = _numbered_shards(files).union(*(listed[index] for index in listed.keys() - spare))
    return sorted(expected - files), spare


def _numbered_shards(files: set[AnyPath]) -> set[AnyPath]:
    """All that belong with names such as model-00002-of-00003.safetensors. Some count from 0."""
    groups = defaultdict(set)
    for file in files:
        if has_checkpoint_suffix(file.name) and (match := _NUMBERED.fullmatch(file.name)):
            groups[file.parent, match[1], match[3], int(match[4])].add(int(match[2]))
    return {
        folder / f"{start}{number + (0 not in numbers):05}{end}"
        for (folder, start, end, total), numbers in groups.items()
        for number in range(total)
    }


def indexed_shards(index: Stream) -> set[str]:
    with index:
        text = index.read(_MAX_INDEX_BYTES)
    try:
        return set(map(os.path.normpath, json.loads(text)["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is not an index of shards with a weight_map") from None


def distributed_items(metadata: Path) -> dict[str, list[Item]]:
    """What lies where in each file of a distributed checkpoint."""
    status = metadata.stat()
    return _read_metadata(metadata.resolve(), (status.st_mtime_ns, status.st_size))


@functools.lru_cache(maxsize=1)  # every rank's file needs it
def _read_metadata(path: Path, _version: object) -> dict[str, list[Item]]:
    with path.open("rb") as file:
        metadata, _ = load(file)
    items = defaultdict(list)
    for index, storage_info in metadata.state["storage_data"].items():
        name, offset, length = place_of_item(storage_info.state)
        items[name].append((offset, length, index.state["fqn"]))
    return dict(items)


def items_in(shard: Path) -> list[Item]:
    """The items in one .distcp file, in their order."""
    rank = shard.name.rpartition("_")[0]
    for metadata in (shard.with_name(f"{rank}.metadata"), shard.with_name(".metadata")):
        if metadata.is_file():
            return sorted(distributed_items(metadata).get(shard.name, []))
    raise ValueError("its distributed checkpoint has no .metadata, which is written last; was it finished?")
