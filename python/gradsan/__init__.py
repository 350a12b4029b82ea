"""Finds, repairs and explains NaN and Inf in PyTorch training.

To keep a run alive:
    guard           wraps an optimizer, so that bad steps are skipped or rolled back
    protect         does that to every optimizer that steps inside a `with` block
    name_ranks      has the guard say which DDP rank a bad gradient came from

To find the cause:
    find_origin     replays a step, and names the operation and the line that made a NaN
    find_samples    names the rows of a batch that are at fault
    summary         tabulates a model's weights, gradients and buffers

To check or repair tensors:
    scan, sanitize, clip_grad_norm_

Lightning and transformers take the `GuardCallback` of `gradsan.integrations.lightning` or
`gradsan.integrations.transformers`. `import gradsan` loads neither library.
"""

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
