"""The losses that were sent backward, for the steps that follow them."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradsan.compat.dynamo import compiles_only_callees, never_compiled
from gradsan.compat.global_patches import Function
from gradsan.compat.torch_patches import is_in_backward

_MOST_LOSSES = 1024  # in a loop that never steps


class Losses(threading.local):
    """A step watches those since the step before, as does each optimizer that steps before the next loss."""

    def __init__(self) -> None:
        self._values: deque[Tensor | float] = deque(maxlen=_MOST_LOSSES)
        self._takers: set[int] = set()
        self._is_scaled = False

    def take(self, taker: object) -> Sequence[Tensor | float]:
        is_new = id(taker) not in self._takers
        self._takers.add(id(taker))
        self._is_scaled = False
        return self._values if is_new else ()

    @compiles_only_callees
    def backward(
        self, original: Function, tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """`torch.autograd.backward`, which `Tensor.backward` calls. What comes with a gradient is no loss."""
        result = original(tensors, grad_tensors, *args, **kwargs)
        if grad_tensors is None and not self._is_scaled:
            self._add(tensors)
        return result

    @never_compiled
    def scale(self, original: Function, scaler: Any, outputs: Any) -> Any:
        """`GradScaler.scale`. The scaled loss moves with the scale, and may overflow by that alone."""
        if scaler.is_enabled():
            self._add(outputs)
            self._is_scaled = True
        return original(scaler, outputs)

    @never_compiled
    def _add(self, tensors: Any) -> None:
        if is_in_backward():  # as of a checkpointed block
            return
        if self._takers:
            self._values.clear()
            self._takers.clear()
        for loss in tensors if isinstance(tensors, list | tuple) else (tensors,):
            if (
                isinstance(loss, Tensor)
                and loss.numel() == 1
                and loss.is_floating_point()
                and not loss.is_meta
            ):
                self._values.append(loss.item() if type(loss) is Tensor and loss.is_cpu else loss.detach())
