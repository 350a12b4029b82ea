"""Faults that were written after find_origin was finished, as a check on the other batches."""

import torch
from torch import distributions, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from .cases import autocast, fault, language_model, mlp

INF, NAN = float("inf"), float("nan")


@fault("backward", "math")
def focal_loss_of_a_certain_prediction():
    model, x = mlp()

    def loss_fn():
        p = model(x).sigmoid().clamp_max(0.5) * 2
        weight = (1 - p + 0 * model(x)) ** 0.5  # origin
        return -(weight * p.log()).mean()

    return loss_fn, model


@fault("forward", "precision")
def policy_ratio_overflows_before_its_clamp():
    model, x = mlp()
    old_log_p = torch.tensor([-1.0, -2, -120, -1, -1, -3])

    def loss_fn():
        ratio = (model(x).log_softmax(-1)[:, 0] - old_log_p).exp()  # origin
        return -torch.minimum(ratio, ratio.clamp(0.8, 1.2)).mean()

    return loss_fn, model


@fault("forward", "precision")
def squashed_gaussian_at_the_edge_of_tanh():
    model, x = mlp()

    def loss_fn():
        policy = distributions.Normal(model(x) + 12, 0.1)
        u = policy.rsample()
        correction = torch.log(1 - u.tanh().square())  # origin
        return (policy.log_prob(u) - correction).mean()

    return loss_fn, model


@fault("forward", "math")
def divergence_from_a_distribution_with_a_gap():
    model, x = mlp()
    prior = distributions.Categorical(probs=torch.tensor([0.5, 0.5, 0, 0]))

    def loss_fn():
        posterior = distributions.Categorical(logits=model(x))
        kl = distributions.kl_divergence(posterior, prior)  # origin
        return kl.mean()

    return loss_fn, model


@fault("forward", "math")
def box_with_a_negative_width():
    model, x = mlp()
    boxes = torch.tensor([[0.0, 0, 2, 2]] * 5 + [[3.0, 0, 1, 2]])

    def loss_fn():
        sizes = boxes[:, 2:] - boxes[:, :2]
        targets = torch.cat([boxes[:, :2], (sizes / 2).log()], 1)  # origin
        return F.smooth_l1_loss(model(x), targets)

    return loss_fn, model


@fault("forward", "math")
def class_weights_from_an_absent_class():
    model, x = mlp()
    labels = torch.tensor([0, 1, 1, 2, 0, 0])

    def loss_fn():
        weights = len(labels) / labels.bincount(minlength=4)  # origin
        weights = weights / weights.sum()
        return F.cross_entropy(model(x), labels, weight=weights)

    return loss_fn, model


@fault("forward", "math")
def label_smoothing_over_masked_classes():
    model, x = mlp()

    def loss_fn():
        logits = model(x).index_fill(1, torch.tensor([3]), -INF)  # origin
        return F.cross_entropy(logits, torch.zeros(6, dtype=torch.long), label_smoothing=0.1)

    return loss_fn, model


@fault("backward", "math")
def lattice_with_an_unreachable_state():
    model, x = mlp()
    transitions = torch.zeros(4, 4).index_fill(1, torch.tensor([2]), -INF)

    def loss_fn():
        emissions = model(x)
        alpha = emissions[0]
        for emission in emissions[1:]:
            paths = alpha[:, None] + transitions
            alpha = paths.logsumexp(0)  # origin
            alpha = alpha + emission
        return alpha[0]

    return loss_fn, model


@fault("forward", "math")
def max_pooling_over_an_empty_sentence():
    model, x = mlp()
    padding = torch.tensor([[False, False, True], [True, True, True]])[..., None]

    def loss_fn():
        words = model(x).view(2, 3, 4).masked_fill(padding, -INF)
        pooled = words.amax(1)
        unit = F.layer_norm(pooled, (4,))  # origin
        return unit[:, 0].mean()

    return loss_fn, model


@fault("input", "data")
def missing_labels_masked_by_a_product():
    model, x = mlp()
    y = torch.randn(6, 4).index_fill(0, torch.tensor([2]), NAN)
    known = ~y.isnan()

    def loss_fn():
        prediction = model(x)
        errors = prediction - y  # origin
        return (errors.square() * known).mean()

    return loss_fn, model


@fault("input", "data")
def missing_features_repaired_after_the_first_layer():
    model, x = mlp()
    x[0, 0] = NAN

    def loss_fn():
        h = model[0](x)  # origin
        return model[1:](h.nan_to_num()).mean()

    return loss_fn, model


@fault("weights", "data")
def one_bad_row_in_a_tied_embedding():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False))
    model[1].weight = model[0].weight
    model[0].weight.data[9] = INF

    def loss_fn():
        h = model[0](torch.tensor([1, 2]))  # origin
        return F.cross_entropy(model[1](h), torch.tensor([2, 3]))

    return loss_fn, model


