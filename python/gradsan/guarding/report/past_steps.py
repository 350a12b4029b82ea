"""How a step's findings become a PastStep, and which of the older steps are worth keeping."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from gradsan import _native
from gradsan.diagnose.history import PastStep
from gradsan.guarding.findings import Rollback
from gradsan.guarding.loss_terms import Term

MOST_TERMS = 16

# The small part of a step's findings that `read` needs.
Unread = tuple[_native.Verdict, float | None, float, Mapping[str, Term], Rollback | None]
unread_of = attrgetter("verdict", "lr", "lr_scale", "terms", "rollback")
_fault_counts = attrgetter("skipped", "overflows", "repaired", "dropped")


def action_of(verdict: _native.Verdict, rollback: Rollback | None) -> str:
    if rollback is not None and rollback.kind != "given up":
        return rollback.kind
    if verdict.stop:
        return "stopped"
    if verdict.skipped:
        return "skipped"
    return "repaired" if verdict.repaired else "clipped" if verdict.clipped else "updated"


def read(
    verdict: _native.Verdict,
    lr: float | None,
    lr_scale: float,
    terms: Mapping[str, Term],
    rollback: Rollback | None,
) -> PastStep:
    means = {}
    for place, (name, term) in enumerate(itertools.islice(terms.items(), MOST_TERMS)):
        if type(term.mean) is float:
            means[name] = term.mean
        elif place == 0:  # of the terms that lie on a GPU, the verdict knows the first
            means[name] = verdict.loss
    return PastStep(
        verdict.step,
        verdict.norm,
        verdict.skipped,
        verdict.max_norm or None,
        verdict.skip_norm or None,
        action_of(verdict, rollback),
        verdict.reason,
        verdict.dropped,
        None if rollback is None else rollback.step,
        None if lr is None else float(lr * lr_scale),
        verdict.loss_scale or None,
        {name: math.nan if math.isnan(mean) else mean for name, mean in means.items()},  # one NaN, for ==
    )


def candidates(unread: Sequence[Unread]) -> list[int]:
    """The places of all steps that may be notable. It is quicker to read only those in full."""
    verdicts, rates, lr_scales, terms, rollbacks = zip(*unread, strict=True)
    if lr_scales.count(1.0) < len(unread):
        rates = tuple(rate and rate * scale for rate, scale in zip(rates, lr_scales, strict=True))
    columns = [list(map(attrgetter("norm"), verdicts)), rates]
    if verdicts[-1].loss_scale:
        columns.append(list(map(attrgetter("loss_scale"), verdicts)))
    for name in term_names(terms):
        means = [given[name].mean if name in given else None for given in terms]
        if any(issubclass(kind, Tensor) for kind in set(map(type, means))):
            means = [read(*step).terms.get(name) for step in unread]
        columns.append(means)
    places = {0, *(place for column in columns for place in extremes(column))}
    if _fault_counts(verdicts[0].counts) != _fault_counts(verdicts[-1].counts) or any(rollbacks):
        kinds = [(v.reason, v.stop, v.repaired > 0, v.dropped > 0) for v in verdicts]
        places.update(map(kinds.index, set(kinds)), (place for place, back in enumerate(rollbacks) if back))
    return sorted(places)


def extremes(values: Sequence[Any]) -> list[int]:
    """Where the highest finite value is, the lowest, and the first that is not finite. None is no value."""
    places: Sequence[int] = range(len(values))
    spoiled = []
    try:
        is_plain = math.isfinite(sum(values))
    except TypeError:
        is_plain = False
    if not is_plain:
        given = [place for place in places if values[place] is not None]
        spoiled = [place for place in given if not math.isfinite(values[place])][:1]
        places = [place for place in given if math.isfinite(values[place])]
        values = [values[place] for place in places]
    if not values:
        return spoiled
    return [places[values.index(max(values))], places[values.index(min(values))], *spoiled]


def term_names(terms: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(terms)))[:MOST_TERMS]


def notable(steps: list[PastStep]) -> list[PastStep]:
    """The steps at which a figure had an extreme, and the first of each kind."""
    columns: list[list[Any]] = [[past.norm for past in steps], [past.lr for past in steps]]
    if steps[-1].loss_scale is not None:
        columns.append([past.loss_scale for past in steps])
    for name in term_names(past.terms for past in steps):
        columns.append([past.terms.get(name) for past in steps])
    kept = {place for column in columns for place in extremes(column)}
    kinds = [(past.action, past.reason, past.dropped > 0) for past in steps]
    return [steps[place] for place in sorted(kept.union(map(kinds.index, set(kinds))))]


def most_crowded(steps: Sequence[int], now: int) -> int:
    """The index of the step, other than the first and the last, that is missed least.

    Gaps come to grow with the root of their age: the recent past is the finest, and the start still shows.
    """
    losses = [
        (after - before) ** 2 / (now + 1 - after) for before, after in zip(steps, steps[2:], strict=False)
    ]
    return losses.index(min(losses)) + 1
