"""An optimizer wrapper that keeps bad steps out of the weights. `step.py` is the place to start reading."""

from gradsan.distributed.rank_hook import name_ranks
from gradsan.guarding.create import guard
from gradsan.guarding.findings import Counts
from gradsan.guarding.optimizer import Guard
from gradsan.guarding.report.step_report import NonFiniteError, StepReport

__all__ = ["Counts", "Guard", "NonFiniteError", "StepReport", "guard", "name_ranks"]
