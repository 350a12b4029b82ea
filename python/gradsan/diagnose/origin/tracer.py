"""Follows each non-finite value from the operation that made it to the loss and the gradients.

The first non-finite output of a step is usually harmless: a mask, or a branch that `where` drops.
So every output is scanned, and each bad element is labelled with its source. Where it is not plain
which input an element came from, the operation runs again with the other inputs healed.
"""

from __future__ import annotations

import cmath
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradsan.names import module_names, tensor_names
from gradsan.ops import scan
from gradsan.stats import Stats

from .calls import Call, floats, stored
from .replay import Ends
from .sites import Locator, Site, function_caller
from .sources import Figures, Provenance, Source, isfinite, phase_of

# An operation is rerun once for each source among its inputs. More than this means that the model has
# blown up all over, and then the likeliest source takes the blame.
_MOST_SOURCES = 6


class Finding(NamedTuple):
    source: Source
    reached: list[str | None]  # the names of the bad gradients; None is the loss
    hidden: bool  # the forward pass made a non-finite value on that line, and the loss did not show it


class _Operand(NamedTuple):
    """A non-finite input."""

    stats: Stats
    owners: dict[Source, Tensor | None]


class Tracer:
    def __init__(self, model: nn.Module) -> None:
        self._locator = Locator(module_names(model))
        self._provenance = Provenance(tensor_names(model))
        self._scalars: dict[str, Source] = {}  # non-finite numbers that left through `item()`
        self._latest: Tensor | None = None

    def run(self, call: Call) -> Any:
        site = self._locator.locate(call.traits.name)
        inputs = floats(call.inputs)
        if call.traits.name == "aten.lift_fresh" and inputs:
            self._lift(inputs[0], site)
        for tensor in inputs:
            self._provenance.note_read(tensor, site)
        if call.is_view:
            return call.run()
        before = {}
        if call.written:  # which destroys the evidence
            read = set(map(id, call.read))
            before = {id(tensor): tensor.clone() for tensor in floats(call.written) if id(tensor) in read}

        result = call.run()

        for tensor in call.made:  # integers too: their bits may be read as floats
            self._provenance.note_birth(tensor, site)
        changed = floats(call.changed)
        if changed and not call.traits.allocates and not (stats := scan(changed)).finite:
            bad = {id(changed[index]): stats[index] for index in stats.bad}
            _Inquiry(self._provenance, self._scalars, call, site, before).settle(bad)
            self._latest = changed[stats.bad[0]]
        elif _is_nonfinite(result) and inputs:
            self._scalars[repr(result)] = self._first(inputs[0])
        return result

    def _lift(self, tensor: Tensor, site: Site) -> None:
        """`torch.tensor` and `from_numpy` bring in data, or else a literal or a custom function's result."""
        if tensor.dim() and not site.node and not function_caller():
            return
        self._provenance.note_birth(tensor, site)
        if not tensor.dim() and _is_nonfinite(value := tensor.item()):
            literal = Source(site, phase_of(site), Figures.of(tensor), constant=cmath.isinf(value))
            self._provenance.write(tensor, self._provenance.label(self._scalars.get(repr(value), literal)))

    def _first(self, tensor: Tensor) -> Source:
        return min(self._provenance.owners(tensor, tensor), key=lambda source: source.rank)

    def latest(self) -> Source | None:
        """The source of the last non-finite output, unless that was a mask or has been repaired since."""
        if self._latest is None or scan(self._latest).finite:
            return None
        source = self._first(self._latest)
        return None if source.constant else source

    def judge(self, ends: Ends) -> Finding | None:
        """The origin of whatever is non-finite among the loss and the gradients."""
        bad = [(name, end) for name, end in ends if not scan(end).finite]
        if not bad:
            return None
        tensors = [tensor for tensor in stored(end for _, end in bad) if not scan(tensor).finite]
        site = self._locator.locate("")
        for tensor in tensors:
            self._provenance.note_read(tensor, site)  # `loss_fn` may return a tensor that it never touched
        source = min(map(self._first, tensors), key=lambda source: source.rank, default=None)
        if source is None:  # a sparse gradient overflows only when its repeated indices are summed
            source = Source(site._replace(op="aten._coalesce"), "backward", Figures.of(bad[0][1]))
        hidden = bad[0][0] is not None and any(
            other.phase == "forward" and other.site.line == source.site.line and not other.constant
            for other in self._provenance.sources
        )
        return Finding(source, [name for name, _ in bad], hidden and source.mask is None)


class _Inquiry:
    """Shares out the blame for the non-finite outputs of one call."""

    def __init__(
        self,
        provenance: Provenance,
        scalars: dict[str, Source],
        call: Call,
        site: Site,
        before: dict[int, Tensor],
    ) -> None:
        self._provenance, self._scalars = provenance, scalars
        self._call, self._site, self._before = call, site, before
        self._literals = [value for value in call.named().values() if _is_nonfinite(value)]
        self._operands = {
            id(tensor): _Operand(stats, provenance.owners(tensor, self._values(tensor)))
            for tensor in floats(call.read)
            if not (stats := scan(self._values(tensor))).finite
        }
        sources = {source for operand in self._operands.values() for source in operand.owners}
        self._sources = sorted(sources, key=lambda source: source.rank)

    def settle(self, bad: dict[int, Stats]) -> None:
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
        carriers = {source for stats, owners in self._operands.values() if stats.nan for source in owners}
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
            values, owners = self._values(value), self._operands[id(value)].owners
            if kept not in owners:
                return values.nan_to_num(1.0, 1.0, 1.0)
            elements = owners[kept]
            return values.clone() if elements is None else values.where(elements, values.nan_to_num(1, 1, 1))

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
        escaped = [self._scalars[text] for text in map(repr, self._literals) if text in self._scalars]
        constant = bool(self._literals) and not has_nan
        return self._provenance.label(escaped[0] if escaped else self._source(output, constant=constant))

    def _source(self, output: Tensor, constant: bool = False, mask: Source | None = None) -> Source:
        inputs = [Figures.of(self._values(tensor)) for tensor in floats(self._call.read)]
        site = self._site
        return Source(site, phase_of(site), Figures.of(output), inputs, constant=constant, mask=mask)

    def _values(self, tensor: Tensor) -> Tensor:
        return self._before.get(id(tensor), tensor)


def _is_nonfinite(value: object) -> bool:
    return isinstance(value, (float, complex)) and not cmath.isfinite(value)
