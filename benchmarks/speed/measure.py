"""Runs one row: checks every contender's answer, times them in turns, and holds gradsan to its targets."""

import math
from dataclasses import asdict
from functools import partial
from operator import attrgetter

import rivals
import timing
import torch
import workloads
from timing import Contender

import gradsan

TOLERANCE = 1e-6
RIVAL_TOLERANCE = 0.1  # torch's own float32 norm is several percent off on long tensors
NEVER_REACHED = 1e9


def measure(row, device, seconds, without=()):
    """Return the row's result as plain values. A rival that fails is left out, with the reason."""
    tensors = workloads.tensors(row.workload, row.dtype, device, row.variant)
    job = Job(row, tensors)
    backend = gradsan.scan(tensors).backend
    if backend != device:
        raise RuntimeError(f"the {backend} backend ran, not {device}")

    ours = job.gradsan()
    extra_bytes = timing.extra_memory(ours.answer, device)
    errors = {"gradsan": job.check(ours, TOLERANCE)}
    contenders, left_out = {"gradsan": ours}, {}
    size = sum(tensor.nbytes for tensor in tensors)
    buffer = torch.rand(size // 4, device=device)
    reads = {read.__name__: partial(read, buffer) for read in rivals.READS}
    for name, make in {**job.rivals(without), **reads}.items():
        try:
            if contender := make():
                if name in reads:
                    contender.answer()
                else:
                    errors[name] = job.check(contender, RIVAL_TOLERANCE)
                contenders[name] = contender
        except Exception as error:
            left_out[name] = describe(error)

    timings = timing.race(contenders, device, job.reset, seconds)
    result = {
        "name": row.name,
        "tensors": len(tensors),
        "bytes": size,
        "extra_bytes": extra_bytes,
        "timings": {name: asdict(taken) for name, taken in timings.items()},
        "norm_errors": errors,
        "left_out": left_out,
        "read": compare(timings, [name for name in timings if name in reads]),
        "rival": compare(timings, [name for name in errors if name != "gradsan"]),
        "targets": {"read_share": row.read_share, "speedup": row.speedup},
    }
    return result | judge(result)


def describe(error):
    return f"{type(error).__name__}: {error}".splitlines()[0][:150]


def compare(timings, names):
    """By each clock, the fastest of `names` and how many times as long as gradsan it took."""
    comparison = {}
    for clock in ("wall", "device"):
        seconds = {name: getattr(taken, clock) for name, taken in timings.items()}
        if names and seconds["gradsan"] is not None:
            fastest = min(names, key=seconds.get)
            comparison[clock] = {"name": fastest, "ratio": seconds[fastest] / seconds["gradsan"]}
    return comparison


def judge(result):
    """A read rate is judged by device time where there is one, and a speed-up by wall time."""
    read = result["read"].get("device") or result["read"].get("wall")
    pairs = {
        "speedup": (result["rival"].get("wall"), result["targets"]["speedup"]),
        "read": (read, result["targets"]["read_share"]),
    }
    # With nothing to compare against, a target counts as missed.
    reached = {what: found["ratio"] / goal if found else 0.0 for what, (found, goal) in pairs.items() if goal}
    missed = [what for what, share in reached.items() if share < 1]
    if (result["extra_bytes"] or 0) >= result["bytes"] / 100 + 1e6:
        missed.append("memory")
    return {"reached": min(reached.values()), "missed": missed}


class Job:
    """One row's work on its tensors, and what a right answer to it is."""

    def __init__(self, row, tensors):
        self.row, self.tensors = row, tensors
        self.norm = workloads.exact_norm(tensors)
        self.max_norm = self.norm / 2 if row.call == "clip-hard" else NEVER_REACHED
        self.reset = None
        if row.call == "clip-hard" or row.variant.endswith(("-nan", "-inf")):  # work that changes its input
            self.reset = partial(torch._foreach_copy_, tensors, [tensor.clone() for tensor in tensors])

    def gradsan(self):
        call, inputs = self.row.call, self.tensors
        if call.startswith("clip"):
            clip = partial(gradsan.clip_grad_norm_, workloads.parameters(inputs), self.max_norm)
            return Contender(clip, torch.Tensor.item)
        if call == "summary":
            summarize = partial(gradsan.summary, torch.nn.ParameterList(inputs))
            return Contender(summarize, lambda found: found.totals["weight"]["norm"])
        if call == "scan-numpy":
            inputs = [tensor.numpy() for tensor in inputs]
        function = {"sanitize": gradsan.sanitize, "scan-detail": partial(gradsan.scan, detail=True)}
        launch = partial(function.get(call, gradsan.scan), inputs[0] if len(inputs) == 1 else inputs)
        return Contender(launch, attrgetter("norm"))

    def rivals(self, without):
        if self.row.call == "growth":
            return {"ten_tenths": self.ten_tenths}
        arguments = [self.tensors, self.max_norm] if self.row.call.startswith("clip") else [self.tensors]
        return {
            rival.__name__: partial(rival, *arguments) for rival in self.row.rivals if rival not in without
        }

    def ten_tenths(self):
        """Scans the same memory in ten calls, so that neither side gains from the cache."""
        tensors, step = self.tensors, len(self.tensors) // 10
        tenths = [tensors[k * step : (k + 1) * step] for k in range(10)] if step else tensors[0].chunk(10)
        return Contender(
            lambda: [gradsan.scan(tenth) for tenth in tenths],
            lambda scans: math.hypot(*(stats.norm for stats in scans)),
        )

    def check(self, contender, tolerance):
        """Return the relative error of the contender's norm. Raise if it, or what it left, is wrong."""
        if self.reset:
            self.reset()
        answer = contender.answer()
        if not math.isclose(answer, self.norm, rel_tol=tolerance):
            raise ArithmeticError(f"the norm came out as {answer:.7g}, not {self.norm:.7g}")
        if self.reset:
            if not all(tensor.isfinite().all() for tensor in self.tensors):
                raise ArithmeticError("non-finite values were left")
            after, expected = workloads.exact_norm(self.tensors), min(self.norm, self.max_norm)
            if not math.isclose(after, expected, rel_tol=max(tolerance, 0.01)):  # 16-bit products round
                raise ArithmeticError(f"the norm afterwards is {after:.7g}, not {expected:.7g}")
        return abs(answer / self.norm - 1) if self.norm else 0.0
