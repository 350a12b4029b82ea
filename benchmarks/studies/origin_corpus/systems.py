"""Faults behind torch's machinery, and inside real models."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .cases import autocast, fault, language_model, mlp

NAN = float("nan")


@fault("forward", "math")
def in_place_log():
    model, x = mlp()

    def loss_fn():
        h = model(x)
        h.log_()  # origin
        h.mul_(2)
        return h.mean()

    return loss_fn, model


@fault("backward", "math")
def in_place_root_of_a_slice():
    model, x = mlp()

    def loss_fn():
        h = model(x) * 0
        h[:, :2].sqrt_()  # origin
        return h.mean()

    return loss_fn, model


@fault("backward", "math")
def root_at_zero_in_a_reentrant_checkpoint():
    model, x = mlp()

    def block(h):
        energy = (h * 0).square()
        size = energy.sqrt()  # origin
        return size + h

    return lambda: checkpoint(block, model(x), use_reentrant=True).mean(), model


@fault("backward", "math")
def root_at_zero_in_a_checkpoint():
    model, x = mlp()

    def block(h):
        energy = (h * 0).square()
        size = energy.sqrt()  # origin
        return size.tanh() + h

    return lambda: checkpoint(block, model(x), use_reentrant=False).mean(), model


@fault("forward", "math")
def hidden_branch_recomputed_by_a_checkpoint():
    model, x = mlp()

    def block(h):
        root = h.sqrt()  # origin
        return torch.where(h > 0, root, h)

    return lambda: checkpoint(block, model(x), use_reentrant=False).mean(), model


@fault("forward", "precision")
def overflow_in_a_reentrant_checkpoint_under_autocast():
    model, x = mlp()

    def block(h):
        h = h * 3000
        scores = h @ h.T  # origin
        return scores.softmax(-1)

    def loss_fn():
        with autocast():
            return checkpoint(block, model(x), use_reentrant=True)[:, 0].mean()

    return loss_fn, model


@fault("forward", "math")
def compiled_model():
    class Head(nn.Linear):
        def forward(self, x):
            h = super().forward(x)
            rate = h.log()  # origin
            return rate.tanh()

    model, x = torch.compile(Head(8, 4), backend="aot_eager"), torch.randn(6, 8)
    return lambda: model(x).mean(), model


@fault("forward", "math")
def custom_function_forward():
    class Quantise(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            step = h.abs().amax(1, keepdim=True) / 127
            levels = h / step  # origin
            return levels.round() * step

        @staticmethod
        def backward(ctx, grad):
            return grad

    model, x = mlp()
    return lambda: Quantise.apply(model(x) * 0).mean(), model


@fault("backward", "math")
def custom_function_backward():
    class Magnitude(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            ctx.save_for_backward(h)
            return h.abs()

        @staticmethod
        def backward(ctx, grad):
            (h,) = ctx.saved_tensors
            return grad * h / h.abs()

    model, x = mlp()

    def loss_fn():
        h = model(x) * 0
        size = Magnitude.apply(h)  # origin
        return size.mean()

    return loss_fn, model


@fault("backward", "math")
def gradient_penalty_at_a_zero_slope():
    model, x = mlp(1)

    def loss_fn():
        point = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(0 * model(point).sum(), point, create_graph=True)
        length = slope.square().sum(1).sqrt()  # origin
        return (length - 1).square().mean()

    return loss_fn, model


@fault("forward", "math")
def dropout_empties_a_row():
    model, x = mlp()

    def loss_fn():
        weights = F.dropout(model(x).exp(), 0.9)
        shares = weights / weights.sum(1, keepdim=True)  # origin
        return shares[:, 0].mean()

    return loss_fn, model


@fault("forward", "math")
def sparse_embedding():
    model, ids = nn.Embedding(10, 4, sparse=True), torch.tensor([1, 1, 5])

    def loss_fn():
        h = model(ids)
        root = h.sqrt()  # origin
        return torch.where(h > 0, root, 0.0).sum()

    return loss_fn, model


@fault("forward", "math")
def padded_sequence_in_multihead_attention():
    model, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 5, 8)
    padding = torch.tensor([[False] * 5, [True] * 5])

    def loss_fn():
        out, _ = model(x, x, x, key_padding_mask=padding)  # origin
        return out.mean()

    return loss_fn, model


@fault("forward", "precision")
def exponential_after_an_lstm():
    model, x = nn.LSTM(8, 8), torch.randn(5, 2, 8)

    def loss_fn():
        out, _ = model(x)
        rate = (out + 95).exp()  # origin
        return rate.log().mean()

    return loss_fn, model


@fault("weights", "data", code="out = self.bn2(out)")
def resnet_with_poisoned_running_statistics():
    from torchvision.models.resnet import BasicBlock, ResNet

    model, images = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=4).eval(), torch.randn(2, 3, 32, 32)
    model.layer2[0].bn2.running_var[3] = NAN
    return lambda: model(images).mean(), model


@fault("input", "data", code="x = self.conv_proj(x)")
def vision_transformer_with_a_dead_pixel():
    from torchvision.models import VisionTransformer

    model, images = VisionTransformer(16, 4, 2, 2, 32, 64, num_classes=4), torch.randn(2, 3, 16, 16)
    images[1, 0, 5, 5] = NAN
    return lambda: model(images).mean(), model


@fault("forward", "math", code="cross_entropy(")
def gpt2_with_every_label_masked():
    model, ids = language_model("gpt2")
    return lambda: model(ids, labels=torch.full_like(ids, -100)).loss, model


@fault("forward", "precision", code="self.down_proj(")
def llama_overflows_in_float16():
    model, ids = language_model("llama")
    for projection in (model.model.layers[1].mlp.gate_proj, model.model.layers[1].mlp.up_proj):
        projection.weight.data *= 5000
    model.half()
    return lambda: model(ids, labels=ids).loss, model
