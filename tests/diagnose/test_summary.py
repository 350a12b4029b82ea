"""`summary`, against float64 arithmetic on each tensor."""

import collections
import json
import math
import pickle
import weakref

import pytest
import torch
from torch import nn

import gradsan


def trained(model, optimizer):
    model(torch.randn(8, 3, device=next(model.parameters()).device)).square().sum().backward()
    optimizer.step()
    return model, optimizer


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))


def names(found, kind):
    return [row["name"] for row in found.rows if row["kind"] == kind]


def test_rows_and_totals_agree_with_float64(fast_backend):
    model = small_model().to(fast_backend.device)
    _, optimizer = trained(model, torch.optim.Adam(model.parameters()))
    model[0].weight.grad[0] = torch.tensor([math.nan, math.inf, -math.inf])
    named = dict(model.named_parameters())
    expected = {
        "weight": named,
        "gradient": {name: weight.grad for name, weight in named.items()},
        "buffer": dict(model.named_buffers()),
        "state": {
            f"{n}.{key}": t for n, weight in named.items() for key, t in optimizer.state[weight].items()
        },
    }
    found = gradsan.summary(model, optimizer)
    for kind, tensors in expected.items():
        assert names(found, kind) == list(tensors)
        values = torch.cat(
            [t.detach().cpu().double().flatten() for t in tensors.values() if t.is_floating_point()]
        )
        assert_figures(found.totals[kind], values)
    for row in found.rows:
        tensor = expected[row["kind"]][row["name"]]
        assert (row["shape"], f"torch.{row['dtype']}") == (tuple(tensor.shape), str(tensor.dtype))
        if tensor.is_floating_point():
            assert_figures(row, tensor.detach().double())
    assert [(row["kind"], row["name"]) for row in found.bad] == [("gradient", "0.weight")]


def assert_figures(row, values):
    finite = values[values.isfinite()]
    expected = {
        "numel": values.numel(),
        "nan": values.isnan().sum(),
        "posinf": values.isposinf().sum(),
        "neginf": values.isneginf().sum(),
        "zeros": (finite == 0).sum(),
        "min": finite.min(),
        "max": finite.max(),
        "mean_abs": finite.abs().mean(),
        "std": finite.std(correction=0),
        "l1": finite.abs().sum(),
        "norm": finite.norm(),
    }
    assert {key: row[key] for key in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-4
    )


def test_a_tensor_with_no_finite_value_has_no_statistics_and_is_marked():
    model = nn.Linear(2, 2)
    model.bias.data.fill_(math.nan)
    found = gradsan.summary(model)
    assert [found.bad[0][key] for key in ("nan", "min", "max", "mean", "mean_abs", "std")] == [2] + [None] * 5
    assert [line.split()[2] for line in str(found).splitlines() if line.startswith("!")] == ["bias"]
    json.dumps(found.rows, allow_nan=False)


def test_a_thousand_tensors_fit_on_a_screen_with_the_offender_among_them():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(500)))
    model[321].weight.data[0, 0] = math.inf
    model[123].weight.data.fill_(1e6)
    found = gradsan.summary(model)
    assert len(str(found).splitlines()) < 30 and "321.weight" in str(found) and "123.weight" in str(found)
    assert len(found.rows) == 1000 and len(found.table().splitlines()) > 1000


def test_each_tensor_is_read_once(monkeypatch):
    read, scan = [], gradsan.backends.cpu.CpuBackend.scan

    def counting(self, batch, *arguments):
        read.append(len(batch))
        return scan(batch, *arguments)

    monkeypatch.setattr(gradsan.backends.cpu.CpuBackend, "scan", counting)
    model = small_model()
    found = gradsan.summary(*trained(model, torch.optim.Adam(model.parameters())))
    assert sum(read) == len(found.rows) == 6 + 6 + 3 + 18


def test_a_guard_over_several_optimizers_shows_all_their_state_and_gains_none():
    model, outside = small_model(), nn.Parameter(torch.ones(1))
    first = torch.optim.SGD([model[0].bias, outside], momentum=0.9)
    second = torch.optim.SGD([model[2].bias], momentum=0.9)
    _, guard = trained(model, gradsan.guard([first, second], model))
    for optimizer in (guard, [first, second]):
        found = gradsan.summary(model, optimizer)
        assert names(found, "state") == ["0.bias.momentum_buffer", "2.bias.momentum_buffer"]
        assert names(found, "weight")[-1] == "param_groups[0][1]"
    assert outside not in first.state


def test_nested_state_is_found():
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.LBFGS(model.parameters())
    optimizer.state[model.weight].update(old_dirs=[torch.ones(1), torch.tensor([math.nan])], n_iter=2)
    assert [row["name"] for row in gradsan.summary(model, optimizer).bad] == ["weight.old_dirs.1"]


