"""What the guard hands to its user."""

import math
from typing import Any

from gradsan.diagnose.incident import Incident
from gradsan.guarding.findings import Findings
from gradsan.guarding.state.saving import findings_from_plain, findings_to_plain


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

    def metrics(self) -> dict[str, float]:
        """Numbers for TensorBoard and the like. A limit appears while it is in force."""
        verdict = self._verdict
        limits = {"gradsan/max_norm": verdict.max_norm, "gradsan/skip_norm": verdict.skip_norm}
        return {
            "gradsan/norm": self.norm,
            "gradsan/skipped": float(self.skipped),
            "gradsan/clipped": float(self.clipped),
            "gradsan/repaired": float(self.repaired),
            "gradsan/overflow": float(self.reason == "overflow"),
            "gradsan/total_skipped": float(verdict.counts.skipped),
            **{name: limit for name, limit in limits.items() if 0 < limit < math.inf},
        }

    def __getstate__(self) -> dict[str, Any]:
        return findings_to_plain(self._findings)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(findings_from_plain(state))  # type: ignore[misc]

    def __repr__(self) -> str:
        shown = ("step", "skipped", "reason", "clipped", "repaired", "norm")
        return f"StepReport({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
