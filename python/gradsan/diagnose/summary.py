"""A model's weights, gradients, buffers and optimizer state at a glance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gradsan.diagnose.nesting import state_tensors
from gradsan.names import tensor_names
from gradsan.ops import scan
from gradsan.stats import Stats
from gradsan.text import table

Row = dict[str, Any]

_PRINTED_IN_FULL = 200  # rows; a longer summary prints a few of each kind
_FEW = 10
_COLUMNS = {
    "nan": "NaN",
    "posinf": "+Inf",
    "neginf": "-Inf",
    "min": "min",
    "max": "max",
    "mean_abs": "mean abs",
    "std": "std",
    "norm": "L2",
}


@dataclass(frozen=True, repr=False)
class Summary:
    """`rows` has a plain dict for each tensor, and `totals` one for each kind of tensor."""

    rows: list[Row]
    totals: dict[str, Row]

    @property
    def bad(self) -> list[Row]:
        """The rows that hold a non-finite value."""
        return [row for row in self.rows if _is_bad(row)]

    def table(self) -> str:
        """Every row, however many there are."""
        return self._text(self.rows)

    def __repr__(self) -> str:
        if len(self.rows) <= _PRINTED_IN_FULL:
            return self.table()
        return self._text([row for kind in self.totals for row in _most_telling(self.rows, kind)])

    def _text(self, shown: list[Row]) -> str:
        if not self.rows:
            return "The model has no tensors."
        bad = len(self.bad)
        verdict = f"{bad:,} of {len(self.rows):,} tensors hold NaN or Inf, marked !" if bad else "All finite."
        cells = [
            ["!" * _is_bad(row), row["kind"], row["name"], list(row["shape"]), row["dtype"], *_figures(row)]
            for row in shown
        ]
        lines = table(["", "kind", "name", "shape", "dtype", *_COLUMNS.values()], cells, 5)
        if len(shown) < len(self.rows):
            lines.append(
                f"{len(shown)} of {len(self.rows):,} rows: of each kind, the first that are bad and those "
                "with the largest norms. table() has them all."
            )
        totals = [[kind, t["tensors"], t["numel"], *_figures(t), t["l1"]] for kind, t in self.totals.items()]
        lines += ["", *table(["total", "tensors", "values", *_COLUMNS.values(), "L1"], totals)]
        return "\n".join([*lines, "", verdict])


def summary(model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None) -> Summary:
    """Counts and statistics of each weight, gradient, buffer and piece of state, from one read of each.

    Print the result, or take its `rows`. The statistics are those of the finite values.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a Module, not {type(model).__name__}; gradsan.scan takes tensors")
    kinds = _tensors_by_kind(model, _as_list(optimizer))
    # All scans start before any is read, so that a GPU is not waited for in between.
    scans = {kind: scan(named, detail=True) for kind, named in kinds.items() if named}
    rows = [
        {
            "kind": kind,
            "name": name,
            "shape": tuple(tensor.shape),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            **_record(stats[position]),
        }
        for kind, stats in scans.items()
        for position, (name, tensor) in enumerate(kinds[kind])
    ]
    return Summary(rows, {kind: {"tensors": len(kinds[kind]), **_record(s)} for kind, s in scans.items()})


def _as_list(optimizer: Any) -> list[Any]:
    given = [] if optimizer is None else optimizer if isinstance(optimizer, Sequence) else [optimizer]
    if not all(hasattr(one, "param_groups") for one in given):
        raise TypeError(f"expected an optimizer or a list of them, not {type(optimizer).__name__}")
    return list(given)


def _tensors_by_kind(model: nn.Module, optimizers: list[Any]) -> dict[str, list[tuple[str, Tensor]]]:
    in_model, parameters = tensor_names(model), set(model.parameters())
    names = {tensor: name for name, tensor in in_model.items()}
    weights = {tensor: name for tensor, name in names.items() if tensor in parameters}
    state = []
    for optimizer in optimizers:
        for number, group in enumerate(optimizer.param_groups):
            for index, weight in enumerate(group["params"]):
                weights.setdefault(weight, names.get(weight, f"param_groups[{number}][{index}]"))
        state += state_tensors(optimizer, weights)
    return {
        "weight": [(name, weight) for weight, name in weights.items()],
        "gradient": [(name, weight.grad) for weight, name in weights.items() if weight.grad is not None],
        "buffer": [(name, tensor) for name, tensor in in_model.items() if tensor not in weights],
        "state": state,
    }


def _record(stats: Stats) -> Row:
    record = {key: getattr(stats, key) for key in ("numel", "nan", "posinf", "neginf", "zeros", "l1", "norm")}
    finite = stats.numel - stats.nonfinite
    record |= {key: getattr(stats, key) if finite else None for key in ("min", "max", "mean", "std")}
    return record | {"mean_abs": record["l1"] / finite if finite else None}


def _is_bad(row: Row) -> bool:
    return bool(row["nan"] or row["posinf"] or row["neginf"])


def _figures(row: Row) -> list[object]:
    return [row[key] if row["numel"] else None for key in _COLUMNS]


def _most_telling(rows: list[Row], kind: str) -> list[Row]:
    bad = [row for row in rows if row["kind"] == kind and _is_bad(row)]
    # One value alone, such as Adam's count of steps, would crowd out the rest.
    healthy = [row for row in rows if row["kind"] == kind and not _is_bad(row)]
    healthy.sort(key=lambda row: (row["numel"] > 1, row["norm"]), reverse=True)
    return bad[:_FEW] + healthy[: _FEW // 2]
