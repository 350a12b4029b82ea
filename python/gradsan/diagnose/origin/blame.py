"""Which source each non-finite output of one call came from.

Where the counts do not make that plain, the operation runs again with the other inputs healed.
"""

from __future__ import annotations

import cmath
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsan.diagnose.origin.calls import Call, floats
from gradsan.diagnose.origin.provenance import Owners, Provenance, isfinite
from gradsan.diagnose.origin.sites import Site
from gradsan.diagnose.origin.sources import Figures, Source
from gradsan.ops import scan
from gradsan.stats import Stats

# An operation is rerun once for each source among its inputs. More than this means that the model has
# blown up all over, and then the likeliest source takes the blame.
_MOST_SOURCES = 6


class _Operand(NamedTuple):
    """A non-finite input."""

    stats: Stats
    owners: Owners


class Inquiry:
    """Shares out the blame. `before` has the old values of the inputs that the call overwrote, by id."""

    def __init__(self, provenance: Provenance, call: Call, site: Site, before: dict[int, Tensor]) -> None:
        self._provenance = provenance
        self._call, self._site, self._before = call, site, before
        self._literals = [value for value in call.named().values() if is_nonfinite_number(value)]
        self._operands = {
            id(tensor): _Operand(stats, provenance.owners(tensor, self._values(tensor)))
            for tensor in floats(call.read)
            if not (stats := scan(self._values(tensor))).finite
        }
        sources = {source for operand in self._operands.values() for source in operand.owners.sources}
        self._sources = sorted(sources, key=lambda source: source.rank)

    def settle(self, bad: dict[int, Stats]) -> None:
        """Label the non-finite outputs, whose scans `bad` has by id."""
        for source in self._sources:
            source.note_use(self._site)
        outputs = [(n, tensor) for n, tensor in enumerate(self._call.changed) if id(tensor) in bad]
        plain = not self._sources or all(map(self._passes_through, bad.values()))
        trials = None if plain else self._trials()
        for n, output in outputs:
            if not self._sources:
                labels: int | Tensor = self._own_label(output, has_nan=bad[id(output)].nan > 0)
            elif trials is None:
                labels = self._inherit(self._likeliest(), output, bad[id(output)])
            else:
                labels = self._share(output, bad[id(output)], [trial[n] for trial in trials])
            self._provenance.write(output, labels)

    def _passes_through(self, output: Stats) -> bool:
        """Whether the counts alone show that the output's bad values are those of one source."""
        if len(self._sources) > 1 or self._literals:
            return False
        flooded = output.nan == output.numel and not self._call.traits.pointwise
        return any(
            (flooded and stats.nan > 0)
            or (output.nan * stats.numel, output.nonfinite * stats.numel)
            == (stats.nan * output.numel, stats.nonfinite * output.numel)
            for stats, _ in self._operands.values()
        )

    def _likeliest(self) -> Source:
        """Without trials: a NaN nearly always spreads, while an Inf may be a mask that does no harm."""
        carriers = {s for stats, owners in self._operands.values() if stats.nan for s in owners.sources}
        return min(self._sources, key=lambda s: (s.constant or s.may_be_mask, s not in carriers))

    def _trials(self) -> list[list[Tensor]] | None:
        """The outputs with every source healed, then with each source alone left in."""
        call, sources = self._call, self._sources
        if len(sources) > _MOST_SOURCES or not (call.repeatable and call.traits.name.startswith("aten.")):
            return None
        try:
            healed = self._rerun(None)
            trials = [healed, *(map(self._rerun, sources) if len(sources) > 1 else [call.changed])]
        except RuntimeError:  # the stand-in values do not suit the operation
            return None
        shapes = [tensor.shape for tensor in call.changed]
        return trials if all([tensor.shape for tensor in trial] == shapes for trial in trials) else None

    def _rerun(self, kept: Source | None) -> list[Tensor]:
        written = set(map(id, self._call.written))

        def heal(value: Any) -> Any:
            if id(value) not in self._operands:
                return self._values(value).clone() if id(value) in written else value
            values, (sources, labels) = self._values(value), self._operands[id(value)].owners
            if kept not in sources:
                return values.nan_to_num(1.0, 1.0, 1.0)
            if labels is None:
                return values.clone()
            return values.where(labels == sources[kept], values.nan_to_num(1.0, 1.0, 1.0))

        return self._call.rerun(heal)[1]

    def _share(self, output: Tensor, stats: Stats, trials: list[Tensor]) -> int | Tensor:
        """Each element goes to the first source that makes a difference to it, or else to the operation."""
        healed, *alone = trials
        healed_stats = scan(healed)
        if healed_stats.finite:
            reaching = [s for s, trial in zip(self._sources, alone, strict=True) if not scan(trial).finite]
            if len(reaching) <= 1:
                return self._inherit((reaching or self._sources)[0], output, stats)
        labels = torch.full_like(output, self._provenance.label(self._sources[0]), dtype=torch.int32)
        if not healed_stats.finite:
            labels.masked_fill_(~isfinite(healed), self._own_label(output, has_nan=healed_stats.nan > 0))
        for source, trial in reversed(list(zip(self._sources, alone, strict=True))):
            differs = ~isfinite(trial) & (trial != healed) & ~(trial.isnan() & healed.isnan())
            if source.constant:  # it ranks below the operation too
                differs &= isfinite(healed)
            if differs.any():
                inherited = self._inherit(
                    source, output, stats, has_nan=bool((differs & output.isnan()).any())
                )
                labels = torch.where(differs, inherited, labels)
        return labels

    def _inherit(self, source: Source, output: Tensor, stats: Stats, has_nan: bool = True) -> int | Tensor:
        """The label of `source`, except where this operation turned a mask's Inf into NaN."""
        label = self._provenance.label(source)
        if not (has_nan and stats.nan and source.yields_to(self._site)):
            return label
        own = self._provenance.label(self._source(output, mask=source))
        return own if stats.nan == stats.nonfinite else torch.where(output.isnan(), own, label).int()

    def _own_label(self, output: Tensor, has_nan: bool) -> int:
        escaped = self._provenance.escaped_as(self._literals)
        constant = bool(self._literals) and not has_nan
        return self._provenance.label(escaped or self._source(output, constant=constant))

    def _source(self, output: Tensor, constant: bool = False, mask: Source | None = None) -> Source:
        inputs = [Figures.of(self._values(tensor)) for tensor in floats(self._call.read)]
        site = self._site
        return Source(site, site.phase, Figures.of(output), inputs, constant=constant, mask=mask)

    def _values(self, tensor: Tensor) -> Tensor:
        return self._before.get(id(tensor), tensor)


def is_nonfinite_number(value: object) -> bool:
    return isinstance(value, (float, complex)) and not cmath.isfinite(value)
