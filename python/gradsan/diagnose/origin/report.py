"""Puts a finding into words."""

from __future__ import annotations

import dataclasses
import linecache
import textwrap

from gradsan.compat.frames import Line
from gradsan.diagnose.origin.causes import Diagnosis
from gradsan.diagnose.origin.mends import mend
from gradsan.diagnose.origin.replay import Step
from gradsan.diagnose.origin.result import Origin, Phase
from gradsan.diagnose.origin.sites import Site
from gradsan.diagnose.origin.sources import Figures, Source
from gradsan.diagnose.origin.tracer import Finding
from gradsan.text import dtype_name, first_few, printable

_MOST_INPUTS = 4


def describe_finite(step: Step, had_gradients: bool) -> Origin:
    in_eval = not all(module.training for module in step.model.modules())
    applies = {
        "the backward pass, which never ran: the loss is detached from the weights": not had_gradients,
        "another batch: loss_fn must use the very one that failed": True,
        "other weights: replay before the optimizer steps again": True,
        "other random numbers: pass rng=, from gradsan.rng_state() before that step": not step.has_own_rng,
        "another grad mode: if the step ran under torch.no_grad(), call find_origin there too": in_eval,
        "the loss scale: with a GradScaler, return scaler.scale(loss), before scaler.update()": True,
        "another rank's batch, or the optimizer's own update": True,
        "faulty hardware, if none of these fits: run `gradsan doctor`": True,
    }
    head = "The loss and every gradient were finite in all replays. If the step failed, that points to"
    return Origin(False, _text="\n".join([head, *(f"  - {lead}" for lead in applies if applies[lead])]))


def describe_eager_only(source: Source) -> Origin:
    head = "As given, the step is finite. It fails only when it runs eagerly, one operation at a time:"
    return Origin(False, _text=f"{head}\n{describe_source(source)}")


def describe_raised_as_given(error: Exception) -> Origin:
    head = "The step is finite when it runs eagerly. As given, compiled or scripted, it raised"
    return Origin(False, _text=f"{head}\n  {printable(repr(error))}")


def describe(finding: Finding, diagnosis: Diagnosis) -> Origin:
    source, site = finding.source, finding.source.site
    text = describe_source(source, **_verdict(finding.reached, diagnosis, mend(finding, diagnosis)))
    filename, lineno = site.line or (None, None)
    return Origin(True, source.phase, site.op, site.module, filename, lineno, diagnosis.cause, text)


def describe_untraced(reached: list[str | None], diagnosis: Diagnosis) -> Origin:
    phase: Phase = "forward" if None in reached else "backward"
    head = f"NaN or Inf was made in the {phase} pass, by code whose operations cannot be watched."
    text = _text(head, _verdict(reached, diagnosis, diagnosis.mend))
    return Origin(True, phase, cause=diagnosis.cause, _text=text)


def with_broken_state(origin: Origin, names: list[str]) -> Origin:
    note = (
        f"The plain attribute {first_few(names, 1)} already holds NaN or Inf, and was made finite for "
        "these replays. Reset it if it is carried to the next step."
    )
    return dataclasses.replace(origin, _text="\n".join([str(origin), *_rows({"state": _wrapped(note)})]))


def describe_source(source: Source, **more_rows: list[str]) -> str:
    inputs = [_figures(figures) for figures in source.inputs[:_MOST_INPUTS]]
    if len(source.inputs) > _MOST_INPUTS:
        inputs.append(f"and {len(source.inputs) - _MOST_INPUTS} more")
    rows = {
        "line": _line(source.site.line),
        "backward": _line(source.site.backward_line),
        "inputs": inputs,
        "output" if source.inputs else "tensor": [_figures(source.output)],
        "mask": _line(source.mask.site.line) if source.mask else [],
        "suspect": _line(source.suspect.site.line) if source.suspect else [],
        **more_rows,
    }
    return _text(_headline(source), rows)


def _verdict(reached: list[str | None], diagnosis: Diagnosis, advice: str) -> dict[str, list[str]]:
    cause, evidence, _ = diagnosis
    return {
        "reaches": [_reached(reached)],
        "cause": [f"{cause}: {evidence}" if cause else evidence],
        "mend": _wrapped(advice),
    }


def _text(headline: str, rows: dict[str, list[str]]) -> str:
    return "\n".join([printable(headline), *_rows(rows)])


def _rows(rows: dict[str, list[str]]) -> list[str]:
    return [
        f"  {'' if n else label:<10}{printable(text)}" for label in rows for n, text in enumerate(rows[label])
    ]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, 88, break_on_hyphens=False)


def _headline(source: Source) -> str:
    site, stats = source.site, source.output.stats
    kind = "NaN" if stats.nan else "Inf"
    if source.phase in ("input", "weights"):
        tensor = source.name or ("an input" if source.phase == "input" else "a weight outside the model")
        return f"{kind} came in with {tensor}, first read by {site.op}{_within(site)}."
    if source.suspect:
        return (
            f"{kind} came from Python or NumPy{_within(site)}, after {source.suspect.site.op} had made one."
        )
    if source.unseen:
        return f"{kind} was found in memory from {site.op}{_within(site)}."
    during = f"the backward pass ({site.node})" if site.node else "the forward pass"
    return f"{kind} was made by {site.op}{_within(site)}, in {during}."


def _within(site: Site) -> str:
    return f" in module {site.module}" if site.module else ""


def _line(line: Line | None) -> list[str]:
    if line is None:
        return []
    code = linecache.getline(*line).strip()
    return [f"{line.filename}:{line.number}", *([f"    {code}"] if code else [])]


def _figures(figures: Figures) -> str:
    stats = figures.stats
    parts = [f"{dtype_name(figures.dtype)}{list(figures.shape)}"]
    if stats.numel > stats.nonfinite and stats.min is not None:
        parts.append(
            f"all {stats.min:.4g}" if stats.min == stats.max else f"{stats.min:.4g} to {stats.max:.4g}"
        )
    zeros = stats.zeros if stats.max_abs else 0
    counts = {"zero": zeros, "NaN": stats.nan, "+Inf": stats.posinf, "-Inf": stats.neginf}
    return ", ".join(parts + [f"{count:,} {kind}" for kind, count in counts.items() if count])


def _reached(names: list[str | None]) -> str:
    gradients = [name or "a tensor outside the model" for name in names if name is not None]
    if not gradients:
        return "the loss"
    text = f"the gradient of {first_few(gradients, 1)}"
    return f"the loss, and {text}" if None in names else f"{text}; the loss is finite"
