"""Puts a finding into words."""

from __future__ import annotations

import linecache
import textwrap

from gradsan.compat.frames import Line
from gradsan.diagnose.origin.mends import mend
from gradsan.diagnose.origin.result import Cause, Origin
from gradsan.diagnose.origin.sites import Site
from gradsan.diagnose.origin.sources import Figures, Source
from gradsan.diagnose.origin.tracer import Finding
from gradsan.text import printable

_MOST_INPUTS = 4


def describe_finite(replays: int, had_rng: bool, had_gradients: bool) -> Origin:
    leads = [
        *(
            []
            if had_gradients
            else ["the backward pass, which never ran: the loss is detached from the weights"]
        ),
        "another batch: loss_fn must use the very one that failed",
        "other weights: replay before the optimizer steps again",
        *([] if had_rng else ["other random numbers: pass rng=, from gradsan.rng_state() before that step"]),
        "the loss scale: with a GradScaler, return scaler.scale(loss)",
        "another rank's batch, or the optimizer's own update",
        "code that torch.compile generated: replays run eagerly",
        "faulty hardware, if none of these fits: run `gradsan doctor`",
    ]
    head = f"The loss and every gradient were finite in {replays} replays. If the step failed, that points to"
    return Origin(False, _text="\n".join([head, *(f"  - {lead}" for lead in leads)]))


def describe(finding: Finding, cause: Cause | None, evidence: str) -> Origin:
    source, site = finding.source, finding.source.site
    text = describe_source(
        source,
        reaches=[_reached(finding.reached)],
        cause=[f"{cause or 'unknown'}: {evidence}"],
        mend=textwrap.wrap(mend(finding, cause), 88, break_on_hyphens=False),
    )
    filename, lineno = site.line or (None, None)
    return Origin(True, source.phase, site.op, site.module, filename, lineno, cause, text)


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
    lines = [_headline(source)]
    for label, texts in rows.items():
        lines += [f"  {'' if n else label:<10}{text}" for n, text in enumerate(texts)]
    return "\n".join(map(printable, lines))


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
    parts = [f"{str(figures.dtype).removeprefix('torch.')}{list(figures.shape)}"]
    if stats.numel > stats.nonfinite:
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
    more = f" and {len(gradients) - 1:,} more" if len(gradients) > 1 else ""
    text = f"the gradient of {gradients[0]}{more}"
    return f"the loss, and {text}" if None in names else f"{text}; the loss is finite"
