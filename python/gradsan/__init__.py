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

import importlib
from typing import TYPE_CHECKING

from gradsan.ops import clip_grad_norm_, grads, sanitize, scan
from gradsan.stats import Stats
from gradsan.version import __version__

# These take three quarters of the time to import, and no program needs them all.
_IMPORTED_AT_FIRST_USE = {
    "diagnose.incident": ("Incident",),
    "diagnose.origin": ("Origin", "find_origin", "find_samples", "rng_state"),
    "diagnose.summary": ("Summary", "summary"),
    "guarding": ("Guard", "NonFiniteError", "guard", "name_ranks"),
    "protection": ("Protection", "protect"),
}

if TYPE_CHECKING:
    from gradsan.diagnose.incident import Incident
    from gradsan.diagnose.origin import Origin, find_origin, find_samples, rng_state
    from gradsan.diagnose.summary import Summary, summary
    from gradsan.guarding import Guard, NonFiniteError, guard, name_ranks
    from gradsan.protection import Protection, protect
else:

    def __getattr__(name: str) -> object:
        for module, names in _IMPORTED_AT_FIRST_USE.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"gradsan.{module}"), name))
        raise AttributeError(f"module 'gradsan' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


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
