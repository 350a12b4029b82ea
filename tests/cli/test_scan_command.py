"""`gradsan scan` on files as their libraries really write them."""

import argparse
import collections
import functools
import json
import mmap
import os
import pathlib
import random
import re
import struct
import sys
import types
import zipfile

import numpy
import pytest
import torch
import torch.distributed as dist
from checkpoints import INF, NAN, SAVERS, SPOILED, Call, bad_names, save, tensors
from launcher import on_ranks
from samples import run_python
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.serialization import config as serialization_config

from gradsan.cli import main, numpy_files
from gradsan.cli.readers import entries_in


@pytest.mark.parametrize("name", SAVERS)
def test_each_format_gives_exact_counts(scan, name):
    expected = {"path": name, "tensors": 2, "numel": 17, "bad": [], "error": None}
    assert scan(save(name, tensors(healthy=True))) == (0, [expected])
    assert scan(save(name, tensors())) == (1, [expected | {"bad": [SPOILED]}])


@pytest.mark.parametrize("like", SAVERS)
@pytest.mark.parametrize("name", ["last", "weights.BIN", "other.safetensors"])
def test_a_files_content_tells_its_format(scan, like, name):
    status, [file] = scan(save(name, tensors(), like))
    assert (status, file["bad"]) == (1, [SPOILED])


@pytest.mark.parametrize("name", ["model.safetensors", "model.pt"])
@pytest.mark.parametrize(
    "dtype", ["float64", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "complex64"]
)
def test_nan_is_found_in_each_dtype(scan, name, dtype):
    status, [file] = scan(save(name, {"w": torch.tensor([1, NAN, 2]).to(getattr(torch, dtype))}))
    assert (status, file["bad"][0]["nan"]) == (1, 1)


@pytest.mark.parametrize("name", SAVERS)
def test_a_truncated_file_gets_one_line_and_status_2(capsys, name):
    whole = save(name, tensors(healthy=True)).read_bytes()
    for length in (0, 3, 9, 40, len(whole) // 2, len(whole) - 1):
        pathlib.Path(name).write_bytes(whole[:length])
        assert main(["scan", name]) == 2
        out, err = capsys.readouterr()
        assert not out and err.startswith(f"{name}: unreadable: ") and err.count("\n") == 1


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_with_changed_bytes_gets_an_answer_and_is_left_as_it_was(scan, name):
    whole, rng, statuses = save(name, tensors()).read_bytes(), random.Random(0), set()
    for _ in range(40):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] ^= 1 << rng.randrange(8)
        pathlib.Path(name).write_bytes(damaged)
        statuses.add(scan(name)[0])
        assert pathlib.Path(name).read_bytes() == damaged
    assert {1, 2} <= statuses


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"epoch,loss\n1,nan\n", "not a safetensors"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_foreign_file_is_named_with_the_cause(scan, content, cause):
    pathlib.Path("model.pt").write_bytes(content)
    status, [file] = scan("model.pt")
    assert status == 2 and cause in file["error"]


def test_files_that_only_look_like_torch_save_are_refused(scan):
    with zipfile.ZipFile("notes.pt", "w") as archive:
        archive.writestr("notes.txt", "hello")
    with zipfile.ZipFile("script.pt", "w") as archive:
        archive.writestr("script/data.pkl", "")
        archive.writestr("script/constants.pkl", "")
    save("__0_0.distcp", tensors(healthy=True), "model.pt")
    causes = ["distributed checkpoint", "zip archive", "TorchScript"]
    status, files = scan(".")
    assert status == 2 and all(cause in file["error"] for cause, file in zip(causes, files, strict=True))


@pytest.mark.parametrize("name", ["model.pt", "legacy.pth"])
def test_a_training_checkpoint_counts_its_arrays_and_not_its_numbers(scan, name):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    checkpoint = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "best": (INF, numpy.float64("inf")),
        "random": numpy.random.RandomState(0).get_state(),
        "options": argparse.Namespace(folder=pathlib.Path("runs"), clip=INF),
        "callbacks": {"ModelCheckpoint": {"kth_value": torch.tensor(INF)}},
        "history": collections.defaultdict(list, loss=[numpy.ones(3), numpy.empty(0)]),
    }
    assert scan(save(name, checkpoint))[0] == 0
    checkpoint["optimizer"]["state"][1]["exp_avg"][0] = NAN
    checkpoint["history"]["loss"][0][2] = INF
    checkpoint["options"].queue = collections.deque([torch.tensor([0, NAN]).to_sparse()])
    status, [file] = scan(save(name, checkpoint))
    assert (status, file["error"]) == (1, None)
    assert set(bad_names(file)) == {"optimizer.state.1.exp_avg", "history.loss.0", "options.queue.0"}


