"""`gradsan scan` on folders and archives: a broken one is never called clean."""

import gzip
import json
import os
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpoints import NAN, SAVERS, SPOILED, Call, bad_names, save, tensors
from torch.distributed.checkpoint.filesystem import SerializationFormat

from gradsan.cli import main, streams

ARCHIVES = ["zip", "tar", "gztar", "bztar", "xztar"]


@pytest.fixture(autouse=True)
def healthy_run(in_empty_folder):
    save("run/optimizer.pt", tensors(healthy=True), "model.pt")


@pytest.fixture
def passed_over(capsys):
    def run(path):
        status = main(["scan", "--json", path])
        return status, [file["path"] for file in json.loads(capsys.readouterr().out)["passed_over"]]

    return run


def save_shard(name):
    save(f"run/{name}", tensors(healthy=True), "model.safetensors")


def save_index(name, *shards):
    Path("run", name).write_text(json.dumps({"weight_map": dict(enumerate(shards))}))


def unreadable(files):
    return [Path(file["path"]).name for file in files if file["error"]]


@pytest.mark.parametrize("like", SAVERS)
@pytest.mark.parametrize("name", ["checkpoint.tar", "step_100", "notes.txt", "._weights.pt"])
def test_a_checkpoint_is_found_under_any_name(scan, like, name):
    save(f"run/{name}", tensors(), like)
    status, files = scan("run")
    assert (status, [file["bad"] for file in files if file["path"].endswith(name)]) == (1, [[SPOILED]])


@pytest.mark.parametrize("content", [b"", bytes(4096)], ids=["empty", "zeros"])
@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.tar", "model.pkl", "best.zip", "model.th"])
def test_a_ruined_checkpoint_is_told_by_its_suffix_also_behind_a_link(scan, name, content):
    Path("run", name).write_bytes(content)
    assert unreadable(scan("run")[1]) == [name]
    Path("run/a_link").symlink_to(name)
    assert unreadable(scan("run")[1]) == [name]


def test_other_files_are_listed_and_are_no_fault_unless_asked_for(scan, passed_over):
    Path("run/config.json").write_text('{"a":   {"b": 1}}')
    Path("run/log.gz").write_bytes(gzip.compress(b"loss nan"))
    Path("run/vocabulary.pkl").write_bytes(pickle.dumps({"a": 0}))
    with zipfile.ZipFile("run/source.zip", "w") as archive:
        archive.writestr("train.py", "")
    os.mkfifo("run/pipe")
    others = [f"run/{name}" for name in ("config.json", "log.gz", "pipe", "source.zip", "vocabulary.pkl")]
    assert passed_over("run") == (0, others)
    assert [scan("run", other)[0] for other in others] == [2] * 5
    os.remove("run/optimizer.pt")
    assert scan("run")[1][0]["error"] == "the folder holds no checkpoint"


def test_the_largest_of_many_files_passed_over_are_printed(capsys):
    for number in range(30):
        Path(f"run/{number}.txt").write_text("x")
    Path("run/model.gguf").write_bytes(b"GGUF" + bytes(100))
    assert main(["scan", "run"]) == 0
    out = capsys.readouterr().out
    assert "run/model.gguf: passed over" in out and out.count(": passed over: ") == 20
    assert "and 11 smaller files" in out and out.endswith("; 31 more passed over\n")


def test_a_hub_cache_is_read_once_under_the_snapshots_names(scan, passed_over):
    save("hub/blobs/9f2c", tensors(healthy=True), "model.safetensors")
    for folder in ("hub/snapshots/main", "hub/.no_exist/main"):
        os.makedirs(folder)
    Path("hub/snapshots/main/model.safetensors").symlink_to("../../blobs/9f2c")
    marks = [f"hub/.no_exist/main/{name}" for name in ("model.safetensors.index.json", "pytorch_model.bin")]
    for mark in marks:
        Path(mark).touch()
    assert passed_over("hub") == (0, marks)
    assert [file["path"] for file in scan("hub")[1]] == ["hub/snapshots/main/model.safetensors"]
    save("hub/other.pt", tensors(healthy=True), "model.pt")
    os.remove("hub/blobs/9f2c")
    assert unreadable(scan("hub")[1]) == ["model.safetensors"]


@pytest.mark.parametrize("present", [[], ["a.safetensors"]])
@pytest.mark.parametrize(
    "index",
    ["model.safetensors.index.json", "model.safetensors.index.fp16.json", "unet.safetensors.fp16.index.json"],
)
def test_each_shard_that_an_index_lists_must_be_there(scan, index, present):
    shards = ["a.safetensors", "b.safetensors"]
    save_index(index, *shards)
    for name in present:
        save_shard(name)
    assert unreadable(scan("run")[1]) == shards[len(present) :]
    status, [file] = scan(shutil.make_archive("run", "gztar", "run"))
    assert status == 2 and f"{shards[len(present)]!r}: this shard is missing" in file["error"]


