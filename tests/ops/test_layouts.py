"""Strides, offsets, alignment, lazy signs and shared memory, through all three calls."""

import mmap

import pytest
import torch
from oracle import assert_matches, assert_same_bits, assert_scaled, bits, figures, repaired
from samples import COMPLEX, INF, LAYOUT_BASE, LAYOUTS, NAN, REAL, each_format, values, with_grad

import gradsan

SOME_FORMATS = [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.complex128]


@each_format(SOME_FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_is_read_and_repaired_and_nothing_beside_it(backend, dtype, layout):
    view = LAYOUTS[layout]
    before = values(LAYOUT_BASE, dtype, bad=0.2)
    base = backend.put(before)
    expected = figures(view(before))
    assert_matches(gradsan.scan(view(base), detail=True), expected, detail=True)
    assert_matches(gradsan.sanitize(view(base), 1.0, 2.0, -3.0), expected)
    view(before).copy_(repaired(view(before), 1.0, 2.0, -3.0))
    assert_same_bits(base, before)


@each_format(SOME_FORMATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_view_is_clipped_and_nothing_beside_it(backend, dtype, layout):
    view = LAYOUTS[layout]
    before = values(LAYOUT_BASE, dtype, shift=5.0)
    base = backend.put(before)
    norm = figures(view(before)).norm
    gradsan.clip_grad_norm_(with_grad(view(base)), norm / 3)
    assert_scaled(view(base), view(before), norm / 3 / (norm + 1e-6))
    view(before).copy_(view(base))
    assert_same_bits(base, before)


@each_format(REAL)
def test_every_offset_and_short_length_stays_inside_its_view(backend, dtype):
    spans = [(start, length) for start in range(17) for length in (0, 1, 2, 7, 15, 16, 17, 31, 33, 63, 65)]
    before = torch.full((len(spans), 128), NAN).to(dtype)
    base = backend.put(before)
    stats = gradsan.sanitize([row[at : at + n] for row, (at, n) in zip(base, spans, strict=True)], nan=1.0)
    for position, (start, length) in enumerate(spans):
        assert stats[position].nan == length
        before[position, start : start + length] = 1.0
    assert_same_bits(base, before)


@each_format([torch.float64, torch.float32, torch.bfloat16, torch.complex64])
def test_elements_at_odd_addresses_are_read_and_repaired(cpu_level, dtype):
    source = values(5001, dtype, bad=0.1)
    x = torch.frombuffer(bytearray(source.nbytes + 1), dtype=dtype, offset=1)
    x.view(torch.uint8).copy_(source.view(torch.uint8))
    assert x.data_ptr() % 2
    assert_matches(gradsan.scan(x[::3], detail=True), figures(source[::3]), detail=True)
    assert_matches(gradsan.sanitize(x), figures(source))
    assert torch.equal(x.view(torch.uint8), repaired(source).view(torch.uint8))


def test_a_view_with_many_axes_that_do_not_merge_is_read_and_repaired(backend):
    before = values((3,) * 10, bad=0.1)
    base = backend.put(before)
    corners = (slice(None, None, 2),) * 10
    assert_matches(gradsan.sanitize(base[corners]), figures(before[corners]))
    before[corners] = repaired(before[corners])
    assert_same_bits(base, before)


def test_strided_views_longer_than_a_chunk_are_read_and_repaired(backend):
    before = values((301, 1001), bad=0.001)
    for view in (lambda x: x[:, 1:-1], lambda x: x[:, ::2], lambda x: x.view(7, -1)[:, 3:].t()):
        base, after = backend.put(before), before.clone()
        assert_matches(gradsan.sanitize(view(base)), figures(view(before)))
        view(after).copy_(repaired(view(before)))
        assert_same_bits(base, after)


def vast(backend, count):
    if backend.device == "cpu":  # untouched pages cost nothing
        return torch.frombuffer(mmap.mmap(-1, 2 * count, flags=mmap.MAP_PRIVATE), dtype=torch.float16)
    return torch.empty(count, dtype=torch.float16, device=backend.device)


def test_strides_of_over_four_gigabytes_do_not_wrap(backend):
    stride = (1 << 31) + 8
    base = vast(backend, stride + 32)
    base[:20], base[stride : stride + 20] = 1.0, NAN
    stats = gradsan.sanitize(base.as_strided((2, 20), (stride, 1)), nan=2.0)
    assert (stats.nan, stats.max_abs) == (20, 1.0)
    assert base[stride : stride + 20].tolist() == [2.0] * 20


def test_a_column_that_spans_over_four_gigabytes_does_not_wrap(backend):
    before, step = values(8192, torch.float16), (1 << 18) + 1001  # whole tiles, which load a way of their own
    before[-24:] = NAN
    column = vast(backend, len(before) * step)[::step].copy_(before)
    expected = figures(before)
    assert_matches(gradsan.sanitize(column, nan=0.0), expected)
    gradsan.clip_grad_norm_(with_grad(column), 1.0)
    assert_scaled(column, repaired(before), 1 / (expected.norm + 1e-6))


@pytest.mark.parametrize(
    "view",
    [lambda x: x.expand(7, -1), lambda x: x[5].expand(3, 1000), lambda x: x.unfold(0, 10, 3)],
    ids=["rows", "one-value", "windows"],
)
def test_a_view_that_overlaps_itself_counts_each_element(backend, view):
    x = values(100, bad=0.2)
    assert_matches(gradsan.scan(view(backend.put(x)), detail=True), figures(view(x)), detail=True)


LAZY_SIGNS = {
    "conjugate": lambda z: z.conj(),
    "negative": lambda z: z.conj().imag,
    "negative-complex": torch._neg_view,
    "negative-conjugate": lambda z: torch._neg_view(z.conj()),
    "strided-conjugate": lambda z: z[::3].conj(),
}


@each_format(COMPLEX)
@pytest.mark.parametrize("sign", LAZY_SIGNS)
def test_conjugate_and_negative_views_are_read_and_repaired_as_they_appear(backend, dtype, sign):
    source = values(3001, dtype, shift=2.0, bad=0.1)
    seen = LAZY_SIGNS[sign](source).resolve_conj().resolve_neg()
    expected = figures(seen)
    assert expected.posinf != expected.neginf
    view = LAZY_SIGNS[sign](backend.put(source))
    assert_matches(gradsan.scan(view, detail=True), expected, detail=True)
    assert_matches(gradsan.sanitize(view, nan=1.0, posinf=2.0, neginf=None), expected)
    assert_same_bits(view.cpu().resolve_conj().resolve_neg(), repaired(seen, 1.0, 2.0, None))


def test_a_conjugate_gradient_is_clipped(backend):
    source = values(100, torch.complex64)
    gradient = backend.put(source).conj()
    gradsan.clip_grad_norm_(with_grad(gradient), 1.0)
    assert_scaled(gradient, source.conj(), 1 / (figures(source).norm + 1e-6))


SHARING = {
    "same": lambda x: [x, x],
    "transposed": lambda x: [x, x.t()],
    "inside": lambda x: [x[10:20], x, x[5]],
    "partly": lambda x: [x[:200], x[100:]],
    "chain": lambda x: [x[200:], x[:120], x[100:220]],
    "crossing": lambda x: [x[:, 3:9], x[5:8]],
    "columns": lambda x: [x[:, :200], x[:, 100:]],
    "interleaved": lambda x: [x[:, ::2], x[:, 1::2]],
}


@pytest.mark.parametrize("sharing", SHARING)
def test_entries_that_share_memory_each_count_as_found(backend, sharing):
    before = values((300, 300), bad=0.01)
    base = backend.put(before)
    stats = gradsan.sanitize(SHARING[sharing](base), nan=50.0)
    entries = SHARING[sharing](before)
    assert_matches(stats, figures(*entries))
    for position, entry in enumerate(entries):
        assert_matches(stats[position], figures(entry))
    for entry in entries:
        entry.copy_(repaired(entry, nan=50.0))
    assert_same_bits(base, before)


@pytest.mark.parametrize("sharing", SHARING)
def test_gradients_that_share_memory_are_scaled_once(backend, sharing):
    before = values((300, 300))
    base = backend.put(before)
    norm = figures(*SHARING[sharing](before)).norm
    returned = gradsan.clip_grad_norm_([with_grad(view) for view in SHARING[sharing](base)], 2.0)
    assert returned.item() == pytest.approx(norm, rel=1e-6)
    named = torch.zeros(300, 300, dtype=torch.bool)
    for view in SHARING[sharing](named):
        view.fill_(True)
    assert_scaled(base.cpu()[named], before[named], 2 / (norm + 1e-6))
    assert_same_bits(base.cpu()[~named], before[~named])


def test_thousands_of_interleaved_columns_are_repaired_and_scaled_once(fast_backend):
    # So many ranges meet that the search for shared memory gives up, and must then assume the worst.
    base = fast_backend.put(torch.full((4, 2500), NAN))
    columns = [*base.unbind(1), base[:, 7], base[1]]
    assert gradsan.sanitize(columns, nan=2.0).nan == 10_000 + 4 + 2500
    norm = 2 * (10_000 + 4 + 2500) ** 0.5
    gradsan.clip_grad_norm_(map(with_grad, columns), norm / 4)
    assert_scaled(base, torch.full((4, 2500), 2.0), 1 / 4)


def test_a_complex_tensor_and_its_real_part_are_scaled_once(backend):
    before = values(1000, torch.complex64)
    z = backend.put(before)
    gradsan.clip_grad_norm_([with_grad(z.real), with_grad(z)], 1.0)
    assert_scaled(z, before, 1 / (figures(before.real, before).norm + 1e-6))


def test_an_expanded_gradient_is_scaled_once(backend):
    row = backend.put(torch.tensor([3.0, 4.0]))
    assert gradsan.clip_grad_norm_(with_grad(row.expand(4, 2)), 1.0).item() == pytest.approx(10)
    assert row.tolist() == pytest.approx([0.3, 0.4])


def test_expanded_gradients_that_overlap_others_are_scaled_once(backend):
    x = backend.put(torch.tensor([3.0, 4.0, 0.0]))
    assert gradsan.clip_grad_norm_(
        [with_grad(x[:2].expand(3, 2)), with_grad(x)], 1.0
    ).item() == pytest.approx(10)
    assert x.tolist() == pytest.approx([0.3, 0.4, 0.0])


def test_memory_named_in_two_formats_is_counted_in_each(backend):
    single = backend.put(torch.tensor([INF, 1.0]))
    halves = bits(single).view(torch.bfloat16)
    stats = gradsan.sanitize([single, single.view(torch.bfloat16)])
    assert_matches(stats, figures(torch.tensor([INF, 1.0]), halves))
    assert single.tolist() == [0.0, 1.0]
