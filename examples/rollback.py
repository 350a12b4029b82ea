"""A learning rate that warms up too far ruins a model, with no NaN in sight. `rollback=True` saves the run.

    python examples/rollback.py [picture.png]

It needs scikit-learn for the data, and matplotlib for the picture.
"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import gradsan

STEPS, WARM_UP, PEAK_RATE, TRAINING_ROWS = 900, 800, 0.8, 1500
digits = load_digits()
images, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)


def train(guarded):
    """The loss at each step, the steps that rolled back, and the held-out accuracy."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), PEAK_RATE, momentum=0.9)
    if guarded:
        optimizer = gradsan.guard(optimizer, model, rollback=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.02, total_iters=WARM_UP)

    losses, rollbacks = [], []
    for step in range(STEPS):
        rows = torch.randint(TRAINING_ROWS, (64,))
        loss = F.cross_entropy(model(images[rows]), labels[rows])
        optimizer.zero_grad()
        loss.backward()
        if guarded:
            optimizer.watch(loss=loss)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
        if guarded and optimizer.last.rolled_back is not None:
            rollbacks.append(step)
    right = model(images[TRAINING_ROWS:]).argmax(1) == labels[TRAINING_ROWS:]
    return losses, rollbacks, right.float().mean().item()


def draw(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for (name, (losses, rollbacks, accuracy)), colour in zip(runs.items(), ["C1", "C0"], strict=True):
        axes.plot(losses, colour, linewidth=1, label=f"{name}: {accuracy:.0%} accuracy")
        for step in rollbacks:
            axes.annotate(
                "rolled back",
                (step, losses[step]),
                (-80, 20),
                textcoords="offset points",
                color=colour,
                arrowprops={"arrowstyle": "->", "color": colour},
            )
    axes.set(xlabel="step", ylabel="training loss", yscale="log", xlim=(0, STEPS))
    axes.set_title("The same run, with a learning rate that warms up too far")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(path)


if __name__ == "__main__":
    runs = {"bare": train(guarded=False), "guarded": train(guarded=True)}
    for name, (_, _, accuracy) in runs.items():
        print(f"{name}: accuracy {accuracy:.1%}")
    if len(sys.argv) > 1:
        draw(runs, sys.argv[1])
