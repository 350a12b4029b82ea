"""What the guard hands to its user."""

import math
from typing import Any

from gradsan.diagnose.incident import Incident
from gradsan.guarding.findings import Findings
from gradsan.guarding.state.saving import findings_from_plain, findings_to_plain
from gradsan.text import printable


class NonFiniteError(FloatingPointError):
    """The run cannot go on. `incident` holds the evidence."""

    def __init__(self, message: str, incident: Incident | None = None) -> None:
        super().__init__(message)
        self.incident = incident


class StepReport:
    """What one call of `step()` found and did."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self._verdict = findings, findings.verdict
        self.stats = findings.gradients  # of this rank's gradients, before any repair, clipping or unscaling

    @property
    def step(self) -> int:
        """The number of this call, from 1."""
        return self._verdict.step

    @property
    def skipped(self) -> bool:
        return self._verdict.skipped

    @property
    def clipped(self) -> bool:
        return self._verdict.clipped

    @property
    def repaired(self) -> int:
        """How many values were replaced with 0."""
        return self._verdict.repaired

    @property
    def dropped(self) -> int:
        """How many backward passes `accumulate()` took back."""
        return self._verdict.dropped

    @property
    def rolled_back(self) -> int | None:
        """The number of the step whose state this step returned to, or None."""
        return None if self._findings.rollback is None else self._findings.rollback.step

    @property
    def lr_scale(self) -> float:
        """The learning rate that the update used over the scheduler's, in the first parameter group."""
        return self._findings.lr_scale

    @property
    def reason(self) -> str | None:
        """Why the step was skipped: "loss", "gradient", "spike", "overflow" or "caller"."""
        return self._verdict.reason

    @property
    def norm(self) -> float:
        """The norm of the finite gradient values, unscaled and before clipping."""
        return self._verdict.norm

    @property
    def bad(self) -> list[str]:
        """The names of the non-finite gradients and loss terms."""
        return self._findings.bad_names()

    def metrics(self, per_tensor: bool = False) -> dict[str, float]:
        """Numbers for TensorBoard and the like. A limit, or a count of recovery's, appears once it applies.

        `per_tensor` adds "gradsan/norm/NAME" for each gradient: the norm of this rank's part, unscaled.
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
        shown = ("step", "skipped", "reason", "clipped", "repaired", "norm")
        return f"StepReport({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
