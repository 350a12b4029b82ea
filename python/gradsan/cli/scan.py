"""`gradsan scan`: counts the NaN and Inf in checkpoints."""

import contextlib
import importlib.util
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gradsan.cli.folders import checkpoints_in
from gradsan.cli.readers import arrays_in
from gradsan.ops import scan
from gradsan.text import printable, table

_COUNTS = ("numel", "nan", "posinf", "neginf")


@dataclass
class Findings:
    """Of one file. It may be readable in part, and then has both counts and an error."""

    path: str
    tensors: int = 0  # those with floating-point values
    numel: int = 0
    bad: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None


def scan_paths(paths: Sequence[str], as_json: bool) -> int:
    """Prints what it finds, and returns the exit status."""
    results: list[Findings] = []
    files: dict[Path, None] = {}
    for path in paths:
        found, faults = checkpoints_in(Path(path))
        files |= dict.fromkeys(found)
        results += [Findings(str(where), error=_explain(fault)) for where, fault in faults]
    with _progress_bar(sum(file.stat().st_size for file in files)) as advance:
        results += [scan_file(file, advance) for file in files]

    unreadable = sum(bool(result.error) for result in results)
    bad = sum(bool(result.bad) for result in results)
    status = 2 if unreadable else 1 if bad else 0
    if as_json:
        print(json.dumps({"status": status, "files": [asdict(result) for result in results]}, indent=1))
        return status
    for result in results:
        _print(result)
    if len(results) > 1:
        print(f"{len(results):,} files: {bad:,} with NaN or Inf, {unreadable:,} unreadable")
    return status


def scan_file(path: Path, advance: Callable[[int], object] = lambda _: None) -> Findings:
    findings = Findings(str(path))
    try:
        for name, pieces in arrays_in(path):
            counts = dict.fromkeys(_COUNTS, 0)
            try:
                for piece in pieces:
                    stats = scan({name: piece})
                    counts = {key: count + getattr(stats, key) for key, count in counts.items()}
                    advance(stats.numel * piece.itemsize)
            except (TypeError, ValueError) as refusal:  # one odd tensor must not hide the others
                findings.error = findings.error or _explain(refusal)
            findings.tensors += counts["numel"] > 0
            findings.numel += counts["numel"]
            if counts["nan"] or counts["posinf"] or counts["neginf"]:
                findings.bad.append({"name": name, **counts})
    except Exception as error:  # each library has its own ways to fail on a damaged file
        findings.error = _explain(error)
    return findings


def _explain(error: Exception) -> str:
    if isinstance(error, ImportError):
        return f"reading it needs {error.name}: install that, or gradsan's `cli` extra"
    if isinstance(error, MemoryError) or "allocate memory" in str(error):
        return "there is not enough memory or address space to read it"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if type(error) in (TypeError, ValueError):
        return str(error)
    cause = str(error).strip().partition("\n")[0].partition(". ")[0][:200] or type(error).__name__
    return f"it is cut short or damaged ({cause})"


def _print(result: Findings) -> None:
    path = printable(result.path)
    tensors = f"{result.tensors:,} tensor{'s' * (result.tensors != 1)}"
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
def _progress_bar(total_bytes: int) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each amount read. It shows only on a terminal, and only given tqdm."""
    if importlib.util.find_spec("tqdm") is None:
        yield lambda _: None
        return
    from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

    with tqdm(total=total_bytes, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        yield bar.update
