"""The picture of an incident: the norm over time, and the norm by layer."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gradsan.text import printable

if TYPE_CHECKING:
    from gradsan.diagnose.incident import Incident

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure  # not pyplot, which holds global state and may want a screen
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("plotting needs matplotlib: install it, or gradsan's `plot` extra") from error

GOOD, BAD = "tab:blue", "tab:red"
_MOST_LABELS = 24
_LONGEST_LABEL = 44


def draw(incident: Incident) -> Figure:
    figure = Figure(figsize=(11, 4.6), dpi=110, layout="constrained")
    over_time, by_layer = figure.subplots(1, 2, width_ratios=[3, 2])
    _draw_history(over_time, incident)
    _draw_layers(by_layer, incident)
    figure.suptitle(_shortened(incident.headline), parse_math=False, fontweight="bold")
    return figure


def _draw_history(axes: Axes, incident: Incident) -> None:
    history = incident.history
    steps = [past.step for past in history]
    lines = [
        ("accepted", [None if past.skipped else past.norm for past in history], ".-", GOOD),
        ("clip above", [past.max_norm for past in history], "--", "tab:green"),
        ("skip above", [past.skip_norm for past in history], "--", "tab:orange"),
    ]
    axes.set(title="Gradient norm over time", xlabel="step", yscale="log")
    # An explosion is drawn at the top edge: to scale, it would flatten all else.
    low, high = _span(norm for _, norms, _, _ in lines for norm in norms)
    skipped = [past for past in history if past.skipped]
    high = max([high, *(2 * past.norm for past in skipped if past.norm < 100 * high)])
    axes.set_ylim(low, high)
    for label, norms, style, color in lines:
        if any(map(_is_drawable, norms)):
            drawn = [norm if norm and _is_drawable(norm) else math.nan for norm in norms]
            axes.plot(steps, drawn, style, color=color, label=label, linewidth=1.2, markersize=3)
    if skipped:
        axes.vlines([past.step for past in skipped], low, high, BAD, alpha=0.3, label="skipped")
    for past in skipped:
        if past.norm > low:
            marker = "^" if past.norm > high else "x"
            axes.plot(past.step, min(past.norm, high), marker, color=BAD, clip_on=False)
    if skipped and (last := skipped[-1]).norm > high:
        axes.annotate(
            f"{last.norm:.2g}",
            (last.step, high),
            (-6, -12),
            textcoords="offset points",
            ha="right",
            color=BAD,
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=4, frameon=False)


def _draw_layers(axes: Axes, incident: Incident) -> None:
    tensors = incident.gradients
    named = set(incident.bad)
    blamed = [bool(tensor.nonfinite) or tensor.name in named for tensor in tensors]
    low, high = _span(tensor.norm for tensor in tensors)
    spoiled = [place for place, tensor in enumerate(tensors) if tensor.nonfinite]
    note = "; red holds NaN or Inf" if spoiled else "; red are the largest" if any(blamed) else ""
    axes.set(title="Gradient norm by layer", xlabel=f"norm of the finite values{note}", xscale="log")
    axes.set(xlim=(low, high), ylim=(max(len(tensors), 1) - 0.5, -0.5))
    width = min(12, max(0.5, 190 / max(len(tensors), 1)))  # points

    norms = [min(max(low, tensor.norm), high) for tensor in tensors]
    axes.hlines(range(len(tensors)), low, norms, [BAD if bad else GOOD for bad in blamed], linewidth=width)
    # A band as well, since a tensor that is all NaN has no norm to draw.
    axes.hlines(spoiled, low, high, BAD, alpha=0.3, linewidth=max(width, 2))

    # Where not all labels fit, the blamed come first, and of those the largest.
    places: list[int] = []
    culprits = sorted((p for p, bad in enumerate(blamed) if bad), key=norms.__getitem__, reverse=True)
    for place in [*culprits, *range(len(tensors))]:
        if all(abs(place - taken) >= len(tensors) / _MOST_LABELS for taken in places):
            places.append(place)
    places.sort()
    axes.set_yticks(places, [_shortened(tensors[p].name) for p in places], fontsize=8, parse_math=False)
    for place, label in zip(places, axes.get_yticklabels(), strict=True):
        label.set_color(BAD if blamed[place] else "black")


def _is_drawable(norm: float | None) -> bool:
    """Whether a logarithmic axis can hold it, ticks and margins included."""
    return norm is not None and 1e-100 < norm < 1e100


def _span(norms: Iterable[float | None]) -> tuple[float, float]:
    drawable = [norm for norm in norms if norm and _is_drawable(norm)] or [1.0]
    return min(drawable) / 4, max(drawable) * 4


def _shortened(name: str) -> str:
    text = printable(name)
    return text if len(text) <= _LONGEST_LABEL else "..." + text[3 - _LONGEST_LABEL :]
