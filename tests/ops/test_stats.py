"""What a call accepts, and what its Stats say."""

import collections
import gc
import pickle
import types
import weakref

import pytest
import torch
from oracle import assert_matches, figures
from samples import INF, NAN, each_call, values

import gradsan

DETAILS = ("l1", "min", "max", "mean", "std", "zeros")


@pytest.fixture
def named(backend):
    numbers = {"good": [3.0, 4.0], "worse": [INF, -INF, NAN, 12.0], "fine": [0.0], "bad": [NAN]}
    return {name: backend.put(torch.tensor(entry)) for name, entry in numbers.items()}


@each_call
@pytest.mark.parametrize(
    "container",
    [
        dict,
        collections.OrderedDict,
        types.MappingProxyType,
        dict.items,
        lambda named: list(named.items()),
        lambda named: (pair for pair in named.items()),
    ],
    ids=["dict", "ordered", "mapping", "items", "pairs", "generator"],
)
def test_named_entries_are_found_by_name_and_by_position(call, named, container):
    stats = call(container(named))
    assert list(stats.bad) == ["worse", "bad"]
    assert (stats.norm, stats["good"].norm, stats[0].norm) == pytest.approx((13, 5, 5))
    assert (stats["worse"].nonfinite, stats[1].nonfinite, stats["fine"].finite) == (3, 3, True)


@each_call
@pytest.mark.parametrize("container", [list, tuple, iter, collections.deque])
def test_unnamed_entries_have_their_positions_as_keys(call, named, container):
    stats = call(container(named.values()))
    assert list(stats.bad) == [1, 3]
    assert [stats[position].numel for position in range(4)] == [2, 4, 1, 1]


@each_call
def test_a_lone_array_has_key_zero(call, backend):
    stats = call(backend.put(torch.tensor([[1.0, 2.0], [NAN, 2.0]])))
    assert list(stats.bad) == [0]
    assert (stats[0].numel, stats[0].nan) == (4, 1)


@each_call
def test_none_integers_and_bools_keep_their_positions_and_add_nothing(call, backend):
    integers = [backend.put(torch.ones(5, dtype=dtype)) for dtype in (torch.int64, torch.uint8, torch.bool)]
    stats = call([None, *integers, backend.put(torch.tensor([NAN, 2.0])), None])
    assert (stats.numel, stats.norm, list(stats.bad), stats.backend) == (2, 2.0, [4], backend.name)
    assert [stats[position].numel for position in range(6)] == [0, 0, 0, 0, 2, 0]
    assert len(stats.tensor) == 6


@each_call
@pytest.mark.parametrize("nothing", [[], {}, [None], torch.empty(0, 3), torch.arange(3)], ids=repr)
def test_no_values_at_all_are_finite(call, nothing):
    stats = call(nothing)
    assert (stats.finite, stats.numel, stats.norm, stats.max_abs, list(stats.bad)) == (True, 0, 0.0, 0.0, [])


def test_tensors_that_only_a_generator_held_are_still_read(backend):
    stats = gradsan.scan(backend.put(torch.full((5000,), float(n))) for n in range(20))
    assert [stats[n].max_abs for n in range(20)] == list(range(20))


def test_an_error_from_the_callers_iterator_comes_through_and_nothing_is_repaired(backend):
    x = backend.put(torch.tensor([NAN]))

    def broken():
        yield x
        raise OSError("the loader failed")

    with pytest.raises(OSError, match="the loader failed"):
        gradsan.sanitize(broken())
    assert x.isnan().all()


def test_counts_are_ints_and_figures_are_floats(named):
    total = gradsan.scan(named, detail=True)
    for stats in (total, total["worse"]):
        assert isinstance(stats, gradsan.Stats)
        assert {
            type(getattr(stats, n)) for n in ("nan", "posinf", "neginf", "nonfinite", "numel", "zeros")
        } == {int}
        assert {type(getattr(stats, n)) for n in ("norm", "max_abs", "l1", "min", "max", "mean", "std")} == {
            float
        }
        assert stats.finite is False


@each_call
def test_details_are_none_unless_asked_for(call, named):
    stats = call(named)
    assert [getattr(part, name) for part in (stats, stats[0]) for name in DETAILS] == [None] * 12