class Settings(dict):
    pass


class Outputs(collections.OrderedDict):
    pass


class Losses(list):
    pass


@pytest.mark.parametrize("name", ["model.pt", "legacy.pth"])
def test_subclasses_of_dict_and_list_are_read_like_plain_ones(scan, name):
    settings = Settings(lr=0.1, scale=torch.tensor(INF))
    settings.average = torch.tensor(NAN)
    outputs = Outputs(logits=torch.tensor(NAN), losses=Losses([torch.ones(1), torch.tensor(NAN)]))
    status, [file] = scan(save(name, {"settings": settings, "outputs": outputs, **tensors()}))
    assert (status, file["error"]) == (1, None)
    names = ["settings.__dict__.average", "settings.scale", "outputs.logits", "outputs.losses.1", "spoiled"]
    assert bad_names(file) == names


def test_generators_and_plain_settings_beside_healthy_tensors_are_no_fault(scan):
    extras = [
        *(numpy.random.default_rng(0), numpy.random.RandomState(0), torch.Generator()),
        *(types.SimpleNamespace(activation=torch.relu), functools.partial(max, 1), re.compile("bias")),
        *(pathlib.PurePosixPath("runs"), collections.deque(), collections.defaultdict(list)),
    ]
    status, [file] = scan(save("model.pt", {"extras": extras, **tensors(healthy=True)}))
    assert (status, file["error"]) == (0, None)


@on_ranks(2)
def test_a_ranks_dtensors_are_read_by_a_process_that_has_no_ranks(tmp_path):
    model = nn.Linear(2, 2)
    model.weight.data[0] = NAN
    torch.save(
        fully_shard(model, mesh=init_device_mesh("cpu", (2,))).state_dict(),
        tmp_path / f"{dist.get_rank()}.pt",
    )
    dist.barrier()
    if dist.get_rank() == 0:
        printed = run_python(f"from gradsan.cli import main; main(['scan', '--json', {str(tmp_path)!r}])")
        files = json.loads(printed)["files"]
        assert [(file["numel"], bad_names(file), file["error"]) for file in files] == [
            (3, ["weight"], None),
            (3, [], None),
        ]


class Image(torch.Tensor):
    pass


class Packed(torch.Tensor):
    """Keeps its values in other tensors, as the subclasses of torchao do."""

    def __new__(cls, scale):
        self = torch.Tensor._make_wrapper_subclass(cls, (4,))
        self.codes, self.scale = torch.ones(4, dtype=torch.int8), scale
        return self

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


def test_the_values_of_a_subclass_of_tensor_are_found(scan):
    named = {"image": torch.tensor([1, NAN]).as_subclass(Image), "packed": Packed(torch.tensor([INF]))}
    status, [file] = scan(save("model.pt", named))
    assert (status, file["numel"], bad_names(file)) == (1, 3, ["image", "packed.scale"])


def test_every_object_appended_to_a_legacy_file_is_read(scan):
    with open("log.pt", "wb") as file:
        for healthy in (True, True, False):
            SAVERS["legacy.pth"](tensors(healthy), file)
    status, [file] = scan("log.pt")
    assert (status, file["tensors"], bad_names(file)) == (1, 6, ["log.2.spoiled"])


def test_pickled_code_in_one_object_of_a_file_hides_no_later_object(scan):
    with open("log.pt", "wb") as file:
        for named in ({"call": Call(os.mkdir, "ran")}, tensors()):
            SAVERS["legacy.pth"](named, file)
    status, [file] = scan("log.pt")
    assert (status, bad_names(file)) == (2, ["log.1.spoiled"])


def test_archives_in_a_row_are_not_judged_by_the_last(scan):
    with open("log.npz", "wb") as file:
        for value in (NAN, 1.0):
            numpy.savez(file, w=numpy.array([value]))
    status, [file] = scan("log.npz")
    assert status == 2 and "in a row" in file["error"]


def test_a_file_saved_without_checksums_is_read(scan):
    with serialization_config.patch("save.compute_crc32", False):
        save("model.pt", tensors())
    assert scan("model.pt")[1][0]["bad"] == [SPOILED]


def test_a_file_from_a_big_endian_machine_is_read_rightly(scan, monkeypatch):
    swapped = torch.from_numpy(tensors()["spoiled"].numpy().byteswap())
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        save("model.pt", {"spoiled": swapped})
    assert scan("model.pt")[1][0]["bad"] == [SPOILED]


