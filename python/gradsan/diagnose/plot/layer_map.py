"""The map of layers over time: each tensor's norm, against its own usual one."""

import itertools
import math

import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import ListedColormap, LogNorm
from torch import Tensor

from gradsan.diagnose.history import TensorNorms, Yardstick
from gradsan.diagnose.plot.style import label_tensors

ZERO = "0.8"  # a grey
_MOST_ROWS = 100  # so that each is two pixels high
_MOST_LABELS = 14
_THIN = 1 / 250  # of the axis: what a single step needs to be seen


class LayerMap:
    def __init__(self, norms: TensorNorms, yardstick: Yardstick) -> None:
        self._samples = norms.samples
        self._names, ratios, _ = norms.ratios(yardstick)
        grown = norms.grown(yardstick)
        first = min((growth.since for growth in grown), default=None)
        place_of = {name: place for place, name in enumerate(self._names)}
        self._first_grown = [place_of[growth.name] for growth in grown if growth.since == first]
        reach = 100 if ratios.nan_to_num(0.0).max() > 30 else yardstick.least**2
        self.ticks = [reach ** (power / 2) for power in range(-2, 3)]

        # Where a row stands for several tensors it shows the highest, so that one alone is still seen.
        self._per_row = math.ceil(len(self._names) / _MOST_ROWS)
        self._ratios = self._rows(ratios.clamp(1 / reach, reach).nan_to_num(0.0))
        self._is_bad = self._rows(norms.table()[1].isnan().double())
        self.has_nonfinite = bool(self._is_bad.any())
        self.has_zeros = bool((self._ratios + self._is_bad == 0).any())

        self.title = f"{yardstick.kind.title()} norms, each over its usual one"
        if norms.shard_of_rank is not None:
            self.title += f"; the part on rank {norms.shard_of_rank}"
        if norms.left_out:
            self.title += f"; {norms.left_out:,} quieter tensors left out"

    def _rows(self, values: Tensor) -> Tensor:
        return torch.stack([part.amax(0) for part in values.split(self._per_row)])

    def _columns(self, start: int, last: int) -> tuple[list[float], list[int]]:
        """The edges of the map's columns, and the sample that each column shows.

        A sample holds until the next, so that nothing seems to begin before it was measured. That of a
        skipped step gives way at once to the one before it.
        """
        steps = [sample.step for sample in self._samples]
        steps.append(max(last, *steps) + 1)
        thin = max(1, (last - start) * _THIN)
        columns, usual = list[tuple[float, int]](), None
        for index, (step, following) in enumerate(itertools.pairwise(steps)):
            columns.append((step, index))
            if not self._samples[index].skipped:
                usual = index
            elif usual is not None and step + thin < following:
                columns.append((step + thin, usual))
        edges = [*(step for step, _ in columns), steps[-1] + thin - 1]
        return [edge - 0.5 for edge in edges], [index for _, index in columns]

    def draw(self, axes: Axes, start: int, last: int, has_labels: bool) -> QuadMesh:
        across, shown = self._columns(start, last)
        down = [place - 0.5 for place in (*range(0, len(self._names), self._per_row), len(self._names))]

        def cells(values: Tensor) -> list[list[float]]:
            return values.where(values > 0, math.nan)[:, shown].tolist()

        colours, scale = colormaps["RdBu_r"].with_extremes(bad=ZERO), LogNorm(self.ticks[0], self.ticks[-1])
        mesh = axes.pcolormesh(across, down, cells(self._ratios), cmap=colours, norm=scale, rasterized=True)
        if self.has_nonfinite:
            axes.pcolormesh(across, down, cells(self._is_bad), cmap=ListedColormap(["k"]), rasterized=True)
        axes.set_ylim(down[-1], down[0])
        if has_labels:
            label_tensors(axes, self._names, self._first_grown, _MOST_LABELS)
        else:
            axes.set_yticks([])
        return mesh
