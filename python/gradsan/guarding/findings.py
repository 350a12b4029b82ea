"""All that one step found. It is filled in as the step goes on, and is what every report is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from torch import Tensor

from gradsan import _native
from gradsan.compat.grad_scaler import NO_SCALER, Scaling
from gradsan.diagnose.incident import TensorFigures
from gradsan.guarding.loss_terms import Term, nonfinite
from gradsan.stats import Stats, read_together

NOTHING = Stats(_native.merge_ledgers(0, [], []), None, False, "cpu")


@dataclass(frozen=True)
class Counts:
    """A guard's totals so far, as `guard.counts` returns them.

    Attributes:
        steps: All steps, skipped or not.
        skipped: Steps that were skipped, other than for a GradScaler overflow.
        clipped: Steps whose gradients were clipped.
        repaired: Steps in which bad gradient values were replaced with 0.
        overflows: Steps that were skipped for a GradScaler overflow.
        dropped: Backward passes that `accumulate()` dropped.
        rollbacks: Rollbacks, other than those that were undone.
    """

    steps: int
    skipped: int
    clipped: int
    repaired: int
    overflows: int
    dropped: int = 0
    rollbacks: int = 0

    @classmethod
    def of(cls, counts: _native.Counts) -> "Counts":
        """A snapshot of the counters in the guard's native record."""
        return cls(*(getattr(counts, field.name) for field in fields(cls)))


class Damage(NamedTuple):
    """A fault that no skipped step can mend."""

    cause: str  # "update", "weights" where no update can have done it, or "learning rate"
    explanation: str
    tensors: Sequence[TensorFigures] = ()


class NamedRows(NamedTuple):
    """The rows of a `Stats.tensor`, on the host. Rows beyond the last name are of no interest."""

    names: Sequence[str]
    rows: Tensor


class Blame(NamedTuple):
    """What the ranks add to a report."""

    rank: int | None = None
    speaks: bool = True  # whether this rank logs the warning and writes the file
    sources: Sequence[int] = ()  # the ranks that the fault was first seen on
    faults: Sequence[int] = ()  # how often each has been one of them


class Rollback(NamedTuple):
    """A return to an earlier state."""

    step: int  # whose state it was
    kind: str  # "rolled back"; "resumed" after a trial that failed; or "given up", for the last time
    explanation: str


@dataclass(slots=True)
class Findings:
    # Given by the caller.
    notes: Mapping[str, Any] = field(default_factory=dict)
    scaling: Scaling = NO_SCALER
    given_up: bool = False  # since its own code failed
    terms: Mapping[str, Term] = field(default_factory=dict)

    # Measured. Any number here or above may still be on its way on a GPU, until `fetch`.
    gradients: Stats = NOTHING
    buffers: Stats = NOTHING
    lr: float | None = None  # of the first group
    lr_scale: float = 1.0  # the rate that the update uses, over that
    damage: Damage | None = None
    passes: int = 0  # calls of accumulate()
    dropped: Sequence[tuple[int, "Findings"]] = ()  # the passes that it took back, numbered from 1
    refusal: Exception | None = None  # why this rank cannot take the step, where the others hear that late

    # Decided.
    consensus: _native.Consensus | None = None  # if the ranks voted
    is_held: bool = False  # from being reported, until all ranks have heard of it
    verdict: _native.Verdict = _native.Verdict()  # noqa: RUF009, it is replaced and never written to
    restored: Sequence[TensorFigures] = ()  # buffers that had gone bad
    suspects: Sequence[TensorFigures] = ()  # plain attributes that are non-finite
    packed: Sequence[TensorFigures] = ()  # frozen weights whose NaN was taken for packed bits
    whole_gradients: Stats | None = None  # of all ranks, where they have been pooled
    own_terms: Mapping[str, Term] | None = None  # of this rank, once `terms` are those of all
    weights: NamedRows | None = None  # if they were checked in this step
    copied_gradients: NamedRows | None = None  # at those steps, where `gradients` may stay on a GPU
    rollback: Rollback | None = None
    blame: Blame = Blame()  # noqa: RUF009, a tuple

    def fetch(self) -> None:
        """Brings every number to the host, with one wait."""
        is_on_host = self.scaling is NO_SCALER and self.gradients.backend == "cpu"
        for term in self.terms.values():
            is_on_host &= type(term.sum) is float
        if is_on_host:
            return
        numbers = [number for term in self.terms.values() for number in term]
        read = read_together([self.gradients, self.buffers, *self.scaling[:3], *numbers])
        self.gradients, self.buffers, grad_scale, found_inf, loss_scale, *numbers = read
        if self.scaling is not NO_SCALER:
            self.scaling = Scaling(_scalar(grad_scale), _scalar(found_inf), loss_scale, *self.scaling[3:])
        self.terms = dict(zip(self.terms, map(Term, numbers[::2], numbers[1::2]), strict=True))

    @property
    def all_gradients(self) -> Stats:
        return self.gradients if self.whole_gradients is None else self.whole_gradients

    def gradient_scale(self, scaled_norm: float) -> float:
        """The factor that GradScaler had left in the gradients, whose norm was this. It never waits."""
        scale, norm = self.scaling.grad_scale, self.verdict.norm
        if isinstance(scale, Tensor):  # it may lie on a GPU, but the verdict's norm has it taken out
            scale = norm and scaled_norm / norm
        return scale or 1.0

    def bad_names(self) -> list[str]:
        """Of the non-finite gradients, and of the loss terms that the step was skipped for."""
        if self.dropped and self.verdict.skipped and self.all_gradients.finite:
            return self.dropped[0][1].bad_names()
        terms = nonfinite(self.terms) if self.verdict.reason == "loss" else []
        return [*map(str, self.all_gradients.bad), *terms]


def _scalar(value: Any) -> Any:
    """A user's own scale may be a tensor of shape [1]."""
    return value[0] if isinstance(value, list) else value
