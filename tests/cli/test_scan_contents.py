"""`gradsan scan` on each number format, kind of tensor and pickled object, and past its limits."""

import enum
import json
import pickle
import struct
import sys
import types
import typing
from pathlib import Path

import ml_dtypes
import numpy
import pytest
import torch
from checkpoints import INF, NAN, SPOILED, bad_names, save, tensors
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gradsan.backends import portable
from gradsan.cli import main, pickled

BYTE_FORMATS = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]


def counts_of(values):
    masks = {"nan": numpy.isnan(values), "posinf": values == INF, "neginf": values == -INF}
    return {"numel": values.size} | {key: int(mask.sum()) for key, mask in masks.items()}


def write_safetensors(*described):
    header, data = {}, b""
    for name, dtype, length, values in described:
        header[name] = {"dtype": dtype, "shape": [length], "data_offsets": [len(data), len(data + values)]}
        data += values
    text = json.dumps(header).encode()
    Path("model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return "model.safetensors"


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
@pytest.mark.parametrize("dtype", BYTE_FORMATS)
def test_every_byte_of_an_8_bit_format_is_counted_as_ml_dtypes_reads_it(scan, monkeypatch, name, dtype):
    monkeypatch.setattr(portable, "_PIECE_VALUES", 1000)
    # Each byte comes another number of times, so that no two can be mistaken.
    codes = numpy.repeat(numpy.arange(256, dtype="u1"), numpy.arange(1, 257)).reshape(257, 128)
    tensor = torch.from_numpy(codes).view(getattr(torch, dtype))
    if name == "model.pt":
        codes, tensor = codes.T[:, 1:], tensor.T[:, 1:]
    expected = counts_of(codes.view(getattr(ml_dtypes, dtype)).astype("f8"))
    assert scan(save(name, {"w": tensor}))[1][0]["bad"] == [{"name": "w", **expected}]


def test_4_bit_and_6_bit_values_are_counted_and_always_finite(scan):
    for dtype, bits in [("float4_e2m1fn", 4), ("float6_e2m3fn", 6), ("float6_e3m2fn", 6)]:
        assert numpy.isfinite(numpy.arange(2**bits, dtype="u1").view(getattr(ml_dtypes, dtype))).all()
    packed = [("a", "F4", 6, b"\xff" * 3), ("b", "F6_E2M3", 4, b"\xff" * 3), ("c", "F6_E3M2", 4, b"\xff" * 3)]
    status, [file] = scan(write_safetensors(*packed))
    assert (status, file["numel"]) == (0, 14)
    pairs = torch.arange(256, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    for name in ("model.pt", "model.safetensors"):
        status, [file] = scan(save(name, {"w": pairs}))
        assert (status, file["numel"]) == (0, 512)


@pytest.mark.parametrize("odd", [("odd", "F5_NEW", 8, bytes(5)), ("odd", "F32", 8, bytes(5))])
def test_a_safetensors_entry_that_cannot_be_read_hides_no_other(scan, odd):
    status, [file] = scan(write_safetensors(odd, ("w", "F64", 2, struct.pack("<2d", 1, NAN))))
    assert (status, bad_names(file)) == (2, ["w"]) and "'odd'" in file["error"]


def test_bytes_that_a_safetensors_header_leaves_out_are_a_fault(scan):
    with open(save("model.safetensors", tensors(healthy=True)), "ab") as file:
        file.write(struct.pack("<f", NAN))
    assert scan("model.safetensors")[0] == 2


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    values=st.lists(st.sampled_from([1.0, NAN, INF, -INF]), min_size=24, max_size=24),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
    slices=st.tuples(st.slices(4), st.slices(6)).filter(lambda both: all((s.step or 1) > 0 for s in both)),
    view=st.sampled_from([torch.t, torch._neg_view, lambda x: x.expand(2, -1, -1), torch.nn.Parameter]),
    options=st.fixed_dictionaries(
        {"pickle_protocol": st.integers(2, 5), "_use_new_zipfile_serialization": st.booleans()}
    ),
)
def test_a_saved_view_is_counted_as_it_was_in_memory(scan, values, dtype, slices, view, options):
    tensor = view(torch.tensor(values, dtype=dtype).view(4, 6)[slices])
    torch.save({"w": tensor}, "model.pt", **options)
    expected = counts_of(numpy.array(tensor.tolist()))
    _, [file] = scan("model.pt")
    assert (file["error"], file["numel"]) == (None, expected["numel"])
    assert file["bad"] == ([] if tensor.isfinite().all() else [{"name": "w", **expected}])


@pytest.mark.filterwarnings("ignore")
def test_sparse_nested_and_quantized_tensors_are_read(scan):
    row = torch.tensor([1, NAN])
    named = {
        "sparse": row[None].to_sparse_csr(),
        "nested": torch.nested.nested_tensor([row, row[:1]]),
        "quantized": torch.quantize_per_channel(torch.ones(2, 2), row, torch.zeros(2).long(), 0, torch.qint8),
    }
    healthy = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    status, [file] = scan(save("model.pt", {**named, "healthy": healthy}))
    assert (status, bad_names(file)) == (1, list(named))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickled_numpy_arrays_are_read_in_each_protocol(scan, monkeypatch, protocol):
    monkeypatch.setattr(pickled, "_COPIED_BYTES", 2**17)
    records = numpy.zeros(2, [("id", "u1"), ("point", ">f4", (3,))])
    records["point"][1, 2] = NAN
    objects = numpy.array([None, {"w": numpy.array([NAN])}])
    named = {"large": numpy.append(numpy.ones(2**15), INF), "records": records, "objects": objects}
    Path("arrays.pkl").write_bytes(pickle.dumps({**named, "empty": numpy.empty(0)}, protocol))
    status, [file] = scan("arrays.pkl")
    assert (status, file["numel"], bad_names(file)) == (1, 2**15 + 8, ["large", "records", "objects.1.w"])


class Stage(enum.Enum):
    FIT = 1
    TEST = ("test", 2)


class Node:
    """Like OmegaConf's, it knows its parent and the annotation of its value."""

    def __init__(self, parent, annotation):
        self.parent, self.annotation, self.children = parent, annotation, []


@pytest.mark.parametrize("name", ["model.pt", "legacy.pth", "plain.pkl"])
def test_enums_and_configs_are_no_fault(scan, name):
    config = Node(None, typing.Sequence[int])
    config.children.append(Node(config, type(None)))
    extras = {"stages": list(Stage), Stage.FIT: config}
    assert scan(save(name, extras | tensors(healthy=True)))[0] == 0
    status, [file] = scan(save(name, extras | tensors()))
    assert (status, file["bad"]) == (1, [SPOILED])


class Compressed:
    def __reduce__(self):
        return Compressed, (struct.pack("<f", NAN),)


def test_a_class_that_is_called_with_raw_bytes_may_hide_an_array(scan):
    status, [file] = scan(save("model.pt", {"w": Compressed()}))
    assert status == 2 and "Compressed" in file["error"]


def test_the_bounds_of_an_observation_space_are_no_fault(scan, monkeypatch):
    module = types.ModuleType("gymnasium.spaces.box")
    module.Box = type("Box", (), {"__module__": module.__name__})
    for name in ("gymnasium", module.__name__):
        monkeypatch.setitem(sys.modules, name, module)
    space = module.Box()
    space.high = numpy.array([INF])
    assert bad_names(scan(save("plain.pkl", {"space": space, "mean": numpy.array([INF])}))[1][0]) == ["mean"]


def test_a_module_that_a_file_names_is_not_imported(scan, monkeypatch):
    Path("trap.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(".")
    Path("model.pkl").write_bytes(b"\x80\x02ctrap\nModel\n)\x81.")
    scan("model.pkl")
    assert not Path("ran").exists() and "trap" not in sys.modules


def test_a_pickle_that_ends_with_objects_left_over_is_damaged(scan):
    whole = save("plain.pkl", tensors()).read_bytes()
    Path("plain.pkl").write_bytes(whole[:-2] + pickle.EMPTY_DICT + pickle.STOP)
    assert "damaged" in scan(".")[1][0]["error"]


DEPTH = 100_000
NESTED = {
    "lists": pickle.EMPTY_LIST * DEPTH + pickle.APPEND * (DEPTH - 1),
    "objects": b"cm\nNode\nq\0"
    + b"h\0" * (DEPTH - 1)
    + pickle.NONE
    + (pickle.TUPLE1 + pickle.NEWOBJ) * DEPTH,
    "key": b"}" + pickle.NONE + pickle.TUPLE1 * 2 * DEPTH + b"ctorch._utils\n_rebuild_tensor\n)Rs",
}


@pytest.mark.parametrize("kind", NESTED)
def test_a_deeply_nested_pickle_gets_one_line_and_status_2(capsys, kind):
    Path("deep.pt").write_bytes(b"\x80\x02" + NESTED[kind] + pickle.STOP)
    assert main(["scan", "deep.pt"]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and "nested" in err


def test_nesting_hundreds_deep_is_read(scan):
    nested = torch.tensor(NAN)
    for _ in range(300):
        nested = [nested]
    assert scan(save("model.pt", nested))[0] == 1


def test_a_pickle_of_too_many_instructions_is_refused(scan, monkeypatch):
    monkeypatch.setattr(pickled, "_MAX_INSTRUCTIONS", 1000)
    assert scan(save("model.pt", [0.5] * 900))[0] == 0
    assert "limit of 1,000 instructions" in scan(save("model.pt", [0.5] * 1001))[1][0]["error"]


@pytest.mark.parametrize("code", [pickle.BINBYTES8, pickle.BYTEARRAY8, pickle.BINUNICODE8, pickle.FRAME])
def test_a_length_that_a_pickle_states_is_not_allocated(scan, code):
    Path("model.pkl").write_bytes(b"\x80\x05" + code + struct.pack("<Q", 2**50))
    assert "cut short by" in scan("model.pkl")[1][0]["error"]
