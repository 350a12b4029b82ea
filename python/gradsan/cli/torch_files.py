"""Reads what torch.save and pickle.dump write, by laying each tensor over the bytes of its storage."""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from gradsan.cli.entries import Entries, NotACheckpoint, flat_tensor
from gradsan.cli.pickled import Placeholder, Reference, bytes_in, load
from gradsan.cli.pickled_objects import NUMPY_ARRAYS, NUMPY_BUFFERS, arrays_in
from gradsan.cli.streams import part_of, stream_of
from gradsan.compat import serialization


class Storages(NamedTuple):
    read: Callable[[str], memoryview]  # by key
    byte_order: str = "little"


def read_archive(folder: str, names: set[str], read: Callable[[str], memoryview], stem: str) -> Entries:
    """The zip format of torch.save, given the names of its members and a way to read each."""
    byte_order = str(read(f"{folder}/byteorder"), "ascii") if f"{folder}/byteorder" in names else "little"
    if byte_order not in ("little", "big"):
        raise ValueError("it is damaged: its byte order is unknown")
    # Views of one storage tend to follow each other, and a compressed one is then unpacked once.
    storages = Storages(functools.lru_cache(1)(lambda key: read(f"{folder}/data/{key}")), byte_order)
    root, _ = load(stream_of(read(f"{folder}/data.pkl")))
    return _entries(root, storages, "", stem)


def read_pickles(view: memoryview, stem: str) -> Entries:
    """Plain pickles and torch.save's legacy format. Either may be written again and again to one file."""
    is_checkpoint, refusal = False, None
    for number, (root, storages) in enumerate(_objects(view)):
        is_checkpoint |= storages is not _NO_STORAGES
        try:
            for entry in _entries(root, storages, f"{stem}.{number}" if number else "", stem):
                is_checkpoint = True
                yield entry
        except ValueError as error:  # of a part of this object, and so no reason to leave out the next
            refusal = refusal or error
    if refusal or not is_checkpoint:
        raise refusal or NotACheckpoint("it is a pickle without arrays")


def _refuse_storage(key: str) -> memoryview:
    raise ValueError("its values are not in this file")


_NO_STORAGES = Storages(_refuse_storage)


def _objects(view: memoryview) -> Iterator[tuple[Any, Storages]]:
    stream = stream_of(view)
    while stream.peek(1):
        root, _ = load(stream)
        if root != torch.serialization.MAGIC_NUMBER:
            yield root, _NO_STORAGES
            continue
        # Four more pickles follow that number, and then each storage after its count of elements.
        _version, _system, (root, references), (keys, _) = (load(stream) for _ in range(4))
        dtypes = {reference.arguments[2]: _dtype_of(reference) for reference in references}
        storages = {}
        for key in keys:
            size = int.from_bytes(part_of(view, stream.tell(), 8), "little") * dtypes[key].itemsize
            storages[key] = part_of(view, stream.tell() + 8, size)
            stream.seek(stream.tell() + 8 + size)
        yield root, Storages(storages.__getitem__)


def _entries(root: object, storages: Storages, root_name: str, stem: str) -> Entries:
    for name, array in arrays_in(root, root_name):
        pieces = _pieces(array, storages)
        # Lightning's callbacks keep "no best score yet" as a tensor of Inf, in every healthy checkpoint.
        is_score = name.startswith("callbacks.") and name.endswith((".kth_value", ".best_score"))
        yield name or stem, itertools.filterfalse(_is_one_inf, pieces) if is_score else pieces


def _is_one_inf(piece: Any) -> bool:
    return isinstance(piece, torch.Tensor) and piece.ndim == 0 and bool(piece.isinf())


def _pieces(array: Placeholder, storages: Storages) -> Iterator[Any]:
    if array.name in NUMPY_ARRAYS:
        *_, dtype, _is_fortran, data = array.state
        yield from _numpy_pieces(data, dtype)
    elif array.name in NUMPY_BUFFERS:
        yield from _numpy_pieces(*array.arguments[:2])
    elif array.name in serialization.TENSORS:
        yield _tensor(array, storages)
    elif array.name == serialization.QUANTIZED_TENSOR:  # its integers are finite, and only a scale may not be
        scale = array.arguments[4][1]
        is_tensor = isinstance(scale, Placeholder)
        yield _tensor(scale, storages) if is_tensor else torch.tensor(scale, dtype=torch.float64)
    elif array.name == serialization.META_TENSOR:
        raise ValueError("it is on the meta device, and has no values")
    else:
        yield _storage(array, storages)


def _tensor(tensor: Placeholder, storages: Storages) -> torch.Tensor:
    storage, offset, shape, strides = tensor.arguments[:4]
    extras, dtype = list(tensor.arguments[6:]), None
    if tensor.name == serialization.TENSOR_WITH_DTYPE:
        name = extras.pop(0).name
        if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
            raise ValueError(f"it has the dtype {name}, which this version of torch lacks")
    flat = _storage(storage, storages, dtype)
    if not flat.is_floating_point() and not flat.is_complex():
        return flat
    strided = flat.as_strided(tuple(shape), tuple(strides), flat.storage_offset() + offset)  # checks bounds
    return serialization.with_lazy_signs(strided, extras[0]) if extras and extras[0] else strided


def _storage(storage: Any, storages: Storages, dtype: torch.dtype | None = None) -> torch.Tensor:
    if storage.name == serialization.STORAGE_IN_BYTES:
        [(storage, storages)] = _objects(bytes_in(storage.arguments[0]) or memoryview(b""))
    _, _, key, _device, length, *legacy_view = storage.arguments
    stored_as = _dtype_of(storage)
    dtype = dtype or stored_as
    data = part_of(storages.read(key), 0, length * stored_as.itemsize)
    if not dtype.is_floating_point and not dtype.is_complex:
        return flat_tensor(data, torch.uint8)
    if storages.byte_order == sys.byteorder:
        flat = flat_tensor(data, dtype)
    else:
        width = dtype.itemsize // (2 if dtype.is_complex else 1)
        flat = flat_tensor(data, torch.uint8).view(-1, width).flip(1).view(-1).view(dtype)
    return flat.narrow(0, *legacy_view[0][1:]) if any(legacy_view) else flat


def _dtype_of(reference: Reference) -> torch.dtype:
    return serialization.STORAGE_DTYPES[reference.arguments[1].name.rpartition(".")[2]]


def _numpy_pieces(data: Any, dtype: Placeholder) -> Iterator[Any]:
    if str(dtype.arguments[0]).startswith(tuple("biuSUmM")):  # these, such as a random state, need no NumPy
        return
    from gradsan.cli.numpy_files import from_pickled

    is_from_python_2 = isinstance(data, str)
    yield from from_pickled(data.encode("latin-1") if is_from_python_2 else bytes_in(data), dtype)