def test_an_unknown_key_is_a_lookup_error(named):
    stats = gradsan.scan(named)
    with pytest.raises(KeyError, match="missing"):
        stats["missing"]
    with pytest.raises(LookupError):
        stats[4]


def test_a_key_is_never_said_to_be_missing_when_it_is_there(named):
    assert "worse" in gradsan.scan(named)
    assert "missing" not in gradsan.scan(named)


def test_stats_survive_pickling(backend, named):
    stats = pickle.loads(pickle.dumps(gradsan.scan(named, detail=True)))
    assert (list(stats.bad), stats["good"].mean, stats.backend) == (["worse", "bad"], 3.5, backend.name)


def test_stats_are_a_snapshot(backend):
    before = values(1000, bad=0.1)
    named = {"x": backend.put(before)}
    stats = gradsan.scan(named, detail=True)
    named.pop("x").zero_()
    gradsan.scan({"y": backend.put(values(1000, seed=1))}, detail=True)
    assert_matches(stats["x"], figures(before), detail=True)
    assert list(stats.bad) == ["x"]


def test_stats_do_not_keep_their_input_alive(backend):
    x = backend.put(values(10))
    alive = weakref.ref(x)
    stats = gradsan.scan([x])
    del x
    gc.collect(0)
    assert alive() is None
    assert stats.numel == 10


def test_the_tensor_has_a_row_for_each_entry_on_their_device(backend, named):
    table = gradsan.scan(named).tensor
    assert (table.device.type, table.dim(), len(table)) == (backend.device, 2, 4)
    assert table[:, :4].tolist() == [[0, 0, 0, 2], [1, 1, 1, 4], [0, 0, 0, 1], [1, 0, 0, 1]]


def test_finite_stats_print_as_one_line(backend):
    text = str(gradsan.scan({"a\nb": backend.put(torch.tensor([3.0, 4.0]))}))
    assert "\n" not in text
    assert "5" in text


def test_bad_stats_print_the_offenders_alone(named):
    text = str(gradsan.scan(named))
    assert "worse" in text
    assert "bad" in text
    assert "good" not in text


def test_the_table_of_offenders_stays_short():
    text = str(gradsan.scan({f"layer{n}": torch.tensor([NAN]) for n in range(1000)}))
    assert "layer0" in text
    assert len(text.splitlines()) < 30


def test_a_name_stays_text_in_the_table():
    plain, odd = (str(gradsan.scan({name: torch.tensor([NAN])})) for name in ("x", "%s {0} \x1b[2J\nnext"))
    assert "%s {0}" in odd
    assert "\x1b" not in odd
    assert len(odd.splitlines()) == len(plain.splitlines())


def small_model():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))


def test_a_state_dict_is_scanned_whole(backend):
    model = small_model().to(backend.device)
    model[1].running_var[2] = INF
    stats = gradsan.scan(model.state_dict())
    assert list(stats.bad) == ["1.running_var"]
    assert_matches(stats, figures(*(x for x in model.state_dict().values() if x.is_floating_point())))


def test_grads_names_the_gradients_themselves_and_leaves_out_none():
    model = small_model()
    assert gradsan.grads(model) == {}
    model[1].requires_grad_(False)
    model(values((5, 3))).sum().backward()
    named = gradsan.grads(model)
    assert list(named) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert all(gradient is model.get_parameter(name).grad for name, gradient in named.items())


def test_grads_names_a_tied_parameter_once():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    model(torch.ones(2)).sum().backward()
    assert list(gradsan.grads(model)) == ["0.weight"]


def test_keys_and_items_are_those_of_a_mapping(backend):
    named = gradsan.scan(
        {"a": backend.put(torch.tensor([3.0, 4.0])), 0: None, "b": backend.put(torch.ones(9))}
    )
    assert named.keys() == ["a", 0, "b"]
    assert [(key, entry.norm) for key, entry in named.items()] == [("a", 5), (0, 0), ("b", 3)]
    assert dict(named).keys() == {"a", 0, "b"}
    assert named["a"].keys() == []
    assert gradsan.scan([backend.put(torch.ones(1))] * 2).keys() == [0, 1]
