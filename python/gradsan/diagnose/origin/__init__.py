"""Replays a step to find the operation that made a NaN or Inf."""

from collections.abc import Callable

from torch import Tensor, nn

from gradsan.diagnose.origin.result import Origin
from gradsan.diagnose.origin.rng import RngState, rng_state

__all__ = ["Origin", "find_origin", "rng_state"]


def find_origin(loss_fn: Callable[[], Tensor], model: nn.Module, rng: RngState | None = None) -> Origin:
    """Replay a step, and find the first operation whose NaN or Inf reaches the loss or a gradient.

    Weights, gradients, buffers, modes and random streams are left as they were, also if `loss_fn` raises.

    Args:
        loss_fn: Runs the forward pass on the batch that failed, and returns the loss. It is called up to
            five times, and must not call `backward` or step an optimizer.
        model: Gives modules and weights their names.
        rng: What `rng_state()` returned just before the step that failed. Without it the replays start
            from the present state, and may draw other dropout masks than that step did.
    """
    # Most runs never get here, so `import gradsan` does not pay for it.
    from gradsan.diagnose.origin.search import search

    return search(loss_fn, model, rng)
