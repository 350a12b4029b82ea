"""The pictures of a history and of an incident."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradsan.diagnose.history import PastStep, TensorNorms
    from gradsan.diagnose.incident import Incident

try:
    from matplotlib.figure import Figure  # not pyplot, which holds global state and may want a screen
except ImportError as error:
    raise ImportError("plotting needs matplotlib: install it, or gradsan's `plot` extra") from error

from gradsan.diagnose.plot.by_layer import draw_layers
from gradsan.diagnose.plot.over_time import Timeline
from gradsan.diagnose.plot.style import shortened

_TIMELINE_WIDTH, _LAYERS_WIDTH = 11, 4.5  # inches


def draw_history(steps: Sequence[PastStep], gradients: TensorNorms, weights: TensorNorms) -> Figure:
    timeline = Timeline(steps, gradients, weights)
    figure = Figure(figsize=(_TIMELINE_WIDTH, timeline.height), dpi=100, layout="constrained")
    timeline.draw(figure)
    return figure


def draw_incident(incident: Incident) -> Figure:
    steps = incident.earlier_history + incident.history
    timeline = Timeline(steps, incident.gradient_norms, incident.weight_norms)
    figure = Figure(figsize=(_TIMELINE_WIDTH + _LAYERS_WIDTH, timeline.height), dpi=100, layout="constrained")
    grid = figure.add_gridspec(1, 2, width_ratios=[_TIMELINE_WIDTH, _LAYERS_WIDTH])
    timeline.draw(figure.add_subfigure(grid[0]))
    draw_layers(figure.add_subfigure(grid[1]).subplots(), incident)
    figure.suptitle(shortened(incident.headline, 100), parse_math=False, fontweight="bold")
    return figure
