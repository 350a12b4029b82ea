"""A run on one step axis: its loss, norm, learning rate, loss scale and layers."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, StrMethodFormatter

from gradsan.diagnose.history import GRADIENT, WEIGHT, PastStep, TensorNorms
from gradsan.diagnose.plot.layer_map import ZERO, LayerMap
from gradsan.diagnose.plot.style import BAD, is_drawable, shortened, span

_CLOSE_UP = 256  # steps, drawn again beside a run that is over three times as long
# A value of so many times the median is drawn on the top edge. To scale, it would flatten all others.
_FAR = 1e4
_EVENTS = {
    "skipped": BAD,
    "overflow": "goldenrod",
    "pass dropped": "tab:pink",
    "repaired": "tab:olive",
    "rolled back": "tab:purple",
    "resumed": "tab:cyan",
    "stopped": "black",
}
_TERM_COLOURS = ["tab:blue", "tab:orange", "tab:green", "tab:brown", "tab:gray", "tab:cyan"]


class Curve(NamedTuple):
    label: str
    values: Sequence[float | None]
    colour: str = "tab:blue"
    is_limit: bool = False


class Panel(NamedTuple):
    title: str
    curves: list[Curve]
    height: float  # inches
    may_explode: bool = False


class Timeline:
    def __init__(self, steps: Sequence[PastStep], gradients: TensorNorms, weights: TensorNorms) -> None:
        self._steps, self._panels = steps, _panels(steps)
        kinds = (gradients, GRADIENT), (weights, WEIGHT)
        self._maps = [LayerMap(norms, yardstick) for norms, yardstick in kinds if norms.table()[0]]
        self._heights = [panel.height for panel in self._panels] + [2.2] * len(self._maps)
        self.height = sum(self._heights) + 0.25 * len(self._heights) + 1.2

    def draw(self, figure: FigureBase) -> None:
        numbers = [past.step for past in self._steps] or [0]
        first, last = min(numbers), max(numbers)
        starts = [first, last - _CLOSE_UP + 1] if last - first > 3 * _CLOSE_UP else [first]
        grid = figure.subplots(
            len(self._heights),
            len(starts),
            sharex="col",
            squeeze=False,
            height_ratios=self._heights,
            width_ratios=[2, 1][: len(starts)],
        )
        for column, start in zip(grid.T, starts, strict=True):
            self._draw_column(
                figure, column, start, last, is_first=start == first, is_last=start == starts[-1]
            )
        events = {_event_of(past) for past in self._steps}
        keys: list[Line2D | Patch] = [
            Line2D([], [], color=c, label=e) for e, c in _EVENTS.items() if e in events
        ]
        if any(layers.has_nonfinite for layers in self._maps):
            keys.append(Patch(color="black", label="holds NaN or Inf"))
        if any(layers.has_zeros for layers in self._maps):
            keys.append(Patch(color=ZERO, label="all zero, or missing"))
        if keys:
            figure.legend(
                handles=keys, loc="outside lower center", ncols=len(keys), frameon=False, fontsize=9
            )

    def _draw_column(
        self, figure: FigureBase, column: Sequence[Axes], start: int, last: int, is_first: bool, is_last: bool
    ) -> None:
        for axes, panel in zip(column, self._panels, strict=False):
            _draw_curves(axes, self._steps, panel, start)
            _draw_events(axes, self._steps)
            if is_first and len(panel.curves) > 1 and axes.get_legend_handles_labels()[0]:
                legend = axes.legend(loc="best", fontsize=8, ncols=3, framealpha=0.7)
                for text in legend.get_texts():
                    text.set_parse_math(False)
        for axes, layers in zip(column[len(self._panels) :], self._maps, strict=True):
            mesh = layers.draw(axes, start, last, has_labels=is_first)
            if is_last:
                bar = figure.colorbar(mesh, axes.inset_axes((1.02, 0, 0.015 * (1 if is_first else 3), 1)))
                bar.set_ticks(layers.ticks, labels=[f"{tick:.3g}x" for tick in layers.ticks], fontsize=8)
                bar.ax.minorticks_off()
        if is_first:
            titles = [panel.title for panel in self._panels] + [layers.title for layers in self._maps]
            for axes, title in zip(column, titles, strict=True):
                axes.set_title(title, loc="left", fontsize=10, parse_math=False)
        margin = 0.5 + (last - start) / 100
        axes = column[-1]
        axes.set(xlim=(start - margin, last + margin), xlabel="step" if is_first else "the latest steps")
        axes.xaxis.set_major_locator(MaxNLocator(8 if is_first else 3, integer=True, min_n_ticks=1))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _panels(steps: Sequence[PastStep]) -> list[Panel]:
    names = list({name: None for past in steps for name in past.terms})[: len(_TERM_COLOURS)]
    terms = [
        Curve(shortened(name, 24), [past.terms.get(name) for past in steps], colour)
        for name, colour in zip(names, _TERM_COLOURS, strict=False)
    ]
    norms = [
        Curve("norm", [past.norm if _has_norm(past) else None for past in steps]),
        Curve("clip above", [past.max_norm for past in steps], "tab:green", is_limit=True),
        Curve("skip above", [past.skip_norm for past in steps], "tab:orange", is_limit=True),
    ]
    panels = [
        Panel(terms[0].label if len(terms) == 1 else "Watched terms", terms, 1.4, may_explode=True),
        Panel("Gradient norm", norms, 1.4, may_explode=True),
        Panel("Learning rate", [Curve("lr", [past.lr for past in steps])], 0.8),
        Panel("Loss scale", [Curve("loss scale", [past.loss_scale for past in steps])], 0.8),
    ]
    return [
        panel
        for panel in panels
        if panel.curves is norms or any(value is not None for curve in panel.curves for value in curve.values)
    ]


def _has_norm(past: PastStep) -> bool:
    """The norm is that of the finite values, and an overflow or a NaN loss leaves few of those, or none."""
    return not past.skipped or (past.norm > 0 and past.reason != "overflow")


def _draw_curves(axes: Axes, steps: Sequence[PastStep], panel: Panel, start: int) -> None:
    curves = panel.curves
    shown = [
        [
            (past.step, value if abs(value) < 1e100 else math.nan)
            for past, value in zip(steps, curve.values, strict=True)
            if value is not None and past.step >= start
        ]
        for curve in curves
    ]
    measured = [
        point for curve, points in zip(curves, shown, strict=True) if not curve.is_limit for point in points
    ]
    limits = [y for curve, points in zip(curves, shown, strict=True) if curve.is_limit for _, y in points]
    top = _set_scale(axes, [y for _, y in measured if not math.isnan(y)], limits, panel.may_explode)
    for curve, points in zip(curves, shown, strict=True):
        if any(not math.isnan(y) for _, y in points):
            style = "--" if curve.is_limit else ".-" if len(points) < 50 else "-"
            axes.plot(*zip(*points, strict=True), style, color=curve.colour, label=curve.label, linewidth=1)
    if beyond := [(x, y) for x, y in measured if y > top]:
        axes.plot([x for x, _ in beyond], [top] * len(beyond), "^", color=BAD, markersize=4, clip_on=False)
        x, y = max(beyond, key=lambda point: point[1])
        axes.annotate(
            f"{y:.2g}", (x, top), (0, 4), textcoords="offset points", ha="center", color=BAD, size=8
        )
    axes.tick_params(labelsize=8, which="both")


def _set_scale(axes: Axes, values: list[float], limits: list[float], may_explode: bool) -> float:
    """Returns the top of the axis. Limits count only where they are near the values."""
    sizes = [abs(value) for value in values if is_drawable(abs(value))]
    if not sizes:
        return math.inf
    # From the first half, which a run that has died has not filled with its explosion.
    usual = statistics.median(sizes[: len(sizes) // 2 + 1])
    highest = _FAR * max(usual, sizes[0]) if may_explode else math.inf
    near = [value for value in values if value <= highest]
    if min(values) < 0:
        if max(sizes) > 100 * usual:
            axes.set_yscale("symlog", linthresh=10 * usual)
        margin = max(max(near) - min(near), usual) / 10
        return axes.set_ylim(min(near) - margin, max(near) + margin)[1]
    near += [limit for limit in limits if limit < 100 * max(near)]
    low, high = span(near, 1.5)
    axes.set(yscale="log", ylim=(low, high))
    axes.minorticks_off()
    if high < 100 * low:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    return high


def _event_of(past: PastStep) -> str:
    if past.action == "skipped" and past.reason == "overflow":
        return "overflow"
    return "pass dropped" if past.dropped and past.action not in _EVENTS else past.action


def _draw_events(axes: Axes, steps: Sequence[PastStep]) -> None:
    for event, colour in _EVENTS.items():
        if places := [past.step for past in steps if _event_of(past) == event]:
            alpha = 0.8 if len(places) < 4 else 0.35
            across = axes.get_xaxis_transform()
            axes.vlines(places, 0, 1, colour, alpha=alpha, linewidth=1, transform=across, zorder=1, gid=event)
