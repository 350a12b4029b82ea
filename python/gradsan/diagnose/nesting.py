"""What lies inside nested containers, such as optimizer state, checkpoints and batches."""

import copy
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

_PLAIN = (int, float, complex, str, bytes, type(None))
_CONTAINERS = (dict, list, tuple, set, frozenset, Mapping)


def leaves(roots: Iterable[tuple[str, object]]) -> Iterator[tuple[str, Any]]:
    """Each object in some named ones, other than a container, number or string, under a dotted name."""
    unfinished: list[tuple[str, Iterator[tuple[Any, Any]]]] = [("", iter(roots))]
    entered = {}  # a container may hold itself; held here, so that no other gets its id
    while unfinished:
        prefix, items = unfinished[-1]
        for key, item in items:
            # The guard comes here for every piece of state, and asking for a Mapping is slow.
            if type(item) is Tensor or not isinstance(item, _PLAIN + _CONTAINERS):
                yield f"{prefix}{key!s}", item
            elif not isinstance(item, _PLAIN) and id(item) not in entered:
                entered[id(item)] = item
                name = f"{prefix}{key!s}"
                inside = item.items() if isinstance(item, (dict, Mapping)) else enumerate(item)
                unfinished.append((name and f"{name}.", iter(inside)))
                break
        else:
            unfinished.pop()


def rebuilt(value: Any, replace: Callable[[Any], Any]) -> Any:
    """`value` in new containers of the same kinds. `replace` sees each part first, and may swap it."""
    if (other := replace(value)) is not value:
        return other
    if isinstance(value, Mapping):
        # A copy of any other mapping may share its contents with the original.
        mapping = copy.copy(value) if isinstance(value, (dict, UserDict)) else {}
        for key, item in value.items():
            mapping[key] = rebuilt(item, replace)
        return mapping
    if isinstance(value, (tuple, list, deque)):
        items = [rebuilt(item, replace) for item in value]
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def state_of(optimizer: Any) -> Mapping[Any, Any]:
    # ZeroRedundancyOptimizer keeps this rank's part of the state in an optimizer of its own.
    holder = getattr(optimizer, "optim", None)
    return (holder if isinstance(holder, Optimizer) else optimizer).state


def state_tensors(optimizer: Any, names: Mapping[Tensor, str]) -> list[tuple[str, Tensor]]:
    """In the order of the weights, and under their names. Some optimizers also keep state of their own."""
    state, weights = state_of(optimizer), (w for group in optimizer.param_groups for w in group["params"])
    roots = (
        (names.get(key) or f"state[{key if isinstance(key, str | int) else type(key).__name__}]", held)
        for key, held in {**dict.fromkeys(weights), **state}.items()
    )
    return [(name, leaf) for name, leaf in leaves(roots) if isinstance(leaf, Tensor)]
