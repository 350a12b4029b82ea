"""A replay leaves the program as it found it."""

import collections
import copy
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradsan


class Restless(nn.Module):
    """Changes all that a forward pass can change, then fails or not."""

    def __init__(self, fails):
        super().__init__()
        self.fails = fails
        self.embed = nn.Embedding(5, 4, max_norm=0.5)
        self.layers = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
            nn.BatchNorm1d(4),
            nn.Dropout(),
            nn.InstanceNorm1d(6, track_running_stats=True),
            torch.ao.quantization.FakeQuantize(),
        )
        self.gain = nn.Parameter(torch.full((4,), 3.0))
        self.register_buffer("average", torch.zeros(4))
        self.register_buffer("history", torch.zeros(1))
        self.calls = 0
        self.outputs, self.cache, self.recent, self.sizes = [], {}, collections.deque([0], 2), set()

    def forward(self, ids):
        self.calls += 1
        self.outputs.append(ids)
        self.cache[ids] = ids
        self.recent.append(1)
        self.sizes.add(len(ids))
        self.gain.data = self.gain.data.clamp(max=2)
        h = self.layers(self.embed(ids)) * self.gain + random.random() + np.random.rand()
        self.average = 0.9 * self.average + h.detach().mean(0)
        self.history.resize_(len(self.history) + 1).fill_(1)
        self.layers[2].eval()
        self.embed.weight.requires_grad_(False)
        return (h - 100).sqrt().sum() if self.fails else h.sum()


def snapshot(model):
    tensors = [*model.parameters(), *model.buffers()]
    return {
        "identities": [(id(t), id(t.grad), t._version, t.requires_grad) for t in tensors],
        "values": [t.tolist() for t in tensors],
        "gradients": [t.grad.tolist() for t in tensors if t.grad is not None],
        "modes": [module.training for module in model.modules()],
        "calls": model.calls,
        "containers": [list(each) for each in (model.outputs, model.cache, model.recent, model.sizes)],
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "flags": (torch.is_grad_enabled(), torch.get_default_dtype(), torch.backends.mkldnn.enabled),
    }


@pytest.mark.parametrize("outcome", ["finite", "nan", "error"])
def test_model_and_random_streams_are_as_they_were(outcome):
    rng = gradsan.rng_state()
    model = Restless(fails=outcome == "nan")
    model.gain.grad = torch.arange(4.0)

    def loss_fn():
        loss = model(torch.tensor([0, 1, 2, 3, 4, 0]))
        model.zero_grad(set_to_none=False)
        if outcome == "error":
            raise KeyError("no such batch")
        return loss

    before = snapshot(model)
    if outcome == "error":
        with pytest.raises(KeyError, match="no such batch"):
            gradsan.find_origin(loss_fn, model, rng)
    else:
        assert gradsan.find_origin(loss_fn, model, rng).cause == {"finite": None, "nan": "math"}[outcome]
    assert snapshot(model) == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_tensors_and_modules_outside_the_model_are_as_they_were(reentrant):
    model, critic = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    x, generator = torch.rand(3, 4), torch.Generator().manual_seed(1)
    critic[0].bias.grad = torch.ones(4)
    before = copy.deepcopy((x, critic.state_dict(), generator.get_state()))

    def loss_fn():
        x.sub_(2).unsqueeze_(0)
        h = checkpoint(critic, model(x[0]), use_reentrant=reentrant)
        return (h - 10 + torch.rand(4, generator=generator)).log().sum()

    assert gradsan.find_origin(loss_fn, model).cause == "math"
    torch.testing.assert_close((x, critic.state_dict(), generator.get_state()), before, rtol=0, atol=0)
    assert critic[0].weight.grad is None
    assert critic[0].bias.grad.tolist() == [1] * 4


def test_backward_that_was_pending_still_gives_the_same_gradients():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), torch.randn(3, 4)
    twin = copy.deepcopy(model)
    twin(x.clone().mul_(2)).pow(3).sum().backward()

    def loss_fn():
        return model(x.mul_(2)).pow(3).sum()

    loss = loss_fn()
    gradsan.find_origin(loss_fn, model)
    loss.backward()
    torch.testing.assert_close(gradsan.grads(model), gradsan.grads(twin), rtol=0, atol=0)


def test_graph_built_before_the_replay_survives_it():
    encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
    features = encoder(torch.randn(3, 4)).tanh()
    assert not gradsan.find_origin(lambda: head(features).sum(), head).found
    assert encoder.weight.grad is None
    features.sum().backward()


def test_optimizer_that_steps_during_backward_does_not_step():
    model, calls = nn.Linear(4, 1), []
    model.weight.register_post_accumulate_grad_hook(calls.append)
    gradsan.find_origin(lambda: model(torch.ones(4)).sum(), model)
    assert not calls
    model(torch.ones(4)).sum().backward()
    assert len(calls) == 1


def test_whole_training_step_is_refused_before_it_changes_the_optimizer():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())

    def training_step():
        loss = model(torch.ones(4)).sum()
        loss.backward()
        optimizer.step()
        return loss.detach()

    with pytest.raises(ValueError, match="steps the model's optimizer"):
        gradsan.find_origin(training_step, model)
    assert not optimizer.state
    training_step()
    assert optimizer.state[model.weight]["step"] == 1


def test_result_keeps_no_tensor_alive_and_survives_pickling():
    model, activations = nn.Linear(4, 4), []

    def loss_fn():
        h = model(torch.ones(4)) - 100
        activations.append(weakref.ref(h.untyped_storage()))
        return h.log().sum()

    origin = gradsan.find_origin(loss_fn, model)
    assert not any(activation() is not None for activation in activations)
    copied = pickle.loads(pickle.dumps(origin))
    assert (copied, str(copied)) == (origin, str(origin))


def test_every_replay_draws_the_numbers_that_followed_rng_state():
    def draw():
        return torch.rand(()).item(), random.gauss(0, 1), np.random.randn()

    draw()  # leaves Python and NumPy each with a spare normal number
    rng = pickle.loads(pickle.dumps(gradsan.rng_state()))
    expected, drawn = draw(), []

    def loss_fn():
        drawn.append(draw())
        return torch.zeros(()).log()

    gradsan.find_origin(loss_fn, nn.Identity(), rng)
    assert drawn == [expected] * 4


def test_rare_dropout_fault_replays_only_with_the_random_state():
    model = nn.Dropout(0.5)

    def loss_fn():
        return model(torch.ones(6)).sum().log()

    torch.manual_seed(0)
    rng = gradsan.rng_state()
    while loss_fn().isfinite():
        rng = gradsan.rng_state()
    assert gradsan.find_origin(loss_fn, model, rng).cause == "math"
    without = gradsan.find_origin(loss_fn, model)
    assert not without.found
    assert "rng_state" in str(without)
