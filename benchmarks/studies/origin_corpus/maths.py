"""Faults that float64 has too."""

import torch
from torch import nn
from torch.nn import functional as F

from .cases import fault, mlp

INF, NAN = float("inf"), float("nan")


@fault("forward", "math")
def log_of_zero():
    model, x = mlp()

    def loss_fn():
        p = model(x).relu()
        log_p = p.log()  # origin
        return -log_p.mean()

    return loss_fn, model


@fault("forward", "math")
def log_of_zero_that_turns_into_nan_later():
    model, x = mlp()

    def loss_fn():
        p = model(x).relu()
        log_p = torch.log(p)  # origin
        entropy = p * log_p
        return entropy.sum()

    return loss_fn, model


@fault("forward", "math")
def root_of_a_negative_number():
    model, x = mlp()

    def loss_fn():
        variance = model(x)
        deviation = variance.sqrt()  # origin
        return deviation.mean()

    return loss_fn, model


@fault("forward", "math")
def normalising_a_zero_vector():
    model, x = mlp()
    keep = torch.tensor([1.0, 1, 1, 0, 1, 1])[:, None]

    def loss_fn():
        h = model(x) * keep
        length = h.norm(dim=1, keepdim=True)
        unit = h / length  # origin
        return (unit @ unit.T).mean()

    return loss_fn, model


@fault("forward", "math")
def mean_of_an_empty_selection():
    model, x = mlp()

    def loss_fn():
        scores = model(x)
        hard = scores[scores > 100].mean()  # origin
        return scores.square().mean() + hard

    return loss_fn, model


@fault("forward", "math")
def every_target_ignored():
    model, x = mlp()
    targets = torch.full((6,), -100)

    def loss_fn():
        logits = model(x)
        return F.cross_entropy(logits, targets)  # origin

    return loss_fn, model


@fault("forward", "math")
def deviation_of_one_sample():
    model, x = mlp(1)

    def loss_fn():
        advantage = model(x[:1])
        spread = advantage.std()  # origin
        return (advantage / (spread + 1e-8)).mean()

    return loss_fn, model


@fault("forward", "math")
def attention_row_masked_everywhere():
    model, x = mlp()
    hidden = torch.ones(6, 6, dtype=torch.bool).triu()

    def loss_fn():
        h = model(x)
        scores = (h @ h.T).masked_fill(hidden, -INF)
        weights = scores.softmax(-1)  # origin
        return (weights @ h).mean()

    return loss_fn, model


@fault("forward", "math")
def row_masked_everywhere_by_a_buffer_with_a_bias():
    model, x = mlp()
    model.register_buffer("bias", torch.randn(6, 6) + torch.full((6, 6), -INF).triu())

    def loss_fn():
        h = model(x)
        scores = h @ h.T + model.bias
        weights = scores.softmax(-1)  # origin
        return (weights @ h).mean()

    return loss_fn, model


@fault("forward", "math")
def mask_built_as_zero_times_inf():
    model, x = mlp()
    allowed = torch.ones(6, 6).tril()

    def loss_fn():
        h = model(x)
        bias = (1 - allowed) * -INF  # origin
        return ((h @ h.T + bias).softmax(-1) @ h).mean()

    return loss_fn, model


@fault("forward", "math")
def entropy_of_masked_actions():
    model, x = mlp()

    def loss_fn():
        logits = model(x)
        logits[:, 0] = -INF
        log_p = logits.log_softmax(-1)
        terms = log_p.exp() * log_p  # origin
        return terms.sum()

    return loss_fn, model


@fault("forward", "math")
def target_is_a_masked_class():
    model, x = mlp()
    banned, targets = torch.tensor([True, False, False, False]), torch.tensor([0, 1, 2, 3, 1, 2])

    def loss_fn():
        logits = model(x).masked_fill(banned, -INF)  # origin
        return F.cross_entropy(logits, targets)

    return loss_fn, model


@fault("forward", "math")
def where_over_a_nan_branch():
    model, x = mlp()

    def loss_fn():
        h = model(x)
        root = h.sqrt()  # origin
        return torch.where(h > 0, root, 0.0).mean()

    return loss_fn, model


@fault("backward", "math")
def where_over_a_division_by_zero():
    model, x = mlp()
    counts = torch.tensor([3.0, 0, 1, 2])

    def loss_fn():
        totals = model(x).sum(0)
        means = totals / counts  # origin
        return torch.where(counts > 0, means, 0.0).sum()

    return loss_fn, model


@fault("backward", "math")
def distance_to_itself():
    model, x = mlp()

    def loss_fn():
        h = model(x)
        squares = (h[:, None] - h).square().sum(-1)
        distances = squares.sqrt()  # origin
        return distances.mean()

    return loss_fn, model


@fault("backward", "math")
def angle_at_a_cosine_of_one():
    model, x = mlp()

    def loss_fn():
        cosine = (model(x) * 100).clamp(-1, 1) + 0 * model(x)
        angle = cosine.acos()  # origin
        return angle.mean()

    return loss_fn, model


@fault("backward", "math")
def repeated_eigenvalues():
    model, x = mlp()

    def loss_fn():
        matrix = torch.eye(4) * model(x).square().mean()
        vectors = torch.linalg.eigh(matrix).eigenvectors  # origin
        return (vectors * x[:4, :4]).sum()

    return loss_fn, model


@fault("forward", "math")
def fault_beside_harmless_missing_values():
    model, x = mlp(1)
    y = torch.tensor([NAN, 2, -1, NAN, 4, 5])

    def loss_fn():
        known = ~y.isnan()
        log_y = y.log()  # origin
        return F.mse_loss(model(x)[known, 0], log_y[known])

    return loss_fn, model


@fault("forward", "math")
def second_of_two_nan_columns_is_the_one_used():
    model, x = mlp()

    def loss_fn():
        h = model(x)
        unused = (-h.detach().abs()).log()
        used = h.sqrt()  # origin
        both = torch.cat([unused, used], dim=1)
        return (2 * both)[:, 4:].mean()

    return loss_fn, model


@fault("forward", "math")
def nan_that_travels_as_a_python_number():
    model, x = mlp()

    def loss_fn():
        spread = x[:1, 0].std().item()  # origin
        return (model(x) / spread).mean()

    return loss_fn, model


@fault("forward", "math")
def alignment_longer_than_its_input():
    model, x = mlp()
    criterion, targets = nn.CTCLoss(), torch.tensor([[1, 1, 1, 1, 1]])

    def loss_fn():
        log_p = model(x).log_softmax(-1)[:, None]
        return criterion(log_p, targets, [6], [5])  # origin

    return loss_fn, model
