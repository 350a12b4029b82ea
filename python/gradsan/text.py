"""Names and figures as text for a terminal."""

import functools
from collections.abc import Sequence


def printable(text: object) -> str:
    """Spell out newlines, terminal escapes and the like, so that a name cannot pose as other output."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def counted(number: int, noun: str) -> str:
    """Such as "1 file" or "2,048 files"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def first_few(phrases: Sequence[str], most: int) -> str:
    """Such as "a, b and 3 more"."""
    listed, more = ", ".join(phrases[:most]), len(phrases) - most
    return f"{listed} and {more:,} more" if more > 0 else listed


@functools.cache  # a summary asks for each of thousands of tensors
def dtype_name(dtype: object) -> str:
    """Such as "float32"."""
    return str(dtype).removeprefix("torch.")


def cell(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.3g}"
    return f"{value:,}" if type(value) is int else printable(value)


def table(header: Sequence[str], rows: Sequence[Sequence[object]], text_columns: int = 1) -> list[str]:
    """Aligned lines: the first `text_columns` columns to the left, the figures to the right."""
    cells = [list(header), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = ["<" if index < text_columns else ">" for index in range(len(widths))]
    return [
        "  ".join(
            f"{text:{side}{width}}" for text, side, width in zip(row, sides, widths, strict=True)
        ).rstrip()
        for row in cells
    ]
