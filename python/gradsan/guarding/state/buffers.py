"""A model's buffers: scanned at each step, and then saved or put back as csrc/guard/buffers.h decides."""

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor, nn

from gradsan import _native
from gradsan.compat.module_tables import buffer_table
from gradsan.compat.modules import is_running_statistic
from gradsan.compat.tensors import copy_each
from gradsan.diagnose.incident import TensorFigures
from gradsan.guarding.findings import NOTHING
from gradsan.guarding.state.buffer_copy import BufferCopy, form_of, shared_copies
from gradsan.guarding.state.frozen import FrozenParameters
from gradsan.guarding.state.tensors import GuardedTensors, is_readable
from gradsan.names import join
from gradsan.ops import scan
from gradsan.stats import Stats
from gradsan.text import printable


def _scan(tensors: Iterable[Tensor | None]) -> Stats:
    return scan([tensor if is_readable(tensor) else None for tensor in tensors])


def _kinds(entries: Iterable[BufferCopy]) -> bytes:
    return bytes(entry.is_statistic for entry in entries)


def _limit_for_large(entry: BufferCopy, found: Stats, kept: Stats) -> float | None:
    """The size above which a skipped step's values are bad, or None if it does not seem to have made any.

    The copy is many steps old, so the buffer may well have grown, or gained Inf, in a good step.
    """
    limit = _native.BUFFER_GROWTH * max(kept.max_abs, _native.BUFFER_GROWTH)
    has_exploded = found.posinf > kept.posinf or found.max_abs > limit
    if entry.was_written():
        return limit if has_exploded or found.neginf > kept.neginf else None
    # A write through `.data` does not show when it came. -Inf alone is then more likely a mask.
    return limit if has_exploded and not entry.has_changed else None


