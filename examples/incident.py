"""Trains through three bad batches, then prints and draws what the guard knew at the last one.

    python examples/incident.py [PICTURE]

The data are the UCI handwritten digits (E. Alpaydin and C. Kaynak), which come with scikit-learn.
"""

import math
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn

import gradsan

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
labels = torch.tensor(digits.target)

model = nn.Sequential()
model.add_module("stem", nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()))
model.add_module("body", nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Flatten()))
model.add_module("head", nn.Sequential(nn.Linear(16 * 64, 32), nn.ReLU(), nn.Linear(32, 10)))
optimizer = gradsan.guard(torch.optim.AdamW(model.parameters()), model, max_norm="auto", skip_norm="auto")

for step in range(1, 201):
    batch = torch.randint(len(images), (64,))
    inputs = images[batch]
    if step == 90:
        inputs[0, 0, 4, 4] = math.nan  # a corrupt pixel
    loss = nn.functional.cross_entropy(model(inputs), labels[batch])
    if step == 140:
        loss = loss * 300  # a spike
    optimizer.zero_grad()
    loss.backward()
    if step == 200:
        model.body[0].weight.grad[3, 5, 1] = math.nan  # a faulty kernel
    optimizer.watch(loss=loss)
    optimizer.note(epoch=step * 64 // len(images))
    optimizer.step()

print(optimizer.incident)
optimizer.incident.plot(sys.argv[1] if len(sys.argv) > 1 else "incident.png")
