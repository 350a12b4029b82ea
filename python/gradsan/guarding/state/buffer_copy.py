"""One buffer, and the copy of it that a bad step can return to."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from gradsan.compat.modules import version_of

# Copying this much takes about as long as the rest of a small model's guarded step.
LARGE_BYTES = 2**20

# Guards that share a module share its copies. With one each, a step that one guard skips would undo all that
# the other's steps had done. A copy holds its owner, so the id in its key stays taken.
shared_copies: "weakref.WeakValueDictionary[tuple[int, str], BufferCopy]" = weakref.WeakValueDictionary()


def form_of(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.layout)


class BufferCopy:
    def __init__(
        self, owner: nn.Module | Tensor, table: dict[str, Any], key: str, is_statistic: bool = False
    ) -> None:
        """`owner` is a module, or a frozen parameter that is treated as a buffer."""
        self.owner, self.table, self.key, self.is_statistic = owner, table, key, is_statistic
        self.copy: Tensor | None = None
        self.on_host = False  # whether the copy is needed too seldom to be worth a GPU's memory
        self.tensor, self._version = self.live, version_of(self.live)
        self.has_changed = False  # since the copy was made, as far as `note_writes` has seen

    @property
    def live(self) -> Tensor | None:
        return self.table[self.key] if self.key in self.table else None  # noqa: SIM401, a scripted one has no get

    @property
    def is_large(self) -> bool:
        live = self.live
        return not self.is_statistic and live is not None and live.numel() * live.element_size() > LARGE_BYTES

    def note_writes(self) -> None:
        self.has_changed |= self.was_written()
        self.tensor = self.live
        self._version = version_of(self.tensor)

    def was_written(self) -> bool:
        """Since `note_writes` or `save`. A write through `.data` does not show."""
        return self.live is not self.tensor or version_of(self.tensor) != self._version

    def save(self) -> None:
        live = self.live
        if live is None:
            self.copy = None
        elif self.copy is not None and self.fits():
            self.copy.copy_(live.detach())
        else:
            self._hold(live)
        self.note_writes()
        self.has_changed = False

    def fits(self) -> bool:
        """Whether the buffer can be saved with a plain `copy_`."""
        live, copy = self.live, self.copy
        if live is None or copy is None or live.layout is not torch.strided:
            return False
        return form_of(live) == form_of(copy) and copy.device == self._home(live)

    def follow_cast(self) -> None:
        """After `model.half()` or `model.to(device)`, the good value is the copy under the same cast."""
        live, copy = self.live, self.copy
        if (
            live is not None
            and copy is not None
            and (copy.dtype, copy.device) != (live.dtype, self._home(live))
        ):
            self._hold(copy.to(live.device, live.dtype))

    def _home(self, live: Tensor) -> torch.device:
        return torch.device("cpu") if self.on_host and type(live) in (Tensor, nn.Parameter) else live.device

    def _hold(self, values: Tensor) -> None:
        with torch.inference_mode(False):
            new = values.detach().to(self._home(values), copy=True)
        old = self.copy
        movable = old is not None and {old.device.type, new.device.type} <= {"cpu", "cuda"}
        if old is not None and movable and type(old) is type(new) is Tensor and old.layout is new.layout:
            old.data = new  # the same object, since another guard may have it in its lists
        else:
            self.copy = new

    def restore(self) -> None:
        live, copy = self.live, self.copy
        if live is None or copy is None:
            self.table[self.key] = None if copy is None else copy.clone()
        elif live is not self.tensor or live.layout is not torch.strided:
            # The new tensor may be a view of the user's data.
            self.table[self.key] = copy.to(live.device, live.dtype, copy=True)
        elif live.shape != copy.shape or 0 in live.stride():
            live.data = copy.to(live.device, live.dtype, copy=True)
        else:
            with torch.inference_mode(live.is_inference()):
                live.data.copy_(copy)  # through `.data`, so that a graph that holds it stays usable
        self.note_writes()

    def restore_bad_values(self, limit: float | None) -> None:
        """For a copy that is many steps old: replaces NaN, and any value above this size."""
        live, copy = self.live, self.copy
        if live is None or copy is None or live.shape != copy.shape or not _can_mask(live):
            self.restore()
            return
        with torch.inference_mode(live.is_inference()):
            values = live.data
            bad = values.isnan()
            if limit is not None:
                bad |= values.abs() > min(limit, torch.finfo(values.dtype).max)
            values[bad] = copy[bad.to(copy.device)].to(values)


def _can_mask(live: Tensor) -> bool:
    dense = type(live) in (Tensor, nn.Parameter) and live.layout is torch.strided and 0 not in live.stride()
    return dense and live.element_size() > 1
