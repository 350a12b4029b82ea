"""A whole training step, guarded with max_norm, beside the bare step with torch's clip_grad_norm_.

    python benchmarks/speed/whole_step.py                # on a GPU if there is one
    python benchmarks/speed/whole_step.py --only mlp --json steps.json

A step is the forward and backward pass and fused AdamW's update. The limit is half the gradients' norm, so
every step clips; the learning rate is 0, so every step does the same work. A scan of the weights, which comes
once in 100 steps, is timed apart and a hundredth of it added. A missed target is a result, not a failure.
"""

import math

import step_runs
import timing
import torch
from report import duration
from torch import nn
from torch.nn import functional as F

import gradsan

RIVAL = "clip_grad_norm_"


def classifying(model, *shape):
    inputs, labels = torch.randn(shape), torch.randint(10, shape[:1])
    return model, lambda: F.cross_entropy(model(inputs), labels)


def mlp(on_gpu):
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    return classifying(nn.Sequential(*layers), 64, 784)


def resnet18(on_gpu):
    from torchvision.models import resnet18

    return classifying(resnet18(num_classes=10), 128 if on_gpu else 16, 3, 32, 32)


class GPT2(nn.Module):
    """The 148 tensors and 124 million weights of GPT-2 small, from torch's own layers."""

    def __init__(self, width=768):
        super().__init__()
        self.tokens, self.places = nn.Embedding(50257, width), nn.Embedding(1024, width)
        block = nn.TransformerEncoderLayer(
            width, 12, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.blocks = nn.TransformerEncoder(block, 12, nn.LayerNorm(width), enable_nested_tensor=False)
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.blocks(self.tokens(tokens) + self.places.weight[:length], mask, is_causal=True)
        return F.linear(hidden, self.tokens.weight)


def gpt2(on_gpu):
    model, tokens = GPT2(), torch.randint(50257, (4, 513) if on_gpu else (1, 33))

    def loss():
        with torch.autocast("cuda", torch.bfloat16, enabled=on_gpu):
            return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

    return model, loss


MODELS = {make.__name__: make for make in (mlp, resnet18, gpt2)}


def rows_of(name, device, seconds):
    torch.manual_seed(0)
    with torch.device(device):
        model, loss = MODELS[name](device == "cuda")
    parameters = list(model.parameters())
    inner = torch.optim.AdamW(parameters, lr=0.0, fused=True)

    def step(update):
        inner.zero_grad()
        loss().backward()
        update()

    def gradient_norm():
        return math.hypot(*(p.grad.norm(dtype=torch.float64).item() for p in parameters))

    def clip_and_step():
        nn.utils.clip_grad_norm_(parameters, limit, foreach=True)
        inner.step()

    step(inner.step)
    limit = gradient_norm() / 2
    guards = {
        f"wait={wait}": gradsan.guard(inner, model, max_norm=limit, check_weights_every=None, wait=wait)
        for wait in step_runs.wait_modes(device)
    }
    for guard in guards.values():  # its first steps check the weights, and wait
        for _ in range(2):
            step(guard.step)
        if guard.last.stats.backend != device or abs(gradient_norm() / limit - 1) > 1e-2:
            raise RuntimeError(f"the guard's clip on {name} is wrong, or not its kernels': {guard.last}")

    updates = {RIVAL: clip_and_step, "no clip": inner.step} | {key: g.step for key, g in guards.items()}
    # On a GPU several steps run back to back, or the cost of waiting for it would not show.
    burst = 3 if device == "cuda" else 1
    bursts = {key: lambda u=update: [step(u) for _ in range(burst)] for key, update in updates.items()}
    times = timing.race(bursts, device, seconds=seconds)
    walls = {key: time.wall / burst for key, time in times.items()}

    held = [*parameters, *(tensor for state in inner.state.values() for tensor in state.values())]
    check = timing.race({"scan": lambda: gradsan.scan(held).finite}, device, seconds=0)["scan"].wall
    for key, guard in guards.items():
        if guard.counts.clipped != guard.counts.steps:
            raise RuntimeError(f"the guard did not clip every step of {name}: {guard.counts}")
        ours = walls[key] + check / step_runs.CHECK_EVERY
        yield {
            "name": f"{name} {key}",
            "seconds": ours,
            "rival_seconds": walls[RIVAL],
            "unclipped_seconds": walls["no clip"],
            "spread": max(times[key].spread, times[RIVAL].spread),
            "speedup": walls[RIVAL] / ours,
            "met": ours < walls[RIVAL],
        }


def cells_of(row):
    times = {"guarded": "seconds", "torch's clip": "rival_seconds", "no clip": "unclipped_seconds"}
    return {
        "step": row["name"],
        **{heading: duration(row[key]) for heading, key in times.items()},
        "speed-up": f"{row['speedup']:.3f}x",
        "spread": f"{row['spread']:.0%}",
    }


if __name__ == "__main__":
    step_runs.main(__doc__, list(MODELS), rows_of, cells_of, {"cpu": 30, "cuda": 1.5})
