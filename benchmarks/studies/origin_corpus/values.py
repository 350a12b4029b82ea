"""Values that do not fit their dtype, and values that were bad from the start."""

import torch
from torch.nn import functional as F

from .cases import autocast, fault, mlp

INF, NAN = float("inf"), float("nan")


@fault("forward", "precision")
def softmax_written_by_hand():
    model, x = mlp()

    def loss_fn():
        logits = model(x) + 100
        weights = logits.exp()  # origin
        return (weights / weights.sum(-1, keepdim=True))[:, 0].mean()

    return loss_fn, model


@fault("forward", "precision")
def sigmoid_rounds_to_one():
    model, x = mlp()

    def loss_fn():
        p = torch.sigmoid(model(x) + 20)
        log_q = torch.log(1 - p)  # origin
        return -log_q.mean()

    return loss_fn, model


@fault("forward", "precision")
def float16_product_overflows_under_autocast():
    model, x = mlp()

    def loss_fn():
        with autocast():
            h = model(x) * 3000
            scores = h @ h.T  # origin
            return scores.softmax(-1)[:, 0].mean()

    return loss_fn, model


@fault("forward", "precision")
def epsilon_vanishes_in_float16():
    model, x = mlp()

    def loss_fn():
        h = (model(x) * 0).half()
        scale = (h.square().mean(-1, keepdim=True) + 1e-12).rsqrt()  # origin
        return (h * scale).float().mean()

    return loss_fn, model


@fault("backward", "precision")
def loss_scale_too_high():
    model, x = mlp()

    def loss_fn():
        with autocast():
            h = model(x)
        wide = h.float()  # origin
        return wide.sum() * 2.0**20

    return loss_fn, model


@fault("input", "data")
def nan_in_the_batch():
    model, x = mlp()
    x[2, 3] = NAN

    def loss_fn():
        scaled = x / 255  # origin
        return model(scaled).mean()

    return loss_fn, model


@fault("input", "data")
def inf_in_a_target_that_shares_memory_with_the_features():
    model, _ = mlp(1)
    table = torch.randn(6, 9)
    table[4, 8] = INF
    x, y = table[:, :8], table[:, 8:]

    def loss_fn():
        prediction = model(x)
        return F.mse_loss(prediction, y)  # origin

    return loss_fn, model


@fault("input", "data")
def silence_in_a_log_spectrogram():
    model, x = mlp()
    x[1, 2] = -INF

    def loss_fn():
        h = model[0](x)  # origin
        return h.log_softmax(-1).mean()

    return loss_fn, model


@fault("weights", "data")
def nan_in_a_weight():
    model, x = mlp()
    model[2].weight.data[1, 1] = NAN

    def loss_fn():
        h = model[1](model[0](x))
        out = model[2](h)  # origin
        return out.mean()

    return loss_fn, model
