"""The loss terms that `watch` was given since the last step."""

import functools
import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsan.arrays import local_part
from gradsan.distributed.collectives import fingerprint

_MOST_VALUES = 1024  # of one term, in a loop that watches and never steps


class Term(NamedTuple):
    """The values that were given under one name. Each number is a tensor while it lies on a GPU."""

    sum: Any  # of all values; in float64 that is non-finite just if one of them is
    mean: Any  # of the finite values; non-finite just if there is none


class LossTerms:
    def __init__(self, values: dict[str, list[Tensor | float]] | None = None) -> None:
        self.values = values or {}

    def extended(self, later: "LossTerms") -> "LossTerms":
        for name, values in later.values.items():
            self.values.setdefault(name, []).extend(values)
        return self

    def add(self, terms: Mapping[str, Any]) -> None:
        """All of them, or none if one is refused."""
        numbers = [(name, _as_number(name, value)) for name, value in terms.items() if value is not None]
        for name, number in numbers:
            values = self.values.setdefault(name, [])
            values.append(number)
            if len(values) > _MOST_VALUES:
                total, mean = _combine(values)
                values[:] = [mean, mean + 0 * total]  # as finite, and as non-finite, as all were

    def take(self) -> dict[str, Term]:
        values, self.values = self.values, {}
        return {name: _combine(given) for name, given in values.items()}


def _as_number(name: str, value: Any) -> Tensor | float:
    """A value with several elements counts as their sum."""
    if type(value) is Tensor and value.is_cpu and value.ndim == 0 and not value.is_complex():
        return float(value.item())  # the usual case, which needs no torch operation
    if isinstance(value, Real):
        return float(value)
    try:
        tensor = value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"loss term {name!r} must be a tensor or a number, not {type(value).__name__}"
        ) from None
    tensor = local_part(tensor)
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    total: Tensor = tensor.sum(dtype=torch.float32 if tensor.is_mps else torch.float64)
    return total.item() if total.is_cpu else total


def _combine(values: list[Any]) -> Term:
    if len(values) == 1:
        return Term(values[0], values[0])
    like = next((value for value in values if isinstance(value, Tensor)), None)
    if like is None:
        finite = list(filter(math.isfinite, values))
        return Term(sum(values), sum(finite) / len(finite) if finite else math.nan)
    stacked = torch.stack([v.to(like) if isinstance(v, Tensor) else torch.full_like(like, v) for v in values])
    return Term(stacked.sum(), stacked.nan_to_num(math.nan, math.nan, math.nan).nanmean())


def merged(first: Term, second: Term) -> Term:
    """Of two ranks, on the host."""
    return Term(first.sum + second.sum, first.mean if math.isfinite(first.mean) else second.mean)


@functools.lru_cache(1024)
def name_hash(name: str) -> int:
    """Stands for a term's name where ranks vote on a device."""
    return fingerprint(name, 8)


def nonfinite(terms: Mapping[str, Term]) -> list[str]:
    """The names of those that had a non-finite value."""
    return [name for name, term in terms.items() if not math.isfinite(term.sum)]
