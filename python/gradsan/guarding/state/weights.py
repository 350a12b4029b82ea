"""Finds weights and optimizer state that are broken, which no skipped step can mend."""

import math
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradsan import _native
from gradsan.arrays import local_part
from gradsan.diagnose.incident import TensorFigures
from gradsan.diagnose.nesting import leaves, state_of, state_tensors
from gradsan.guarding.findings import Damage, NamedRows
from gradsan.guarding.state.tensors import GuardedTensors, is_readable
from gradsan.ops import scan
from gradsan.text import dtype_name

_PIECE_VALUES = 2**22  # bounds the temporaries of a comparison


class Excuse(NamedTuple):
    """What a weight held when it was wrapped or loaded, and so may go on holding."""

    posinf: int = 0
    neginf: int = 0
    is_packed: bool = False  # frozen, with bits that spell NaN, as 4-bit weights in a float tensor do


class WeightScan(NamedTuple):
    names: list[str]
    tensors: list[Tensor]
    rows: Tensor  # those of Stats.tensor, on the host or on their way there
    updates: int  # since the scan before
    is_finite: bool  # as far as is known without waiting
    weight_count: int  # the weights come first, and then the optimizers' state

    def of_weights(self) -> NamedRows:
        return NamedRows(self.names[: self.weight_count], self.rows)


