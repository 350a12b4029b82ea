"""Every tensor of a model and its optimizers, by kind and under its name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradsan.arrays import collect
from gradsan.compat.dispatcher import inner_tensors
from gradsan.compat.module_tables import buffer_table, parameter_table
from gradsan.diagnose.nesting import state_tensors
from gradsan.names import module_names, plain_tensors, registered_tensors


class Tensors(NamedTuple):
    """Two lists and not a dict, since the tensors of several optimizers may have the same name."""

    names: list[str]
    values: list[Tensor]

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, Tensor]]) -> Tensors:
        listed = list(pairs)
        return cls([name for name, _ in listed], [tensor for _, tensor in listed])


def tensors_by_kind(model: nn.Module, optimizers: list[Any]) -> dict[str, Tensors]:
    """A tensor that an optimizer trains is a weight, also if the model holds it in some other way."""
    modules = module_names(model)
    parameters = registered_tensors(modules, parameter_table)
    held = {"buffer": registered_tensors(modules, buffer_table), "attribute": plain_tensors(modules)}
    weights, state = Tensors(list(parameters), list(parameters.values())), []
    if optimizers or held["buffer"]:
        names = dict(zip(weights.values, weights.names, strict=True))
        others = {tensor: name for named in held.values() for name, tensor in named.items()}
        for optimizer in optimizers:
            for number, group in enumerate(optimizer.param_groups):
                for index, weight in enumerate(group["params"]):
                    if weight not in names:
                        names[weight] = others.get(weight, f"param_groups[{number}][{index}]")
            state += state_tensors(optimizer, names)
        weights = Tensors(list(names.values()), list(names))
        held = {kind: {n: t for n, t in named.items() if t not in names} for kind, named in held.items()}
    gradients = ((name, w.grad) for name, w in zip(*weights, strict=True) if w.grad is not None)
    return {
        "weight": weights,
        "gradient": Tensors.of(gradients),
        **{kind: Tensors.of(named.items()) for kind, named in held.items()},
        "state": Tensors.of(state),
    }


def readable(tensors: Tensors) -> tuple[Tensors, list[str]]:
    """The tensors that `scan` takes, and why it refuses the others. A quantised tensor gives its parts."""
    refusals = []

    def parts(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in named:
            try:
                collect({name: tensor})
            except (TypeError, ValueError) as refusal:
                inner = inner_tensors(tensor)
                yield from parts((f"{name}.{key}", part) for key, part in inner.items())
                if not inner:
                    refusals.append(str(refusal).removeprefix("entry "))
            else:
                yield name, tensor

    return Tensors.of(parts(zip(*tensors, strict=True))), refusals
