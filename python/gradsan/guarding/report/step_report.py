"""What the guard hands to its user: the report of a step, and the error that ends a run."""

import math
from typing import Any

from gradsan.diagnose.incident import Incident
from gradsan.guarding.findings import Findings
from gradsan.guarding.state.saving import findings_from_plain, findings_to_plain
from gradsan.text import printable


class NonFiniteError(FloatingPointError):
    """Raised by a guard when training cannot go on. The message gives the cause and what to do.

    That happens when too many steps are bad, when the weights, the optimizer's state or the learning rate are
    not finite, when a buffer never recovers, or when repeated rollbacks make no progress.

    Attributes:
        incident: The `Incident` with the evidence, to print, plot or save.
    """

    def __init__(self, message: str, incident: Incident | None = None) -> None:
        super().__init__(message)
        self.incident = incident


class StepReport:
    """What one call of a guard's `step()` found and did. `guard.last` returns it.

    Attributes:
        stats: The `Stats` of this rank's gradients as they were found, before any repair, clipping or
            unscaling.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings, self._verdict = findings, findings.verdict
        self.stats = findings.gradients

    @property
    def step(self) -> int:
        """The number of this step, counted from 1. Skipped steps count too."""
        return self._verdict.step

    @property
    def skipped(self) -> bool:
        """Whether the update was left out, for any reason, a GradScaler overflow included."""
        return self._verdict.skipped

    @property
    def clipped(self) -> bool:
        """Whether the gradients were scaled down to a limit on their norm."""
        return self._verdict.clipped

    @property
    def repaired(self) -> int:
        """How many gradient values were replaced with 0, under `on_nonfinite="zero"`."""
        return self._verdict.repaired

    @property
    def dropped(self) -> int:
        """How many of this step's backward passes `accumulate()` dropped."""
        return self._verdict.dropped

    @property
    def rolled_back(self) -> int | None:
        """If this step rolled back, the number of the step whose state it restored. Otherwise None."""
        return None if self._findings.rollback is None else self._findings.rollback.step

    @property
    def lr_scale(self) -> float:
        """The fraction of the scheduled learning rate that the first parameter group used.

        It is 1.0 unless a rollback has capped the rate.
        """
        return self._findings.lr_scale

    @property
    def reason(self) -> str | None:
        """Why the step was skipped, or None. It is the first of these that applies.

        - "caller": `skip()` was called.
        - "loss": a watched loss term was non-finite.
        - "overflow": GradScaler found an overflow.
        - "gradient": a gradient held NaN or Inf.
        - "spike": the gradient was finite, but too large.
        """
        return self._verdict.reason

    @property
    def norm(self) -> float:
        """The L2 norm of the finite gradient values on all ranks, unscaled and before clipping."""
        return self._verdict.norm

    @property
    def bad(self) -> list[str]:
        """The names of the non-finite gradients and loss terms."""
        return self._findings.bad_names()

    def metrics(self, per_tensor: bool = False) -> dict[str, float]:
        """A flat dict of floats, for TensorBoard and other loggers.

        It always has "gradsan/norm", "gradsan/skipped", "gradsan/clipped", "gradsan/repaired",
        "gradsan/overflow" and "gradsan/total_skipped". Once they apply, it also has "gradsan/max_norm",
        "gradsan/skip_norm", "gradsan/total_dropped", "gradsan/rollbacks" and "gradsan/lr_scale".

        Args:
            per_tensor: Add "gradsan/norm/NAME" for each gradient: the unscaled norm of this rank's part.
        """
        verdict, counts = self._verdict, self._verdict.counts
        optional = {
            "gradsan/max_norm": verdict.max_norm,
            "gradsan/skip_norm": verdict.skip_norm,
            "gradsan/total_dropped": float(counts.dropped),
            "gradsan/rollbacks": float(counts.rollbacks),
            "gradsan/lr_scale": self.lr_scale if counts.rollbacks else 0.0,
        }
        tensors = self.stats.items() if per_tensor else ()
        scale = self._findings.scaling.grad_scale or 1.0
        return {
            "gradsan/norm": self.norm,
            "gradsan/skipped": float(self.skipped),
            "gradsan/clipped": float(self.clipped),
            "gradsan/repaired": float(self.repaired),
            "gradsan/overflow": float(self.reason == "overflow"),
            "gradsan/total_skipped": float(counts.skipped),
            **{name: value for name, value in optional.items() if 0 < value < math.inf},
            **{
                f"gradsan/norm/{printable(name)}": found.norm / scale
                for name, found in tensors
                if found.numel
            },
        }

    def __getstate__(self) -> dict[str, Any]:
        return findings_to_plain(self._findings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(findings_from_plain(state))  # type: ignore[misc]

    def __repr__(self) -> str:
        shown = ("step", "skipped", "reason", "clipped", "repaired", "dropped", "norm")
        return f"StepReport({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
