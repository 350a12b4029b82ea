"""Sources of non-finite values, and the record of which element came from which."""

from __future__ import annotations

import operator
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

from gradsan.ops import scan
from gradsan.stats import Stats

from .calls import stored
from .result import Phase
from .sites import Site

SOFTMAX = re.compile("softmax|attention|logsumexp", re.IGNORECASE)
_LAYER = re.compile(r"aten\.(addmm|b?mm|convolution|.*_norm.*|.*_rnn.*)")


class Figures(NamedTuple):
    """A tensor as it was, without its elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device
    stats: Stats

    @classmethod
    def of(cls, tensor: Tensor) -> Figures:
        return cls(tensor.dtype, tuple(tensor.shape), tensor.device, scan(tensor, detail=True))


@dataclass(eq=False)
class Source:
    """An operation that made non-finite values, or a tensor that brought them along."""

    site: Site
    phase: Phase
    output: Figures
    inputs: list[Figures] = field(default_factory=list)
    constant: bool = False  # an Inf that someone wrote on purpose
    may_be_mask: bool = False  # -Inf from outside; with a bias added, only its use tells it from bad data
    mask: Source | None = None  # the constant that this operation turned into NaN
    name: str | None = None  # of the weight or buffer
    unseen: bool = False  # no operation wrote it: it was left in new memory, or came from outside torch

    @property
    def rank(self) -> tuple[bool, int]:
        """Of all the sources that reach a value, the lowest is its origin."""
        return self.constant, self.site.order

    def yields_to(self, site: Site) -> bool:
        """Whether the operation at `site` is to blame if it turns this source's Inf into NaN."""
        return self.constant or (self.may_be_mask and bool(SOFTMAX.search(site.node or site.op)))

    def note_use(self, site: Site) -> None:
        """A tensor from outside that goes through a layer is data, however like a mask it looks."""
        if self.may_be_mask and not site.node and _LAYER.fullmatch(site.op):
            self.may_be_mask = self.constant = False


def phase_of(site: Site) -> Phase:
    return "backward" if site.node else "forward"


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


class Provenance:
    """Follows memory and not tensors, so views and in-place operations need no special care."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self._weights = weights
        self._memory: WeakKeyDictionary[UntypedStorage, _Memory] = WeakKeyDictionary()
        self._parameters: set[_Memory] = set()
        self.sources: list[Source] = []  # label n stands for sources[n - 1]
        self._labels: dict[Source, int] = {}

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

    def owners(self, tensor: Tensor, values: Tensor) -> dict[Source, Tensor | None]:
        """The sources of the non-finite `values` that `tensor` held, each with its elements (None: all)."""
        memory = self._memory[tensor.untyped_storage()]
        view = self._view(memory, tensor)
        if view is not None:
            labels = view[~isfinite(values)].unique().tolist()
        elif isinstance(memory.labels, int):
            labels = [memory.labels]
        else:  # the memory is now read with another element size, as by `view_as_real`
            labels = [n for n in memory.labels.unique().tolist() if n][:1] or [0]
        return {
            self.sources[n - 1] if n else self._initial(memory, tensor, values): (
                view == n if view is not None and len(labels) > 1 else None
            )
            for n in labels
        }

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
                memory.initial[None] = Source(site, phase_of(site), Figures.of(values), unseen=True)
            return memory.initial[None]
        span = _Span.of(tensor)
        first = next((read for read in memory.reads if read.holds(span)), next(iter(memory.reads)))
        if first not in memory.initial:
            site, shape = memory.reads[first]
            figures, name, learned = Figures.of(values), self._name(tensor), memory in self._parameters
            if shape.numel() == tensor.numel():  # show the user's shape, not a layer's view of it
                figures = figures._replace(shape=tuple(shape))
            source = Source(site, "weights" if name or learned else "input", figures, name=name)
            source.may_be_mask = not learned and figures.stats.nonfinite == figures.stats.neginf
            source.constant = source.may_be_mask and figures.stats.max_abs == 0
            memory.initial[first] = source
        return memory.initial[first]

    def _name(self, tensor: Tensor) -> str | None:
        storage, span = tensor.untyped_storage(), _Span.of(tensor)
        for name, weight in self._weights.items():
            if any(
                part.untyped_storage() is storage and _Span.of(part).holds(span) for part in stored([weight])
            ):
                return name
        return None


def isfinite(tensor: Tensor) -> Tensor:
    return (tensor.float() if tensor.itemsize == 1 else tensor).isfinite()  # float8 has few kernels
