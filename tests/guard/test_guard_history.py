"""optimizer.history: what it records, what it keeps of a long run, and what it draws."""

import io
import json
import math
import random

import pytest
import torch
from torch import nn
from training import NAN, backward, both_ways, each_way_to_copy, exact_norm, guarded, train_step

import gradsan
from gradsan import Incident
from gradsan.guarding.recovery.divergence import RATE_FACTOR


def norm_of(tensor):
    return tensor.detach().double().square().sum().sqrt().item()


def layers(count, **options):
    """Weights of norm 2 that no update moves, with gradients of norm 1 that the test may change."""
    model = nn.ParameterDict(
        {f"w{n}": nn.Parameter(torch.ones(4, dtype=torch.float64)) for n in range(count)}
    )
    for weight in model.values():
        weight.grad = torch.full_like(weight, 0.5)
    inner = torch.optim.SGD(model.parameters(), 0.1)
    inner.step = lambda: None
    return model, gradsan.guard(inner, model, **options)


def growth_rows(incident, kind):
    section = next(part for part in str(incident).split("\n\n") if part.startswith(f"{kind} that grew most"))
    return [line.split() for line in section.splitlines()[1:]]


@both_ways
def test_each_step_has_its_terms_rate_norm_limits_and_action(wait):
    model, optimizer = guarded(wait=wait, max_norm=1.5, skip_norm=1e6)
    expected = []
    for index, fault in enumerate([None, "nan", None, "spike", *[None] * 30]):
        optimizer.param_groups[0]["lr"] = rate = 0.01 * (index + 1)
        optimizer.zero_grad()
        loss = backward(model, index, fault)
        norm = exact_norm(model.parameters())
        optimizer.watch(loss=loss, kl=index)
        optimizer.step()
        action = "skipped" if fault else "clipped" if norm > 1.5 else "updated"
        expected.append((index + 1, action, rate, {"loss": loss.item(), "kl": index}, 1.5, 1e6, norm))
    steps = optimizer.history.steps
    assert [(p.step, p.action, p.lr, p.terms, p.max_norm, p.skip_norm) for p in steps] == [
        e[:6] for e in expected
    ]
    assert [p.norm for p in steps[2:]] == pytest.approx([e[6] for e in expected[2:]])
    assert [p.reason for p in steps[:4]] == [None, "gradient", None, "spike"]
    assert {p.action for p in steps} == {"skipped", "clipped", "updated"}


def test_a_dropped_pass_and_a_rollback_are_recorded_with_the_rate_that_was_used():
    model, optimizer = guarded(rollback=True)
    for fault in ("nan", None):
        backward(model, 0, fault)
        optimizer.accumulate()
    optimizer.step()
    for index in range(130):
        optimizer.zero_grad()
        backward(model, index)
        optimizer.watch(loss=1.0 + index % 2 / 100 + 50 * (index > 50 and not optimizer.counts.rollbacks))
        optimizer.step()
    first, *_, last = steps = optimizer.history.steps
    [back] = [past for past in steps if past.action == "rolled back"]
    assert (first.dropped, first.lr) == (1, 0.01) and back.rolled_back < 53 < back.step
    assert last.lr == pytest.approx(0.01 * RATE_FACTOR) and optimizer.param_groups[0]["lr"] == 0.01


@both_ways
def test_under_a_grad_scaler_the_scale_is_recorded_and_taken_out_of_each_norm(wait):
    model, optimizer = guarded(wait=wait, check_weights_every=2)
    scaler, scales, norms = torch.amp.GradScaler("cpu", 1024.0), [], {}
    for step in range(1, 9):
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
        scales.append(scaler.get_scale())
        norms[step] = norm_of(model.out.weight.grad) / scales[-1]
        if step == 3:
            model.fc.weight.grad[0, 0] = math.inf
        scaler.step(optimizer)
        scaler.update()
    history = optimizer.history
    assert [past.loss_scale for past in history.steps] == scales and scales[-1] == 512
    found = history.gradient_norms
    assert dict(zip(found.steps, found.norms["out.weight"], strict=True)) == pytest.approx(norms, 1e-5)
    assert [math.isnan(norm) for norm in found.norms["fc.weight"]] == [step == 3 for step in norms]


