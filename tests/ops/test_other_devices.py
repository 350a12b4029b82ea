"""Calls that span devices, and devices without float64, played by CPU memory under another name."""

import pytest
import torch
from emulator import EmulatedDevice, backend_of
from oracle import assert_matches, assert_same_bits, assert_scaled, figures, repaired
from samples import NAN, REAL, each_format, values, with_grad

import gradsan
from gradsan.arrays import StandIn
from gradsan.backends import chosen, portable


def elsewhere(place, flat):
    format_name = str(flat.dtype).removeprefix("torch.")
    return StandIn(flat, place, flat.data_ptr(), flat.shape, [flat.itemsize], format_name)


@pytest.fixture
def places(monkeypatch):
    monkeypatch.setitem(chosen, "gpu", backend_of(EmulatedDevice(), checks_itself=True))
    monkeypatch.setitem(chosen, "other", portable.PortableBackend())
    return ["gpu", "cpu", "other", "gpu", "cpu"]


def test_one_call_spans_three_backends(places):
    formats = [torch.bfloat16, torch.float32, torch.float16, torch.float32, torch.float64]
    before = [values(40_000 + n, dtype, shift=n, bad=0.01, seed=n) for n, dtype in enumerate(formats)]
    tensors = [source.clone() for source in before]
    entries = [None, *map(elsewhere, places, tensors)]

    for detail, stats in ((True, gradsan.scan(entries, detail=True)), (False, gradsan.sanitize(entries))):
        assert (stats.backend, list(stats.bad)) == ("mixed", [1, 2, 3, 4, 5])
        assert_matches(stats, figures(*before), detail)
        for position, source in enumerate(before, 1):
            assert_matches(stats[position], figures(source), detail)
        assert stats.tensor[:, 0].tolist() == [0, *(figures(source).nan for source in before)]
    for tensor, source in zip(tensors, before, strict=True):
        assert_same_bits(tensor, repaired(source))


def test_a_replacement_is_checked_for_every_device_before_any_is_written(places):
    first = torch.tensor([NAN])
    with pytest.raises(ValueError, match="float16"):
        gradsan.sanitize([first, elsewhere("gpu", torch.ones(3, dtype=torch.float16))], nan=1e6)
    assert first.isnan().all()


@each_format([dtype for dtype in REAL if dtype != torch.float64])
@pytest.mark.parametrize("scale", [1.0, 3e38, 1e19, 1e-30, 1e-41])
def test_a_device_without_float64_keeps_the_same_bounds(monkeypatch, dtype, scale):
    monkeypatch.setitem(chosen, "cpu", portable.PortableBackend())
    monkeypatch.setattr(portable, "widest_float", lambda device: torch.float32)
    before = values(1_100_000 if dtype == torch.float32 else 5000, dtype, scale=scale, bad=0.001)
    expected, x = figures(before), before.clone()
    assert_matches(gradsan.scan(x, detail=True), expected, detail=True)
    assert_matches(gradsan.sanitize(x), expected)
    gradsan.clip_grad_norm_(with_grad(x), 1e-3)
    assert_scaled(x, repaired(before), min(1e-3 / (expected.norm + 1e-6), 1))