def test_state_that_belongs_to_no_weight_is_found():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state["shared"]["step_size"] = optimizer.state[model]["curvature"] = torch.tensor(math.nan)
    found = gradsan.summary(model, optimizer)
    assert [row["name"] for row in found.bad] == ["state[shared].step_size", "state[Linear].curvature"]


def test_a_buffer_that_is_trained_keeps_its_name_and_counts_once():
    model = nn.Module()
    model.register_buffer("prompt", torch.ones(2, requires_grad=True))
    found = gradsan.summary(model, torch.optim.SGD([model.prompt]))
    assert [(row["kind"], row["name"]) for row in found.rows] == [("weight", "prompt")]


def test_tied_weights_count_once_and_wrappers_add_no_prefix():
    model = nn.Sequential(nn.Embedding(4, 2, sparse=True), nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    model[0](torch.tensor([1, 1])).sum().backward()
    found = gradsan.summary(
        nn.DataParallel(model, device_ids=None) if not torch.cuda.is_available() else model
    )
    assert names(found, "weight") == ["0.weight"] and found.totals["gradient"]["l1"] == 4


def test_wrong_arguments_are_named():
    assert str(gradsan.summary(nn.ReLU())) == "The model has no tensors."
    with pytest.raises(TypeError, match="expected a Module"):
        gradsan.summary(nn.Linear(1, 1).state_dict())
    with pytest.raises(TypeError, match="expected an optimizer"):
        gradsan.summary(nn.Linear(1, 1), "adam")
    with pytest.raises(ValueError, match=r"'weight'.*meta"):
        gradsan.summary(nn.Linear(1, 1, device="meta"))


def test_state_that_a_mapping_makes_on_demand_is_all_shown():
    class Lazy(collections.UserDict):
        def __getitem__(self, key):
            return [self.data[key]]

    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.state[model.weight] = Lazy({key: torch.ones(1) for key in "abcdef"})
    assert names(gradsan.summary(model, optimizer), "state") == [f"weight.{key}.0" for key in "abcdef"]


def test_nan_in_a_plain_attribute_is_shown_and_an_lstms_list_of_weights_is_not():
    model = nn.Sequential(nn.LSTM(2, 2))
    model[0].carried = (torch.zeros(2), torch.tensor([1, math.nan]))
    found = gradsan.summary(model)
    assert names(found, "attribute") == ["0.carried.0", "0.carried.1"]
    assert [(row["name"], row["nan"]) for row in found.bad] == [("0.carried.1", 1)]


class Opaque(torch.Tensor):
    def __new__(cls, codes, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape)
        made.codes, made.scale = codes, scale
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Quantised(Opaque):
    def __tensor_flatten__(self):
        return ["codes", "scale"], None


def test_quantised_state_shows_its_parts_and_what_cannot_be_read_is_listed():
    model, codes = nn.Linear(4, 1, bias=False), torch.ones(4, dtype=torch.uint8)
    model.template = torch.empty(2, device="meta")
    optimizer = torch.optim.SGD(model.parameters())
    state = optimizer.state[model.weight]
    state.update(hidden=Opaque(codes, torch.ones(1)), moment=Quantised(codes, torch.ones(1)))
    found = gradsan.summary(model, optimizer)
    assert names(found, "state") == ["weight.moment.codes", "weight.moment.scale"]
    assert [reason.split()[:2] for reason in found.unread] == [
        ["attribute", "'template'"],
        ["state", "'weight.hidden'"],
    ]
    assert "weight.hidden" in str(found) and "All finite" not in str(found)
    state["moment"].scale.fill_(math.inf)
    assert [row["name"] for row in gradsan.summary(model, optimizer).bad] == ["weight.moment.scale"]


def test_figures_are_those_of_the_call_however_late_they_are_asked_for():
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    found, weight = gradsan.summary(model), weakref.ref(model.weight)
    model.weight.data = torch.full((3,), math.nan, dtype=torch.float16)
    del model
    assert weight() is None
    assert [(row["shape"], row["dtype"], row["l1"]) for row in found.rows] == [((1, 2), "float32", 2)]
    assert not found.bad and pickle.loads(pickle.dumps(found)) == found


def test_a_gpu_is_waited_for_once(emulator):
    model = small_model()
    arguments = trained(model, torch.optim.Adam(model.parameters()))
    gradsan.summary(*arguments)  # a kernel's first use has a check that waits
    emulator.forget()
    assert len(gradsan.summary(*arguments).totals) == 4 and emulator.reads == 1
