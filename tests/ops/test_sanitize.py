"""sanitize: what it writes, what it leaves, and what autograd is told."""

import itertools
import mmap
import sys

import pytest
import torch
from oracle import assert_matches, assert_same_bits, figures, repaired
from samples import FLOAT8, INF, NAN, REAL, awkward_sizes, each_format, every_value, random_bits, values

import gradsan


def check(backend, tensors, **replacements):
    placed = [backend.put(tensor) for tensor in tensors]
    stats = gradsan.sanitize(placed, **replacements)
    assert stats.backend == backend.name
    assert_matches(stats, figures(*tensors))
    for after, before in zip(placed, tensors, strict=True):
        assert_same_bits(after, repaired(before, **replacements))


def test_every_kind_becomes_zero_by_default(backend):
    x = backend.put(torch.tensor([NAN, INF, -INF, 7.0]))
    stats = gradsan.sanitize(x)
    assert x.tolist() == [0.0, 0.0, 0.0, 7.0]
    assert (stats.nonfinite, stats.norm) == (3, 7.0)


@each_format()
@pytest.mark.parametrize("bad", [0.002, 1.0], ids=["few", "all"])
def test_sizes_round_every_edge_are_repaired_whole(backend, dtype, bad):
    tensors = [values(size, dtype, bad=bad, seed=size) for size in awkward_sizes(dtype)]
    check(backend, tensors, nan=1.5, posinf=96.0, neginf=-96.0)


@each_format()
def test_none_leaves_that_kind_alone_bit_for_bit(backend, dtype):
    tensors = [random_bits(3001, dtype), values(3001, dtype, bad=0.3)]
    for nan, posinf, neginf in itertools.product([None, 1.0], [None, 2.0], [None, -3.0]):
        check(backend, tensors, nan=nan, posinf=posinf, neginf=neginf)


@each_format([torch.bfloat16, torch.float16, *FLOAT8])
def test_every_finite_pattern_survives_and_every_other_is_replaced(backend, dtype):
    check(backend, [every_value(dtype)], nan=1.0, posinf=2.0, neginf=-3.0)


@each_format(REAL)
def test_replacements_are_rounded_to_the_nearest_value_of_the_format(backend, dtype):
    info = torch.finfo(dtype)
    ties = [1 + info.eps / 2, 1 + 3 * info.eps / 2]
    for number in [0.1, -1 / 3, 1.999, 7, -0.0, info.max, info.min, info.tiny, info.tiny / 3, 1e-300, *ties]:
        check(backend, [torch.tensor([NAN]).to(dtype)], nan=number)


def test_one_replacement_is_encoded_for_each_format_in_the_call(backend):
    check(backend, [values(100, dtype, bad=0.5) for dtype in REAL], nan=0.3, posinf=400.0, neginf=-0.01)


def test_the_norm_is_of_the_values_found_and_not_of_their_replacements(backend):
    stats = gradsan.sanitize(backend.put(torch.tensor([3.0, NAN, INF, 4.0])), nan=100.0, posinf=1e30)
    assert (stats.norm, stats.max_abs) == (5.0, 4.0)


@each_format([torch.float64, torch.float32, torch.bfloat16])
def test_replacements_stay_out_of_the_norm_of_tiny_and_huge_values(backend, dtype):
    tiny, huge = 100 * torch.finfo(dtype).tiny, torch.finfo(dtype).max / 1e4
    pieces = [values(5000, dtype, scale=scale, bad=0.01) for scale in (tiny, 1.0, huge, tiny)]
    check(backend, [*pieces, torch.cat(pieces)], nan=7.0, posinf=1e30, neginf=-1.0)


