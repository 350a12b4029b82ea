"""After a bad step the ranks pool their evidence, so that each can tell the whole story."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple
from typing import Any

from gradsan import _native
from gradsan.diagnose.incident import TensorFigures
from gradsan.guarding.lookout import Brought, Passes, bringers
from gradsan.guarding.outcome import bad_terms
from gradsan.guarding.reporting import Event
from gradsan.guarding.topology import Topology
from gradsan.guarding.weights import Damage
from gradsan.stats import Stats

_MOST_TENSORS = 32  # broken weights or buffers that one rank tells of


def inquire(
    topology: Topology, event: Event, damage: Damage | None, passes: Passes
) -> tuple[Event, Damage | None, list[int]]:
    """The event and the damage of the whole team, and the ranks that the fault was first seen on."""
    spike = event.verdict.reason == "spike"
    brought = Brought.of(passes)
    testimony: dict[str, Any] = {
        "terms": {name: event.terms[name] for name in bad_terms(event.terms)},
        "mended": _rows(event.mended),
        "damage": damage and (_rows(damage.tensors), damage.cause, damage.explanation),
        "gradient": topology.keeps_gradients_apart and not event.gradients.finite,
        "brought": passes and (spike or brought.first_bad_pass is not None) and brought,
    }
    testimony = {key: value for key, value in testimony.items() if value}
    heard = topology.team.gather({**testimony, "notes": event.notes} if testimony else None)

    def told(key: str) -> dict[int, Any]:
        return {rank: said[key] for rank, said in heard.items() if key in said}

    if damages := told("damage"):
        _, cause, explanation = next(iter(damages.values()))
        damage = Damage(_figures(rows for rows, _, _ in damages.values()), cause, explanation)
    # A loss or buffer may have caught it from another rank, as through SyncBatchNorm, so these come last.
    witnesses = damages or bringers(told("brought"), spike) or told("terms") or told("mended")
    sources = list(witnesses or told("gradient"))
    terms = dict(event.terms)
    for bad in told("terms").values():
        terms.update(bad)
    pooled = event._replace(
        gradients=_pool_gradients(topology, event.gradients),
        terms=terms,
        notes=heard[sources[0]]["notes"] if sources else event.notes,  # of the batch that is at fault
        mended=_figures(told("mended").values()),
    )
    return pooled, damage, sources


def _pool_gradients(topology: Topology, local: Stats) -> Stats:
    """Adds up the figures by name, so that the traffic does not grow with the number of ranks."""
    team, own = topology.team, list(map(str, local._names or ()))
    names = team.union(own)
    ledger, weights = local._ledger(), topology.sharding.weights
    held = {name: [(position, weights[position])] for position, name in enumerate(own)}
    tallies = team.sum([_native.tally(ledger, held.get(name, []), 1) for name in names])
    max_abs = team.max([local[name].max_abs if name in held else 0.0 for name in names])
    return Stats(_native.ledger_of_tallies(tallies, max_abs), names, False, "cpu")


def _rows(tensors: Sequence[TensorFigures]) -> list[tuple[Any, ...]]:
    return list(map(astuple, tensors[:_MOST_TENSORS]))


def _figures(ranks: Iterable[Sequence[Sequence[Any]]]) -> list[TensorFigures]:
    """Each tensor once, as the lowest rank found it."""
    figures: dict[str, TensorFigures] = {}
    for rows in ranks:
        for row in rows:
            figures.setdefault(row[0], TensorFigures(*row))
    return list(figures.values())
