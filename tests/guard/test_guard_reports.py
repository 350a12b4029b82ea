"""Warnings, incidents, and what `last` says."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn
from training import (
    INF,
    NAN,
    Dial,
    backward,
    both_ways,
    exact_norm,
    guarded,
    network,
    train_step,
    warnings_in,
)

import gradsan


@both_ways
def test_last_describes_the_step(wait):
    model, guard = guarded(wait=wait)
    assert (guard.last.step, guard.last.skipped, guard.last.bad, guard.incident) == (0, False, [], None)
    for _ in range(2):
        train_step(model, guard)
    last = guard.last
    assert (last.step, last.skipped, last.clipped, last.repaired, last.reason) == (2, False, False, 0, None)
    assert last.norm == pytest.approx(exact_norm(model.parameters()), rel=1e-6)
    assert last.stats["out.bias"].norm == pytest.approx(exact_norm([model.out.bias]), rel=1e-6)
    guard.watch(kl=INF, recon=1.0)
    train_step(model, guard, fault="nan")
    assert (guard.last.reason, guard.last.bad, guard.last.stats.nan) == ("loss", ["fc.weight", "kl"], 1)
    assert all(type(value) is float for value in guard.last.metrics().values())
    assert last.step == 2 and last.stats.finite


@both_ways
@pytest.mark.parametrize(
    ("values", "bad"),
    [
        ([1, 2.5, np.float32(3), np.ones(2), torch.tensor(1), torch.ones(0), None], False),
        ([torch.full((9,), 6e4, dtype=torch.float16), torch.tensor(3e38), torch.tensor(3e38)], False),
        ([1.0, torch.tensor(NAN), 1.0], False),
        ([torch.tensor(INF), -INF], True),
        ([torch.tensor([1, INF], dtype=torch.bfloat16)], True),
        ([torch.tensor(complex(1, NAN))], True),
        ([np.array([NAN])], True),
    ],
)
def test_term_is_bad_if_every_value_since_the_last_step_was(wait, values, bad):
    dial = Dial(wait=wait)
    dial.step(1)
    for value in values:
        dial.guard.watch(self=value)
    assert dial.step(1).bad == ["self"] * bad
    assert not dial.step(1).skipped


@both_ways
@pytest.mark.parametrize("gradient", [1.0, NAN])
def test_term_that_is_partly_finite_costs_the_step_only_with_its_gradient(wait, gradient, caplog):
    dial = Dial(wait=wait)
    dial.step(1)
    for value in (2.0, NAN):
        dial.guard.watch(loss=torch.tensor(value))
    last = dial.step(gradient)
    assert (last.reason, "loss" in last.bad) == ((None, False) if gradient == 1 else ("loss", True))
    (warning,) = warnings_in(caplog)
    assert 'loss term "loss" was NaN in some of its values' in warning
    assert ("The step was taken" in warning) == (dial.guard.incident is None) == (gradient == 1)


@pytest.mark.parametrize(("result", "reason"), [(torch.tensor(NAN), "loss"), (1.0, None), ({"a": NAN}, None)])
def test_result_of_a_closure_is_watched(result, reason):
    dial = Dial()
    assert dial.guard.step(lambda: result) is result and dial.guard.last.reason == reason


def test_name_leads_warnings_and_errors_and_is_in_the_incident(caplog):
    dial = Dial(name="critic\n", patience=2)
    with pytest.raises(gradsan.NonFiniteError, match=r"^critic\\n: step 2 stopped"):
        dial.run([NAN, NAN])
    assert warnings_in(caplog)[0].startswith(r"critic\n: step 1 skipped")
    assert dial.guard.incident.name == "critic\n"


def test_guards_that_work_side_by_side_are_told_apart(caplog):
    dials = [Dial(), Dial()]
    for dial in dials:
        dial.step(NAN)
    names = [warning.partition(": step 1 skipped")[0] for warning in warnings_in(caplog)]
    assert names == [dial.guard.incident.name for dial in dials] and len(set(names)) == 2


def test_term_is_taken_as_it_was_when_watched():
    dial, term = Dial(), torch.tensor(NAN, dtype=torch.float64)
    dial.guard.watch(term=term)
    term.zero_()
    assert dial.step(1).reason == "loss"


def test_term_that_is_no_number_is_refused_with_its_fellows():
    dial = Dial()
    with pytest.raises(TypeError, match="'label' must be a tensor or a number"):
        dial.guard.watch(kl=NAN, label="high")
    assert not dial.step(1).skipped


@both_ways
def test_incident_holds_the_evidence_and_is_saved(wait, tmp_path, caplog):
    model, guard = guarded(wait=wait, max_norm=5.0, incident_dir=tmp_path)
    guard.note(stale=1)
    train_step(model, guard)
    guard.note(batch=17)
    guard.watch(loss=2.5)
    train_step(model, guard, fault="nan")
    train_step(model, guard)
    incident = guard.incident
    assert (incident.step, incident.reason, incident.bad) == (2, "gradient", ["fc.weight"])
    assert (incident.notes, incident.terms, incident.counts["skipped"]) == ({"batch": 17}, {"loss": 2.5}, 1)
    assert [(p.step, p.skipped, p.max_norm) for p in incident.history] == [(1, False, 5), (2, True, 5)]
    assert [tensor.name for tensor in incident.gradients] == [name for name, _ in model.named_parameters()]
    assert incident.optimizer[0]["lr"] == 0.01
    assert warnings_in(caplog) == [
        "step 2 (batch=17) skipped: the gradient held 1 NaN in fc.weight. Weights are unchanged."
    ]
    (path,) = tmp_path.iterdir()
    assert gradsan.Incident.load(path).to_dict() == incident.to_dict()
    assert str(tmp_path) not in path.read_text()


def test_bad_incident_folder_does_not_break_training(tmp_path):
    (tmp_path / "file").touch()
    assert [report.skipped for report in Dial(incident_dir=tmp_path / "file").run([NAN, 1])] == [True, False]


def test_error_is_a_floating_point_error_and_survives_pickling():
    with pytest.raises(FloatingPointError) as stop:
        Dial(on_nonfinite="raise").step(NAN)
    copy = pickle.loads(pickle.dumps(stop.value))
    assert type(copy) is gradsan.NonFiniteError and str(copy) == str(stop.value)
    assert copy.incident.to_dict() == stop.value.incident.to_dict()


def test_repeats_are_rationed_and_counted_and_a_new_cause_is_not(caplog):
    dial = Dial(patience=None)
    dial.run([NAN] * 250)
    logged = warnings_in(caplog)
    assert [message.split()[1] for message in logged] == ["1", "2", "3", "4", "5", "101", "201"]
    assert logged[5].endswith("95 more like this went unlogged.")
    dial.step(1e200)
    assert "step 251 skipped: gradient spike" in warnings_in(caplog)[-1]


def test_names_stay_text(caplog):
    name = "100%s\n\x1b[31m$x"
    model = nn.ParameterDict({name: nn.Parameter(torch.ones(1))})
    guard = gradsan.guard(torch.optim.SGD(model.parameters(), 0.1), model)
    model[name].grad = torch.tensor([NAN])
    guard.watch(**{name: NAN})
    guard.note(**{name: name})
    guard.step()
    (warning,) = warnings_in(caplog)
    assert warning.isprintable() and warning.count(r"100%s\n\x1b[31m$x") == 4
    assert guard.last.bad == [name, name]


def first_name(model, optimizer, given):
    guard = gradsan.guard(optimizer, given)
    backward(model, fault="nan")
    guard.step()
    return guard.last.bad[0]


def test_tensors_are_named_without_a_model():
    model = network()
    assert first_name(model, torch.optim.SGD(model.parameters()), None) == "fc.weight"
    assert first_name(model, torch.optim.SGD(model.named_parameters(prefix="g")), None) == "g.fc.weight"
    assert Dial().step(NAN).bad == ["param_groups[0][0]"]


def test_parameters_of_several_models_are_named_apart():
    models = [network(), network(), nn.Linear(1, 1)]
    guard = gradsan.guard(torch.optim.SGD([p for model in models for p in model.parameters()]))
    guard.step()
    names = guard.last.stats.keys()
    assert names[::6] == ["Sequential.fc.weight", "Sequential_2.fc.weight", "Linear.weight"]


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda model: torch.compile(model, backend="eager"), "fc.weight"),
        (lambda model: nn.DataParallel(model).cpu(), "fc.weight"),
        (lambda model: nn.ModuleDict({"module": model}), "module.fc.weight"),
    ],
)
def test_wrappers_add_nothing_to_names(wrap, name):
    model = network()
    assert first_name(model, torch.optim.SGD(model.parameters()), wrap(model)) == name