def test_weight_norms_are_those_at_each_check():
    model, optimizer = guarded(check_weights_every=10)
    norms = {}
    for step in range(1, 46):
        train_step(model, optimizer, step)
        norms[step] = {name: norm_of(weight) for name, weight in model.named_parameters()}
    found = optimizer.history.weight_norms
    assert found.steps == [1, 10, 20, 30, 40]
    assert found.norms == {name: pytest.approx([norms[s][name] for s in found.steps]) for name in norms[1]}


def test_without_waiting_each_tensors_norm_arrives_with_no_read(emulator):
    model, optimizer = guarded(wait=False, check_weights_every=5)
    norms = {}
    for step in range(1, 41):
        if step == 4:  # the first use of each kernel waits for its check
            emulator.forget()
        optimizer.zero_grad()
        optimizer.watch(loss=backward(model, step))
        norms[step] = norm_of(model.fc.weight.grad)
        optimizer.step()
    history = optimizer._runner.reporter.history  # asking the guard would wait for the last steps
    found = history.gradient_norms
    assert emulator.reads == 0 and len(found.steps) >= 7 and len(history.weight_norms.steps) >= 7
    assert found.norms["fc.weight"] == pytest.approx([norms[step] for step in found.steps], 1e-5)


@pytest.fixture(scope="module")
def long_run():
    chance, (model, optimizer) = random.Random(0), layers(2, skip_norm=1e6)
    sent, sizes = {}, []
    for step in range(1, 20_001):
        norm = {1234: 5e3, 7777: 1e-6, 9001: 1e9, 15_000: 300.0}.get(step, chance.uniform(1, 2))
        terms = {"loss": {3000: 99.0}.get(step, chance.random()), "kl": {12_345: -7.0}.get(step, 0.5)}
        optimizer.param_groups[0]["lr"] = rate = 3.0 if step == 5555 else 0.1
        model["w0"].grad.fill_(norm / 2)
        model["w1"].grad.zero_()
        optimizer.watch(**terms)
        optimizer.step()
        sent[step] = pytest.approx(norm), terms, rate
        if step % 10_000 == 0:
            sizes.append(len(json.dumps(optimizer.history.to_dict(), allow_nan=False)))
    return optimizer, sent, sizes


