"""Steps with a finite loss and finite gradients, in which some tensor holds NaN or Inf."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .cases import autocast, healthy, language_model, mlp

INF, NAN = float("inf"), float("nan")


def _left_padded(ids):
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


@healthy
def gpt2_with_left_padding():
    model, ids = language_model("gpt2")
    return lambda: model(**_left_padded(ids)).loss, model


@healthy
def llama_with_checkpointing_under_autocast():
    model, ids = language_model("llama", use_cache=False)
    model.gradient_checkpointing_enable()

    def loss_fn():
        with autocast(torch.bfloat16):
            return model(**_left_padded(ids)).loss

    return loss_fn, model


@healthy
def bert_with_padding():
    model, ids = language_model("bert", "MaskedLM")
    return lambda: model(**_left_padded(ids)).loss, model


@healthy
def t5_takes_the_log_of_distance_zero():
    model, ids = language_model("t5", "Seq2SeqLM", d_ff=64, num_decoder_layers=1, decoder_start_token_id=0)
    return lambda: model(**_left_padded(ids)).loss, model


@healthy
def causal_transformer_encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2), torch.randn(2, 6, 16)
    mask = nn.Transformer.generate_square_subsequent_mask(6)
    padding = torch.tensor([[0.0] * 6, [0.0] * 4 + [-INF] * 2])
    return lambda: model(x, mask, padding).square().mean(), model


@healthy
def resnet_with_banned_classes():
    from torchvision.models.resnet import BasicBlock, ResNet

    model, images = ResNet(BasicBlock, [1, 1, 1, 1], num_classes=4), torch.randn(2, 3, 32, 32)
    banned = torch.tensor([False, False, True, True])
    return lambda: F.cross_entropy(model(images).masked_fill(banned, -INF), torch.tensor([0, 1])), model


@healthy
def vision_transformer_with_missing_depths():
    from torchvision.models import VisionTransformer

    model, images = VisionTransformer(16, 4, 2, 2, 32, 64, num_classes=4), torch.randn(2, 3, 16, 16)
    depth = torch.tensor([[1.0, INF, 2, NAN], [3, 4, INF, 5]])
    return lambda: F.l1_loss(model(images)[depth.isfinite()], depth[depth.isfinite()]), model


@healthy
def attention_with_a_mask_buffer():
    model, x = mlp()
    model.register_buffer("mask", torch.full((6, 6), -INF).triu(1))
    return lambda: (model(x) @ model(x).T + model.mask).softmax(-1)[:, 0].mean(), model


@healthy
def contrastive_loss_without_its_diagonal():
    model, x = mlp()

    def loss_fn():
        h = F.normalize(model(x))
        return F.cross_entropy((h @ h.T).fill_diagonal_(-INF), torch.tensor([1, 0, 3, 2, 5, 4]))

    return loss_fn, model


@healthy
def nearest_neighbour_among_padding():
    model, x = mlp()
    padding = torch.arange(6) > 3
    return lambda: torch.cdist(model(x), x[:, :4]).masked_fill(padding, INF).min(1).values.mean(), model


@healthy
def log_of_zero_targets_under_where():
    model, x = mlp()
    p = torch.eye(6, 4)
    return lambda: (p * (torch.where(p > 0, p.log(), 0.0) - model(x).log_softmax(-1))).sum(), model


@healthy
def missing_features_filled_in():
    model, x = mlp()
    x[::2, 1] = NAN
    return lambda: model(torch.where(x.isnan(), x.nanmean(0), x)).mean(), model


@healthy
def graph_with_an_isolated_node():
    model, x = mlp()
    edges = torch.ones(6, 6).tril(-1)

    def loss_fn():
        scale = edges.sum(1).pow(-0.5)
        scale[scale.isinf()] = 0
        return (scale[:, None] * edges @ model(x)).mean()

    return loss_fn, model


@healthy
def nan_in_a_metric_that_is_only_logged():
    model, x = mlp()

    def loss_fn():
        h = model(x)
        model.precision = ((h > 100).sum() / (h > 100).sum()).item()
        return h.mean()

    return loss_fn, model


@healthy
def buffer_filled_piece_by_piece():
    model, x = mlp()

    def loss_fn():
        rows = torch.full((6, 4), NAN)
        for n, row in enumerate(x):
            rows[n] = model(row)
        return rows.mean()

    return loss_fn, model


@healthy
def ctc_with_impossible_alignments_zeroed():
    model, x = mlp()
    criterion, targets = nn.CTCLoss(zero_infinity=True), torch.tensor([[1, 1, 1, 1, 1], [1, 2, 0, 0, 0]])
    return lambda: criterion(
        model(x).log_softmax(-1)[:, None].repeat(1, 2, 1), targets, [6, 6], [5, 2]
    ), model


@healthy
def infinite_slope_that_relu_stops():
    model, x = mlp()
    return lambda: checkpoint(lambda h: h.relu().sqrt(), model(x), use_reentrant=True).mean(), model


@healthy
def router_that_keeps_the_top_two_experts():
    model, x = mlp()

    def loss_fn():
        logits = model(x)
        top, chosen = logits.topk(2)
        gates = torch.full_like(logits, -INF).scatter(1, chosen, top).softmax(1)
        return (gates * x[:, :4]).sum()

    return loss_fn, model
