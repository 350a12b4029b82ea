"""Keeps a copy of each buffer as it was after the last good step, to put back after a bad one."""

import logging
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gradsan import _native
from gradsan.arrays import local_part
from gradsan.diagnose.incident import TensorFigures
from gradsan.guarding.aliases import WeightMemory
from gradsan.guarding.findings import NOTHING
from gradsan.guarding.roster import Roster
from gradsan.guarding.weights import is_readable
from gradsan.names import join
from gradsan.ops import scan
from gradsan.stats import Stats
from gradsan.text import printable

# A larger buffer is read at every step, but copied only once it has been seen to change. Version counters
# cannot serve alone: BatchNorm's kernels and writes through `.data` pass them by.
LARGE_BYTES = 2**20

logger = logging.getLogger("gradsan")
_shape = operator.attrgetter("shape")


def _figures(stats: Stats) -> tuple[int, int, int, int, float]:
    return stats.nan, stats.posinf, stats.neginf, stats.numel, stats.norm


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None or tensor.is_inference() else tensor._version


def _is_small(tensor: Tensor | None) -> bool:
    return tensor is None or tensor.numel() * tensor.element_size() <= LARGE_BYTES


def _form(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device, tensor.layout)


def _is_expanded(tensor: Tensor) -> bool:
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class Buffer:
    """One entry of a module's `_buffers`."""

    record: _native.BufferRecord

    def __init__(self, module: nn.Module, key: str, name: str) -> None:
        self.module, self.key, self.name = module, key, name
        self.tensor: Tensor | None = None  # the buffer that `copy` was made of
        self.copy: Tensor | None = None
        self.renew()

    @property
    def live(self) -> Tensor | None:
        table = self.module._buffers
        return table[self.key] if self.key in table else None  # noqa: SIM401, a scripted module's has no get

    def renew(self) -> None:
        """Take the present value to be good."""
        live = self.live
        if live is not None and (nn.parameter.is_lazy(live) or live.is_meta):
            raise ValueError(
                f"cannot protect buffer {printable(self.name)}, which has no values yet: "
                "load the model, or run one forward pass through a lazy one, before guard()"
            )
        found = scan([live if is_readable(live) else None])
        if found.nan and self.copy is not None and self.record.finite and _form(live) == _form(self.copy):
            self.tensor, self.record.changes = live, True  # keep the good copy, for the next step to restore
            return
        if found.nan:
            logger.warning("buffer %s holds NaN, and there is no good value to restore", printable(self.name))
        self.record = _native.BufferRecord(*_figures(found), _is_small(live))
        self.save()

    def __getstate__(self) -> tuple[Any, ...]:
        # A tensor that was replaced may hold a graph, which cannot be copied. Any other object serves.
        tensor = self.tensor if self.tensor is self.live else self.copy
        return self.module, self.key, self.name, tensor, self.copy, bytes(self.record), self.has_moved()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.module, self.key, self.name, self.tensor, self.copy, record, moved = state
        self.record = _native.BufferRecord.from_bytes(record)
        self.record.changes |= moved
        self.version = _version(self.tensor)  # a copied tensor counts anew

    def has_moved(self) -> bool:
        return self.live is not self.tensor or _version(self.live) != self.version

    def differs(self) -> bool:
        live, copy = self.live, self.copy
        if live is None or copy is None or live.layout is not torch.strided:
            return False
        # Comparing whole DTensors would be a collective.
        return not torch.equal(local_part(live), local_part(copy.to(live.device)))

    def settle(self, found: Stats, skipped: bool) -> bool:
        """Save or restore. True if the buffer had turned non-finite."""
        if self.has_moved():
            self.record.changes = True
        action = self.record.judge(*_figures(found), skipped and not self._is_rebuilt_cache())
        if action == "save":
            self.save()
        elif action != "leave":
            self.restore()
        return action == "mend"

    def would_mend(self, found: Stats) -> bool:
        trial = _native.BufferRecord.from_bytes(bytes(self.record))
        return trial.judge(*_figures(found), False) == "mend"

    def _is_rebuilt_cache(self) -> bool:
        # The module may remember the new size in a plain attribute, which cannot be rolled back with it.
        in_checkpoints = self.key not in getattr(self.module, "_non_persistent_buffers_set", ())
        return not in_checkpoints and _form(self.live) != _form(self.copy)

    def save(self) -> None:
        live = self.live
        if live is not self.tensor:  # a new tensor has not been seen to change
            self.record.changes = _is_small(live)
        self.tensor, self.version = live, _version(live)
        if live is None:
            self.copy = None
        elif self.copy is not None and _form(live) == _form(self.copy) and live.layout is torch.strided:
            self.copy.copy_(live.detach())
        else:
            # Large integer constants are often quantized weights, for which a GPU has no room twice.
            parked = not (self.record.changes or live.is_floating_point() or live.is_complex())
            with torch.inference_mode(False):
                self.copy = live.detach().to("cpu" if parked else live.device, copy=True)

    def restore(self) -> None:
        live, copy = self.live, self.copy
        if live is None or copy is None:
            self.module._buffers[self.key] = None if copy is None else copy.clone()
        elif live is not self.tensor or live.layout is not torch.strided:
            # The new tensor may be a view of the user's data. A new device or dtype comes from `model.to`.
            self.module._buffers[self.key] = copy.to(live.device, live.dtype, copy=True)
        elif live.shape != copy.shape:
            live.data = copy.to(live.device, live.dtype, copy=True)
        elif not _is_expanded(live):
            with torch.inference_mode(live.is_inference()):
                live.data.copy_(copy)  # through `.data`, so that a graph that holds it stays usable
        self.save()


