"""What saves buffers and gradients: a copy that is torch's `copy_` on any path, and a look at shapes."""

import pytest
import torch

from gradsan import _native
from gradsan.compat.tensors import copy_each, negated_view

DTYPES = [
    torch.float64,
    torch.float32,
    torch.bfloat16,
    torch.float8_e5m2,
    torch.int64,
    torch.int16,
    torch.bool,
]


def numbers(*shape, dtype=torch.float32):
    return torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_byte_is_copied_and_none_beside(dtype, threads, set_threads):
    set_threads(threads)
    sources = [numbers(size, dtype=dtype) for size in (0, 1, 5, 32_768, 131_073, 1_000_003, 7)]
    padded = [torch.ones(len(source) + 2, dtype=dtype) for source in sources]
    assert _native.cpu_copy([each[1:-1] for each in padded], sources)
    for target, source in zip(padded, sources, strict=True):
        assert torch.equal(target[1:-1].view(torch.uint8), source.view(torch.uint8))
        assert target[[0, -1]].float().tolist() == [1, 1] and target._version == 1


SQUARE = numbers(4, 4)
PAIRS = {
    "scalar": (torch.zeros(()), torch.ones(()), True),
    "both transposed": (torch.zeros(4, 4).T, SQUARE.T, True),
    "a source that requires grad": (torch.zeros(4, 4), SQUARE.clone().requires_grad_(), True),
    "one transposed": (torch.zeros(4, 4), SQUARE.T, False),
    "both with gaps": (torch.zeros(4, 4)[:, :2], SQUARE[:, :2], False),
    "expanded": (torch.zeros(4, 4), SQUARE[0].expand(4, 4), False),
    "broadcast": (torch.zeros(4, 4), SQUARE[0], False),
    "negated": (torch.zeros(4, 4), negated_view(SQUARE), False),
    "conjugated": (torch.zeros(4, 4, dtype=torch.complex64), (SQUARE * 1j).conj(), False),
    "other dtype of that size": (torch.zeros(4, 4), SQUARE.int(), False),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_only_like_runs_of_bytes_take_the_short_way(pair):
    target, source, is_short = PAIRS[pair]
    first = torch.zeros(1)
    assert _native.cpu_copy([first, target], [torch.ones(1), source]) == is_short == first.item()
    copy_each([target.zero_()], [source])
    assert torch.equal(target, source.to(target.dtype).expand_as(target)) and not target.requires_grad


def test_shapes_are_told_apart_for_every_kind_of_tensor():
    jagged = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged)
    lists = [
        [torch.ones(2, 3)],
        [torch.ones(3, 2)],
        [torch.ones(2), torch.ones(3)],
        [torch.ones(())],
        [jagged],
    ]
    assert len(set(map(_native.shapes_of, lists))) == len(lists)
    assert _native.shapes_of([torch.ones(2, 3).to_sparse()]) == _native.shapes_of([torch.ones(2, 3).int()])


def test_freed_storage_is_not_touched():
    freed = torch.zeros(8)
    freed.untyped_storage().resize_(0)
    assert not _native.cpu_copy([freed], [torch.ones(8)]) and not _native.cpu_copy([torch.ones(8)], [freed])
