"""Loss terms that the next step is to check."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gradsan.arrays import local_part

Term = Tensor | float


class Terms:
    """Keeps one sum for each name. In float64 that is non-finite just if one of its values was."""

    def __init__(self) -> None:
        self._sums: dict[str, Term] = {}

    def add(self, terms: Mapping[str, Any]) -> None:
        sums = {name: _sum(name, value) for name, value in terms.items() if value is not None}
        for name, value in sums.items():
            earlier = self._sums.get(name)
            if isinstance(earlier, Tensor) and isinstance(value, Tensor) and not value.is_cpu:
                earlier = earlier.to(value.device)
            self._sums[name] = value if earlier is None else earlier + value

    def names(self) -> list[str]:
        return list(self._sums)

    def take(self) -> dict[str, Term]:
        sums, self._sums = self._sums, {}
        return sums


def _sum(name: str, value: Any) -> Term:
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
    return tensor.sum(dtype=torch.float32 if tensor.is_mps else torch.float64)
