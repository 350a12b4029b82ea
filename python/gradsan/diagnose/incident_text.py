"""The text that printing an incident gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from gradsan.diagnose.history import GRADIENT, WEIGHT, PastStep, TensorNorms, Yardstick
from gradsan.text import cell, first_few, printable, table

if TYPE_CHECKING:
    from gradsan.diagnose.incident import Incident, TensorFigures

_PRINTED_ROWS = 10
_PRINTED_GROWTHS = 5
_PRINTED_NAMES = 4


def describe(incident: Incident) -> str:
    offenders = [tensor for tensor in incident.gradients if tensor.nonfinite]
    largest = sorted(incident.gradients, key=lambda tensor: tensor.norm, reverse=True)
    sections = [
        [f"Incident at {incident.headline}", *map(printable, incident.message.splitlines())],
        _tensor_table("broken tensor", incident.broken),
        _tensor_table("bad gradient", offenders) or _tensor_table("largest gradient", largest),
        _growth_table(incident.weight_norms, WEIGHT),
        _growth_table(incident.gradient_norms, GRADIENT),
        [f"{label:<15}{text}" for label, text in _facts(incident) if text],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _facts(incident: Incident) -> list[tuple[str, str]]:
    recent = [cell(past.norm) + " (skipped)" * past.skipped for past in incident.history[-8:]]
    limits = incident.history[-1] if incident.history else PastStep(incident.step, 0.0)
    run = incident.earlier_history + incident.history
    faults = {f"rank {rank}": count for rank, count in enumerate(incident.faults_by_rank) if count}
    on_rank = "" if incident.rank is None else f" on rank {incident.rank}"
    return [
        ("bad", first_few(list(map(printable, incident.bad)), _PRINTED_NAMES)),
        ("from rank", first_few(list(map(str, incident.source_ranks)), _PRINTED_NAMES)),
        ("faults so far", _pairs(faults)),
        ("loss terms", _pairs({name: cell(value) for name, value in incident.terms.items()})),
        ("notes", _pairs(incident.notes)),
        ("norm", "" if incident.norm is None else cell(incident.norm)),
        ("clip above", "" if limits.max_norm is None else cell(limits.max_norm)),
        ("skip above", "" if limits.skip_norm is None else cell(limits.skip_norm)),
        ("recent norms", ", ".join(recent)),
        ("learning rate", _latest_and_extremes([(past.step, past.lr) for past in run])),
        ("loss scale", _latest_and_extremes([(past.step, past.loss_scale) for past in run])),
        ("counts", _pairs(incident.counts)),
        ("guard", _pairs(incident.options)),
        *(("optimizer", _pairs(group)) for group in incident.optimizer[:_PRINTED_ROWS]),
        ("recorded", printable(incident.time) + on_rank),
        ("environment", _pairs(incident.environment)),
    ]


def _tensor_table(title: str, tensors: list[TensorFigures]) -> list[str]:
    if not tensors:
        return []
    rows = [(t.name, t.numel, t.nan, t.posinf, t.neginf, t.norm, t.max_abs) for t in tensors[:_PRINTED_ROWS]]
    lines = table((title, "values", "NaN", "+Inf", "-Inf", "norm", "max abs"), rows)
    if len(tensors) > len(rows):
        lines.append(f"and {len(tensors) - len(rows):,} more")
    return lines


def _growth_table(norms: TensorNorms, yardstick: Yardstick) -> list[str]:
    if not (grown := norms.grown(yardstick)):
        return []
    kind, _, least = yardstick
    part = "" if norms.shard_of_rank is None else f" (the part on rank {norms.shard_of_rank})"
    header = (f"{kind} that grew most{part}", "usual norm", "latest", f"over {least:g}x since step")
    lines = table(header, grown[:_PRINTED_GROWTHS])
    if len(grown) > _PRINTED_GROWTHS:
        first = min(grown, key=lambda growth: growth.since)
        lines.append(
            f"and {len(grown) - _PRINTED_GROWTHS:,} more; "
            f"the first of all was {printable(first.name)}, at step {first.since:,}"
        )
    return lines


def _latest_and_extremes(points: list[tuple[int, float | None]]) -> str:
    """The latest value, and the lowest and highest before it where those differ."""
    known = [(value, step) for step, value in points if value is not None]
    if not known:
        return ""
    latest = cell(known[-1][0])
    ends = {"lowest": min(known), "highest": max(known)}
    others = [f"{end} {cell(x)} at step {step:,}" for end, (x, step) in ends.items() if cell(x) != latest]
    return "; ".join([latest, *others])


def _pairs(values: Mapping[str, object]) -> str:
    return printable(", ".join(f"{key}={value}" for key, value in values.items()))
