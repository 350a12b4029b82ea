"""After a bad step the ranks pool their evidence, so that each can tell the whole story."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import Any

from gradsan import _native
from gradsan.diagnose.incident import TensorFigures
from gradsan.distributed.collectives import Team
from gradsan.distributed.rank_hook import Contribution, Passes, source_ranks
from gradsan.distributed.topology import Topology
from gradsan.guarding.findings import Damage, Findings
from gradsan.guarding.loss_terms import Term, merged, nonfinite
from gradsan.stats import Stats

_MOST_TENSORS = 32  # broken weights or buffers that one rank tells of


def pool_refusals_and_terms(team: Team, findings: Findings, consensus: _native.Consensus) -> None:
    """Gathers what the all-reduce of the votes has no room for: a rank's error, and the terms by name."""
    if consensus.failed:
        for rank, refusal in team.gather(findings.refusal and str(findings.refusal)).items():
            raise findings.refusal or ValueError(f"rank {rank} cannot take this step: {refusal}")
    if consensus.hangs_on_terms:
        findings.own_terms, findings.terms = findings.terms, _pool_terms(team, findings.terms)


def _pool_terms(team: Team, own: Mapping[str, Term]) -> dict[str, Term]:
    """Each term over all the ranks that were given it."""
    terms: dict[str, Term] = {}
    for theirs in team.gather(dict(own) or None).values():
        for name, numbers in theirs.items():
            terms[name] = merged(terms[name], Term(*numbers)) if name in terms else Term(*numbers)
    return terms


def pool_evidence(
    topology: Topology, findings: Findings, passes: Passes, is_unreduced: bool = False
) -> list[int]:
    """Makes the findings those of the whole team. Returns the ranks that the fault was first seen on."""
    verdict, damage = findings.verdict, findings.damage
    spike, brought = verdict.reason == "spike", Contribution.of(passes)
    own_terms = findings.terms if findings.own_terms is None else findings.own_terms
    evidence: dict[str, Any] = {
        "given up": findings.given_up,
        "terms": {name: own_terms[name] for name in nonfinite(own_terms)},
        "restored": _rows(findings.restored),
        "news": findings.restored and verdict.is_news,
        "suspects": _rows(findings.suspects),
        "damage": damage and (damage.cause, damage.explanation, _rows(damage.tensors)),
        "gradient": (is_unreduced or topology.keeps_gradients_apart) and not findings.gradients.finite,
        "brought": passes and (spike or brought.first_bad_pass is not None) and brought,
    }
    evidence = {key: value for key, value in evidence.items() if value}
    heard = topology.team.gather({**evidence, "notes": findings.notes} if evidence else None)

    def told(key: str) -> dict[int, Any]:
        return {rank: said[key] for rank, said in heard.items() if key in said}

    if damages := told("damage"):
        cause, explanation, _ = next(iter(damages.values()))
        findings.damage = Damage(cause, explanation, _figures(rows for *_, rows in damages.values()))
    if findings.own_terms is None:
        bad = {name: Term(*term) for terms in told("terms").values() for name, term in terms.items()}
        findings.terms = {**findings.terms, **bad}
    findings.whole_gradients = _pool_gradients(topology, findings.gradients)
    findings.restored = _figures(told("restored").values())
    findings.suspects = _figures(told("suspects").values())
    verdict.is_news |= bool(told("news"))

    # A loss or buffer may have caught it from another rank, as through SyncBatchNorm, so these come last.
    witnesses = damages or told("given up") or source_ranks(told("brought"), spike)
    sources = list(witnesses or told("terms") or told("restored") or told("gradient"))
    if sources:
        findings.notes = heard[sources[0]]["notes"]  # of the batch that is at fault
    return sources


def _pool_gradients(topology: Topology, local: Stats) -> Stats:
    """Adds up the figures by name, so that the traffic does not grow with the number of ranks."""
    team, own = topology.team, list(map(str, local.keys()))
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
