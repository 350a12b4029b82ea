"""explain=True: keeps the batches of the step in progress, and replays the first one that is not finite."""

import copy
import logging
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradsan.diagnose.nesting import rebuilt
from gradsan.diagnose.origin import Origin, find_origin, find_samples
from gradsan.diagnose.origin.ranks import refuse_split
from gradsan.diagnose.origin.rng import RngState, rng_state
from gradsan.diagnose.origin.rows import count_rows
from gradsan.distributed.collectives import has_peers
from gradsan.text import first_few

logger = logging.getLogger("gradsan")

_LISTED_ROWS = 16


class Explanation(NamedTuple):
    origin: Origin | None = None
    batch: Any = None
    rows: list[int] | None = None


class _Pass(NamedTuple):
    loss_of: Callable[[Any], Tensor]
    batch: Any
    rng: RngState
    place: str  # in the data

    def loss(self) -> Tensor:
        # A replay undoes writes to tensors itself, and would name a clone as the first reader of their NaN.
        return self.loss_of(rebuilt(self.batch, _same_tensors))


def _same_tensors(part: Any) -> Any:
    """For `rebuilt`: a training step may pop the labels from its batch."""
    if isinstance(part, Mapping) and not isinstance(part, dict | UserDict):
        return copy.copy(part)  # such as a TensorDict, which a plain dict cannot stand in for
    return part


def _cloned_tensors(part: Any) -> Any:
    """For `rebuilt`: it may also write to them."""
    return part.clone() if isinstance(part, Tensor) else _same_tensors(part)


class Explainer:
    def __init__(self, model: nn.Module) -> None:
        try:
            refuse_split(model)
        except ValueError as error:
            raise ValueError(f"explain=True will not work here: {error}") from None
        self._model = model
        self._passes: list[_Pass] = []  # of the step in progress
        self._place = ""
        self._stale = False

    def begin_batch(self, epoch: int, batch: int) -> None:
        self._place = f"epoch {epoch}, batch {batch}"

    def record(self, loss_of: Callable[[Any], Tensor], batch: Any) -> None:
        """Call just before a forward pass, which `loss_of(batch)` must be able to repeat."""
        if self._stale:
            self._passes, self._stale = [], False
        self._passes.append(_Pass(loss_of, rebuilt(batch, _cloned_tensors), rng_state(), self._place))

    def stepped(self) -> None:
        # Not dropped yet, since another optimizer may step on the same pass.
        self._stale = True

    @torch.enable_grad()  # a trainer may step under no_grad, and a replay keeps its caller's mode
    def explain(self, step: int, only_this_batch: bool) -> Explanation:
        """Each rank replays its own batches. One that finds nothing leaves the word to the others."""
        where = f"step {step} on rank {dist.get_rank()}" if has_peers() else f"step {step}"
        origin = None
        for recorded in self._passes:
            if only_this_batch and recorded.place != self._place:
                continue
            try:
                origin = find_origin(recorded.loss, self._model, recorded.rng)
            except Exception as error:  # find_origin has logged the NaN behind it, if there is one
                return self._blame(where, recorded, None, f"raised in the replay: {error!r}")
            if origin.found:
                return self._blame(where, recorded, origin, f"replayed:\n{origin}")
        outcome = "has no forward pass to replay" if origin is None else f"replayed:\n{origin}"
        logger.log(logging.INFO if has_peers() else logging.WARNING, "%s, %s", where, outcome)
        return Explanation(origin)

    def _blame(self, where: str, recorded: _Pass, origin: Origin | None, outcome: str) -> Explanation:
        try:
            rows = find_samples(recorded.loss_of, recorded.batch, self._model, recorded.rng)
            named = _name_rows(rows, count_rows(recorded.batch))
        except Exception as error:  # not every batch has rows, and not every model takes a part of one
            rows, named = None, ""
            outcome += f"\nIts bad rows could not be found: {error!r}" * (origin is not None)
        logger.warning("%s, %s%s, %s", where, recorded.place, named, outcome)
        return Explanation(origin, recorded.batch, rows)


def _name_rows(rows: list[int], size: int) -> str:
    if not rows:
        return ""
    if len(rows) == size > 1:
        return ", every row"
    listed = first_few(list(map(str, rows)), _LISTED_ROWS)
    return f", row {listed}" if len(rows) == 1 else f", rows {listed}"
