"""The result of a scan."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from gradsan import _native
from gradsan.backends.base import DeviceLedger
from gradsan.backends.cuda import CudaLedger
from gradsan.text import table

COLUMNS = ("nan", "posinf", "neginf", "numel", "norm", "max_abs", "l1", "min", "max", "mean", "std", "zeros")
_PLAIN_COLUMNS = COLUMNS.index("l1")
TOTAL = -1  # its position in a ledger
_MOST_OFFENDERS_SHOWN = 10


def _figure(name: str, kind: type[int] | type[float], doc: str) -> Any:
    column = COLUMNS.index(name)

    def read(stats: Stats) -> float | None:
        if column >= _PLAIN_COLUMNS and not stats._detail:
            return None
        source = stats._source
        ledger = source if isinstance(source, bytes) else stats._read_back(source)
        return kind(_native.figure(ledger, stats._position, column))

    return property(read, doc=doc)


class Stats:
    """What `scan` or `sanitize` found: counts and norms of the values as they were before any repair.

    The members describe all the arrays of the call together, and `stats[key]` describes one of them. Printing
    gives one line if all values are finite, and otherwise a short table of the bad arrays.

    The counts are exact. The relative error of `norm` is under 1e-6, or 1e-12 for float64, at any length and
    magnitude. That of `l1` and `std` is under 1e-4, for a float64 `std` up to a mean of 1e12 deviations. That
    of `mean` is under 1e-4, or 1e-6 of the mean magnitude where the values cancel. On one machine the same
    values give the same bits, whatever their address, the number of threads or `torch.set_flush_denormal`.

    For arrays on a GPU, reading the first number waits for the scan, and `tensor` does not. Each Stats that
    you keep holds 200 to 400 bytes of device memory for each array. One that was captured in a CUDA graph
    shows the latest replay, and reading it during the capture raises a RuntimeError.

    Attributes:
        backend: What did the scan: "cpu", "cuda", "portable" (plain torch operations) or "mixed".
    """

    __slots__ = ("_detail", "_names", "_position", "_positions", "_source", "backend")

    nan: int = _figure("nan", int, "How many values are NaN. A complex value counts as its two parts.")
    posinf: int = _figure("posinf", int, "How many values are +Inf.")
    neginf: int = _figure("neginf", int, "How many values are -Inf.")
    numel: int = _figure("numel", int, "How many floating-point values there are.")
    norm: float = _figure("norm", float, "The L2 norm of the finite values, or 0.0 if there are none.")
    max_abs: float = _figure("max_abs", float, "The largest finite magnitude, or 0.0 if there is none.")
    l1: float | None = _figure("l1", float, "The sum of the finite magnitudes; None without `detail`.")
    min: float | None = _figure("min", float, "The lowest finite value; None without `detail`.")
    max: float | None = _figure("max", float, "The highest finite value; None without `detail`.")
    mean: float | None = _figure("mean", float, "The mean of the finite values; None without `detail`.")
    std: float | None = _figure(
        "std", float, "The standard deviation of the finite values, dividing by n; None without `detail`."
    )
    zeros: int | None = _figure("zeros", int, "How many values are zero; None without `detail`.")

    def __init__(
        self,
        source: bytes | DeviceLedger,
        names: Sequence[Hashable] | None,
        detail: bool,
        backend: str,
        position: int = TOTAL,
    ) -> None:
        self._source = source
        self._names = names
        self._detail = detail
        self._position = position
        self._positions: dict[Hashable, int] | None = None
        self.backend = backend

    @property
    def nonfinite(self) -> int:
        """How many values are NaN, +Inf or -Inf."""
        source = self._source
        return _native.nonfinite(
            source if isinstance(source, bytes) else self._read_back(source), self._position
        )

    @property
    def finite(self) -> bool:
        """Whether no value is NaN or Inf."""
        return self.nonfinite == 0

    @property
    def bad(self) -> list[Any]:
        """The names, or else the positions, of the arrays that hold NaN or Inf, in input order."""
        return [self._key(position) for position in self._bad_positions()]

    @property
    def tensor(self) -> Any:
        """The figures as a float64 array on the inputs' device, with a row for each array. It does not wait.

        The columns are nan, posinf, neginf, numel, norm and max_abs. With `detail` they go on with l1, min,
        max, mean, std and zeros.
        """
        source = self._source
        rows = figure_rows(source) if isinstance(source, bytes) else source.figures()
        if self._position != TOTAL:
            rows = rows[self._position : self._position + 1]
        return rows if self._detail else rows[:, :_PLAIN_COLUMNS]

    def __getitem__(self, key: Hashable) -> Stats:
        """The Stats of one array, by name or else by position. A lone array has the key 0."""
        if self._position != TOTAL:
            raise IndexError("these are already the figures of one entry")
        if self._positions is None:
            self._positions = {}
            for position, name in enumerate(self._names or ()):
                self._positions.setdefault(name, position)
        if key in self._positions:
            return self._entry(self._positions[key])
        if not hasattr(key, "__index__"):
            raise KeyError(key)
        position, count = key.__index__(), self._entry_count()
        if not -count <= position < count:
            raise IndexError(f"there is no entry {position} among {count}")
        return self._entry(position % count)

    def __contains__(self, key: Hashable) -> bool:
        try:
            self[key]
        except LookupError:
            return False
        return True

    def keys(self) -> list[Any]:
        """The name of each array, or its position if it has none, in input order. It does not wait."""
        return [self._key(position) for position in range(self._entry_count())]

    def items(self) -> list[tuple[Any, Stats]]:
        """A pair of key and Stats for each array, in input order."""
        return [(key, self._entry(position)) for position, key in enumerate(self.keys())]

    def __str__(self) -> str:
        size = f"norm {self.norm:.6g}, max |x| {self.max_abs:.6g}"
        if self.finite:
            return f"all {self.numel:,} values are finite; {size}"
        bad = self._bad_positions()
        rows = []
        for position in bad[:_MOST_OFFENDERS_SHOWN]:
            entry = self._entry(position)
            rows.append([str(self._key(position)), entry.nan, entry.posinf, entry.neginf, entry.numel])
        lines = [
            f"{self.nonfinite:,} of {self.numel:,} values are not finite; the rest have {size}",
            *table(["entry", "NaN", "+Inf", "-Inf", "values"], rows),
        ]
        if len(bad) > len(rows):
            lines.append(f"and {len(bad) - len(rows):,} more")
        return "\n".join(lines)

    def __repr__(self) -> str:
        figures = (f"{name}={value}" for name in COLUMNS if (value := getattr(self, name)) is not None)
        return f"Stats({', '.join(figures)}, backend={self.backend!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Stats, (self._ledger(), self._names, self._detail, self.backend, self._position)

    def _ledger(self) -> bytes:
        source = self._source
        return source if isinstance(source, bytes) else source.read()

    def _read_back(self, source: DeviceLedger) -> bytes:
        """As much of the ledger as these figures need."""
        return source.read_total() if self._position == TOTAL else source.read()

    def _entry_count(self) -> int:
        if self._position != TOTAL:
            return 0
        source = self._source
        return len(source) // _native.RECORD_BYTES - 1 if isinstance(source, bytes) else source.entries

    def _snapshot(self, ledger: bytes) -> Stats:
        return Stats(ledger, self._names, self._detail, self.backend, self._position)

    def _entry(self, position: int) -> Stats:
        return Stats(self._source, self._names, self._detail, self.backend, position)

    def _key(self, position: int) -> Hashable:
        return position if self._names is None else self._names[position]

    def _bad_positions(self) -> list[int]:
        if self._position == TOTAL:
            return _native.bad_positions(self._ledger())
        return [] if self.finite else [self._position]


def read_together(values: Sequence[Stats | torch.Tensor | float | None]) -> list[Any]:
    """Brings Stats and small float tensors to the host, with one wait for the GPU of the first Stats.

    Each Stats becomes a snapshot on the host and each tensor its `tolist()`. Other values pass through.
    """
    ledgers = {
        index: value._source
        for index, value in enumerate(values)
        if isinstance(value, Stats) and isinstance(value._source, CudaLedger)
    }
    read: list[Any] = list(values)
    if ledgers:
        device = next(iter(ledgers.values())).device
        ledgers = {index: ledger for index, ledger in ledgers.items() if ledger.device is device}
        tensors = {
            index: (value if value.dtype == torch.float32 else value.double()).resolve_neg().contiguous()
            for index, value in enumerate(values)
            # A subclass may have no memory, and an empty tensor needs no wait.
            if type(value) is torch.Tensor and device.holds(value) and value.numel()
        }
        ranges = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors.values()]
        try:
            pieces = device.runtime.read(list(ledgers.values()), ranges)
        except _native.WaitInCaptureError:
            raise ValueError("to capture step() in a CUDA graph, make the guard with wait=False") from None
        for index, piece in zip((*ledgers, *tensors), pieces, strict=True):
            read[index] = read[index]._snapshot(piece) if index in ledgers else _listed(tensors[index], piece)
    return [_on_host(value) for value in read]


def _listed(tensor: torch.Tensor, data: bytes) -> Any:
    view: Any = memoryview(data)
    return view.cast("f" if tensor.dtype == torch.float32 else "d", tensor.shape).tolist()


def _on_host(value: Any) -> Any:
    if isinstance(value, Stats):
        return value if isinstance(value._source, bytes) else value._snapshot(value._ledger())
    return value.tolist() if isinstance(value, torch.Tensor) else value


def figure_rows(ledger: bytes) -> torch.Tensor:
    rows = _native.figure_rows(ledger)
    if not rows:  # frombuffer refuses an empty one
        return torch.empty(0, len(COLUMNS), dtype=torch.float64, device="cpu")
    return torch.frombuffer(rows, dtype=torch.float64).view(-1, len(COLUMNS))


def _as_tensor(rows: Any) -> torch.Tensor:
    # DLPack also puts torch's stream in order behind CuPy's.
    return rows if isinstance(rows, torch.Tensor) else torch.utils.dlpack.from_dlpack(rows)


class MixedLedger:
    """The ledgers of several places. Each has a row for every entry, empty where that lies elsewhere."""

    def __init__(self, parts: list[bytes | DeviceLedger], entries: int) -> None:
        self.parts = parts
        self.entries = entries
        self._merged: tuple[list[bytes], bytes] | None = None

    def read(self) -> bytes:
        ledgers = [part if isinstance(part, bytes) else part.read() for part in self.parts]
        if self._merged is None or self._merged[0] != ledgers:  # they change when a graph is replayed
            self._merged = ledgers, _native.merge_ledgers(self.entries, ledgers, [])
        return self._merged[1]

    read_total = read

    def figures(self) -> torch.Tensor:
        rows = [figure_rows(p) if isinstance(p, bytes) else _as_tensor(p.figures()) for p in self.parts]
        device = next((part.device for part in rows if not part.is_cpu), rows[0].device)
        return torch.stack([part.to(device, non_blocking=True) for part in rows]).sum(0)
