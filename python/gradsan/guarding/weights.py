"""Finds weights and optimizer state that are broken, which no skipped step can mend."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradsan import _native
from gradsan.arrays import collect, local_part
from gradsan.diagnose.incident import TensorFigures
from gradsan.diagnose.nesting import leaves, state_of, state_tensors
from gradsan.guarding.roster import Roster
from gradsan.ops import scan

Excused = dict[Tensor, tuple[int, int]]  # the +Inf and -Inf that each weight held when wrapped or loaded


def is_readable(tensor: Tensor | None) -> bool:
    """False for what `scan` refuses, such as a meta tensor or a packed quantized format."""
    try:
        collect([tensor])
    except (TypeError, ValueError):
        return False
    return True


def _marks_of(optimizer: Optimizer) -> set[int]:
    """The ids of state that belongs to no weight and holds Inf, as a best loss so far does, but no NaN."""
    own = ((key, held) for key, held in state_of(optimizer).items() if not isinstance(key, Tensor))
    scans = ((leaf, scan(leaf)) for _, leaf in leaves(own) if isinstance(leaf, Tensor) and is_readable(leaf))
    return {id(tensor) for tensor, stats in scans if not (stats.finite or stats.nan)}


def _is_inf_alike(state: Tensor, weight: Tensor) -> bool:
    state, weight = local_part(state), local_part(weight)
    return state.shape == weight.shape and torch.equal(state.isinf().cpu(), weight.isinf().cpu())


@dataclass(frozen=True)
class Damage:
    tensors: list[TensorFigures]
    cause: str  # "update", or "weights" where no update can have done it
    explanation: str


class Weights:
    """`count` hears of every step, and `check` follows when that says it is due."""

    def __init__(self, roster: Roster, interval: int | None, excused: Excused) -> None:
        self._roster, self._interval = roster, interval or 2**62
        self.excused = excused
        self.excused_inf = 0  # their sum
        self.start_over()

    def start_over(self) -> None:
        self.unproven = True  # check before and after the next update, to tell who is at fault
        self.due = False
        self.updates = 0  # since the last check
        self._next_check = 0

    def count(self, verdict: _native.Verdict) -> bool:
        """Take note of a step, and say whether a check is due."""
        if verdict.skipped:
            self.due = True
        else:
            self.updates += 1
        if verdict.step >= self._next_check or self.unproven:
            self._next_check = (verdict.step // self._interval + 1) * self._interval
            self.due = True
        return self.due

    def excuse(self, weights: Iterable[Tensor]) -> None:
        """Take the Inf that these hold now to be meant, as in a mask."""
        readable = [weight for weight in weights if weight in self.excused and is_readable(weight)]
        stats = scan(readable)
        for index, weight in enumerate(readable):
            held = (0, 0) if stats.finite else (stats[index].posinf, stats[index].neginf)
            self.excused_inf += sum(held) - sum(self.excused[weight])
            self.excused[weight] = held
        self.start_over()

    def follow_roster(self) -> None:
        weights = [*self._roster.parameters, *self._roster.others]
        known = self.excused
        self.excused = {weight: known.get(weight, (0, 0)) for weight in weights}
        self.excused_inf = sum(map(sum, self.excused.values()))
        if new := [weight for weight in weights if weight not in known]:
            self.excuse(new)

    def tensors(self) -> tuple[list[str], list[Tensor]]:
        """Every weight and piece of state that can be scanned, and their names."""
        self._roster.look_for_new_weights()
        named = self._named_tensors()
        try:
            collect([tensor for _, tensor in named])
        except (TypeError, ValueError):
            named = [(name, tensor) for name, tensor in named if is_readable(tensor)]
        return [name for name, _ in named], [tensor for _, tensor in named]

    def _named_tensors(self) -> list[tuple[str, Tensor]]:
        roster = self._roster
        names = dict(zip(roster.parameters, roster.names, strict=True))
        named = [(name, weight) for weight, name in (*names.items(), *roster.others.items())]
        for optimizer in roster.optimizers:
            state, marks = state_tensors(optimizer, names), _marks_of(optimizer)
            named += [(name, tensor) for name, tensor in state if id(tensor) not in marks]
        return named

    def _excused_in_state(self) -> Excused:
        """State may hold a copy of its weight, mask and all, as ASGD's and schedule-free optimizers' does."""
        return {
            tensor: held
            for weight, held in self.excused.items()
            if any(held)
            for optimizer in self._roster.optimizers
            for _, tensor in leaves([("", state_of(optimizer).get(weight))])
            if isinstance(tensor, Tensor) and _is_inf_alike(tensor, weight)
        }

    def check(self) -> Damage | None:
        names, tensors = self.tensors()
        stats = scan(tensors)
        excused = self._excused_in_state() | self.excused if self.excused_inf else {}
        broken = {}
        for index in map(int, stats.bad):
            found, (posinf, neginf) = stats[index], excused.get(tensors[index], (0, 0))
            if found.nan or found.posinf > posinf or found.neginf > neginf:
                broken[tensors[index]] = TensorFigures.of(names[index], found)
        updates, self.updates, self.due = self.updates, 0, False
        # A run that goes on with broken weights is stopped again at its next step.
        self.unproven = bool(broken) or (self.unproven and not updates)
        if not broken:
            return None
        return Damage(list(broken.values()), *self._blame(next(iter(broken)), updates))

    def _blame(self, tensor: Tensor, updates: int) -> tuple[str, str]:
        if not updates or tensor in self._roster.others:
            return "weights", "This optimizer did not write them. Check the checkpoint or code that did."
        made = (
            "The optimizer's update made them from finite gradients."
            if updates == 1
            else f"One of the last {updates} updates made them from finite gradients, unless other code did."
        )
        return "update", f"{made} {self._likely_setting(tensor)}"

    def _likely_setting(self, tensor: Tensor) -> str:
        groups = (group for group in self._roster.groups() if any(tensor is p for p in group["params"]))
        group = next(groups, None)
        if group is None:
            return "The optimizer's state overflowed: set max_norm, or keep the weights in float32."
        eps = group.get("eps")
        if isinstance(eps, int | float) and eps < torch.finfo(tensor.dtype).smallest_normal:
            dtype = str(tensor.dtype).removeprefix("torch.")
            return f"eps={eps:g} is too small for {dtype}: raise it, or keep the weights in a wider format."
        rate = group.get("lr")
        return "Try a lower learning rate" + ("." if rate is None else f" than lr={float(rate):g}.")