@pytest.mark.parametrize("name", ["model.pt", "legacy.pth", "plain.pkl"])
def test_a_whole_pickled_model_is_read_under_its_state_dicts_names(scan, name):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].running_var[0] = INF
    model[0].__dict__["owner"] = model
    status, [file] = scan(save(name, model))
    assert (status, file["tensors"], bad_names(file)) == (1, 6, ["1.running_var"])


def test_a_container_that_holds_itself_is_read_once(scan):
    looped = [torch.tensor(NAN)]
    looped.append(looped)
    assert bad_names(scan(save("model.pt", looped))[1][0]) == ["0"]


@pytest.mark.parametrize("name", ["model.pt", "legacy.pth"])
def test_a_file_saved_on_a_gpu_needs_none(scan, monkeypatch, name):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    assert b"cuda:3" in save(name, tensors()).read_bytes()
    assert scan(name)[1][0]["bad"] == [SPOILED]


def test_a_torch_file_that_was_zipped_again_is_not_misread(scan):
    with zipfile.ZipFile(save("model.pt", tensors())) as plain, zipfile.ZipFile("again.pt", "w") as packed:
        for member in plain.namelist():
            packed.writestr(member, plain.read(member), zipfile.ZIP_DEFLATED)
    assert scan("again.pt")[1][0]["bad"] == [SPOILED]


class Restored:
    def __init__(self):
        self.weight = torch.tensor(NAN)

    def __setstate__(self, state):
        os.mkdir("ran")


@pytest.mark.parametrize("name", ["model.pt", "legacy.pth", "plain.pkl"])
@pytest.mark.parametrize(
    "call", [Call(os.mkdir, "ran"), Call(open, "ran", "w"), Call(exec, "open('ran', 'w')")]
)
def test_pickled_calls_are_refused_and_never_run(scan, name, call):
    status, [file] = scan(save(name, {"w": torch.ones(1), "extra": call}))
    assert status == 2 and "never run" in file["error"]
    assert not os.path.exists("ran")


def test_tensors_beside_pickled_code_are_still_named(scan):
    status, [file] = scan(save("model.pt", {"call": Call(os.mkdir, "ran"), "part": Restored()}))
    assert (status, bad_names(file)) == (2, ["part.weight"]) and "mkdir" in file["error"]
    assert not os.path.exists("ran")


def test_a_tensor_that_cannot_be_read_does_not_hide_the_others(scan):
    status, [file] = scan(save("model.pt", {"shell": torch.empty(2, device="meta"), **tensors()}))
    assert (status, file["bad"]) == (2, [SPOILED]) and "shell" in file["error"]


VALUES = numpy.array([[1, NAN, 3], [INF, 5, NAN]])


@pytest.mark.parametrize(
    "array",
    [
        VALUES.astype("float16"),
        VALUES.astype(">f4"),
        VALUES.astype(">c16"),
        numpy.asfortranarray(VALUES),
        numpy.rec.fromarrays([numpy.ones((2, 3), "u1"), VALUES, numpy.full((2, 3), "nan")]),
    ],
    ids=["half", "big-endian", "complex", "fortran", "records"],
)
def test_numpy_layouts_are_read_rightly_in_pieces(scan, monkeypatch, array):
    monkeypatch.setattr(numpy_files, "_PIECE_BYTES", 7)
    numpy.save("a.npy", array)
    numpy.savez("b.npz", x=array)
    numpy.savez_compressed("c.npz", x=array)
    counts = [(file["bad"][0]["nan"], file["bad"][0]["posinf"], file["error"]) for file in scan(".")[1]]
    assert counts == [(2, 1, None)] * 3


@pytest.mark.parametrize("array", [numpy.array([Call(os.mkdir, "ran")]), numpy.zeros(2, "V2")])
def test_numpy_objects_and_raw_bytes_are_never_passed_as_finite(scan, array):
    numpy.save("a.npy", array)
    numpy.savez("b.npz", a=array)
    status, files = scan(".")
    assert status == 2 and all("entry 'a'" in file["error"] for file in files)
    assert not os.path.exists("ran")


def test_every_array_appended_to_an_npy_file_is_read(scan):
    with open("log.npy", "wb") as file:
        for array in (numpy.ones(3), numpy.empty((0, 2)), numpy.array(NAN)):
            numpy.save(file, array)
    assert bad_names(scan("log.npy")[1][0]) == ["log.2"]
    os.truncate("log.npy", os.path.getsize("log.npy") - 1)
    assert "cut short" in scan("log.npy")[1][0]["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and Linux's accounting of maps")
