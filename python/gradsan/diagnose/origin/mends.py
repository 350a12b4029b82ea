"""The usual remedy for the usual faults."""

from __future__ import annotations

import re

import torch

from gradsan.diagnose.origin.causes import Diagnosis
from gradsan.diagnose.origin.sources import Source
from gradsan.diagnose.origin.tracer import Finding

# By the operation's name, without its namespace or the underscore of an in-place variant.
_FORWARD = {
    "log|log2|log10|logit|xlogy": "The logarithm of 0 is -Inf, and of a negative number NaN. Clamp the "
    "argument, as in x.clamp_min(1e-12), or use log_softmax, logsigmoid or a loss that takes logits.",
    "log1p": "log1p is -Inf at -1, and NaN below. Clamp the argument, as in x.clamp_min(-1 + 1e-6).",
    "sqrt|rsqrt": "The root of a negative number is NaN, and rsqrt(0) is Inf. Rounding can push a variance "
    "or a squared distance below 0: clamp it first, as in x.clamp_min(1e-12).",
    "acos|asin|atanh|erfinv": "The argument must lie between -1 and 1, and rounding can push it out. "
    "Use x.clamp(-1 + 1e-6, 1 - 1e-6).",
    "exp|expm1|cosh|sinh": "The exponential overflowed. Subtract the maximum first, clamp the argument, "
    "or use softmax, softplus or logsumexp.",
    "nll_loss_forward|nll_loss2d_forward": "Every target is ignored or has weight 0, so the mean is 0 / 0. "
    'Drop such batches, or use reduction="sum" and divide by max(count, 1).',
    "_ctc_loss|_cudnn_ctc_loss": "A target is too long for its input. Drop it, or pass zero_infinity=True.",
    "var|std|var_mean|std_mean": "The variance of one value is 0 / 0. Pass correction=0, or check the count.",
}
# By the name of the autograd node.
_BACKWARD = {
    "sqrt|pow": "A root or a power below 1 has an infinite slope at 0. Add a small number inside it, as in "
    "(x + 1e-12).sqrt(). A power's base must be positive if its exponent is learned.",
    "norm|std|dist|hypot|atan2|angle": "This function has no slope where its argument is 0. Keep it "
    "away from 0: for a length, use (x.square().sum(-1) + 1e-12).sqrt().",
    "acos|asin": "The slope is infinite at -1 and 1. Use x.clamp(-1 + 1e-6, 1 - 1e-6).",
    "svd|eig": "The gradient divides by the gaps between eigenvalues or singular values, and two are equal. "
    "Use only the values, or break the tie with a little noise.",
}


def mend(finding: Finding, diagnosis: Diagnosis) -> str:
    source = finding.source
    advice = [diagnosis.mend or _by_source(source) or _by_float16(source, diagnosis.cause) or _by_op(source)]
    if finding.hidden:
        advice.append(
            "Something later, such as torch.where or a clamp, hides it from the loss but not from the "
            "gradient, since 0 * NaN and 0 * Inf are NaN. Make the input safe before the operation reads it."
        )
    return " ".join(filter(None, advice))


def _by_source(source: Source) -> str | None:
    if source.phase == "input":
        return "Repair or drop such samples where they are loaded. gradsan.scan(tensor) checks one."
    if source.carried:
        return (
            "The module keeps this tensor as a plain attribute, which a skipped step does not put back. "
            "If it is carried from step to step, reset it, and replay the first step that failed."
        )
    if source.phase == "weights":
        return (
            "An earlier step or the checkpoint broke it. Go back to a checkpoint that `gradsan scan` passes."
        )
    if source.suspect:
        return (
            "It may be the suspect's value, which cannot be followed through a list or an array. To be sure, "
            "keep it in torch: torch.stack joins tensors."
        )
    if source.unseen:
        return (
            "No torch operation wrote it. Either the memory is read before it is filled, or the value comes "
            "from code that torch cannot see, such as NumPy or a Triton kernel."
        )
    if source.mask and source.site.is_softmax:
        return (
            "A row is masked everywhere, so its softmax is 0 / 0. Leave one position of each row unmasked, "
            "or mask with torch.finfo(dtype).min in place of -inf."
        )
    if source.mask:
        return "0 * Inf and Inf - Inf are NaN. Mask with a large finite number, or select before computing."
    if source.constant:
        return "This Inf is written on purpose, but the loss uses a position that holds it. Check the mask."
    return None


def _by_float16(source: Source, cause: str | None) -> str | None:
    if cause != "precision" or source.output.dtype != torch.float16:
        return None
    if source.site.node:
        return "float16 holds only 6e-8 to 65,504. Lower the loss scale, or use bfloat16 or float32 here."
    return (
        "float16 holds only 6e-8 to 65,504. Use bfloat16, or compute this part in float32, outside autocast."
    )


def _by_op(source: Source) -> str | None:
    site, inputs = source.site, [figures.stats for figures in source.inputs]
    if site.node:
        return next((text for names, text in _BACKWARD.items() if re.search(names, site.node, re.I)), None)
    name = site.op.removeprefix("aten.").removesuffix("_")
    if inputs and not inputs[0].numel:
        return "The selection is empty, so its mean is 0 / 0. Sum it and divide by max(count, 1)."
    if name in ("div", "reciprocal") and inputs and inputs[-1].zeros:
        return "The divisor is 0. Clamp it, as in x / n.clamp_min(1e-12), or use F.normalize."
    if name == "mul" and source.inputs and source.output.stats.nan:
        return "0 * Inf is NaN. Write a mask with masked_fill or torch.where, not with a product."
    if name == "pow" and source.output.stats.nan:
        return "A fractional power of a negative number is NaN. Clamp the base, or take its abs()."
    return next((text for names, text in _FORWARD.items() if name in names.split("|")), None)
