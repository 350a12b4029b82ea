"""`gradsan scan`: counts the NaN and Inf in checkpoints."""

import contextlib
import importlib.util
import json
import os
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gradsan.cli.entries import Counts, NotACheckpoint, count
from gradsan.cli.folders import Listing, list_folder
from gradsan.cli.readers import entries_in
from gradsan.cli.suffixes import has_known_suffix, may_pass_over
from gradsan.text import counted, printable, table

_JSON_FIELDS = ("path", "tensors", "numel", "bad", "error")
_PRINTED_PASSED_OVER = 20

Advance = Callable[[int], object]  # is told each number of bytes that were read


@dataclass
class FileResult:
    """A file that is readable in part has both counts and an error."""

    path: str
    tensors: int = 0  # those with floating-point values
    numel: int = 0
    bad: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None
    is_checkpoint: bool = True  # if not, `error` says what it is, and is no fault in a folder
    passed_over: dict[Path, str] = field(default_factory=dict)  # members of an archive, with the reason


def scan_paths(paths: Sequence[str], as_json: bool) -> int:
    """Prints what it finds, and returns the exit status."""
    results, passed_over = _scan_all([Path(path) for path in paths])
    unreadable = sum(bool(result.error) for result in results)
    bad = sum(bool(result.bad) for result in results)
    status = 2 if unreadable else 1 if bad else 0
    if as_json:
        files = [{key: getattr(result, key) for key in _JSON_FIELDS} for result in results]
        others = [{"path": str(path), "reason": reason} for path, reason in sorted(passed_over.items())]
        print(json.dumps({"status": status, "files": files, "passed_over": others}, indent=1))
        return status
    _print_passed_over(passed_over)
    for result in results:
        _print(result)
    if len(results) > 1 or passed_over:
        more = f"; {len(passed_over):,} more passed over" if passed_over else ""
        print(f"{counted(len(results), 'file')}: {bad:,} with NaN or Inf, {unreadable:,} unreadable{more}")
    return status


def _scan_all(paths: list[Path]) -> tuple[list[FileResult], dict[Path, str]]:
    """The results in the order of `paths`, and the reason for each file that was passed over."""
    listings = {path: list_folder(path) if os.path.isdir(path) else Listing([path]) for path in paths}
    files = [file for listing in listings.values() for file in listing.files]
    real_paths = {file: os.path.realpath(file) for file in files}

    # A file with several names is read once, under the most helpful: the one that was given, or one with a
    # known suffix, or a link. In the hub cache, the file itself is named after its hash.
    def helpfulness(file: Path) -> tuple[bool, ...]:
        return file in listings, has_known_suffix(file.name), os.path.islink(file)

    chosen: dict[str, Path] = {}
    for file in sorted(files, key=helpfulness, reverse=True):
        chosen.setdefault(real_paths[file], file)
    with _progress_bar(sum(map(_size, chosen.values()))) as advance:
        scanned = {real_path: scan_file(file, advance) for real_path, file in chosen.items()}

    results: dict[str, FileResult] = {}
    passed_over: dict[Path, str] = {}
    for path, listing in listings.items():
        found = [FileResult(str(where), error=_explain(fault)) for where, fault in listing.faults.items()]
        passed_over |= listing.passed_over
        for file in listing.files:
            result = scanned[real_paths[file]]
            passed_over |= result.passed_over
            if result.is_checkpoint or Path(result.path) in listings:
                found.append(result)
            else:
                passed_over[Path(result.path)] = str(result.error)
        for result in found or [FileResult(str(path), error="the folder holds no checkpoint")]:
            results[result.path] = result
    return list(results.values()), passed_over


def scan_file(path: Path, advance: Advance = lambda _: None) -> FileResult:
    result, errors, unread = FileResult(str(path)), [], _size(path)
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("it is not a regular file")
        for name, pieces in entries_in(path):
            counts = Counts()
            try:
                for piece in pieces:
                    counts = counts.plus(count(name, piece))
                    advance(size := min(getattr(piece, "nbytes", 0), unread))
                    unread -= size
            except NotACheckpoint as refusal:
                result.passed_over[Path(f"{path}/{name}")] = str(refusal)
            except Exception as error:  # one odd tensor must not hide the others
                cause = _explain(error)
                errors.append(cause if cause.startswith("entry ") else f"entry {name!r}: {cause}")
            result.tensors += counts.numel > 0
            result.numel += counts.numel
            if counts.nan or counts.posinf or counts.neginf:
                result.bad.append({"name": name, **counts._asdict()})
    except Exception as error:  # each format has its own ways to fail on a damaged file
        result.is_checkpoint = bool(result.tensors or errors) or not may_pass_over(path.name, error)
        errors.append(_explain(error))
    advance(unread)
    if errors:
        more = f"; and {counted(len(errors) - 1, 'more fault')}" if len(errors) > 1 else ""
        result.error = errors[0] + more
    return result


def _size(path: Path) -> int:
    return os.path.getsize(path) if os.path.isfile(path) else 0


def _explain(error: Exception) -> str:
    if isinstance(error, ImportError):
        return f"reading it needs {error.name}: install that, or gradsan's `cli` extra"
    if isinstance(error, MemoryError) or "allocate memory" in str(error):
        return "there is not enough memory or address space to read it"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if type(error) in (TypeError, ValueError) or isinstance(error, NotACheckpoint):
        return str(error)
    cause = str(error).strip().partition("\n")[0].partition(". ")[0][:200] or type(error).__name__
    return f"it is cut short or damaged ({cause})"


def _print_passed_over(reasons: dict[Path, str]) -> None:
    # A model in a format that cannot be read is likely to be among the largest.
    largest = sorted(reasons, key=lambda path: (-_size(path), path))[:_PRINTED_PASSED_OVER]
    for path in sorted(largest):
        print(printable(f"{path}: passed over: {reasons[path]}"))
    if len(reasons) > len(largest):
        print(f"and {counted(len(reasons) - len(largest), 'smaller file')} passed over, which --json lists")


def _print(result: FileResult) -> None:
    path = printable(result.path)
    tensors = counted(result.tensors, "tensor")
    if result.bad:
        print(f"{path}: NaN or Inf in {len(result.bad):,} of {tensors}")
        rows = [list(tensor.values()) for tensor in result.bad]
        print("\n".join(f"  {line}" for line in table(["tensor", "values", "NaN", "+Inf", "-Inf"], rows)))
    if result.error:
        sys.stdout.flush()  # keeps the order where both streams go to one log
        print(f"{path}: unreadable: {printable(result.error)}", file=sys.stderr)
    elif not result.tensors:
        print(f"{path}: no floating-point tensors")
    elif not result.bad:
        print(f"{path}: finite ({tensors}, {result.numel:,} values)")


@contextlib.contextmanager
def _progress_bar(total_bytes: int) -> Iterator[Advance]:
    """It shows only on a terminal, and only given tqdm."""
    if importlib.util.find_spec("tqdm") is None:
        yield lambda _: None
        return
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

    with tqdm(total=total_bytes, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        yield bar.update
