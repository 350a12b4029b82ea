"""Scans the output of every operation without waiting for a GPU after each.

The scans are read together, with one synchronization at the end of the replay. If the step failed, it runs
again and synchronizes only at the operations whose outputs were non-finite.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from gradsan.diagnose.origin.sites import Site
from gradsan.diagnose.origin.sources import Figures, Source
from gradsan.ops import scan
from gradsan.stats import Stats, read_together


class _Unread(NamedTuple):
    site: Site
    layouts: list[tuple[torch.dtype, tuple[int, ...], torch.device]]
    stats: Stats


class Scans:
    """Assumes that each output on a GPU is finite, and learns at the end, in one wait, where it was not.

    `wait_at` has the `Site.order` of the operations whose scans are read at once all the same.
    """

    def __init__(self, wait_at: Container[int] = ()) -> None:
        self._wait_at = wait_at
        self._unread: list[_Unread] = []
        self.missed: dict[int, Source] = {}  # the non-finite outputs that were taken for finite, by order
        self.nonfinite_at: set[int] = set()  # the order of every operation with a non-finite output

    def if_nonfinite(self, outputs: list[Tensor], site: Site) -> Stats | None:
        stats = scan(outputs)
        if stats.backend not in ("cpu", "portable") and site.order not in self._wait_at:
            self._unread.append(_Unread(site, [(t.dtype, tuple(t.shape), t.device) for t in outputs], stats))
        elif not stats.finite:
            self.nonfinite_at.add(site.order)
            return stats
        return None

    def finish(self, tensors: list[Tensor]) -> Stats:
        """Scan some last tensors, and read that with all that is unread."""
        unread, self._unread = self._unread, []
        scans: list[Stats] = read_together([*(entry.stats for entry in unread), scan(tensors)])
        last = scans.pop()
        for (site, layouts, _), stats in zip(unread, scans, strict=True):
            if not stats.finite:
                dtype, shape, device = layouts[first := stats.bad[0]]
                output = Figures(dtype, shape, device, stats[first])
                self.missed[site.order] = Source(site, site.phase, output)
        self.nonfinite_at.update(self.missed)
        return last
