"""find_samples, against the rows in which a fault was planted."""

import collections
import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import gradsan

NAN = float("nan")


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))


def spoiled(size, rows, value=NAN):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
    x[list(rows), 1] = value
    return x


@settings(max_examples=30)
@given(st.data(), st.integers(2, 24), st.sampled_from([NAN, math.inf]))
def test_planted_rows_are_found_although_batchnorm_spreads_their_nan(data, size, value):
    rows, model = data.draw(st.sets(st.integers(0, size - 1))), network()
    assert gradsan.find_samples(lambda x: model(x).sum(), spoiled(size, rows, value), model) == sorted(rows)


@pytest.mark.parametrize("size", [64, 4096])
@pytest.mark.parametrize("count", [1, 3])
def test_replays_grow_with_the_logarithm_of_the_batch(size, count):
    model, calls, rows = network(), [], [size // 7, size // 2 + 1, size - 1][:count]

    def loss_of(x):
        calls.append(len(x))
        return model(x).sum()

    assert gradsan.find_samples(loss_of, spoiled(size, rows), model) == rows
    assert len(calls) <= 4 + 2 * count * math.log2(size)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_row_that_breaks_only_the_gradient_is_found(mode):
    model, x = nn.Linear(4, 4, bias=False), spoiled(9, [])
    x[6] = 0
    with mode():
        assert gradsan.find_samples(lambda x: model(x).square().sum(1).sqrt().mean(), x, model) == [6]


def test_row_that_would_fail_only_alone_is_innocent():
    model, labels = nn.Linear(4, 3), torch.tensor([-100, -100, -100, -100, 1, -100, 2, 0])
    found = gradsan.find_samples(
        lambda b: F.cross_entropy(model(b[0]), b[1]), (spoiled(8, [4]), labels), model
    )
    assert found == [4]


def test_loss_that_cannot_bear_repeated_rows_gets_smaller_batches():
    model = network().eval()

    def loss_of(x):
        h, (first, second) = model(x), torch.triu_indices(len(x), len(x), 1)
        return -(h[first] - h[second]).norm(dim=1).log().mean()

    assert gradsan.find_samples(loss_of, spoiled(20, [3, 17]), model) == [3, 17]
    twins = spoiled(20, [])
    twins[15] = twins[2]
    assert gradsan.find_samples(loss_of, twins, model) in ([2], [15])


def test_row_keeps_the_dropout_mask_with_which_it_failed():
    def losses(x):
        return F.dropout(x).sum(1).log()

    x = torch.ones(16, 30)
    x[11, 1:] = 0
    torch.manual_seed(0)
    rng = gradsan.rng_state()
    while losses(x).isfinite().all():
        rng = gradsan.rng_state()
    assert gradsan.find_samples(lambda x: losses(x).sum(), x, nn.Identity(), rng) == [11]


def test_every_part_of_a_nested_batch_keeps_its_kind_and_its_rows_and_nothing_changes():
    Pair = collections.namedtuple("Pair", "x number")
    model, numbers = network(), list(range(10))
    batch = collections.UserDict(
        pair=Pair(spoiled(10, [7]), torch.tensor(numbers)),
        extras=[np.array(numbers), {"names": tuple(map(str, numbers))}, None],
        shared=(torch.ones(1, 4), torch.tensor(2.0)),
    )
    model[0].bias.grad = torch.ones(8)

    def loss_of(part):
        assert type(part) is collections.UserDict
        pair, (array, more, _), (offset, gain) = part.pop("pair"), part["extras"], part["shared"]
        assert pair.number.tolist() == array.tolist() == list(map(int, more["names"]))
        return model(pair.x.mul_(gain) + offset.add_(1)).sum()

    def state():
        return batch["pair"], batch["shared"], model.state_dict(), gradsan.grads(model), torch.get_rng_state()

    before = copy.deepcopy(state())
    assert gradsan.find_samples(loss_of, batch, model) == [7]
    torch.testing.assert_close(state(), before, rtol=0, atol=0, equal_nan=True)


def test_error_that_a_nan_causes_leads_to_its_row_and_any_other_is_raised():
    model = nn.Linear(4, 2)

    def loss_of(x):
        return torch.distributions.Normal(model(x), 1.0, validate_args=True).mean.sum()

    assert gradsan.find_samples(loss_of, spoiled(12, [5]), model) == [5]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        gradsan.find_samples(loss_of, torch.ones(12, 3), model)


def test_broken_weights_blame_no_row_unless_only_some_rows_read_them(caplog):
    model, ids = nn.Sequential(nn.Embedding(100, 2), nn.Linear(2, 1)), torch.arange(100)
    model[0].weight.data[42] = NAN
    assert gradsan.find_samples(lambda ids: model(ids).sum(), ids, model) == [42]
    model[1].bias.data[0] = NAN
    assert gradsan.find_samples(lambda ids: model(ids).sum(), ids[:40], model) == []
    assert "NaN came in with 1.bias" in caplog.text


def test_state_that_the_failed_step_has_broken_does_not_hide_the_row():
    model, x = nn.RNNCell(4, 4), spoiled(8, [2])
    model.hidden = torch.zeros(8, 4)

    def loss_of(x):
        h = model(x, model.hidden)
        model.hidden = h.detach()
        return h.sum()

    loss_of(x)
    assert gradsan.find_samples(loss_of, x, model) == [2]
    assert gradsan.find_samples(loss_of, spoiled(8, []), model) == []
    assert model.hidden[2].isnan().all()


def test_row_on_which_only_compiled_code_fails_is_found():
    run = torch.compile(torch.abs, backend=lambda graph, _: lambda x: (x / x,))
    assert gradsan.find_samples(lambda x: run(x).sum(), spoiled(8, [5], 0.0), nn.Identity()) == [5]


@pytest.mark.parametrize(("size", "rows"), [(0, []), (1, []), (1, [0]), (40, list(range(40)))])
def test_smallest_and_worst_batches(size, rows):
    assert gradsan.find_samples(torch.sum, spoiled(size, rows), nn.Identity()) == rows


@pytest.mark.parametrize(
    ("loss_of", "batch", "error", "words"),
    [
        (torch.ones(()), torch.ones(2), TypeError, "loss_of must be a function"),
        (torch.sum, ["a", "b"], TypeError, "this list holds none"),
        (torch.sum, {"x": torch.ones(8), "y": torch.ones(7)}, ValueError, "batch.y has 7, batch.x has 8"),
        (torch.abs, torch.ones(2), ValueError, "one floating-point number"),
    ],
)
def test_bad_argument_is_refused_by_name(loss_of, batch, error, words):
    with pytest.raises(error, match=words):
        gradsan.find_samples(loss_of, batch, nn.Identity())
