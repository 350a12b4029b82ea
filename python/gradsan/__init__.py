"""Finds, repairs and explains NaN and Inf in PyTorch training."""

from gradsan.diagnose.incident import Incident
from gradsan.diagnose.origin import Origin, find_origin, find_samples, rng_state
from gradsan.diagnose.summary import Summary, summary
from gradsan.guarding import Guard, NonFiniteError, guard, name_ranks
from gradsan.ops import clip_grad_norm_, grads, sanitize, scan
from gradsan.protection import Protection, protect
from gradsan.stats import Stats
from gradsan.version import __version__

__all__ = [
    "Guard",
    "Incident",
    "NonFiniteError",
    "Origin",
    "Protection",
    "Stats",
    "Summary",
    "__version__",
    "clip_grad_norm_",
    "find_origin",
    "find_samples",
    "grads",
    "guard",
    "name_ranks",
    "protect",
    "rng_state",
    "sanitize",
    "scan",
    "summary",
]
