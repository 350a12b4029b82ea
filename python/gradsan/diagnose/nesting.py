"""Names for what lies inside nested containers, such as optimizer state and checkpoints."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gradsan.names import join

_PLAIN = (int, float, complex, str, bytes, type(None))


def leaves(root: object, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each object other than a container, number or string, in order, under a dotted name."""
    pending, entered = [(name, root)], set()
    while pending:
        name, value = pending.pop()
        if not isinstance(value, Mapping | list | tuple | set | frozenset):
            if not isinstance(value, _PLAIN):
                yield name, value
        elif id(value) not in entered:  # a container may hold itself
            entered.add(id(value))
            items: Iterable[Any] = value.items() if isinstance(value, Mapping) else enumerate(value)
            inside = [(join(name, str(key)), item) for key, item in items if not isinstance(item, _PLAIN)]
            pending += reversed(inside)
