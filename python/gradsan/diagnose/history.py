"""What a history is made of: steps, and each tensor's norm at some of them."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsan.diagnose.records import decode, to_plain
from gradsan.migrations import upgrade_past_step

# Growth is ignored below this share of the larger tensors' norms. There, a bias that starts at zero, or a
# gradient that is only rounding noise, can grow a thousandfold and mean nothing.
_NEGLIGIBLE = 0.03


@dataclass(frozen=True)
class PastStep:
    """One step of a guard's history. None stands for what the step did not have, such as a limit.

    Attributes:
        step, norm, skipped, reason, dropped, rolled_back: As in `guard.last`.
        action: "updated", "clipped", or one of the actions of an `Incident`.
        max_norm, skip_norm: The limits that were in force.
        lr: The learning rate that the first parameter group used. After a rollback, that may be below the
            scheduler's.
        loss_scale: GradScaler's scale.
        terms: The mean of each watched term, for up to 16 terms.
    """

    step: int
    norm: float
    skipped: bool = False
    max_norm: float | None = None
    skip_norm: float | None = None
    action: str = "updated"
    reason: str | None = None
    dropped: int = 0
    rolled_back: int | None = None
    lr: float | None = None
    loss_scale: float | None = None
    terms: dict[str, float] = field(default_factory=dict, hash=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(**upgrade_past_step(state))  # type: ignore[misc]


class Sample(NamedTuple):
    """The norm of each tensor at one step: NaN for one that held NaN or Inf, and 0 for a missing gradient."""

    step: int
    names: Sequence[str]
    norms: "array[float]"
    skipped: bool = False  # gradients that were not used say nothing of the steps that follow


class Yardstick(NamedTuple):
    """How growth is measured for one kind of tensor."""

    kind: str
    quantile: float  # a tensor's usual norm is this quantile of its norms over the run
    least: float  # it has grown if its norm is at least so many times the usual one


# Gradients are noisy, and often small at first. Weights that have grown stay so, for most of a run perhaps.
GRADIENT, WEIGHT = Yardstick("gradient", 0.5, 10), Yardstick("weight", 0.25, 2)


class Growth(NamedTuple):
    name: str
    usual: float
    latest: float
    since: int  # the sampled step from which it has stayed that large


@dataclass
class _StoredNorms:
    steps: list[int]
    norms: dict[str, list[float]]
    skipped: list[int] = field(default_factory=list)
    shard_of_rank: int | None = None
    left_out: int = 0


@dataclass(frozen=True)
class TensorNorms:
    """The norm of each gradient, or of each weight, at some steps of a run. Read `steps` and `norms`.

    Attributes:
        shard_of_rank: With sharded parameters, the rank whose part of each tensor was measured. Else None.
        left_out: How many tensors an incident file had no room for.
    """

    samples: Sequence[Sample] = ()  # oldest first
    shard_of_rank: int | None = None
    left_out: int = 0

    @property
    def steps(self) -> list[int]:
        """The numbers of the sampled steps, oldest first."""
        return [sample.step for sample in self.samples]

    @property
    def norms(self) -> dict[str, list[float]]:
        """By name, each tensor's norm at each of `steps`: NaN if it held NaN or Inf, 0 if it was missing."""
        names, norms = self.table()
        return dict(zip(names, norms.tolist(), strict=True))

    def table(self) -> tuple[list[str], Tensor]:
        """The names, and a row of norms for each. A tensor has 0 at the steps when it was not there."""
        names = list(self.samples[-1].names) if self.samples else []
        if not all(sample.names == names for sample in self.samples):
            names = list(dict.fromkeys(name for sample in reversed(self.samples) for name in sample.names))
        columns = array("d")
        for sample in self.samples:
            if sample.names == names:
                columns += sample.norms
            else:
                known = dict(zip(sample.names, sample.norms, strict=True))
                columns.extend(known.get(name, 0.0) for name in names)
        if not columns:
            return [], torch.empty(0, len(self.samples), dtype=torch.float64, device="cpu")
        return names, torch.frombuffer(columns, dtype=torch.float64).view(len(self.samples), -1).T

    def ratios(self, yardstick: Yardstick) -> tuple[list[str], Tensor, Tensor]:
        """The names, each norm over its tensor's usual one, and those usual norms.

        A ratio is NaN where the norm is NaN or 0.
        """
        names, norms = self.table()
        if not names:
            return names, norms, norms.new_empty(0)
        norms = norms.where(norms > 0, math.nan)
        steps = norms.new_tensor(self.steps)
        lasted = steps.diff(append=steps[-1:] + 1).clamp(min=1)  # samples crowd round the latest step
        lasted[[index for index, sample in enumerate(self.samples) if sample.skipped]] = 0
        ranked, order = norms.sort(1)
        covered = lasted[order].where(~ranked.isnan(), 0).cumsum(1)
        usual = ranked.gather(1, (covered < covered[:, -1:] * yardstick.quantile).sum(1, keepdim=True))
        floor = _NEGLIGIBLE * usual.nanquantile(0.75, interpolation="lower")
        return names, norms.maximum(floor) / usual.maximum(floor), usual[:, 0]

    def grown(self, yardstick: Yardstick) -> list[Growth]:
        """The tensors whose latest finite norm is far above their usual one, by how much they grew."""
        names, ratios, usual = self.ratios(yardstick)
        found, least = [], yardstick.least
        for name, row, norms, level in zip(
            names, ratios.tolist(), self.table()[1].tolist(), usual.tolist(), strict=True
        ):
            known = [index for index, norm in enumerate(norms) if not math.isnan(norm)]
            if known and row[last := known[-1]] >= least:
                while known and row[known[-1]] >= least:
                    first = known.pop()
                found.append((row[last], Growth(name, level, norms[last], self.samples[first].step)))
        return [growth for _, growth in sorted(found, key=lambda pair: -pair[0])]

    def to_dict(self, most_tensors: int | None = None, yardstick: Yardstick = GRADIENT) -> dict[str, Any]:
        """Strict JSON values, to four digits. Beyond `most_tensors`, those that grew least are left out."""
        names, norms = self.table()
        kept: Sequence[int] = range(len(names))
        if most_tensors is not None and len(names) > most_tensors:
            ratios = self.ratios(yardstick)[1].nan_to_num(0.0)
            # Growth at the end counts twice. A tensor that went bad before the others counts above all.
            is_bad = norms.isnan()
            is_first_bad = (is_bad & (is_bad.sum(0) <= most_tensors // 4)).any(1)
            score = (ratios.amax(1) * (1 + ratios[:, -1])).where(~is_first_bad, math.inf)
            kept = sorted(score.topk(most_tensors).indices.tolist())
        return {
            "steps": self.steps,
            "norms": {names[index]: _rounded(norms[index].tolist()) for index in kept},
            "skipped": [sample.step for sample in self.samples if sample.skipped],
            "shard_of_rank": self.shard_of_rank,
            "left_out": self.left_out + len(names) - len(kept),
        }

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any], where: str) -> "TensorNorms":
        stored: _StoredNorms = decode(_StoredNorms, plain, where)
        names, skipped = list(stored.norms), set(stored.skipped)
        if any(len(norms) != len(stored.steps) for norms in stored.norms.values()):
            raise ValueError(f"{where}.norms should have one value for each of its steps")
        samples = [
            Sample(step, names, array("d", (row[index] for row in stored.norms.values())), step in skipped)
            for index, step in enumerate(stored.steps)
        ]
        return cls(samples, stored.shard_of_rank, stored.left_out)


def _rounded(norms: list[float]) -> list[Any]:
    # In full, the norm of a tensor with one element would give that element away.
    rounded = [float(f"{norm:.4g}") for norm in norms]
    return rounded if math.isfinite(sum(rounded)) else list(map(to_plain, rounded))