class Buffers:
    """Small buffers are saved at every good step. Large ones only when the weights are checked."""

    def __init__(self, tensors: GuardedTensors, on_device: bool, warn: Callable[[str], None]) -> None:
        """`on_device` keeps even large copies beside their buffers, for a device that judges alone."""
        self._tensors, self._on_device, self._warn = tensors, on_device, warn
        self.frozen = FrozenParameters()
        self.name_of: dict[BufferCopy, str] = {}
        self._before_window: dict[BufferCopy, Tensor | None] = {}

    # Following the model

    def is_current(self) -> bool:
        """False once a buffer was added, removed, rebound or resized."""
        has_shapes = not self._shapes or self._shapes == _native.shapes_of(self._sized)
        return self._is_indexed and has_shapes and _native.holds(self._tables, self._held)

    def follow(self) -> None:
        """Keeps the copies of the buffers that are still there, and makes copies of new ones."""
        modules = self._tensors.modules
        # A new module may take over an old one's tensors, as SyncBatchNorm does.
        orphans = {id(entry.tensor): entry for entry in self.name_of if entry.owner not in modules}
        name_of, large = {}, set()
        for module, prefix in modules.items():
            for key, live in buffer_table(module).items():
                name, is_statistic = join(prefix, key), is_running_statistic(module, key)
                if id(live) in large or not self._needs_copy(live, name, is_statistic):
                    continue  # layers may share one large table
                entry = shared_copies.get((id(module), key))
                if entry is None:
                    entry = shared_copies[id(module), key] = BufferCopy(
                        module, buffer_table(module), key, is_statistic
                    )
                    entry.copy = orphans[id(live)].copy if id(live) in orphans else None
                    self._place(entry)
                    if entry.copy is None:
                        self._renew(entry, name)
                name_of[entry] = name
                if entry.is_large:
                    large.add(id(live))
        self.name_of = name_of | self.frozen.written
        for entry in self.name_of:
            self._place(entry)
        self._tables = list(map(buffer_table, modules))
        self._index()

    def _needs_copy(self, live: Tensor | None, name: str, is_statistic: bool) -> bool:
        if live is None:
            return True
        has_values = not (nn.parameter.is_lazy(live) or live.is_meta)
        if self._tensors.model is not None and not has_values:
            raise ValueError(
                f"cannot protect buffer {printable(name)}, which has no values yet: "
                "load the model, or run one forward pass through a lazy one, before guard()"
            )
        # An integer cannot turn bad, and so is put back only as a statistic.
        return has_values and (is_statistic or live.is_floating_point() or live.is_complex())

    def _place(self, entry: BufferCopy) -> None:
        entry.on_host = entry.is_large and not self._on_device
        entry.follow_cast()

    def _index(self) -> None:
        """Prepares the lists that let a clean step scan and copy the small buffers in a few calls."""
        self._held = [live for table in self._tables for live in table.values()]
        self.small = [entry for entry in self.name_of if not entry.is_large]
        self.large = [entry for entry in self.name_of if entry.is_large]
        self.names, self.kinds = [self.name_of[entry] for entry in self.small], _kinds(self.small)
        self._sized = [live for entry in self.name_of if (live := entry.live) is not None]
        self._shapes = _native.shapes_of(self._sized)
        self.identities = [(id(entry), id(entry.live), entry.fits()) for entry in self.name_of], self._shapes
        self._readable = [entry.live if is_readable(entry.live) else None for entry in self.small]
        self._unusual: list[BufferCopy] = []
        groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for entry in self.small:
            live, copy = entry.live, entry.copy
            if type(live) is Tensor and copy is not None and live is entry.tensor and entry.fits():
                copies, lives = groups.setdefault((live.device, live.dtype), ([], []))
                copies.append(copy)
                lives.append(live)
            elif live is not None or copy is not None:
                self._unusual.append(entry)
        self._groups, self._is_indexed = list(groups.values()), True

    def notice_written_parameters(self) -> bool:
        """Returns whether a frozen parameter has become a buffer, or ceased to be one."""
        if changed := self.frozen.notice_writes():
            self.follow()
        return changed

    def renew(self, module: nn.Module | None = None) -> None:
        """Takes the present values of one module's buffers, or of all, to be good."""
        entries: Iterable[BufferCopy | None] = self.name_of
        if module is not None:
            entries = (shared_copies.get((id(module), key)) for key, _ in buffer_table(module).items())
        for entry in entries:
            if entry in self.name_of:
                self._renew(entry, self.name_of[entry])
                self._before_window.pop(entry, None)
        self.frozen.renew(module)
        self._is_indexed = False

    def _renew(self, entry: BufferCopy, name: str) -> None:
        if _scan([entry.live]).nan:
            if form_of(entry.live) == form_of(entry.copy) and not _scan([entry.copy]).nan:
                entry.note_writes()
                return  # the next step puts the good copy back
            self._warn(f"buffer {printable(name)} holds NaN, and there is no good value to restore")
        entry.save()

    # One step

    def scan(self) -> Stats:
        """Of the small buffers."""
        return scan(self._readable) if self.small else NOTHING

    def have_turned_bad(self, found: Stats) -> bool:
        if found is NOTHING or not _native.any_turned_bad(self.kinds, found._ledger(), None):
            return False
        return _native.any_turned_bad(
            self.kinds, found._ledger(), _scan(e.copy for e in self.small)._ledger()
        )

    def settle(self, found: Stats, verdict: _native.Verdict, audit: bool) -> Sequence[TensorFigures]:
        """Saves or restores the buffers, the large ones only in an audit. Returns those that were bad."""
        restored: list[TensorFigures] = []
        if verdict.skipped or self.have_turned_bad(found):
            restored += self._judge(self.small, found, verdict)
        elif self.small:
            for copies, lives in self._groups:
                copy_each(copies, lives)
            if self._unusual:
                self._save_unusual()
        if audit:
            restored += self._judge(self.large, _scan(entry.live for entry in self.large), verdict)
        for entry in self.large:
            entry.note_writes()
        return restored

    def begin_window(self) -> None:
        """Under accumulation each good pass is saved, and yet the step as a whole may be skipped."""
        self._before_window = {e: None if e.copy is None else e.copy.clone() for e in self.small}

    def end_window(self, skipped: bool) -> None:
        before, self._before_window = self._before_window, {}
        for entry, copy in before.items() if skipped else ():
            if copy is not None and entry.copy is not None and form_of(copy) == form_of(entry.copy):
                entry.copy.copy_(copy)

    def mend(self) -> Sequence[TensorFigures]:
        """Between steps: puts back those that have turned non-finite, and saves none."""
        entries = list(self.name_of)
        return self._judge(entries, _scan(entry.live for entry in entries), _native.Verdict(), saves=False)

    def _save_unusual(self) -> None:
        settled = all(entry.live is entry.tensor and entry.fits() for entry in self._unusual)
        for entry in self._unusual:
            entry.save()
        if not settled:
            self._index()

    def _judge(
        self, entries: Sequence[BufferCopy], found: Stats, verdict: _native.Verdict, saves: bool = True
    ) -> list[TensorFigures]:
        if not entries:
            return []
        kept, restored = _scan(entry.copy for entry in entries), []
        actions = _native.judge_buffers(_kinds(entries), found._ledger(), kept._ledger(), verdict)
        for index, (entry, action) in enumerate(zip(entries, actions, strict=True)):
            limit = (
                _limit_for_large(entry, found[index], kept[index])
                if entry.is_large and verdict.skipped
                else None
            )
            if action == "save" or (action == "revert" and entry.is_large and limit is None):
                if saves:
                    entry.save()
                continue
            if action in ("mend", "revert"):
                restored.append(TensorFigures.of(self.name_of[entry], found[index]))
            if action != "leave" and entry.is_large:
                entry.restore_bad_values(limit)
            elif action != "leave":
                entry.restore()
        self._index()
        return restored
