"""What cannot be read or repaired is refused: briefly, by name, and before anything is written."""

import contextlib
import warnings

import numpy as np
import pytest
import torch
from samples import INF, NAN, each_call, with_grad
from torch._subclasses import FakeTensorMode

import gradsan


@contextlib.contextmanager
def refused(naming):
    with pytest.raises((TypeError, ValueError), match=naming) as caught:
        yield
    assert len(str(caught.value)) < 300


def fake():
    with FakeTensorMode():
        return torch.ones(3)


def with_storage_of(size, view=lambda x: x):
    x = view(torch.ones(100_000))
    x.untyped_storage().resize_(size)
    return x


UNREADABLE = {
    "meta": lambda: torch.ones(3, device="meta"),
    "fake": fake,
    "freed": lambda: with_storage_of(0),
    "freed-with-offset": lambda: with_storage_of(0, lambda x: x[5000:]),
    "freed-parameter": lambda: with_storage_of(0, torch.nn.Parameter),
    "shrunk": lambda: with_storage_of(8),
    "uninitialised": torch.nn.parameter.UninitializedParameter,
    "text": lambda: "weights",
    "object": object,
    "nested-dict": lambda: {"inner": torch.tensor([NAN])},
}


@each_call
@pytest.mark.parametrize("kind", UNREADABLE)
def test_an_unreadable_entry_is_refused_by_name(call, kind):
    first = torch.tensor([NAN])
    with refused("encoder.bias"):
        call({"first": first, "encoder.bias": UNREADABLE[kind]()})
    assert first.isnan().all()


def test_an_unnamed_entry_is_refused_by_position():
    with refused("17"):
        gradsan.scan([None] * 17 + [torch.ones(3, device="meta")])


def test_a_freed_gradient_is_refused_and_no_other_is_clipped():
    good, freed = with_grad(torch.tensor([3.0, 4.0])), with_grad(torch.ones(100_000))
    freed.grad.untyped_storage().resize_(0)
    with refused("entry 1 "):
        gradsan.clip_grad_norm_([good, freed], 1.0)
    assert good.grad.tolist() == [3.0, 4.0]


@each_call
@pytest.mark.parametrize(
    "module", [torch.nn.Linear(2, 2), torch.nn.Sequential(), torch.nn.ModuleDict()], ids=type
)
def test_a_module_is_refused_with_the_two_things_it_could_mean(call, module):
    with pytest.raises(TypeError, match=r"grads\(model\).*state_dict\(\)"):
        call(module)


@pytest.mark.parametrize("x", [NAN, "text", b"\xff" * 8, [NAN], [[torch.tensor(NAN)]], object()], ids=type)
def test_what_is_not_an_array_is_a_type_error(x):
    with pytest.raises(TypeError):
        gradsan.scan(x)


def one_nan_as(name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    return torch.tensor([1.0, NAN]).to(getattr(torch, name))


# Each holds exactly one NaN.
EXOTIC = {
    "complex32": lambda: one_nan_as("complex32"),
    "e4m3fnuz": lambda: one_nan_as("float8_e4m3fnuz"),
    "e5m2fnuz": lambda: one_nan_as("float8_e5m2fnuz"),
    "e8m0fnu": lambda: one_nan_as("float8_e8m0fnu"),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.tensor([NAN])]),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2), torch.tensor([NAN])], layout=torch.jagged),
    "mkldnn": lambda: torch.tensor([1.0, NAN]).to_mkldnn(),
    "masked": lambda: torch.masked.masked_tensor(torch.tensor([1.0, NAN]), torch.tensor([True, True])),
    "swapped-f2": lambda: np.array([1.0, NAN], dtype=">f2"),
    "swapped-f4": lambda: np.array([1.0, NAN], dtype=">f4"),
    "swapped-f8": lambda: np.array([1.0, NAN], dtype=">f8"),
    "swapped-c8": lambda: np.array([1.0, NAN], dtype=">c8"),
    "longdouble": lambda: np.array([1.0, NAN], dtype=np.longdouble),
    "clongdouble": lambda: np.array([1.0, NAN], dtype=np.clongdouble),
    "objects": lambda: np.array([1.0, NAN], dtype=object),
    "records": lambda: np.array([(1, NAN)], dtype=[("id", "i4"), ("x", "f4")]),
    "ml_dtypes": lambda: np.array([1.0, NAN], dtype=pytest.importorskip("ml_dtypes").bfloat16),
}


