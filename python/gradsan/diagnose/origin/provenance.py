"""The record of which non-finite element came from which source."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from gradsan.diagnose.origin.calls import stored
from gradsan.diagnose.origin.sites import Site
from gradsan.diagnose.origin.sources import Figures, Source


class _Span(NamedTuple):
    """The bytes from a tensor's first element to its last."""

    start: int
    end: int

    @classmethod
    def of(cls, tensor: Tensor) -> _Span:
        first, strides = int(tensor.storage_offset()), tensor.stride()
        last = first + sum(map(operator.mul, tensor.shape, strides)) - sum(strides)
        return cls(first * tensor.itemsize, (last + 1) * tensor.itemsize)

    def holds(self, other: _Span) -> bool:
        return self.start <= other.start and other.end <= self.end


class _Memory:
    """What is known of one storage."""

    __slots__ = ("born", "initial", "itemsize", "labels", "reads")

    def __init__(self, born: Site | None) -> None:
        self.born = born  # None: it is older than the replay
        self.reads: dict[_Span, tuple[Site, torch.Size]] = {}  # of older memory, each part's first read
        self.initial: dict[_Span | None, Source] = {}
        # Who wrote the non-finite elements: one label for all, or one each. 0 means nobody did.
        self.labels: int | Tensor = 0
        self.itemsize = 0


class Owners(NamedTuple):
    """The sources of one tensor's non-finite elements. The next `write` outdates it."""

    sources: dict[Source, int]  # each with its label
    labels: Tensor | None  # of each element; None if there is one source


class Provenance:
    """Follows memory and not tensors, so views and in-place operations need no special care."""

    def __init__(self, weights: dict[str, Tensor], state: dict[str, Tensor]) -> None:
        self._weights, self._state = weights, state
        self._memory: WeakKeyDictionary[UntypedStorage, _Memory] = WeakKeyDictionary()
        self._parameters: set[_Memory] = set()
        self.sources: list[Source] = []  # label n stands for sources[n - 1]
        self._labels: dict[Source, int] = {}
        self._escaped: dict[str, Source] = {}  # by the number's text, since NaN equals nothing

    def note_birth(self, tensor: Tensor, site: Site) -> None:
        self._memory[tensor.untyped_storage()] = _Memory(site)

    def note_read(self, tensor: Tensor, site: Site) -> None:
        storage = tensor.untyped_storage()
        memory = self._memory.get(storage)
        if memory is None:
            memory = self._memory[storage] = _Memory(None)
        if memory.born is None:
            memory.reads.setdefault(_Span.of(tensor), (site, tensor.shape))
            if isinstance(tensor, nn.Parameter):
                self._parameters.add(memory)

    def note_escape(self, number: float, source: Source) -> None:
        """A non-finite number has left for Python, through `item()`."""
        self._escaped[repr(number)] = source

    def escaped_as(self, numbers: Iterable[float]) -> Source | None:
        """The source of the first of these numbers that has left that way."""
        return next(filter(None, (self._escaped.get(repr(number)) for number in numbers)), None)

    def label(self, source: Source) -> int:
        if source not in self._labels:
            self.sources.append(source)
            self._labels[source] = len(self.sources)
        return self._labels[source]

    def write(self, tensor: Tensor, labels: int | Tensor) -> None:
        """Record who is to blame for the non-finite elements that `tensor` now holds."""
        storage = tensor.untyped_storage()
        memory, size = self._memory[storage], storage.nbytes() // tensor.itemsize
        uniform = isinstance(memory.labels, int)
        if isinstance(labels, int) and (tensor.numel() == size or (uniform and labels == memory.labels)):
            memory.labels = labels
            return
        view = self._view(memory, tensor)
        if view is None:
            before = memory.labels if isinstance(memory.labels, int) else int(memory.labels.max())
            memory.labels = torch.full((size,), before, dtype=torch.int32, device=tensor.device)
            memory.itemsize = tensor.itemsize
            view = memory.labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        view[...] = labels

    def owners(self, tensor: Tensor, values: Tensor) -> Owners:
        """The sources of the non-finite `values` that `tensor` held."""
        memory = self._memory[tensor.untyped_storage()]
        view = self._view(memory, tensor)
        if view is not None:
            labels = view[~isfinite(values)].unique().tolist()
        elif isinstance(memory.labels, int):
            labels = [memory.labels]
        else:  # the memory is now read with another element size, as by `view_as_real`
            labels = [n for n in memory.labels.unique().tolist() if n][:1] or [0]
        sources = {self.sources[n - 1] if n else self._initial(memory, tensor, values): n for n in labels}
        return Owners(sources, view if len(labels) > 1 else None)

    @staticmethod
    def _view(memory: _Memory, tensor: Tensor) -> Tensor | None:
        labels = memory.labels
        if isinstance(labels, int) or memory.itemsize != tensor.itemsize:
            return None
        if len(labels) < tensor.untyped_storage().nbytes() // tensor.itemsize:  # it was resized
            return None
        return labels.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _initial(self, memory: _Memory, tensor: Tensor, values: Tensor) -> Source:
        """The source of values that no operation of the replay wrote."""
        if memory.born:
            if None not in memory.initial:
                site = memory.born
                memory.initial[None] = Source(site, site.phase, Figures.of(values), unseen=True)
            return memory.initial[None]
        span = _Span.of(tensor)
        first = next((read for read in memory.reads if read.holds(span)), next(iter(memory.reads)))
        if first not in memory.initial:
            site, shape = memory.reads[first]
            figures, learned = Figures.of(values), memory in self._parameters
            weight = _name_among(self._weights, tensor)
            name = weight or _name_among(self._state, tensor)
            if shape.numel() == tensor.numel():  # show the user's shape, not a layer's view of it
                figures = figures._replace(shape=tuple(shape))
            source = Source(site, "weights" if name or learned else "input", figures, name=name)
            source.carried = name != weight
            source.may_be_mask = not learned and figures.stats.nonfinite == figures.stats.neginf
            source.constant = source.may_be_mask and figures.stats.max_abs == 0
            memory.initial[first] = source
        return memory.initial[first]


def _name_among(named: dict[str, Tensor], tensor: Tensor) -> str | None:
    storage, span = tensor.untyped_storage(), _Span.of(tensor)
    for name, whole in named.items():
        if any(part.untyped_storage() is storage and _Span.of(part).holds(span) for part in stored([whole])):
            return name
    return None


def isfinite(tensor: Tensor) -> Tensor:
    return (tensor.float() if tensor.itemsize == 1 else tensor).isfinite()  # float8 has few kernels