def test_a_file_larger_than_memory_is_mapped():
    size = 4 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    header = json.dumps(
        {
            "first": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
            "huge": {"dtype": "F32", "shape": [size // 4], "data_offsets": [4, 4 + size]},
        }
    ).ljust(256)
    with open("huge.safetensors", "wb") as file:
        file.write(struct.pack("<Q256sf", 256, header.encode(), 7.0))
        file.truncate(file.tell() + size)
    with torch.serialization.skip_data():
        torch.save([torch.empty(2**28) for _ in range(size // 2**30)], "huge.pt")
    for name, expected in [("huge.safetensors", size + 4), ("huge.pt", size // 2**30 * 2**30)]:
        pieces = [piece for _, pieces in entries_in(pathlib.Path(name)) for piece in pieces]
        assert sum(piece.nbytes for piece in pieces) == expected and pieces[-1][-1] == 0
        os.remove(name)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's accounting of maps")
def test_a_file_larger_than_the_processs_memory_limit_is_read_to_its_end():
    weights = torch.zeros(2**24)  # 64 MB
    weights[-1] = NAN
    for name in ("model.pt", "model.safetensors", "arrays.npz"):
        save(name, {"w": weights})
    printed = run_python(f"""
import re, resource, numpy, safetensors.torch, torch, tqdm
from gradsan.cli import main
torch.set_num_threads(1)
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 48 * 2**20, -1))
main(["scan", "--json", {os.getcwd()!r}])
""")
    assert [(bad_names(file), file["error"]) for file in json.loads(printed)["files"]] == [(["w"], None)] * 3


def test_a_lack_of_memory_is_not_called_damage(scan, monkeypatch):
    monkeypatch.setattr(mmap, "mmap", lambda *_, **__: bytearray(2**62))
    assert "not enough memory" in scan(save("model.safetensors", tensors()))[1][0]["error"]


def test_a_folder_is_searched_in_depth_in_any_letter_case_and_each_file_once(scan):
    save("run/A.SafeTensors", tensors(healthy=True), "model.safetensors")
    save("run/deep/er/best.PTH.tar", tensors(), "model.pt")
    for other in ("config.json", "._A.SafeTensors", "training_args.bin"):
        pathlib.Path("run", other).write_text("{}")
    os.symlink("..", "run/deep/up")
    status, files = scan("run", "run/A.SafeTensors")
    assert (status, [file["path"] for file in files]) == (
        1,
        ["run/A.SafeTensors", "run/deep/er/best.PTH.tar"],
    )


def test_a_missing_shard_is_unreadable(scan):
    for kind in ("safetensors", "bin"):  # none of the .bin shards was fetched, which is no fault
        index = {"weight_map": {"a": f"1.{kind}", "b": f"2.{kind}"}}
        pathlib.Path(f"model.{kind}.index.json").write_text(json.dumps(index))
    save("1.safetensors", tensors(healthy=True), "model.safetensors")
    status, files = scan(".")
    assert (status, [file["path"] for file in files if file["error"]]) == (2, ["2.safetensors"])


def test_unreadable_outranks_non_finite_and_every_path_is_reported(capsys):
    os.mkdir("empty")
    os.mkfifo("pipe.pt")
    assert main(["scan", "empty", "absent.pt", "pipe.pt", str(save("model.pt", tensors()))]) == 2
    out, err = capsys.readouterr()
    assert [line.partition(":")[0] for line in err.splitlines()] == ["empty", "absent.pt", "pipe.pt"]
    assert [line.split() for line in out.splitlines()][2] == ["spoiled", "5", "1", "2", "1"]
    assert out.endswith("4 files: 1 with NaN or Inf, 3 unreadable\n")


def test_names_cannot_pose_as_other_output(capsys):
    main(["scan", str(save("a\nb.pt", {"w\n\x1b[2J%s": torch.tensor(NAN)}, "model.pt"))])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 3 and lines[0].startswith(r"a\nb.pt") and r"w\n\x1b[2J%s" in lines[2]


def test_without_the_extras_only_numpy_files_say_what_to_install(scan, monkeypatch):
    for name in ("arrays.npz", "model.pt", "model.safetensors"):
        save(name, tensors())
    monkeypatch.delitem(sys.modules, numpy_files.__name__)
    for package in ("numpy", "safetensors", "tqdm"):
        monkeypatch.setitem(sys.modules, package, None)
    _, [refused, *read] = scan(".")
    assert [file["bad"] for file in read] == [[SPOILED]] * 2 and "needs numpy" in refused["error"]


def test_the_progress_bar_shows_on_a_terminal_only(capsys, monkeypatch):
    main(["scan", str(save("model.pt", tensors()))])
    assert not capsys.readouterr().err
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["scan", "model.pt"])
    assert "%|" in capsys.readouterr().err
