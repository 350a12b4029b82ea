"""What happened, to which tensors, and what to do, in words."""

import math
from collections.abc import Mapping, Sequence

from gradsan import _native
from gradsan.diagnose.incident import TensorFigures
from gradsan.guarding.findings import Findings
from gradsan.guarding.loss_terms import Term, nonfinite
from gradsan.text import counted, first_few, printable

_NAMED_TENSORS = 3
_NAMED_TERMS = 8
_NAMED_RANKS = 4
_NAMED_MICRO_BATCHES = 8
_NAMED_RATES = 8
_TRACE = "gradsan.find_origin can name the operation that is at fault."


def _tensors(phrases: Sequence[str]) -> str:
    more = len(phrases) - _NAMED_TENSORS
    rest = f" and {counted(more, 'more tensor')}" if more > 0 else ""
    return ", ".join(phrases[:_NAMED_TENSORS]) + rest


def bad_values(tensors: Sequence[TensorFigures]) -> str:
    """Such as "3 NaN in fc.weight, 1 NaN and 2 Inf in fc.bias"."""

    def phrase(tensor: TensorFigures) -> str:
        counts = (tensor.nan, "NaN"), (tensor.posinf + tensor.neginf, "Inf")
        return " and ".join(f"{n:,} {kind}" for n, kind in counts if n) + f" in {printable(tensor.name)}"

    return _tensors([phrase(tensor) for tensor in tensors])


def largest(tensors: Sequence[TensorFigures]) -> list[TensorFigures]:
    ranked = sorted((tensor for tensor in tensors if tensor.norm), key=lambda tensor: -tensor.norm)
    return ranked[:_NAMED_TENSORS]


def _spike(verdict: _native.Verdict, gradients: Sequence[TensorFigures]) -> str:
    over = 0 < verdict.skip_norm < verdict.norm
    why = (
        f"is above the limit of {verdict.skip_norm:.3g}"
        if over
        else "has squares that overflow the optimizer's state"
    )
    where = _tensors([f"{printable(tensor.name)} ({tensor.norm:.3g})" for tensor in largest(gradients)])
    return f"gradient spike: norm {verdict.norm:.3g} {why}" + (f", mostly in {where}" if where else "")


def _terms(terms: Mapping[str, Term]) -> list[str]:
    def phrase(name: str) -> str:
        kind = "NaN" if math.isnan(terms[name].sum) else "Inf"
        extent = " in some of its values" if math.isfinite(terms[name].mean) else ""
        return f'loss term "{printable(name)}" was {kind}{extent}'

    names = nonfinite(terms)
    phrases = list(map(phrase, names[:_NAMED_TERMS]))
    if (more := len(names) - _NAMED_TERMS) > 0:
        phrases.append(f"so were {more:,} more terms")
    return phrases


def buffers_held(buffers: Sequence[TensorFigures]) -> str:
    parts = []
    if bad := [buffer for buffer in buffers if buffer.nonfinite]:
        parts.append(f"the buffers held {bad_values(bad)}")
    if grown := [f"{printable(b.name)} ({b.max_abs:.3g})" for b in buffers if not b.nonfinite]:
        parts.append(f"buffers grew a thousandfold: {_tensors(grown)}")
    return "; ".join(parts)


def causes(findings: Findings, gradients: Sequence[TensorFigures]) -> str:
    """All that was wrong in one step."""
    verdict = findings.verdict
    parts = ["the caller's code failed"] if verdict.reason == "caller" else []
    parts += _terms(findings.terms)
    if verdict.reason == "spike":
        parts.append(_spike(verdict, gradients))
    if bad := [tensor for tensor in gradients if tensor.nonfinite]:
        parts.append(f"the gradient held {bad_values(bad)}")
    if findings.restored:
        parts.append(buffers_held(findings.restored))
    if verdict.is_recurring:
        parts.append(
            f"gradient spikes keep coming, so this one, of norm {verdict.norm:.3g}, "
            f"was clipped to {verdict.max_norm:.3g}"
        )
    if verdict.rise:
        parts.append(f"the gradient norm has stayed near {verdict.norm:.3g}, which is taken as its new level")
    if not parts and verdict.reason == "overflow":
        return "no gradient holds a bad value, so the loss scale may have fallen to nothing"
    return "; ".join(parts) or verdict.reason or ""


