"""A model's weights, gradients, buffers, plain tensor attributes and optimizer state at a glance."""

import functools
import heapq
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gradsan.diagnose.inventory import Tensors, readable, tensors_by_kind
from gradsan.ops import scan
from gradsan.stats import COLUMNS, Stats, read_together
from gradsan.text import dtype_name, printable, table

Row = dict[str, Any]

_PRINTED_IN_FULL = 200  # rows; a longer summary prints a few of each kind
_FEW = 10
_COUNTS = ("numel", "nan", "posinf", "neginf", "zeros")
_NORMS = ("l1", "norm")
_OF_FINITE = ("min", "max", "mean", "std", "mean_abs")  # None where no value is finite
_HEADINGS = {
    "nan": "NaN",
    "posinf": "+Inf",
    "neginf": "-Inf",
    "min": "min",
    "max": "max",
    "mean_abs": "mean abs",
    "std": "std",
    "norm": "L2",
}


class _Scanned:
    """The tensors of one kind, as they were when scanned. It keeps none of them alive."""

    def __init__(self, kind: str, tensors: Tensors, stats: Stats) -> None:
        self.kind, self.names, self.stats = kind, tensors.names, stats
        self._shapes = [tensor.shape for tensor in tensors.values]
        self._dtypes = [tensor.dtype for tensor in tensors.values]

    def rows(self, positions: Sequence[int]) -> list[Row]:
        """Filled column by column: to ask `stats` for each figure takes longer than a small scan."""
        figures = dict(zip(COLUMNS, self.stats.tensor[list(positions)].T, strict=True))
        finite = figures["numel"] - figures["nan"] - figures["posinf"] - figures["neginf"]
        figures["mean_abs"] = figures["l1"] / finite
        columns = {
            "name": [self.names[position] for position in positions],
            "shape": [tuple(self._shapes[position]) for position in positions],
            "dtype": [dtype_name(self._dtypes[position]) for position in positions],
            **{key: figures[key].long().tolist() for key in _COUNTS},
            **{key: figures[key].tolist() for key in (*_NORMS, *_OF_FINITE)},
        }
        blank: Row = {"kind": self.kind} | dict.fromkeys(columns)
        rows = [blank.copy() for _ in positions]
        for key, column in columns.items():
            for row, value in zip(rows, column, strict=True):
                row[key] = value
        for empty in (finite == 0).nonzero().flatten().tolist():
            rows[empty] |= dict.fromkeys(_OF_FINITE)
        return rows

    def total(self) -> Row:
        stats = self.stats
        total: Row = {"tensors": len(self.names)} | {key: getattr(stats, key) for key in (*_COUNTS, *_NORMS)}
        if finite := stats.numel - stats.nonfinite:
            total |= {key: getattr(stats, key) for key in _OF_FINITE if key != "mean_abs"}
            return total | {"mean_abs": total["l1"] / finite}
        return total | dict.fromkeys(_OF_FINITE)

    def most_telling(self) -> list[Row]:
        """The first that are bad, and the others with the largest norms."""
        bad, figures = self.stats.bad, dict(zip(COLUMNS, self.stats.tensor.T, strict=True))
        # One value alone, such as Adam's count of steps, would crowd out the rest.
        sizes = list(zip((figures["numel"] > 1).tolist(), figures["norm"].tolist(), strict=True))
        healthy = sorted(set(range(len(sizes))).difference(bad))
        return self.rows(bad[:_FEW] + heapq.nlargest(_FEW // 2, healthy, key=sizes.__getitem__))


class Summary:
    """Statistics of each tensor of a model, as `summary` returns them. Print it for a table.

    Above 200 rows it prints, of each kind of tensor, the first ten that are bad and the five with the largest
    norms. `table()` has every row.

    Attributes:
        totals: For each kind of tensor, a dict of its joint figures, as in `totals["gradient"]["norm"]`.
        unread: Each tensor that could not be read, such as one on the meta device, with the reason.
    """

    def __init__(self, kinds: list[_Scanned], unread: list[str]) -> None:
        self._kinds = kinds
        self.totals = {scanned.kind: scanned.total() for scanned in kinds}
        self.unread = unread

    @functools.cached_property  # to make thousands takes longer than the scan, and only a few are printed
    def rows(self) -> list[Row]:
        """A dict for each tensor, ready for `pandas.DataFrame` or JSON.

        The keys are kind, name, shape, dtype, numel, nan, posinf, neginf, zeros, l1, norm, min, max, mean,
        std and mean_abs. The last five are None if the tensor has no finite floating-point value.
        """
        return [row for scanned in self._kinds for row in scanned.rows(range(len(scanned.names)))]

    @property
    def bad(self) -> list[Row]:
        """Those of `rows` whose tensor holds NaN or Inf."""
        return [row for scanned in self._kinds for row in scanned.rows(scanned.stats.bad)]

    def table(self) -> str:
        """The printed table with every row, however many there are."""
        return self._text(self.rows)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Summary) and (self.rows, self.unread) == (other.rows, other.unread)

    def __repr__(self) -> str:
        if self._count() <= _PRINTED_IN_FULL:
            return self.table()
        return self._text([row for scanned in self._kinds for row in scanned.most_telling()])

    def _count(self) -> int:
        return sum(len(scanned.names) for scanned in self._kinds)

    def _text(self, shown: list[Row]) -> str:
        count, bad = self._count(), sum(len(scanned.stats.bad) for scanned in self._kinds)
        if not count:
            return "The model has no tensors."
        clean = "All that were read are finite." if self.unread else "All finite."
        verdict = f"{bad:,} of {count:,} tensors hold NaN or Inf, marked !" if bad else clean
        cells = [
            ["!" * _is_bad(row), row["kind"], row["name"], list(row["shape"]), row["dtype"], *_figures(row)]
            for row in shown
        ]
        lines = table(["", "kind", "name", "shape", "dtype", *_HEADINGS.values()], cells, 5)
        if len(shown) < count:
            lines.append(
                f"{len(shown)} of {count:,} rows: of each kind, the first that are bad and those "
                "with the largest norms. table() has them all."
            )
        totals = [[kind, t["tensors"], t["numel"], *_figures(t), t["l1"]] for kind, t in self.totals.items()]
        lines += ["", *table(["total", "tensors", "values", *_HEADINGS.values(), "L1"], totals)]
        if self.unread:
            lines += ["", f"{len(self.unread):,} not read:"]
            lines += [f"  {printable(reason)}" for reason in self.unread[:_FEW]]
        return "\n".join([*lines, "", verdict])


def summary(model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None) -> Summary:
    """Count the NaN and Inf in each tensor of a model, and take statistics of its finite values.

    Each tensor is read once, and has one of these kinds:

    - "weight", "gradient" and "buffer": the model's, and any others that the optimizer trains.
    - "attribute": a tensor that a module holds as a plain attribute, such as a carried hidden state. Tuples,
      lists and dicts are opened, up to 256 items for each attribute.
    - "state": the optimizer's, named like `0.weight.exp_avg`, or `state[key]` if it belongs to no weight.

    A DTensor shows this rank's shard. A quantised tensor, such as torchao's, shows its parts.

    Args:
        model: The module to describe.
        optimizer: An optimizer, a guard, or a list of them, whose state is included.

    Returns:
        A `Summary`. Print it, or take its `rows`.

    Raises:
        TypeError: If `model` is not a module, or `optimizer` is not an optimizer.
        ValueError: If none of the tensors can be read.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a Module, not {type(model).__name__}; gradsan.scan takes tensors")
    kinds = tensors_by_kind(model, _as_list(optimizer))
    unread: list[str] = []
    scans = {}
    for kind, tensors in kinds.items():
        try:
            scans[kind] = scan(tensors.values, detail=True)
        except (TypeError, ValueError):
            kinds[kind], refusals = readable(tensors)
            unread += [f"{kind} {refusal}" for refusal in refusals]
            scans[kind] = scan(kinds[kind].values, detail=True)

    read = zip(kinds.items(), read_together([*scans.values()]), strict=True)
    scanned = [_Scanned(kind, tensors, stats) for (kind, tensors), stats in read if tensors.names]
    if unread and not scanned:
        raise ValueError(f"no tensor can be read: {unread[0]}")
    return Summary(scanned, unread)


def _as_list(optimizer: Any) -> list[Any]:
    given = [] if optimizer is None else optimizer if isinstance(optimizer, Sequence) else [optimizer]
    if not all(hasattr(one, "param_groups") for one in given):
        raise TypeError(f"expected an optimizer or a list of them, not {type(optimizer).__name__}")
    return list(given)


def _is_bad(row: Row) -> bool:
    return bool(row["nan"] or row["posinf"] or row["neginf"])


def _figures(row: Row) -> list[object]:
    return [row[key] if row["numel"] else None for key in _HEADINGS]
