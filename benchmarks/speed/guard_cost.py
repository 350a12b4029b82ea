"""What the guard adds to a clean step, beside what torch charges for less.

    python benchmarks/speed/guard_cost.py                # on a GPU if there is one
    python benchmarks/speed/guard_cost.py --only tiny mlp --json cost.json

The guard wraps an optimizer whose own step does nothing, so the time is the guard's alone, with max_norm set
and not reached. A scan of the weights, which comes once in 100 steps, is timed apart and a hundredth of it
added. The "whole" rows leave torch's wrapper round that empty step in the guard's time. The "clip" rows give
what a clip that does clip adds to a fused AdamW step. A missed target is a result, not a failure.
"""

from functools import partial

import step_runs
import timing
import torch
import workloads
from report import duration
from torch import nn

import gradsan

MAX_NORM = 1e9
SPEEDUPS = {"gpt2": 2.5, "resnet50": 2.5, "tiny": 10, "mlp": 3}  # over clip_grad_norm_
WHOLE_SPEEDUPS = {"four": 4, "tiny1500": 15}
CLIP_SPEEDUP = 1.6
SCALER_SPEEDUP = 4  # on a GPU, over GradScaler's check with clipping
BUFFER_SHARE = 0.01  # of a training step


def idle_guard(parameters, model, **options):
    """It has Adam's state to scan, and does not update."""
    optimizer = torch.optim.AdamW(parameters, lr=0.0, fused=True)
    optimizer.step()
    optimizer.step = lambda: None
    guard = gradsan.guard(optimizer, model, max_norm=MAX_NORM, **options)
    for _ in range(2):
        guard.step()
    return guard


def scaler_with_clipping(parameters, device):
    """What GradScaler.unscale_ and clip_grad_norm_ do, with the wait that an unfused step adds."""
    gradients = [parameter.grad for parameter in parameters]
    one, found_inf = torch.ones((), device=device), torch.zeros((), device=device)

    def check_and_clip():
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, one)
        nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True)

    return timing.Contender(check_and_clip, lambda _: found_inf.item())


def step_rows(workload, device, seconds):
    parameters = workloads.parameters(workloads.tensors(workload, device=device))
    model = nn.ParameterList(parameters)
    waits = step_runs.wait_modes(device)
    guards = {f"wait={w}": idle_guard(parameters, model, wait=w, check_weights_every=None) for w in waits}
    rivals = {
        "clip_grad_norm_": lambda: nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=True),
        "clip_grad_norm_, no foreach": lambda: nn.utils.clip_grad_norm_(parameters, MAX_NORM, foreach=False),
        "GradScaler and clip": scaler_with_clipping(parameters, device),
    }
    checking = idle_guard(parameters, model, check_weights_every=1)
    steps = {name: guard.step for name, guard in guards.items()}
    times = timing.race({**steps, "checking": checking.step, **rivals}, device, seconds=seconds)

    expected = workloads.exact_norm(parameter.grad for parameter in parameters)
    for guard in guards.values():
        last = guard.last
        if last.stats.backend != device or guard.counts.skipped or abs(last.norm / expected - 1) > 1e-6:
            raise RuntimeError(f"the guard's answer on {workload} is wrong, or not its kernels': {last}")

    checks = max(times["checking"].wall - times["wait=True"].wall, 0) / step_runs.CHECK_EVERY
    clip = min(list(rivals)[:2], key=lambda name: times[name].wall)
    targets = {clip: SPEEDUPS[workload]}
    if device == "cuda":
        targets["GradScaler and clip"] = SCALER_SPEEDUP
    for name in guards:
        ours = times[name].wall + checks
        for rival, target in targets.items():
            row = speedup_row(f"{workload} {name}", rival, ours, times[rival].wall, target)
            yield {**row, "device_seconds": times[name].device, "rival_device_seconds": times[rival].device}


class Idle(torch.optim.Optimizer):
    def step(self, closure=None):
        pass


def speedup_row(name, rival, seconds, rival_seconds, target):
    speedup = rival_seconds / seconds
    times = {"seconds": seconds, "rival": rival, "rival_seconds": rival_seconds}
    return {
        "name": name,
        **times,
        "result": f"{speedup:.2f}x",
        "target": f"{target:g}x",
        "met": speedup >= target,
    }


