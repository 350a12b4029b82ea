"""explain=True: keeps the batches of the step in progress, and replays the first step that is not finite."""

import copy
import logging
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from gradsan.diagnose.origin import Origin, find_origin
from gradsan.diagnose.origin.ranks import refuse_split
from gradsan.diagnose.origin.rng import RngState, rng_state
from gradsan.distributed.collectives import has_peers

logger = logging.getLogger("gradsan")


class _Pass(NamedTuple):
    loss_of: Callable[[Any], Tensor]
    batch: Any
    rng: RngState

    def loss(self) -> Tensor:
        return self.loss_of(_repacked(self.batch))


def _repacked(batch: Any) -> Any:
    """The same tensors in new containers, since a training step may pop the labels."""
    return tree_map(lambda leaf: copy.copy(leaf) if isinstance(leaf, MutableMapping) else leaf, batch)


class Explainer:
    def __init__(self, model: nn.Module) -> None:
        try:
            refuse_split(model)
        except ValueError as error:
            raise ValueError(f"explain=True will not work here: {error}") from None
        self._model = model
        self._passes: list[_Pass] = []
        self._stale = False
        self.waiting = True
        self.origin: Origin | None = None

    def record(self, loss_of: Callable[[Any], Tensor], batch: Any) -> None:
        """Call just before a forward pass, which `loss_of(batch)` must be able to repeat."""
        if self._stale:
            self._passes, self._stale = [], False
        if self.waiting:
            untouched = tree_map_only(Tensor, Tensor.clone, _repacked(batch))  # the step may write to its own
            self._passes.append(_Pass(loss_of, untouched, rng_state()))

    def stepped(self) -> None:
        # Not dropped yet, since another optimizer may step on the same pass.
        self._stale = True

    def explain(self, step: int) -> None:
        """Each rank replays its own batches. One that finds nothing leaves the word to the others."""
        passes, self._passes, self.waiting = self._passes, [], False
        where = f"step {step} on rank {dist.get_rank()}" if has_peers() else f"step {step}"

        for number, recorded in enumerate(passes, 1):
            try:
                self.origin = find_origin(recorded.loss, self._model, recorded.rng)
            except Exception as error:  # the run can go on without an explanation
                logger.warning("%s could not be replayed: %r", where, error)
                return
            if self.origin.found:
                which = f", batch {number} of {len(passes)}" if len(passes) > 1 else ""
                logger.warning("%s%s, replayed:\n%s", where, which, self.origin)
                return
        logger.log(logging.INFO if has_peers() else logging.WARNING, "%s, replayed:\n%s", where, self.origin)
