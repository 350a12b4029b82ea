"""Finds the frozen parameters that serve as buffers, as the statistics of Keras's BatchNorm do.

Nothing marks them. So the smallest frozen parameters are copied to host memory, and one that is seen to
change is a buffer from then on.
"""

import torch
from torch import Tensor, nn

from gradsan.compat.module_tables import parameter_table
from gradsan.compat.wrappers import is_flattened
from gradsan.guarding.state.buffer_copy import BufferCopy, shared_copies
from gradsan.guarding.state.tensors import GuardedTensors, is_readable, is_trained
from gradsan.ops import scan
from gradsan.stats import Stats

MOST_BYTES = 2**26  # for all the copies: the frozen base of a fine-tune may be larger than host memory


def _differ(found: Stats, kept: Stats) -> bool:
    """Prototypes keep their length as they turn. A GPU and the host round a norm apart, but no extreme."""
    return (found.min, found.max) != (kept.min, kept.max) or abs(found.norm - kept.norm) > 1e-5 * kept.norm


class FrozenParameters:
    def __init__(self) -> None:
        self.written: dict[BufferCopy, str] = {}  # with their names
        self._unwritten: dict[Tensor, tuple[BufferCopy, str, Stats]] = {}  # with names and figures
        self._trained: set[Tensor] = set()  # a GAN freezes each of its parts in turn

    def follow(self, tensors: GuardedTensors) -> None:
        named = tensors.named()
        self._trained = {p for p in named if p in self._trained or is_trained(p)}
        self.written = {entry: named[entry.owner] for entry in self.written if entry.owner in named}  # type: ignore[index]
        plain = (
            p for p in named if type(p) is nn.Parameter and p not in self._trained and not is_flattened(p)
        )
        known, self._unwritten, room = self._unwritten, {}, MOST_BYTES
        for parameter in sorted(plain, key=torch.numel):
            if not (parameter.is_floating_point() and is_readable(parameter)):
                continue
            if (room := room - parameter.numel() * parameter.element_size()) < 0:
                break
            entry = shared_copies.get((id(parameter), ""))
            if parameter in known:
                self._unwritten[parameter] = known[parameter]
            elif entry not in self.written:
                self._keep(parameter, entry or new_copy(parameter), named[parameter])

    def _keep(self, parameter: Tensor, entry: BufferCopy, name: str, renew: bool = False) -> None:
        if renew or entry.copy is None:
            entry.save()
        if not (stats := scan(entry.copy, detail=True)).nan:  # packed 4-bit weights spell NaN
            self._unwritten[parameter] = entry, name, stats

    def renew(self, module: nn.Module | None) -> None:
        """After a load, which is no write of the forward pass."""
        for parameter in list(self._unwritten if module is None else parameter_table(module).values()):
            if parameter in self._unwritten and is_readable(parameter):
                entry, name, _ = self._unwritten.pop(parameter)
                self._keep(parameter, entry, name, renew=True)
            elif (shared := shared_copies.get((id(parameter), ""))) in self.written:
                shared.save()

    def notice_writes(self) -> bool:
        """Returns whether `written` has changed. It waits for a GPU."""
        if not (self.written or self._unwritten):
            return False
        before = list(self.written)
        self.written = {entry: name for entry, name in self.written.items() if not is_trained(entry.owner)}  # type: ignore[arg-type]
        candidates = [p for p in self._unwritten if not is_trained(p) and is_readable(p)]
        for (_, found), parameter in zip(scan(candidates, detail=True).items(), candidates, strict=True):
            entry, name, kept = self._unwritten[parameter]
            if not entry.fits():  # it was cast
                self._keep(parameter, entry, name, renew=True)
            # A bit that flips by itself leaves the version alone.
            elif entry.was_written() if found.nonfinite else _differ(found, kept):
                self.written[entry] = name
                del self._unwritten[parameter]
        return before != list(self.written)


def new_copy(parameter: Tensor) -> BufferCopy:
    entry = shared_copies[id(parameter), ""] = BufferCopy(parameter, {"": parameter}, "")
    entry.on_host = True
    return entry