def test_a_long_run_keeps_its_latest_steps_and_its_extremes_in_bounded_room(long_run):
    optimizer, sent, sizes = long_run
    steps = optimizer.history.steps
    numbers = [past.step for past in steps]
    assert numbers == sorted(set(numbers)) and numbers[-256:] == list(range(19_745, 20_001))
    assert {1234, 3000, 5555, 7777, 9001, 12_345, 15_000} <= set(numbers)
    assert all((past.norm, past.terms, past.lr) == sent[past.step] for past in steps)
    assert len(steps) <= 640 and sizes[1] < 1.1 * sizes[0]
    for kept in (numbers, optimizer.history.weight_norms.steps, optimizer.history.gradient_norms.steps):
        assert {(step - 1) // 2000 for step in kept} == set(range(10))


@each_way_to_copy
def test_a_copy_has_the_same_history_and_keeps_its_extremes_as_it_goes_on(duplicate):
    model, optimizer = guarded()
    for index in range(300):
        optimizer.watch(score=1e6 if index == 290 else 1.0)
        train_step(model, optimizer, index, "nan" if index == 7 else None)
    twin_model, twin = duplicate((model, optimizer))
    assert twin.history.to_dict() == optimizer.history.to_dict()
    for index in range(300):
        train_step(twin_model, twin, index)
    assert {8, 291, *range(345, 601)} <= {past.step for past in twin.history.steps}
    assert optimizer.history.steps[-1].step == 300


def test_a_parameter_that_joins_later_has_no_norm_before():
    model, optimizer = layers(1, check_weights_every=1)
    optimizer.step()
    model["late"] = nn.Parameter(torch.full((4,), 3.0))
    optimizer.add_param_group({"params": [model["late"]]})
    optimizer.step()
    assert optimizer.history.weight_norms.norms == {"w0": [2, 2], "late": [0, 6]}


@pytest.fixture(scope="module")
def crowded_incident():
    """Of 1,000 tensors, the weight w617 grows from step 200 on, and at the end the gradient of w88."""
    model, optimizer = layers(1000, check_weights_every=20)
    model["w5"].data.fill_(1e-9)  # as a bias that starts at zero
    for step in range(1, 301):
        model["w5"].data *= 1.05
        model["w617"].data *= 1.05 if step > 200 else 1
        model["w88"].grad *= 3 if step > 294 else 1
        model["w3"].grad[0] = NAN if step == 300 else 0.5
        optimizer.step()
    return optimizer.incident


def test_an_incident_names_the_tensors_that_grew_and_when(crowded_incident):
    assert growth_rows(crowded_incident, "weight") == [["w617", "2", f"{2 * 1.05**100:.3g}", "220"]]
    assert growth_rows(crowded_incident, "gradient") == [["w88", "1", "729", "297"]]


def test_the_file_of_a_large_model_is_small_and_names_the_same_tensors(crowded_incident, tmp_path):
    crowded_incident.save(tmp_path / "incident.json")
    loaded = Incident.load(tmp_path / "incident.json")
    assert (tmp_path / "incident.json").stat().st_size < 300_000
    assert str(loaded) == str(crowded_incident) and loaded.to_dict() == crowded_incident.to_dict()
    assert loaded.gradient_norms.left_out == 900 and math.isnan(loaded.gradient_norms.norms["w3"][-1])


def test_among_1000_tensors_the_map_shows_and_labels_the_one_that_grew(crowded_incident):
    axes = next(a for a in crowded_incident.plot().axes if a.get_title("left").startswith("Weight norms"))
    assert [label.get_text() for label in axes.get_yticklabels() if label.get_color() != "black"] == ["w617"]
    row = [tensor.name for tensor in crowded_incident.gradients].index("w617") // 10
    assert (axes.collections[0].get_array()[:, -1] > 2).nonzero()[0].tolist() == [row]


def test_an_incident_does_not_change_as_the_run_goes_on():
    model, optimizer = guarded()
    train_step(model, optimizer, fault="nan")
    incident, before = optimizer.incident, optimizer.incident.to_dict()
    for index in range(20):
        train_step(model, optimizer, index)
    assert len(optimizer.history.steps) == 21 and incident.to_dict() == before


def test_a_long_runs_picture_has_the_whole_run_and_its_end_on_shared_axes(long_run, tmp_path):
    figure = long_run[0].history.plot(tmp_path / "run.png")
    whole, end = figure.axes[0::2], figure.axes[1::2]
    titles = [axes.get_title("left").split()[0] for axes in whole]
    assert titles == ["Watched", "Gradient", "Learning", "Gradient", "Weight"]
    [(start, stop)], [(late, _)] = ({axes.get_xlim() for axes in column} for column in (whole, end))
    assert start < 1 and stop > 20_000 and 19_700 < late < 19_745
    assert [5555, 3.0] in whole[2].lines[0].get_xydata().tolist()
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("error")
def test_a_history_with_no_step_is_strict_json_and_can_be_drawn():
    history = guarded()[1].history
    assert json.loads(json.dumps(history.to_dict(), allow_nan=False))["steps"] == []
    assert history.plot(io.BytesIO()).axes[0].get_title("left") == "Gradient norm"
