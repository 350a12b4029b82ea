"""Sources of non-finite values."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gradsan.diagnose.origin.result import Phase
from gradsan.diagnose.origin.sites import Site
from gradsan.ops import scan
from gradsan.stats import Stats

_LAYER = re.compile(r"aten\.(addmm|b?mm|convolution|.*_norm.*|.*_rnn.*)")


class Figures(NamedTuple):
    """A tensor as it was, without its elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device
    stats: Stats

    @classmethod
    def of(cls, tensor: Tensor) -> Figures:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.device, scan(tensor, detail=True))


@dataclass(eq=False)
class Source:
    """An operation that made non-finite values, or a tensor that brought them along."""

    site: Site
    phase: Phase
    output: Figures
    inputs: list[Figures] = field(default_factory=list)
    constant: bool = False  # an Inf that someone wrote on purpose
    may_be_mask: bool = False  # -Inf from outside; with a bias added, only its use tells it from bad data
    mask: Source | None = None  # the constant that this operation turned into NaN
    name: str | None = None  # of the weight, buffer or attribute
    carried: bool = False  # it is a module's plain attribute
    unseen: bool = False  # no operation wrote it: it was left in new memory, or came from outside torch
    suspect: Source | None = None  # for an unseen one, an earlier value that it may have been made from

    @property
    def rank(self) -> tuple[bool, int]:
        """Of all the sources that reach a value, the lowest is its origin."""
        return self.constant, self.site.order

    def yields_to(self, site: Site) -> bool:
        """Whether the operation at `site` is to blame if it turns this source's Inf into NaN."""
        return self.constant or (self.may_be_mask and site.is_softmax)

    def note_use(self, site: Site) -> None:
        """A tensor from outside that goes through a layer is data, however like a mask it looks."""
        if self.may_be_mask and not site.node and _LAYER.fullmatch(site.op):
            self.may_be_mask = self.constant = False