@each_format(REAL)
@pytest.mark.parametrize("nan", [3.0, None])
@pytest.mark.parametrize("columns", [slice(None), slice(1, -9), slice(0, None, 2)], ids=str)
def test_stretches_of_nan_are_counted_and_repaired_to_their_ends(backend, dtype, nan, columns):
    before = values((90, 1111), dtype, bad=0.0002)
    for start, length in zip(
        range(0, 90_000, 9001), [1, 15, 64, 65, 255, 256, 600, 2048, 4100, 8999], strict=True
    ):
        before.view(-1)[start : start + length] = NAN
    x = backend.put(before)
    assert_matches(gradsan.sanitize(x[:, columns], nan=nan), figures(before[:, columns]))
    before[:, columns] = repaired(before[:, columns], nan=nan)
    assert_same_bits(x, before)


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux shares a private mapping's pages")
@each_format([torch.float32, torch.bfloat16])
@pytest.mark.parametrize("step", [1, 3])
def test_only_the_pages_that_are_repaired_are_written(host_backend, dtype, step, tmp_path):
    pages = values((96, mmap.PAGESIZE // dtype.itemsize), dtype)
    pages[5, 0] = pages[6, -1] = pages[70, 300] = NAN
    pages[40, 0] = INF  # found, but left alone
    with (tmp_path / "pages").open("w+b", buffering=0) as file:
        file.write(pages.view(torch.uint8).numpy().tobytes())
        mapped = torch.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), dtype=dtype)
        mapped = mapped.view(pages.shape)
        assert gradsan.sanitize(mapped[:, ::step], posinf=None).nonfinite >= 3
        # A page that was written, even with the bytes it had, is a copy now and no longer follows the file.
        file.seek(0)
        file.write(bytes(pages.nbytes))
    repaired_pages = pages[:, ::step].isnan().any(dim=1)
    assert mapped.any(dim=1).tolist() == repaired_pages.tolist()


def test_autograd_notices_a_repair_of_a_tensor_that_it_saved(backend):
    x = backend.put(torch.tensor([1.0, NAN]))
    loss = (torch.ones_like(x, requires_grad=True) * x).sum()
    gradsan.sanitize(x[1:])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_on_the_cpu_only_a_tensor_that_changed_gets_a_new_version(cpu_level):
    tensors = [torch.tensor([number]) for number in (1.0, NAN, INF, -INF)]
    gradsan.sanitize(tensors, posinf=None)
    assert [tensor._version > 0 for tensor in tensors] == [False, True, False, True]


def test_a_leaf_parameter_is_repaired_and_stays_a_leaf(backend):
    weight = torch.nn.Parameter(backend.put(torch.tensor([NAN, 2.0])))
    gradsan.sanitize(weight)
    assert weight.tolist() == [0.0, 2.0]
    assert weight.is_leaf
    assert weight.requires_grad


@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
def test_an_inference_tensor_is_repaired(backend, inside):
    with torch.inference_mode():
        x = backend.put(torch.tensor([NAN, 2.0]))
    with torch.inference_mode(inside):
        assert gradsan.sanitize(x).nan == 1
    assert x.tolist() == [0.0, 2.0]


def test_a_computed_tensor_is_scanned_always_and_repaired_under_no_grad(backend):
    y = backend.put(torch.tensor([-1.0, 1.0])).requires_grad_().sqrt()
    assert gradsan.scan(y).nan == 1
    with torch.no_grad():
        gradsan.sanitize(y)
    assert y.tolist() == [0.0, 1.0]


def test_sanitize_works_inside_a_gradient_hook(backend):
    weight = backend.put(torch.tensor([0.0, 4.0])).requires_grad_()
    found = []
    weight.register_post_accumulate_grad_hook(lambda leaf: found.append(gradsan.sanitize(leaf.grad)))
    weight.sqrt().sum().backward()
    assert (found[0].posinf, found[0].backend) == (1, backend.name)
    assert weight.grad.tolist() == [0.0, 0.25]


def test_repairing_a_copy_on_write_clone_leaves_its_source_alone(backend):
    source = backend.put(torch.tensor([NAN, 2.0]))
    clone = torch._lazy_clone(source)
    gradsan.sanitize(clone)
    assert clone.tolist() == [0.0, 2.0]
    assert source[0].isnan()


@pytest.mark.filterwarnings("ignore:Dynamo does not know")
def test_sanitize_works_inside_a_compiled_function():
    @torch.compile(backend="eager")
    def total(x):
        logs = x.log()
        return gradsan.sanitize(logs).nonfinite, logs.sum()

    assert total(torch.tensor([-1.0, 0.0, 1.0])) == (2, 0.0)
    assert total(torch.tensor([1.0, 0.0, 1.0])) == (1, 0.0)
