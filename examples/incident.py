"""Lets a float16 run die of a rising learning rate, then prints and draws what the guard knew.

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
images = torch.tensor(digits.data, dtype=torch.float32) / 16
labels = torch.tensor(digits.target)

model = nn.Sequential()
model.add_module("stem", nn.Sequential(nn.Linear(64, 64), nn.GELU()))
model.add_module("body", nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU()))
model.add_module("head", nn.Linear(64, 10))
optimizer = gradsan.guard(torch.optim.SGD(model.parameters(), 0.05, 0.9), model, check_weights_every=10)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.02 ** max(step - 200, 0))
scaler = torch.amp.GradScaler("cpu", growth_interval=100)

try:
    for step in range(1, 1001):
        batch = torch.randint(len(images), (64,))
        inputs = images[batch]
        if step == 90:
            inputs[0, 20] = math.nan  # a corrupt pixel, which costs one step
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.cross_entropy(model(inputs), labels[batch])
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        optimizer.watch(loss=loss)
        optimizer.note(epoch=step * 64 // len(images))
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
except gradsan.NonFiniteError as error:
    print(error.incident)
    error.incident.plot(sys.argv[1] if len(sys.argv) > 1 else "incident.png")
