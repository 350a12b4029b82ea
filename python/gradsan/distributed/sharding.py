"""How parameters are spread over ranks, and so how much this rank's gradients weigh in the global norm."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradsan import _native
from gradsan.arrays import dtensor_class
from gradsan.compat.distributed import flat_sharding, local_tensor, mesh_and_placements, root_of
from gradsan.compat.wrappers import fsdp_owners, is_flattened
from gradsan.distributed.collectives import Group, Team, overlap
from gradsan.stats import TOTAL, Stats

# A limit to clip to. Where a norm overflows float64, the factor that clips it to this still gives its size.
_HUGE = 2.0**1000


class Layout(NamedTuple):
    groups: tuple[Group, ...] = ()  # those that hold the tensor between them
    shards: int = 1  # how many different parts of it there are
    surroundings: tuple[Group, ...] = ()  # the axes of the mesh that `groups` were sliced from


class Shard:
    """Stands for a parameter, and has the plain tensor that is this rank's part of its gradient."""

    __slots__ = ("grad",)

    def __init__(self, grad: Tensor | None) -> None:
        self.grad = grad


def is_sharded(parameters: Sequence[Any]) -> bool:
    """Whether there is a DTensor or a parameter of FSDP1's among them."""
    dtensor = dtensor_class()
    return any(issubclass(kind, dtensor) for kind in set(map(type, parameters))) or (
        "torch.distributed.fsdp" in sys.modules and any(map(is_flattened, parameters))
    )


class Sharding:
    """By default the team is just the ranks that the parameters show. `widen` takes in more."""

    def __init__(self, parameters: Sequence[Tensor], modules: Iterable[nn.Module] = ()) -> None:
        self._parameters = parameters
        self.device = parameters[0].device if parameters else torch.device("cpu")
        self._layouts = _layouts(parameters, modules)
        distinct = dict.fromkeys(self._layouts)
        self.groups = [group for layout in distinct for group in layout.groups]
        self._surroundings = [group for layout in distinct for group in layout.surroundings]
        self.team = Team(self.groups, self.device)
        self._weigh(self.team.size)

    def widen(self, replicas: Sequence[Group], others: Group | None) -> bool:
        """Takes in ranks that hold the same parameters, and ranks that hold others.

        The remaining ranks of a sliced mesh are taken to hold the same. Returns whether there are any.
        """
        shown = [*self.groups, *replicas]
        assumed = [group for group in self._surroundings if others is None or not overlap(group, others)]
        holders = Team([*shown, *assumed], self.device).size
        self._weigh(holders)
        self.team = Team([*shown, *self._surroundings, *([] if others is None else [others])], self.device)
        return holders > Team(shown, self.device).size

    def _weigh(self, holders: int) -> None:
        """A value that n ranks hold weighs 1/n on each."""
        self.weights = [layout.shards / holders for layout in self._layouts]
        # For a vote: one weight for the total where all are alike, and else one for each gradient.
        self.shares = self.weights[:1] if len(set(self.weights)) == 1 else self.weights

    def shards(self) -> Sequence[Any]:
        """For `collect_grads`. A gradient that is still a partial sum is reduced first, by a collective."""
        dtensor = dtensor_class()
        return [_shard_of(p) if isinstance(p, dtensor) else p for p in self._parameters]

    def tally(self, stats: Stats) -> list[float]:
        """This rank's part of the total, from a scan of `shards()`."""
        weighted = [(TOTAL, self.weights[0])] if len(self.shares) == 1 else list(enumerate(self.weights))
        return _native.tally(stats._ledger(), weighted, 1.0)

    def norm_dtype(self) -> torch.dtype:
        """From the parameters, since a rank may have none of their gradients."""
        wide = not {torch.float64, torch.complex128}.isdisjoint(p.dtype for p in self._parameters)
        return torch.float64 if wide else torch.float32

    def norm(
        self,
        shards: Sequence[Any],
        order: float,
        clipping: Callable[[Sequence[Any], float], tuple[float, float]],
    ) -> tuple[float, float]:
        """The global norm of any order, of finite gradients, as two factors that stay in range.

        `clipping` gives the norm of some shards, and the factor that would clip it to a limit.
        """
        if order == 0:  # as in torch, the number of tensors that are not all zero
            return 1.0, sum(self.team.max([clipping([shard], _HUGE)[0] for shard in shards]))
        classes: dict[float, list[Any]] = {}
        for shard, weight in zip(shards, self.weights, strict=True):
            if shard.grad is not None and shard.grad.numel():
                classes.setdefault(weight, []).append(shard)
        local = {weight: clipping(members, _HUGE) for weight, members in classes.items()}

        # In units of the norm that weighs most, no power leaves the range.
        sign = math.copysign(1, order)
        (signed,) = self.team.max([max((sign * norm for norm, _ in local.values()), default=-math.inf)])
        if signed in (0, -math.inf):
            return 0.0, 1.0
        unit = min(abs(signed), sys.float_info.max)
        if math.isinf(order):
            return unit, 1.0
        powers = (
            weight * (norm / unit if norm < math.inf else _HUGE / unit / factor) ** order
            for weight, (norm, factor) in local.items()
        )
        total = torch.tensor(self.team.sum([sum(powers)]), dtype=torch.float64, device="cpu")
        return unit, float(total ** (1 / order))  # Python's own power would raise where it overflows


def _shard_of(parameter: Any) -> Shard:
    gradient = parameter.grad
    if gradient is None:
        return Shard(None)
    if mesh_and_placements(gradient)[1] != mesh_and_placements(parameter)[1]:
        # The optimizer would do the same, and again for each operation that reads it.
        with torch.no_grad():
            parameter.grad = gradient = gradient.redistribute(placements=parameter.placements)
    return Shard(local_tensor(gradient))


def _layouts(parameters: Sequence[Any], modules: Iterable[nn.Module]) -> list[Layout]:
    dtensor, units = dtensor_class(), fsdp_owners(parameters, modules)
    known: dict[object, Layout] = {}

    def layout_of(parameter: Any) -> Layout:
        if not isinstance(parameter, dtensor):
            return _flat_layout(units[parameter]) if parameter in units else Layout()
        mesh, placements = mesh_and_placements(parameter)
        if (key := (id(mesh), placements)) not in known:
            known[key] = _mesh_layout(mesh, placements)
        return known[key]

    return list(map(layout_of, parameters))


def _mesh_layout(mesh: Any, placements: Sequence[Any]) -> Layout:
    if any(placement.is_partial() for placement in placements):
        raise ValueError("a parameter is a partial sum (a Partial DTensor); shard or replicate it")
    if mesh.get_coordinate() is None:  # this rank holds none of it
        return Layout()
    split = (mesh.size(axis) for axis, placement in enumerate(placements) if not placement.is_replicate())
    return Layout(tuple(mesh.get_all_groups()), math.prod(split), tuple(root_of(mesh).get_all_groups()))


def _flat_layout(unit: Any) -> Layout:
    shards, holds_dtensors, replicas = flat_sharding(unit)
    if holds_dtensors:
        raise ValueError(
            "FSDP1 over tensor parallelism mixes sharded and replicated values in one flat tensor, "
            "whose norm cannot be told; use fully_shard"
        )
    groups = (unit.process_group,) if replicas is None else (unit.process_group, replicas)
    return Layout(groups, unit.process_group.size() if shards else 1)
