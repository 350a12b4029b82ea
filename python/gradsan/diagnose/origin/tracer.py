"""Follows each non-finite value from the operation that made it to the loss and the gradients.

The first non-finite output of a step is usually harmless: a mask, or a branch that `where` drops.
So every output is scanned, and each bad element is labelled with its source.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradsan.compat.frames import function_caller
from gradsan.diagnose.origin.blame import Inquiry, is_nonfinite_number
from gradsan.diagnose.origin.calls import Call, floats, stored
from gradsan.diagnose.origin.provenance import Provenance
from gradsan.diagnose.origin.replay import Ends
from gradsan.diagnose.origin.scans import Scans
from gradsan.diagnose.origin.sites import Locator, Site
from gradsan.diagnose.origin.sources import Figures, Source
from gradsan.diagnose.origin.state import carried_state
from gradsan.names import module_names, tensor_names
from gradsan.ops import scan


class Finding(NamedTuple):
    source: Source
    reached: list[str | None]  # the names of the bad gradients; None is the loss
    hidden: bool = False  # that line made a non-finite value in the forward pass, which the loss did not show
    followed: bool = True  # False: the source is only the likeliest


class Tracer:
    """What it finds holds only if `scans.missed` is empty. `wait_at` is that of `Scans`."""

    def __init__(self, model: nn.Module, wait_at: Container[int] = ()) -> None:
        self._locator = Locator(module_names(model))
        self._provenance = Provenance(tensor_names(model), carried_state(model))
        self.scans = Scans(wait_at)
        self.random_devices: set[torch.device] = set()
        self._latest: Tensor | None = None
        self.saw_gradients = False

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
        if call.written:  # an operation in place overwrites the inputs that the blame is worked out from
            read = set(map(id, call.read))
            before = {id(tensor): tensor.clone() for tensor in floats(call.written) if id(tensor) in read}

        result = call.run()

        for tensor in call.made:  # integers too: their bits may be read as floats
            self._provenance.note_birth(tensor, site)
        if call.traits.random:
            self.random_devices.update(tensor.device for tensor in call.changed)
        changed = floats(call.changed)
        if (
            changed
            and not call.traits.allocates
            and (stats := self.scans.if_nonfinite(changed, site)) is not None
        ):
            bad = {id(changed[index]): stats[index] for index in stats.bad}
            Inquiry(self._provenance, call, site, before).settle(bad)
            self._latest = changed[stats.bad[0]]
        elif is_nonfinite_number(result) and inputs:
            self._provenance.note_escape(result, self._first(inputs[0]))
        return result

    def _lift(self, tensor: Tensor, site: Site) -> None:
        """`torch.tensor` and `from_numpy` bring in data, a literal, or something that the step computed."""
        source = self._lifted_source(tensor, site)
        # A literal, or what a backward pass or a custom function makes, is the step's own and not an input.
        if source or not tensor.dim() or site.node or function_caller():
            self._provenance.note_birth(tensor, site)
        if source:
            self._provenance.write(tensor, self._provenance.label(source))

    def _lifted_source(self, tensor: Tensor, site: Site) -> Source | None:
        if (stats := self.scans.if_nonfinite([tensor], site)) is None:
            return None
        counts = {math.nan: stats.nan, math.inf: stats.posinf, -math.inf: stats.neginf}
        if escaped := self._provenance.escaped_as(number for number, count in counts.items() if count):
            return escaped
        if not tensor.dim():
            return Source(site, site.phase, Figures.of(tensor), constant=not stats.nan)
        # `tolist()` and `numpy()` run no operation, so a value that left that way can only be suspected.
        for earlier in reversed(self._provenance.sources):
            computed = earlier.phase == "forward" and not earlier.constant
            if computed and bool(earlier.output.stats.nan) == bool(stats.nan):
                return Source(site, site.phase, Figures.of(tensor), unseen=True, suspect=earlier)
        return None

    def _first(self, tensor: Tensor) -> Source:
        return min(self._provenance.owners(tensor, tensor).sources, key=lambda source: source.rank)

    def latest(self) -> Source | None:
        """The source of the last non-finite output, unless that was a mask or has been repaired since."""
        latest = self.scans.finish([] if self._latest is None else [self._latest])
        if self._latest is None or latest.finite:
            return None
        source = self._first(self._latest)
        return None if source.constant else source

    def judge(self, ends: Ends) -> Finding | None:
        """The origin of whatever is non-finite among the loss and the gradients."""
        self.saw_gradients = len(ends) > 1
        bad = [ends[position] for position in self.scans.finish([end for _, end in ends]).bad]
        if not bad:
            return None
        if self.scans.missed:  # the labels are wrong, and only a second replay can follow the value
            return Finding(next(iter(self.scans.missed.values())), [name for name, _ in bad], followed=False)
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
