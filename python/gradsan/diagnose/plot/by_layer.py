"""Each gradient's norm at the step of an incident."""

from __future__ import annotations

from typing import TYPE_CHECKING

from matplotlib.axes import Axes

from gradsan.diagnose.plot.style import BAD, GOOD, label_tensors, span

if TYPE_CHECKING:
    from gradsan.diagnose.incident import Incident

_MOST_LABELS = 24


def draw_layers(axes: Axes, incident: Incident) -> None:
    tensors = incident.gradients
    named = set(incident.bad)
    blamed = [bool(tensor.nonfinite) or tensor.name in named for tensor in tensors]
    low, high = span(tensor.norm for tensor in tensors)
    spoiled = [place for place, tensor in enumerate(tensors) if tensor.nonfinite]
    note = "\nred holds NaN or Inf" if spoiled else "\nred are the largest" if any(blamed) else ""
    axes.set_title(f"Gradients at step {incident.step}", loc="left", fontsize=10)
    axes.set(xlabel=f"norm of the finite values{note}", xscale="log")
    axes.set(xlim=(low, high), ylim=(max(len(tensors), 1) - 0.5, -0.5))
    axes.minorticks_off()
    width = min(12, max(0.5, 300 / max(len(tensors), 1)))  # points

    norms = [min(max(low, tensor.norm), high) for tensor in tensors]
    axes.hlines(range(len(tensors)), low, norms, [BAD if bad else GOOD for bad in blamed], linewidth=width)
    # A band as well, since a tensor that is all NaN has no norm to draw.
    axes.hlines(spoiled, low, high, BAD, alpha=0.3, linewidth=max(width, 2))
    culprits = sorted((p for p, bad in enumerate(blamed) if bad), key=norms.__getitem__, reverse=True)
    label_tensors(axes, [tensor.name for tensor in tensors], culprits, _MOST_LABELS)