def test_the_index_of_a_format_that_was_not_fetched_is_passed_over(passed_over):
    save_index("pytorch_model.bin.index.json", "a.bin")
    save_shard("model.safetensors")
    assert passed_over("run") == (0, ["run/pytorch_model.bin.index.json"])


@pytest.mark.parametrize(
    ("present", "missing"), [([1, 3], [2]), ([2], [1, 3]), ([0, 1, 2], []), ([0, 2], [1])]
)
def test_numbered_shards_need_no_index_to_be_missed(scan, present, missing):
    name = "model-{:05}-of-00003.safetensors".format
    for number in present:
        save_shard(name(number))
    save_shard("fold-1-of-5.safetensors")
    assert unreadable(scan("run")[1]) == list(map(name, missing))


@pytest.mark.parametrize("kind", ARCHIVES)
def test_each_format_is_read_in_each_kind_of_archive(scan, passed_over, monkeypatch, kind):
    monkeypatch.setattr(streams, "_SMALL_BYTES", 400)  # so that some go through a temporary file
    for name in SAVERS:
        save(f"run/{name}", tensors())
    Path("run/notes").write_text("hello")
    archive = Path(shutil.make_archive("packed", kind, "run")).name
    status, [file] = scan(archive)
    assert (status, file["error"]) == (1, None)
    expected = [SPOILED | {"name": f"{name}/spoiled"} for name in sorted(SAVERS)]
    assert sorted(file["bad"], key=lambda tensor: tensor["name"]) == expected
    assert passed_over(archive)[1] == [f"{archive}/notes"]


def test_a_damaged_member_hides_no_other(scan):
    whole = save("model.pt", tensors()).read_bytes()
    with zipfile.ZipFile("best_model.zip", "w") as archive:  # stored, as stable-baselines3 has it
        archive.writestr("optimizer.pth", whole[:-30])
        archive.writestr("variables.pth", b"")
        archive.writestr("policy.pth", whole)
    status, [file] = scan("best_model.zip")
    assert (status, bad_names(file)) == (2, ["policy.pth/spoiled"])
    assert "optimizer.pth" in file["error"] and "1 more fault" in file["error"]


def test_an_array_of_objects_hides_no_other(scan):
    numpy.savez("a.npz", options=numpy.array([{}]), w=numpy.array([NAN]))
    status, [file] = scan("a.npz")
    assert (status, bad_names(file)) == (2, ["w"])


def test_a_zip_whose_directory_has_lost_members_is_unreadable(scan):
    data = bytearray(save("arrays.npz", tensors()).read_bytes())
    data[data.index(b"PK\x01\x02") + 33] = 1  # the first member's comment now covers the others
    Path("arrays.npz").write_bytes(data)
    assert numpy.load("arrays.npz").files == ["good"]
    assert scan("arrays.npz")[0] == 2


def test_a_tar_that_was_cut_between_two_members_is_unreadable(scan):
    with tarfile.open("whole.tar", "w") as archive:
        archive.add("run/optimizer.pt")
        end = archive.offset
        archive.add(save("model.pt", tensors()))
    Path("cut.tar").write_bytes(Path("whole.tar").read_bytes()[:end])
    assert (scan("whole.tar")[0], scan("cut.tar")[0]) == (1, 2)


def test_archives_within_archives_are_read_to_a_limit(scan):
    data = save("model.pt", tensors()).read_bytes()
    statuses = []
    for _ in range(9):
        Path("model.gz").write_bytes(data := gzip.compress(data))
        statuses.append(scan("model.gz")[0])
    assert statuses == [1] * 8 + [2]


def save_distributed(named, **options):
    with pytest.warns(UserWarning, match="single process"):
        dcp.save(named, storage_writer=dcp.FileSystemWriter("run", **options))


@pytest.mark.parametrize("form", SerializationFormat)
def test_a_distributed_checkpoint_is_read_under_its_names(scan, form):
    save_distributed({"model": tensors(), "epoch": 3}, serialization_format=form)
    status, [file, _] = scan("run")
    assert (status, file["numel"], file["bad"]) == (1, 17, [SPOILED | {"name": "model.spoiled"}])
    assert scan("run/__0_0.distcp") == (1, [file])


@pytest.mark.parametrize("name", [".metadata", "__0_1.distcp"])
@pytest.mark.parametrize(
    "harm", [os.remove, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 99)]
)
def test_a_distributed_checkpoint_that_lacks_a_part_is_unreadable(scan, name, harm):
    save_distributed(tensors(healthy=True), thread_count=2)
    assert scan("run")[0] == 0
    harm(f"run/{name}")
    assert scan("run")[0] == 2


def test_the_metadata_of_a_distributed_checkpoint_runs_no_code(scan):
    save_distributed({"w": torch.tensor(NAN)})
    metadata = pickle.loads(Path("run/.metadata").read_bytes())
    metadata.planner_data = Call(os.mkdir, "ran")
    Path("run/.metadata").write_bytes(pickle.dumps(metadata))
    assert scan("run")[0] == 1 and not os.path.exists("ran")
