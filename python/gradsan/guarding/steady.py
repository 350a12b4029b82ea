"""What wait=False needs of a setup, and when a step can be left to the device."""

import torch
from torch import Tensor

from gradsan.backends import chosen
from gradsan.backends.portable import PortableBackend
from gradsan.guarding.buffers import Buffers
from gradsan.guarding.device_judge import can_copy
from gradsan.guarding.roster import Roster
from gradsan.text import printable

# Copying or unpickling one of these drops the flag by which it says that it obeys `found_inf`.
_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)


def check_setup(roster: Roster, buffers: Buffers) -> None:
    for optimizer in roster.optimizers:
        obeys = isinstance(optimizer, _FUSED) or getattr(optimizer, "_step_supports_amp_scaling", False)
        if not (obeys and all(group.get("fused") for group in optimizer.param_groups)):
            raise ValueError(
                f"wait=False needs a fused optimizer, which can skip a step on the device, and this "
                f"{type(optimizer).__name__} is not one. Use Adam, AdamW, SGD or Adagrad with fused=True in "
                "every group; loading an unfused checkpoint clears that."
            )
    lives = [live for buffer in buffers.entries if (live := buffer.live) is not None]
    devices = sorted({str(tensor.device) for tensor in (*roster.parameters, *lives)})
    if len(devices) > 1:
        raise ValueError(f"wait=False needs all parameters and buffers on one device, not on {devices}")
    if devices and isinstance(chosen[devices[0]], PortableBackend):
        raise ValueError(f"wait=False needs gradsan's own kernels, and there are none for {devices[0]}")
    for buffer in buffers.entries:
        old, new = buffer.tensor, buffer.live
        moved = old is None or new is None or (old.device, old.dtype) != (new.device, new.dtype)
        if new is not old and not moved:
            raise ValueError(
                f"buffer {printable(buffer.name)} was rebound to a new tensor, which wait=False cannot undo "
                "on the device. Update it in place, or use wait=True."
            )


class Steady:
    """Tells whether all is as it was when the device was last handed the records."""

    def __init__(self, roster: Roster, buffers: Buffers) -> None:
        self._roster, self._buffers = roster, buffers
        # A fused optimizer makes a parameter's state even in a step that it skips, and SGD leaves that
        # uninitialised. So the first update of each parameter waits.
        self._updated: set[Tensor] = set()
        self._settings: object = None

    def remember(self, updated: bool) -> None:
        """After a step that waited."""
        roster, entries = self._roster, self._buffers.entries
        if (settings := self._read_settings()) != self._settings:
            self._settings, self._updated = settings, set()
        if updated:
            self._updated.update(parameter for parameter in roster.parameters if parameter.grad is not None)
        self._new = [parameter for parameter in roster.parameters if parameter not in self._updated]
        self._copied = [entry.live for entry in entries if can_copy(entry) and entry.live is not None]
        self._addresses = list(map(Tensor.data_ptr, self._copied))
        self._constant = [entry for entry in entries if not (entry.record.changes and can_copy(entry))]

    def forget(self) -> None:
        self._settings = None

    def holds(self) -> bool:
        return (
            self._settings == self._read_settings()
            and self._roster.is_current()
            and self._buffers.is_current()
            and all(parameter.grad is None for parameter in self._new)
            and self._addresses == list(map(Tensor.data_ptr, self._copied))
            and not any(entry.has_moved() for entry in self._constant)
        )

    def _read_settings(self) -> object:
        """What changes when state must be made anew, as after it was removed or emptied."""
        roster = self._roster
        return (
            [parameter.device for parameter in roster.parameters[:1]],
            [(len(o.state), list(o.state.values()).count({})) for o in roster.optimizers],
            [(group.get("fused"), bool(group.get("momentum"))) for group in roster.groups()],
        )
