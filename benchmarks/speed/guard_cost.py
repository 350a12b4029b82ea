"""What the guard adds to a clean step, beside what torch charges for less.

    python benchmarks/speed/guard_cost.py                # on a GPU if there is one
    python benchmarks/speed/guard_cost.py --only tiny mlp --json cost.json

The guard wraps an optimizer whose own step does nothing, so the time is the guard's alone, with max_norm set
and not reached. A scan of the weights, which comes once in 100 steps, is timed apart and a hundredth of it
added. A missed target is a result, not a failure.
"""

import step_runs
import timing
import torch
import workloads
from report import duration
from torch import nn

import gradsan

MAX_NORM = 1e9
SPEEDUPS = {"gpt2": 2.5, "resnet50": 2.5, "tiny": 10, "mlp": 3}  # over clip_grad_norm_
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
            speedup = times[rival].wall / ours
            yield {
                "name": f"{workload} {name}",
                "rival": rival,
                "seconds": ours,
                "rival_seconds": times[rival].wall,
                "device_seconds": times[name].device,
                "rival_device_seconds": times[rival].device,
                "result": f"{speedup:.2f}x",
                "target": f"{target:g}x",
                "met": speedup >= target,
            }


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
    parameters = [model.fc.bias]
    for wait in step_runs.wait_modes(device):
        guards = {"with": model, "without": None}
        steps = {
            k: idle_guard(parameters, m, wait=wait, check_weights_every=None).step for k, m in guards.items()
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
    return buffer_rows(device, seconds) if name == "buffers" else step_rows(name, device, seconds)


def cells_of(row):
    times = {
        "guard": duration(row["seconds"]),
        "against": row["rival"],
        "that": duration(row["rival_seconds"]),
    }
    return {"row": row["name"], **times, "result": row["result"], "target": row["target"]}


if __name__ == "__main__":
    step_runs.main(__doc__, [*SPEEDUPS, "buffers"], rows_of, cells_of, {"cpu": 1.5, "cuda": 1.5})