@fault("forward", "precision")
def determinant_underflows():
    model, x = mlp(16)

    def loss_fn():
        h = model(x)
        volume = torch.linalg.det(1e-4 * (torch.eye(16) + h.T @ h))
        entropy = volume.log()  # origin
        return entropy

    return loss_fn, model


@fault("forward", "precision")
def product_of_many_probabilities():
    model, x = mlp(64)

    def loss_fn():
        likelihood = model(x).sigmoid().prod()
        return -likelihood.log()  # origin

    return loss_fn, model


@fault("forward", "precision")
def recurrence_that_explodes():
    model, x = nn.RNNCell(8, 8, nonlinearity="relu"), torch.rand(2, 8)
    model.weight_hh.data.fill_(1)

    def loss_fn():
        h = torch.ones(2, 8)
        for _ in range(60):
            h = model(x, h)  # origin
        return h.log().mean()

    return loss_fn, model


@fault("forward", "precision")
def two_lowest_masks_add_up_to_inf():
    model, x = mlp()
    padding, causal = torch.full((6, 6), -6e4).half(), torch.full((6, 6), -6e4).half().triu()

    def loss_fn():
        with autocast():
            h = model(x)
            mask = padding + causal  # origin
            return (h @ h.T + mask).softmax(-1).float().square().mean()

    return loss_fn, model


@fault("forward", "precision")
def float16_sum_over_an_image():
    model, images = nn.Conv2d(1, 1, 1).half(), torch.rand(1, 1, 512, 512).half()

    def loss_fn():
        p = model(images).sigmoid()
        area = (p + images).sum()  # origin
        return 1 - area / (area + 1)

    return loss_fn, model


@fault("backward", "precision")
def slope_of_a_quotient_overflows():
    model, x = mlp()

    def loss_fn():
        tiny = model(x).exp() * 1e-25
        inverse = 1 / tiny  # origin
        return inverse.mean()

    return loss_fn, model


@fault("forward", "math")
def learned_exponent_of_a_negative_base():
    class GeneralisedMean(nn.Module):
        def __init__(self):
            super().__init__()
            self.p = nn.Parameter(torch.tensor(2.5))

        def forward(self, h):
            powers = h.pow(self.p)  # origin
            return powers.mean(-1).pow(1 / self.p)

    model, x = mlp()
    model.append(GeneralisedMean())
    return lambda: checkpoint_sequential(model, 2, x, use_reentrant=False).mean(), model


@fault("backward", "math")
def spectral_magnitude_in_nested_checkpoints():
    model, x = mlp(8)

    def magnitude(h):
        spectrum = torch.view_as_real(torch.fft.rfft(h * 0))
        power = spectrum.square().sum(-1)
        return power.sqrt()  # origin

    def outer(h):
        return checkpoint(magnitude, h.tanh(), use_reentrant=False) + 1

    return lambda: checkpoint(outer, model(x), use_reentrant=True).mean(), model


@fault("forward", "math")
def segment_mean_with_an_empty_segment():
    model, x = mlp()
    segments = torch.tensor([0, 0, 1, 1, 3, 3])

    def loss_fn():
        sums = torch.zeros(4, 4).index_add_(0, segments, model(x))
        sums /= segments.bincount()[:, None]  # origin
        return (sums @ sums.T)[0].logsumexp(0)

    return loss_fn, model


@fault("forward", "math")
def hook_that_rescales_activations():
    model, x = mlp()

    def rescale(module, inputs, h):
        low, high = h.detach()[:1].aminmax(dim=0)
        return (h - low) / (high - low)  # origin

    model[0].register_forward_hook(rescale)
    return lambda: model(x).mean(), model


@fault("forward", "precision", code="torch.matmul(query, key")
def bert_attention_scores_overflow():
    model, ids = language_model("bert", "MaskedLM", attn_implementation="eager")
    attention = model.bert.encoder.layer[1].attention.self
    attention.query.weight.data *= 3000
    attention.key.weight.data *= 3000

    def loss_fn():
        with autocast():
            return model(ids, labels=ids).loss

    return loss_fn, model


@fault("weights", "data", code="return self.weight * hidden_states")
def t5_with_inf_in_a_norm():
    model, ids = language_model("t5", "Seq2SeqLM", d_ff=64, num_decoder_layers=1, decoder_start_token_id=0)
    model.decoder.final_layer_norm.weight.data[0] = INF
    return lambda: model(ids, labels=ids).loss, model


@fault("forward", "math", code="iou = inter / union")
def overlap_of_two_empty_boxes():
    from torchvision.ops import generalized_box_iou

    model, x = mlp()
    return lambda: 1 - generalized_box_iou(model(x) * 0, torch.zeros(1, 4)).mean(), model