def dropped(findings: Findings, why: str) -> str:
    """Such as "micro-batch 3 (batch=18) of 8 was dropped: ...". `why` describes the first one."""
    listed = [f"{number}{notes(each.notes)}" for number, each in findings.dropped]
    numbers = first_few(listed, _NAMED_MICRO_BATCHES)
    if len(findings.dropped) == 1:
        return f"micro-batch {numbers} of {findings.passes} was dropped: {why}"
    return f"micro-batches {numbers} of {findings.passes} were dropped. In the first, {why}"


def first_seen(ranks: Sequence[int], faults: Sequence[int]) -> str:
    """Such as "First seen on rank 3 (2 faults so far). ", or nothing."""
    if not ranks:
        return ""
    named = [f"rank {rank} ({counted(faults[rank], 'fault')} so far)" for rank in ranks]
    return f"First seen on {first_few(named, _NAMED_RANKS)}. "


def outcome(findings: Findings) -> str:
    """What the guard did about a step's faults."""
    return " ".join(_after_skip(findings) if findings.verdict.skipped else _after_update(findings))


def _after_update(findings: Findings) -> list[str]:
    verdict, done = findings.verdict, []
    if verdict.repaired:
        done.append("Bad gradient values were replaced with 0.")
    if verdict.rise:
        done.append(f"The spike limit rose {verdict.rise:,.0f}-fold, to {verdict.skip_norm:.3g}.")
    if findings.restored:
        done.append("Those buffers were restored.")
    done.append("The step was taken with the others." if findings.dropped else "The step was taken.")
    return done


def _after_skip(findings: Findings) -> list[str]:
    verdict = findings.verdict
    done = ["Weights are unchanged, and buffers restored." if findings.restored else "Weights are unchanged."]
    if verdict.keeps_scale and verdict.reason == "overflow":
        done.append(
            f"The loss scale stays at {verdict.loss_scale:g}: it is low enough, so suspect the batch."
        )
    if findings.suspects:
        done.append(
            f"The model's plain attributes hold {bad_values(findings.suspects)}. The guard does not restore "
            "those: if one is carried to the next batch, reset it, or register it as a buffer."
        )
    if findings.packed:
        done.append(
            f"Frozen weights have held {bad_values(findings.packed)} since they were wrapped or loaded. "
            "That is harmless only if they are packed, as 4-bit weights are."
        )
    return done


def why_stopped(verdict: _native.Verdict, patience: int | None) -> tuple[str, str]:
    """What made the guard stop, and what to do."""
    advice = {
        "spike": "All values are finite: look at those batches, or clip with max_norm instead of skipping.",
        "caller": "The errors that were caught tell why.",
    }.get(str(verdict.reason), _TRACE)
    if verdict.stop == "overflows":
        advice = "Lowering the loss scale did not help, so the forward pass is likely at fault."
        return f"{_native.MAX_OVERFLOWS} GradScaler overflows in a row", f"{advice} {_TRACE}"
    if verdict.stop == "patience":
        return f"{counted(patience or 0, 'bad step')} in a row", advice
    if verdict.stop == "majority":
        return f"over half of the last {10 * (patience or 0)} steps were bad", advice
    if verdict.stop == "buffer":
        advice = "A buffer that is always put back no longer follows the weights. Look for a huge weight."
        return f"{10 * (patience or 0)} steps in a row that made a buffer non-finite", advice
    if verdict.stop == "damage":
        return "a check that found broken weights", "They have been changed since."
    return 'a bad step under on_nonfinite="raise"', advice


