"""What the panels of a picture have in common."""

from collections.abc import Iterable, Sequence

from matplotlib.axes import Axes

from gradsan.text import printable

GOOD, BAD = "tab:blue", "tab:red"


def is_drawable(value: float | None) -> bool:
    """Whether a logarithmic axis can hold it, ticks and margins included."""
    return value is not None and 1e-100 < value < 1e100


def span(values: Iterable[float | None], margin: float = 4) -> tuple[float, float]:
    drawable = [value for value in values if value and is_drawable(value)] or [1.0]
    return min(drawable) / margin, max(drawable) * margin


def shortened(name: str, longest: int = 44) -> str:
    text = printable(name)
    return text if len(text) <= longest else "..." + text[3 - longest :]


def label_tensors(axes: Axes, names: Sequence[str], culprits: Sequence[int], most: int) -> None:
    """Where not all labels fit, the culprits come first, in their order. Theirs are red."""
    places: list[int] = []
    for place in [*culprits, *range(len(names))]:
        if all(abs(place - taken) >= len(names) / most for taken in places):
            places.append(place)
    places.sort()
    axes.set_yticks(places, [shortened(names[place]) for place in places], fontsize=8, parse_math=False)
    for place, label in zip(places, axes.get_yticklabels(), strict=True):
        label.set_color(BAD if place in culprits else "black")