def whole_rows(device, seconds):
    for workload, target in WHOLE_SPEEDUPS.items():
        parameters = workloads.parameters(workloads.tensors(workload, device=device))
        guard = gradsan.guard(Idle(parameters, {}), nn.ParameterList(parameters), max_norm=MAX_NORM)
        clip = partial(nn.utils.clip_grad_norm_, parameters, MAX_NORM, foreach=True)
        # So many at once that each sample holds one scan of the weights.
        steps = {"guard": lambda guard=guard: [guard.step() for _ in range(step_runs.CHECK_EVERY)]}
        times = timing.race({**steps, "clip": clip}, device, seconds=seconds)
        ours = times["guard"].wall / step_runs.CHECK_EVERY
        yield speedup_row(f"whole {workload}", "clip_grad_norm_", ours, times["clip"].wall, target)


def clip_row(workload, device, seconds):
    gradients = workloads.tensors(workload, device=device)
    parameters, limit = workloads.parameters(gradients), workloads.exact_norm(gradients) / 2
    inner = torch.optim.AdamW(parameters, lr=0.0, fused=True)
    guard = gradsan.guard(inner, nn.ParameterList(parameters), max_norm=limit, check_weights_every=None)
    steps = {
        "guard": guard.step,
        "torch": lambda: (nn.utils.clip_grad_norm_(parameters, limit, foreach=True), inner.step()),
        "no clip": inner.step,
    }
    guard.step()
    reset = partial(torch._foreach_copy_, gradients, [2 * gradient for gradient in gradients])
    times = timing.race(steps, device, reset, seconds)
    if guard.counts.clipped != guard.counts.steps:
        raise RuntimeError(f"the guard did not clip every step of {workload}: {guard.counts}")
    ours, theirs = (times[name].wall - times["no clip"].wall for name in ("guard", "torch"))
    return speedup_row(f"clip {workload}", "what torch's clip adds", ours, theirs, CLIP_SPEEDUP)


def buffer_rows(device, seconds):
    from torchvision.models import resnet50

    torch.manual_seed(0)
    model = resnet50().to(device)
    size = 64 if device == "cuda" else 4
    images, labels = torch.randn(size, 3, 224, 224, device=device), torch.arange(size, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.0, momentum=0.9, fused=True)

    def training_step():
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    training_step()
    whole = timing.race({"step": training_step}, device, seconds=seconds)["step"].wall
    # One small gradient, so that the buffers' cost is not the difference of two large times.
    # Without a model the guard looks for one, so the other side needs a parameter that no module holds.
    setups = {"with": ([model.fc.bias], model), "without": (workloads.parameters([model.fc.bias.grad]), None)}
    for wait in step_runs.wait_modes(device):
        steps = {
            k: idle_guard(*setup, wait=wait, check_weights_every=None).step for k, setup in setups.items()
        }
        times = timing.race(steps, device, seconds=seconds)
        added = times["with"].wall - times["without"].wall
        yield {
            "name": f"buffers wait={wait}",
            "rival": f"ResNet-50 step, batch {size}",
            "seconds": added,
            "rival_seconds": whole,
            "result": f"{added / whole:.3%}",
            "target": f"{BUFFER_SHARE:.0%}",
            "met": added / whole < BUFFER_SHARE,
        }


def rows_of(name, device, seconds):
    if name == "clip":
        return [clip_row(workload, device, seconds) for workload in ("gpt2", "resnet50", "mobilenet")]
    others = {"whole": whole_rows, "buffers": buffer_rows}
    return others[name](device, seconds) if name in others else step_rows(name, device, seconds)


def cells_of(row):
    times = {
        "guard": duration(row["seconds"]),
        "against": row["rival"],
        "that": duration(row["rival_seconds"]),
    }
    return {"row": row["name"], **times, "result": row["result"], "target": row["target"]}


if __name__ == "__main__":
    step_runs.main(
        __doc__, [*SPEEDUPS, "buffers", "whole", "clip"], rows_of, cells_of, {"cpu": 1.5, "cuda": 1.5}
    )