def _standing(entry: Buffer) -> object:
    """When this changes, the buffers must be sorted anew."""
    return id(entry.tensor), id(entry.copy), entry.record.finite


class Buffers:
    """Those of a model. Each step has them scanned, and then settled by its verdict."""

    def __init__(self, entries: Iterable[Buffer] = ()) -> None:
        """`follow` must come next."""
        self.entries = list(entries)

    def follow(self, roster: Roster) -> None:
        """Keep the copies of the buffers that are still there, and make copies of new ones."""
        modules, known = roster.modules, {(entry.module, entry.key): entry for entry in self.entries}
        # A new module may take over an old one's tensors, as SyncBatchNorm does.
        orphans = {id(entry.tensor): entry for entry in self.entries if entry.module not in modules}
        weights = WeightMemory(roster)
        entries, large = [], set()
        for module, prefix in modules.items():
            for key, live in module._buffers.items():
                if id(live) in large:  # layers may share one large table
                    continue
                entry = known.get((module, key))
                if entry is None and (entry := orphans.pop(id(live), None)):
                    entry.module, entry.key, entry.name = module, key, join(prefix, key)
                if (entry is None or entry.tensor is None) and weights.holds(live):
                    continue  # restoring a view of a weight would undo that weight's last update
                entries.append(entry or Buffer(module, key, join(prefix, key)))
                if not entries[-1].record.changes:
                    large.add(id(live))
        self.entries, self.names = entries, [entry.name for entry in entries]
        self._tables: list[Any] = [module._buffers for module in modules]
        self._note_tensors()

    def _note_tensors(self) -> None:
        self._held = [live for table in self._tables for live in table.values()]
        self._tensors = [live for live in self._held if live is not None]
        self._shapes: list[torch.Size] | None = list(map(_shape, self._tensors))
        self._readable = [entry.live if is_readable(entry.live) else None for entry in self.entries]
        self._sort()

    def _sort(self) -> None:
        """Set apart the usual buffers, small and finite, which a few calls can copy together."""
        self._unusual: list[int] = []
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for index, entry in enumerate(self.entries):
            live, copy = entry.live, entry.copy
            if live is None and copy is None:
                continue
            alike = live is entry.tensor and _form(live) == _form(copy)
            plain = type(live) is Tensor and live.layout is torch.strided
            if alike and plain and entry.record.changes and entry.record.finite:
                assert live is not None and copy is not None
                copies, lives = groups.setdefault((live.device, live.dtype), ([], []))
                copies.append(copy)
                lives.append(live)
            else:
                self._unusual.append(index)
        self._groups = list(groups.values())

    def is_current(self) -> bool:
        """False once a buffer was added, removed, rebound or resized."""
        return _native.holds(self._tables, self._held) and self._shapes == list(map(_shape, self._tensors))

    def renew(self, module: nn.Module | None = None) -> None:
        """Take the present values of one module's buffers, or of all, to be good."""
        for entry in self.entries:
            if module in (None, entry.module):
                entry.renew()
        self._shapes = None  # so that `is_current` is false, and the next step sorts them anew

    def adopt(self, records: list[_native.BufferRecord]) -> None:
        """Take over from a device that has been keeping the copies."""
        for entry, record in zip(self.entries, records, strict=True):
            entry.record = record
        self._sort()

    def scan(self) -> Stats:
        return scan(self._readable) if self.entries else NOTHING

    def would_mend(self, found: Stats) -> bool:
        """Whether `settle` will find one that has turned non-finite."""
        return any(self.entries[index].would_mend(found[index]) for index in found.bad)

    def _audit(self) -> None:
        """Compare the buffers that seem constant with their copies, for changes that leave no other trace."""
        for entry in self.entries:
            if not entry.record.changes and (entry.has_moved() or entry.differs()):
                entry.record.changes = True

    def settle(self, found: Stats, skipped: bool, audit: bool) -> list[TensorFigures]:
        """Save the buffers, or restore them. Returns those that had turned non-finite."""
        if not self.entries:
            return []
        if audit:
            self._audit()
        unusual = self._unusual
        usual_went_bad = not found.finite and found.nonfinite > sum(found[i].nonfinite for i in unusual)
        if skipped or usual_went_bad:
            unusual = list(range(len(self.entries)))
        else:
            with torch.no_grad():
                for copies, lives in self._groups:
                    torch._foreach_copy_(copies, lives)
        if not unusual:
            return []

        entries = [self.entries[index] for index in unusual]
        before = list(map(_standing, entries))
        mended = [
            TensorFigures.of(entry.name, found[index])
            for index, entry in zip(unusual, entries, strict=True)
            if entry.settle(found[index], skipped)
        ]
        if before != list(map(_standing, entries)):
            self._note_tensors()
        return mended
