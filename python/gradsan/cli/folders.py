"""Which files a folder holds, and which it should."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from gradsan.cli import shards
from gradsan.cli.suffixes import has_checkpoint_suffix


@dataclass
class Listing:
    files: list[Path] = field(default_factory=list)  # their content will tell whether they are checkpoints
    faults: dict[Path, Exception] = field(default_factory=dict)
    passed_over: dict[Path, str] = field(default_factory=dict)  # with the reason


def list_folder(root: Path) -> Listing:
    listing, visited, indexes = Listing(), set(), {}

    def note(error: OSError) -> None:
        listing.faults[Path(error.filename)] = error

    for folder, subfolders, names in os.walk(root, onerror=note, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:  # links can lead back, or to one folder twice
            subfolders.clear()
            continue
        visited.add(real)
        subfolders.sort()
        for path in (Path(folder, name) for name in sorted(names)):
            try:
                if reason := _why_pass_over(path):
                    listing.passed_over[path] = reason
                elif (listed := _shards_listed_in(path)) is not None:
                    indexes[path] = listed
                else:
                    listing.files.append(path)
            except Exception as error:  # a damaged index
                listing.faults[path] = error

    # An index may point out of the folder.
    all_listed = {index.parent / name for index, listed in indexes.items() for name in listed}
    files = {*listing.files, *filter(os.path.exists, all_listed)}
    missing, spare = shards.check(files, indexes)
    listing.files = sorted(files)
    listing.faults |= dict.fromkeys(missing, ValueError(shards.MISSING))
    listing.passed_over |= dict.fromkeys(spare, shards.SPARE_INDEX)
    return listing


def _why_pass_over(path: Path) -> str | None:
    """Tells by name the few harmless files that the readers would call broken."""
    if path.name == "training_args.bin":
        return "it holds the options of a transformers Trainer"
    if not os.path.isfile(path):
        return None if has_checkpoint_suffix(path.name) else "it is not a regular file"
    if ".no_exist" in path.absolute().parts and not os.path.getsize(path):
        return "it is the hub cache's mark for a file that the model does not have"
    return None


def _shards_listed_in(path: Path) -> set[str] | None:
    """None for a file that is no index."""
    if shards.INDEX.fullmatch(path.name) and path.is_file():
        return shards.indexed_shards(path.open("rb"))
    if shards.METADATA.fullmatch(path.name):
        with path.open("rb") as file:
            is_pickle = file.read(1) == b"\x80"
        if is_pickle:  # other programs use that name too
            return set(shards.distributed_items(path))
    return None