@pytest.mark.parametrize("kind", EXOTIC)
def test_any_other_format_is_read_rightly_or_refused(kind):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls several of these experimental
        x = EXOTIC[kind]()
    try:
        stats = gradsan.scan({"odd one": x})
    except (TypeError, ValueError) as error:
        with refused("odd one"):
            raise error
    else:
        assert stats.nonfinite == stats.nan == 1


def test_tensors_without_memory_of_their_own_never_crash():
    def outcome(x):
        try:
            return gradsan.scan(x).norm
        except (TypeError, ValueError):
            return "refused"

    assert outcome(torch._efficientzerotensor(100_000)) in (0.0, "refused")
    assert outcome(torch._to_functional_tensor(torch.ones(4))) in (2.0, "refused")
    seen = []
    torch.vmap(lambda row: seen.append(outcome(row)) or row)(torch.ones(3, 4))
    torch.func.grad(lambda x: seen.append(outcome(x)) or x.sum())(torch.ones(4))
    assert len(seen) == 2
    assert set(seen) <= {2.0, "refused"}


@pytest.mark.parametrize("kind", ["nan", "posinf", "neginf"])
@pytest.mark.parametrize(
    ("dtype", "replacement"),
    [
        (torch.float64, NAN),
        (torch.float64, -INF),
        (torch.float32, 1e39),
        (torch.complex64, -1e39),
        (torch.bfloat16, 3.4e38),
        (torch.float16, 65520.0),
        (torch.float8_e4m3fn, 480.0),  # torch's own cast would make it 448
        (torch.float8_e5m2, 61440.0),
    ],
    ids=str,
)
def test_a_replacement_must_be_finite_in_every_entry(backend, kind, dtype, replacement):
    first = backend.put(torch.tensor([NAN, INF, -INF], dtype=torch.float64))
    with pytest.raises(ValueError, match=kind):
        gradsan.sanitize(
            {"first": first, "narrow": backend.put(torch.ones(2).to(dtype))}, **{kind: replacement}
        )
    assert not first.isfinite().any()


@pytest.mark.parametrize("replacement", ["0", 1j, [0.0]], ids=repr)
def test_a_replacement_must_be_a_real_number(replacement):
    x = torch.tensor([NAN])
    with pytest.raises(TypeError):
        gradsan.sanitize(x, posinf=replacement)
    assert x.isnan().all()


UNWRITABLE = {
    "expanded": lambda x: x.expand(2, -1),
    "windows": lambda x: x.unfold(0, 4, 2),
    "folded": lambda x: x.as_strided((4, 3), (2, 3)),
    "computed": lambda x: x.requires_grad_() * 2,
    "view-of-a-leaf": lambda x: x.requires_grad_()[1:],
}


@pytest.mark.parametrize("kind", UNWRITABLE)
def test_an_entry_that_must_not_be_written_is_refused_before_the_first_write(backend, kind):
    first, last = backend.put(torch.tensor([NAN])), UNWRITABLE[kind](backend.put(torch.full((20,), NAN)))
    with refused("the last"):
        gradsan.sanitize({"first": first, "the last": last})
    assert first.isnan().all()
    assert last.isnan().all()


@pytest.mark.parametrize(
    ("shape", "strides"), [((1, 5), (0, 1)), ((0, 5), (0, 0)), ((3, 2), (2, 3))], ids=str
)
def test_odd_strides_that_name_no_element_twice_are_repaired(backend, shape, strides):
    view = backend.put(torch.full((20,), NAN)).as_strided(shape, strides)
    assert gradsan.sanitize(view).nan == view.numel()
    assert view.isfinite().all()