def damage(findings: Findings, seen: str) -> str:
    assert findings.damage is not None
    cause, explanation, tensors = findings.damage
    if cause == "learning rate":
        return f"{explanation}. {seen}Weights are unchanged. Look at the scheduler, or at what else sets it."
    return f"{bad_values(tensors)}. {seen}{explanation}" if tensors else explanation


def notes(values: Mapping[str, object]) -> str:
    pairs = ", ".join(f"{key}={value}" for key, value in values.items())
    return f" ({printable(pairs)})" if pairs else ""


# Rollback

TRIAL_FAILED = (
    "the earlier state did no better on new batches, so the data or the objective has changed, unless that "
    "state had already diverged. The rollback is undone, and the learning rate is as it was."
)
LOADED_HIGH = (
    "The loss has been high ever since the checkpoint was loaded, and the guard holds nothing older. If the "
    "data is the same, that checkpoint was saved during the climb, and an earlier one would do better."
)


def rate_now(limits: Sequence[float | None], lowered: bool) -> str:
    held = [f"{limit:.3g}" for limit in limits if limit is not None]
    if not (lowered and held):
        return "The learning rate stays as it was."
    return f"The learning rate is now held to at most {', '.join(held[:_NAMED_RATES])}."


def gave_up(rollbacks: int, step: int) -> str:
    return (
        f"{rollbacks} rollbacks have made no progress. The model holds the last good state, of step {step}."
    )


# Alarms


def zero_gradients(steps: int, loss_scale: float) -> str:
    likely = (
        f"The loss scale is {loss_scale:.3g}, so they may be too small for float16."
        if 0 < loss_scale < 1
        else "Unless the loss is at its floor, look for a detached or fully masked loss, zero_grad() before "
        "step(), or torch's clip_grad_norm_, which zeroes gradients whose norm overflows."
    )
    return (
        f"all gradients have been zero or missing for {steps} steps in a row, so nothing is learned. {likely}"
    )


def first_step(norm: float, highest_since: float, steps: int) -> str:
    return (
        f"the first step had a gradient norm of {norm:.3g}, and none of the {steps} since was above "
        f"{highest_since:.3g}. It was taken, and an optimizer's momentum or second moment remembers such a "
        "spike for long. Restart with max_norm set, or without that batch."
    )


def clip_limit_rose(limit: float, factor: float) -> str:
    return (
        f"the learned max_norm has just risen {factor:,.0f}-fold, to {limit:.3g}, as the gradient norms have."
    )


def loss_climbed(name: str, level: float, best: float, step: int, rate: float | None) -> str:
    at = "" if rate is None else f", at a learning rate of {rate:.3g}"
    return (
        f'loss term "{printable(name)}" has climbed to {level:.3g} from its best level of {best:.3g}, and '
        f"stays there. That began at step {step}{at}."
    )


AFTER_CLIMB = (
    "Unless the data or the objective changed there, the run has diverged: go back to an earlier checkpoint "
    "with a lower rate, as rollback=True would."
)


def negative_rate(group: int, rate: float) -> str:
    return (
        f"the learning rate of param_groups[{group}] is negative (lr={rate:.3g}), so steps go uphill. "
        "Look at the scheduler: it may have run past its last step."
    )


def unpaired_moments(names: Sequence[str]) -> str:
    return (
        f"the optimizer's state has a second moment (exp_avg_sq) of zero beside a non-zero first moment, for "
        f"{_tensors(list(map(printable, names)))}. The next updates there may be huge. Was it saved in "
        "float16, or only partly loaded?"
    )


def inner_stepped(kind: str) -> str:
    return (
        f"this {kind} was stepped, but never its guard, so nothing is protected. Step what guard() returns: "
        "optimizer = gradsan.guard(optimizer, model)"
    )
