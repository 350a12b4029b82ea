"""The guard's record, and a step's findings, as plain values and back. No struct's layout is ever stored."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass, fields
from typing import Any

from gradsan import _native
from gradsan.diagnose.records import decode, encode
from gradsan.guarding.findings import Counts, Findings, Rollback
from gradsan.guarding.loss_terms import Term
from gradsan.migrations import STATE_VERSION, upgrade_guard_state
from gradsan.stats import Stats

# The fields of a Verdict that a StepReport shows.
_REPORTED = ("reason", "skipped", "clipped", "repaired", "dropped", "norm", "max_norm", "skip_norm")
_FIGURES = ("nan", "posinf", "neginf", "numel", "max_abs", "norm")


@dataclass
class SavedRecovery:
    """What rollback=True has learned."""

    lr_limits: list[float | None]  # for each parameter group
    first_loss: float | None
    best_loss: float
    loss_spread: float


@dataclass
class _SavedRecord:
    """The fields of a GuardRecord that are not options. Each list has its newest value first."""

    counts: Counts
    bad_streak: int
    overflow_streak: int
    has_harmless_nan_loss: bool
    bad_steps: list[int]
    norms: list[float]
    peak_norms: list[float]
    highest_norms: list[float]
    norm_count: int
    recent_spikes: float
    last_spike: float
    recurring_spikes: float = 0.0


# The names of those that lie in the record's PastNorms.
_OF_NORMS = {"norms": "latest", "peak_norms": "peaks", "highest_norms": "highest", "norm_count": "count"}
_OF_NORMS |= {name: name for name in ("recent_spikes", "recurring_spikes", "last_spike")}


def _place(record: _native.GuardRecord, name: str) -> tuple[object, str]:
    return (record.norms, _OF_NORMS[name]) if name in _OF_NORMS else (record, name)


def _native_counts(counts: Mapping[str, int]) -> _native.Counts:
    made = _native.Counts()
    for name, count in counts.items():
        setattr(made, name, count)
    return made


def save_state(record: _native.GuardRecord, recovery: SavedRecovery | None) -> dict[str, Any]:
    saved = _SavedRecord(
        **{field.name: getattr(*_place(record, field.name)) for field in fields(_SavedRecord)}
    )
    saved.counts = Counts.of(record.counts)
    return {"version": STATE_VERSION, **encode(saved), "recovery": encode(recovery)}


def load_state(record: _native.GuardRecord, state: Mapping[str, Any]) -> SavedRecovery | None:
    """Fill `record` from what `save_state` gave in any release, or raise a ValueError before any change."""
    state = upgrade_guard_state(state)
    saved: _SavedRecord = decode(_SavedRecord, state, "the guard's state")
    recovery: SavedRecovery | None = decode(
        SavedRecovery | None, state.get("recovery"), "the guard's state.recovery"
    )
    limits = [limit for limit in recovery.lr_limits if limit is not None] if recovery else []
    counters = [*astuple(saved.counts), saved.bad_streak, saved.overflow_streak, saved.norm_count]
    counters += [*saved.bad_steps, saved.recent_spikes, saved.recurring_spikes, saved.last_spike]
    norms = [*saved.norms, *saved.peak_norms, *saved.highest_norms, *limits]
    if not (all(count >= 0 for count in counters) and all(0 < norm < math.inf for norm in norms)):
        raise ValueError("the guard's state is damaged: a count or a norm is out of range")
    record.counts, record.mend_streak = _native_counts(asdict(saved.counts)), 0
    for field in fields(_SavedRecord)[1:]:
        setattr(*_place(record, field.name), getattr(saved, field.name))
    return recovery


def findings_to_plain(findings: Findings) -> dict[str, Any]:
    """What a StepReport shows of them."""
    verdict, whole = findings.verdict, findings.whole_gradients
    return {
        "counts": asdict(Counts.of(verdict.counts)),
        "verdict": {name: getattr(verdict, name) for name in _REPORTED},
        "lr_scale": findings.lr_scale,
        "rollback": findings.rollback and findings.rollback._asdict(),
        "terms": {name: list(term) for name, term in findings.terms.items()},
        "gradients": stats_to_plain(findings.gradients),
        "whole_gradients": None if whole is None else stats_to_plain(whole),
    }


def findings_from_plain(plain: Mapping[str, Any]) -> Findings:
    verdict, whole = _native.Verdict(), plain["whole_gradients"]
    verdict.counts = _native_counts(plain["counts"])
    for name, value in plain["verdict"].items():
        setattr(verdict, name, value)
    return Findings(
        gradients=_stats_from_plain(**plain["gradients"]),
        terms={name: Term(*term) for name, term in plain["terms"].items()},
        verdict=verdict,
        lr_scale=plain["lr_scale"],
        rollback=plain["rollback"] and Rollback(**plain["rollback"]),
        whole_gradients=None if whole is None else _stats_from_plain(**whole),
    )


def stats_to_plain(stats: Stats) -> dict[str, Any]:
    entries = [
        {"name": key, **{name: getattr(entry, name) for name in _FIGURES}} for key, entry in stats.items()
    ]
    return {"backend": stats.backend, "entries": entries}


def _stats_from_plain(backend: str, entries: Sequence[Mapping[str, Any]]) -> Stats:
    plain, shift = _native.TIERS["float64"]
    records = []
    for position, entry in enumerate(entries):
        *counts, max_abs, norm = (entry[name] for name in _FIGURES)
        tier = (max_abs >= 2.0**plain) - (max_abs < 2.0**-plain)  # squares are summed in its units
        scaled = math.ldexp(norm, -tier * shift)
        records.append((position, [*counts, max_abs, scaled * scaled, *[0.0] * 6], 1.0, False))
    names = [entry["name"] for entry in entries]
    return Stats(_native.merge_ledgers(len(entries), [], records), names, False, backend)
