"""Replays a step to find the operation, or the samples, that made a NaN or Inf."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradsan.diagnose.origin.result import Origin
from gradsan.diagnose.origin.rng import RngState, rng_state

__all__ = ["Origin", "find_origin", "find_samples", "rng_state"]


def find_origin(loss_fn: Callable[[], Tensor], model: nn.Module, rng: RngState | None = None) -> Origin:
    """Replay a step, and find the first operation whose NaN or Inf reaches the loss or a gradient.

    The step is run in the caller's grad mode, both eagerly and as given, compiled or scripted.
    Weights, gradients, buffers, modes and random streams are left as they were, also if `loss_fn` raises.

    Args:
        loss_fn: Runs the forward pass on the batch that failed, and returns the loss. It is called several
            times, and must not call `backward` or step an optimizer.
        model: Gives modules and weights their names.
        rng: What `rng_state()` returned just before the step that failed. Without it the replays start
            from the present state, and may draw other dropout masks than that step did.
    """
    # Most runs never get here, so `import gradsan` does not pay for it.
    from gradsan.diagnose.origin.search import search

    return search(loss_fn, model, rng)


def find_samples(
    loss_of: Callable[[Any], Tensor], batch: Any, model: nn.Module, rng: RngState | None = None
) -> list[int]:
    """The sorted row numbers of `batch` that make `loss_of(batch)` or its gradient non-finite.

    Without those rows the step is finite. The list is empty if the step does not fail, or if broken
    weights make every part of the batch fail. Like `find_origin`, it leaves everything as it was.

    Args:
        loss_of: Runs the forward pass on the batch that it is given, and returns the loss. For each bad
            row it is called about 1.5 * log2(rows) times, on batches made of some of the rows.
        batch: A tensor, or tuples, lists and mappings of them, with the samples in the first dimension.
        model: The module that `loss_of` runs.
        rng: What `rng_state()` returned just before the step that failed.
    """
    from gradsan.diagnose.origin.samples import search_samples

    return search_samples(loss_of, batch, model, rng)
