"""What rollback=True and accumulate() cost a healthy run.

    python benchmarks/speed/recovery_cost.py                # on a GPU if there is one
    python benchmarks/speed/recovery_cost.py --only resnet18 --json recovery.json

Rollback's cost is what it adds to the guard's own steps between two snapshots of a long run, as a share of as
many whole training steps. accumulate() is timed beside a plain copy of the gradients. A missed target is a
result, not a failure.
"""

import logging

import guard_cost
import step_runs
import timing
import torch
import whole_step

from gradsan.guarding.recovery.divergence import LONGEST_INTERVAL

ROLLBACK_SHARE, COPY_SHARE = 0.01, 0.8
WARM_UP = 4 * LONGEST_INTERVAL  # by then the snapshots come at their longest interval


def rollback_row(name, model, loss, device, seconds):
    parameters = list(model.parameters())
    inner = torch.optim.AdamW(parameters, lr=0.0, fused=True)

    def training_step():
        inner.zero_grad()
        loss().backward()
        inner.step()

    whole = timing.race({"step": training_step}, device, seconds=seconds)["step"].wall
    inner.zero_grad()  # or reading the gradients would hide the small difference
    guards = {on: guard_cost.idle_guard(parameters, model, rollback=on) for on in (False, True)}

    def steps(guard, count):
        for _ in range(count):
            guard.watch(loss=1.0)
            guard.step()

    for guard in guards.values():
        guard.inner.state.update(inner.state)
        steps(guard, WARM_UP)
    rounds = {on: lambda guard=guard: steps(guard, LONGEST_INTERVAL) for on, guard in guards.items()}
    times = timing.race(rounds, device, seconds=seconds)
    added = (times[True].wall - times[False].wall) / LONGEST_INTERVAL
    on_device = timing.extra_memory(rounds[True], device) if device == "cuda" else None
    return {
        "name": f"{name} rollback=True, a step",
        "seconds": added,
        "rival": "the whole step",
        "rival_seconds": whole,
        "extra_device_bytes": on_device,
        "result": f"{added / whole:.2%}",
        "target": f"{ROLLBACK_SHARE:.0%}",
        "met": added / whole < ROLLBACK_SHARE,
    }


def accumulate_row(name, model, loss, device, seconds):
    loss().backward()
    parameters = list(model.parameters())
    guard, gradients = guard_cost.idle_guard(parameters, model), [p.grad for p in parameters]
    copies = [gradient.clone() for gradient in gradients]
    contenders = {"ours": guard.accumulate, "copy": lambda: torch._foreach_copy_(copies, gradients)}
    times = timing.race(contenders, device, seconds=seconds)
    share = times["copy"].wall / times["ours"].wall
    return {
        "name": f"{name} accumulate()",
        "seconds": times["ours"].wall,
        "rival": "a copy of the gradients",
        "rival_seconds": times["copy"].wall,
        "result": f"{share:.0%}",
        "target": f"{COPY_SHARE:.0%}",
        "met": share >= COPY_SHARE,
    }


def rows_of(name, device, seconds):
    logging.getLogger("gradsan").setLevel(logging.ERROR)  # steps without gradients set off an alarm
    torch.manual_seed(0)
    with torch.device(device):
        model, loss = whole_step.MODELS[name](device == "cuda")
    return [row(name, model, loss, device, seconds) for row in (accumulate_row, rollback_row)]


if __name__ == "__main__":
    step_runs.main(__doc__, list(whole_step.MODELS), rows_of, guard_cost.cells_of, {"cpu": 3, "cuda": 1.5})