class Weights:
    """`count` hears of every step, and a scan follows when that says that one is due."""

    def __init__(self, tensors: GuardedTensors, interval: int) -> None:
        self._tensors, self._interval = tensors, interval
        self.excuses: dict[Tensor, Excuse] = {}
        self.start_over()

    def start_over(self) -> None:
        self.unproven = True  # check before and after the next update, to tell who is at fault
        self.due = False
        self._updates = 0
        self._next_check = 0

    def count(self, verdict: _native.Verdict) -> bool:
        """Takes note of a step, and says whether a check is due."""
        if verdict.skipped:
            self.due = True
        else:
            self._updates += 1
        if (step := verdict.step) >= self._next_check or self.unproven:
            self._next_check = (step // self._interval + 1) * self._interval
            self.due = True
        return self.due

    def follow(self) -> None:
        known, weights = self.excuses, [*self._tensors.parameters, *self._tensors.others]
        self.excuses = {weight: known.get(weight, Excuse()) for weight in weights}
        if new := [weight for weight in weights if weight not in known]:
            # A plain parameter that arrives with NaN during a run is more likely broken than packed.
            self.excuse(new, may_be_packed=[w for w in new if not known or type(w) is not nn.Parameter])

    def excuse(self, weights: Iterable[Tensor], may_be_packed: Collection[Tensor] | None = None) -> None:
        """Takes the Inf that these hold now to be meant, as in a mask."""
        readable = [weight for weight in weights if weight in self.excuses and is_readable(weight)]
        self.excuses |= dict.fromkeys(readable, Excuse())
        stats = scan(readable)
        for index in stats.bad:
            weight, found = readable[index], stats[index]
            packed = may_be_packed is None or any(weight is other for other in may_be_packed)
            packed &= found.nan > 0 and not weight.requires_grad and weight.grad is None
            self.excuses[weight] = Excuse(found.posinf, found.neginf, packed)
        self.start_over()

    def packed(self) -> dict[str, Tensor]:
        return {
            name: weight for weight, name in self._named_weights().items() if self.excuses[weight].is_packed
        }

    def _named_weights(self) -> dict[Tensor, str]:
        tensors = self._tensors
        # Modules that were found, and not given, may hold any number of other things.
        return tensors.named(with_others=tensors.model is not None)

    def scan(self, buffers: Collection[object] = (), waits: bool = True) -> WeightScan:
        """Of every weight and piece of state, but for the frozen parameters that are among `buffers`."""
        self._tensors.notice_new_weights()
        weights, left_out = self._named_weights(), set(map(id, buffers))
        named = [
            (name, w) for w, name in weights.items() if not (id(w) in left_out or self.excuses[w].is_packed)
        ]
        weight_count = len(named)
        for optimizer in self._tensors.optimizers:
            named += state_tensors(optimizer, weights)
        try:
            stats = scan([tensor for _, tensor in named])
        except (TypeError, ValueError):
            weight_count = sum(is_readable(weight) for _, weight in named[:weight_count])
            named = [(name, tensor) for name, tensor in named if is_readable(tensor)]
            stats = scan([tensor for _, tensor in named])
        names, tensors = [name for name, _ in named], [tensor for _, tensor in named]
        rows = stats.tensor.to("cpu", non_blocking=not waits)
        return WeightScan(names, tensors, rows, self._updates, waits and stats.finite, weight_count)

    def scanned(self) -> None:
        """The scan that was due has been made."""
        self.unproven &= not self._updates
        self._updates, self.due = 0, False

    def recount(self, scanned: WeightScan) -> None:
        """This scan has not cleared the updates before it."""
        self._updates += scanned.updates

    def judge(self, scanned: WeightScan) -> Damage | None:
        if scanned.is_finite:
            return None
        broken = {}
        for index in scanned.rows[:, :3].sum(1).nonzero().flatten().tolist():
            *counts, norm, max_abs = scanned.rows[index].tolist()
            nan, posinf, neginf, numel = map(int, counts)
            if nan or not self._may_hold(scanned.tensors[index], posinf, neginf):
                figures = TensorFigures(
                    scanned.names[index], numel, nan, posinf, neginf, norm, float(f"{max_abs:.3g}")
                )
                broken[scanned.tensors[index]] = figures
        if not broken:
            return None
        return Damage(*self._blame(*next(iter(broken.items())), scanned.updates), list(broken.values()))

    def _may_hold(self, tensor: Tensor, posinf: int, neginf: int) -> bool:
        if (excuse := self.excuses.get(tensor)) is not None:
            return posinf <= excuse.posinf and neginf <= excuse.neginf
        for owner, held in self._states():
            if any(tensor is leaf for _, leaf in leaves([("", held)])):
                # State of no weight may be a best loss so far. A weight's may copy its mask, as in ASGD.
                if not isinstance(owner, Tensor):
                    return True
                return any(self.excuses.get(owner, ())) and _has_inf_alike(tensor, owner)
        return False

    def _states(self) -> Iterator[tuple[object, object]]:
        return (item for optimizer in self._tensors.optimizers for item in state_of(optimizer).items())

    def _blame(self, tensor: Tensor, found: TensorFigures, updates: int) -> tuple[str, str]:
        if not updates or tensor in self._tensors.others:
            return "weights", "This optimizer did not write them. Check the checkpoint or code that did."
        made = (
            "The optimizer's update made them from finite gradients."
            if updates == 1
            else f"One of the last {updates} updates made them from finite gradients, unless other code did."
        )
        return "update", f"{made} {self._likely_setting(tensor, found)}"

    def _likely_setting(self, tensor: Tensor, found: TensorFigures) -> str:
        groups = self._tensors.groups()
        for key, value in (item for group in groups for item in group.items() if item[0] != "params"):
            numbers = value if isinstance(value, tuple | list) else [value]
            if any(isinstance(n, float | Tensor) and math.isnan(torch.as_tensor(n).sum()) for n in numbers):
                return f"Its setting {key} is NaN."
        group = next((group for group in groups if any(tensor is p for p in group["params"])), None)
        if group is None:
            overflowed = "The optimizer's state overflowed: set max_norm, or keep the weights in float32."
            return overflowed if found.nonfinite > found.nan else "Look for a 0 / 0 in the optimizer's step."
        eps, rate = group.get("eps"), group.get("lr")
        if isinstance(eps, int | float) and eps < torch.finfo(tensor.dtype).smallest_normal:
            dtype = dtype_name(tensor.dtype)
            wider = ", or keep the weights in a wider format" * bool(eps)
            return f"eps={eps:g} is too small for {dtype}, so a zero gradient gives 0 / 0: raise it{wider}."
        if found.nan == found.nonfinite:  # too long a step overflows, and leaves Inf
            return "No weight overflowed, so look for a 0 / 0 or the root of a negative number in its step."
        return "Try a lower learning rate" + ("." if rate is None else f" than lr={float(rate):g}.")

    def unpaired_moments(self) -> list[str]:
        """The weights whose second moment is zero where the first is not, so Adam divides by eps alone."""
        names = self._named_weights()
        return [
            names[weight]
            for weight, held in self._states()
            if isinstance(weight, Tensor) and weight in names and isinstance(held, dict)
            if _is_unpaired(held.get("exp_avg"), held.get("exp_avg_sq"))
        ]


def _has_inf_alike(state: Tensor, weight: Tensor) -> bool:
    state, weight = local_part(state), local_part(weight)
    return state.shape == weight.shape and torch.equal(state.isinf().cpu(), weight.isinf().cpu())


def _is_unpaired(first: object, second: object) -> bool:
    first, second = local_part(first), local_part(second)
    if not (type(first) is type(second) is Tensor and first.shape == second.shape):
        return False
    if not (second.is_floating_point() and is_readable(second) and scan(second, detail=True).zeros):
        return False
    # The square of a tiny gradient may round to zero by itself.
    least = 100 * math.sqrt(torch.finfo(second.dtype).smallest_normal)
    pieces = zip(first.flatten().split(_PIECE_VALUES), second.flatten().split(_PIECE_VALUES), strict=True)
    return any(((squares == 0) & (means.abs() > least)).any() for means, squares in pieces)
