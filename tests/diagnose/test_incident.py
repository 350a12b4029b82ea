"""The incident: its file, its text, its picture, and the folder that a run keeps."""

import copy
import enum
import errno
import io
import json
import math
import os
import pickle
import random
import sys
from array import array
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gradsan
from gradsan import Incident
from gradsan.diagnose.history import PastStep, Sample, TensorNorms
from gradsan.diagnose.incident import TensorFigures, optimizer_settings
from gradsan.diagnose.writer import IncidentWriter

VERSION_1 = Path(__file__).with_name("incident_v1.json")  # never regenerate: users hold files like it
VERSION_2 = Path(__file__).with_name("incident_v2.json")
AWKWARD = "a$\\frac{$%s\n\x1b[2J"


@pytest.fixture
def incident():
    return Incident.load(VERSION_1)


def test_a_version_1_file_still_opens(incident):
    assert (incident.step, incident.reason, incident.bad) == (3, "loss", ["head.weight", "kl"])
    assert incident.gradients[1] == TensorFigures("head.weight", 8, 3, 1, 0, 2.5, 2.0)
    assert incident.history[1] == PastStep(2, 1.5, False, 1.0, math.inf)
    assert math.isnan(incident.terms["kl"]) and incident.faults_by_rank == [0, 2]
    assert [past.action for past in incident.history] == ["updated", "updated", "skipped"]
    stored, upgraded = json.loads(VERSION_1.read_text()), incident.to_dict()
    for old, new in zip(stored.pop("history"), upgraded["history"], strict=True):
        assert old.items() <= new.items()
    assert (stored | {"version": 2}).items() <= upgraded.items()


def test_a_version_2_file_opens_and_tells_what_grew():
    incident = Incident.load(VERSION_2)
    assert json.loads(VERSION_2.read_text()).items() <= incident.to_dict().items()
    lines = [" ".join(line.split()) for line in str(incident).splitlines()]
    assert "head.weight 2 50 2" in lines and "learning rate 0.3; lowest 0.1 at step 1" in lines


def test_a_saved_incident_is_strict_json_and_comes_back_the_same(incident, tmp_path):
    incident.save(tmp_path / "incident.json")
    stored = json.loads((tmp_path / "incident.json").read_text(), parse_constant=pytest.fail)
    assert stored == incident.to_dict() == Incident.load(tmp_path / "incident.json").to_dict()
    assert pickle.loads(pickle.dumps(incident)).to_dict() == stored


def test_the_text_gives_the_cause_the_offenders_and_the_rank(incident):
    lines = [line.split() for line in str(incident).splitlines()]
    assert lines[0] == ["Incident", "at", "step", "3", "skipped:", "loss"]
    assert ["head.weight", "8", "3", "1", "0", "2.5", "2"] in lines and ["from", "rank", "1"] in lines
    assert "stem.weight" not in str(incident)


def test_without_offenders_the_text_ranks_the_norms():
    gradients = [TensorFigures(f"w{index}", 1, 0, 0, 0, float(index), 1.0) for index in range(1000)]
    lines = str(Incident(1, "spike", gradients=gradients)).splitlines()
    assert lines[3].startswith("w999") and "and 990 more" in lines and len(lines) < 20


def test_a_guarded_runs_file_holds_no_value_of_any_tensor(tmp_path):
    model = nn.Linear(3, 1)
    optimizer = gradsan.guard(torch.optim.SGD(model.parameters()), model, incident_dir=tmp_path)
    model.weight.data.fill_(0.8765625)
    model.weight.grad = torch.tensor([[math.nan, 12345.625, 4321.125]])
    optimizer.note(batch=17)
    optimizer.step()
    [file] = tmp_path.iterdir()
    assert not any(digits in file.read_text() for digits in ("87656", "12345.", "4321."))
    loaded = Incident.load(file)
    assert (loaded.bad, loaded.notes, loaded.gradients[0].nan) == (["weight"], {"batch": 17}, 1)


def test_objects_among_the_notes_leave_only_their_type():
    looped = []
    looped.append(looped)
    notes = {"x": [torch.ones(2)], "record": PastStep(1, 2.0), "gain": -math.inf, "looped": looped}
    kept = Incident(1, "loss", notes=notes).to_dict()["notes"]
    assert (kept["x"], kept["record"], kept["gain"]) == (["<Tensor>"], "<PastStep>", "-Infinity")
    assert "<list>" in str(kept["looped"])


def test_a_subclass_of_str_among_the_notes_is_kept_as_plain_text():
    split = enum.Enum("Split", {"TRAIN": "train"}, type=str)
    incident = pickle.loads(pickle.dumps(Incident(1, "loss", notes={"split": split.TRAIN})))
    assert type(incident.notes["split"]) is str and "split=train" in str(incident)


def test_optimizer_settings_leave_out_the_parameters():
    optimizer = torch.optim.Adam(nn.Linear(1, 1).named_parameters(), lr=torch.tensor(0.5))
    [group] = optimizer_settings([optimizer])
    assert (group["class"], group["lr"], group["betas"]) == ("Adam", 0.5, [0.9, 0.999])
    assert not {"params", "param_names"} & set(group)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_on_windows_opens(incident, tmp_path, encoding):
    (tmp_path / "again.json").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert Incident.load(tmp_path / "again.json").to_dict() == incident.to_dict()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 3', "version 3"),
        ('"step": 3,', '"step": 3', "not valid JSON.*line 5"),
        ('"gradsan-incident"', '"other"', "format"),
        ('"reason"', '"season"', "incident.reason is missing"),
        ('"nan": 3', '"nan": "3"', r"incident.gradients\[1\].nan should be of type int"),
        ('"notes": {', '"notes": ' + "[" * 10**5, "recursion"),
    ],
    ids=["newer", "broken", "foreign", "missing", "mistyped", "deep"],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, old, new, cause):
    (tmp_path / "bad.json").write_text(VERSION_1.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"bad.json.*{cause}"):
        Incident.load(tmp_path / "bad.json")


def test_a_checkpoint_given_in_its_place_is_called_no_json(tmp_path):
    torch.save(torch.ones(1), tmp_path / "model.pt")
    with pytest.raises(ValueError, match="not valid JSON"):
        Incident.load(tmp_path / "model.pt")


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


EXTREMES = [10**400, -(2**63), 2**62, 1e308, 5e-324, "NaN", "-Infinity", AWKWARD, "\ud800"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.sampled_from(EXTREMES),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=400)
@given(st.sampled_from([VERSION_1, VERSION_2]), st.integers(0, 10**6), JSON)
def test_any_changed_field_is_refused_or_gives_an_incident_that_prints_and_saves(
    tmp_path_factory, file, where, value
):
    stored, path = json.loads(file.read_text()), tmp_path_factory.getbasetemp() / "fuzzed.json"
    fields = list(places(stored))
    holder, key = fields[where % len(fields)]
    holder[key] = value
    path.write_text(json.dumps(stored))
    try:
        loaded = Incident.load(path)
    except ValueError as error:
        assert "fuzzed.json" in str(error) and "\n" not in str(error)
        return
    assert all(line.isprintable() for line in str(loaded).split("\n"))
    path.write_text(json.dumps(loaded.to_dict(), allow_nan=False))
    assert Incident.load(path).to_dict() == loaded.to_dict()


def test_damaged_bytes_raise_nothing_but_value_error(tmp_path):
    whole, rng, refused = VERSION_1.read_bytes(), random.Random(0), 0
    for _ in range(500):
        start = rng.randrange(len(whole))
        damaged = (
            whole[:start] + rng.randbytes(rng.randrange(3)) + whole[start + rng.choice([0, 1, 9, 9999]) :]
        )
        (tmp_path / "damaged.json").write_bytes(damaged)
        try:
            str(Incident.load(tmp_path / "damaged.json"))
        except ValueError:
            refused += 1
    assert 0 < refused < 500


def full_disk(descriptor):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_a_failed_save_leaves_the_old_file_and_no_other(incident, tmp_path, monkeypatch):
    (tmp_path / "incident.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space.*incident\.json"):
        incident.save(tmp_path / "incident.json")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_run_keeps_its_first_ten_and_latest_ten_files(tmp_path):
    writer = IncidentWriter(tmp_path / "new" / "folder")
    for step in range(1, 36):
        writer.write(Incident(step, "gradient"))
    kept = [Incident.load(file).step for file in sorted(writer.directory.iterdir())]
    assert kept == [*range(1, 11), *range(26, 36)]


def test_runs_that_share_a_folder_and_a_seed_keep_each_others_files(incident, tmp_path):
    first = IncidentWriter(tmp_path)
    written = [first.write(incident) for _ in range(20)]
    for other in (IncidentWriter(tmp_path), copy.deepcopy(first)):
        random.seed(0)
        before = random.getstate()
        written.append(other.write(incident))
        assert random.getstate() == before
    assert sorted(tmp_path.iterdir()) == sorted(written) and len(set(written)) == 22


@pytest.mark.parametrize("folder", ["file/below", "nul\0", "full"])
def test_a_folder_that_cannot_be_written_warns_once(incident, tmp_path, monkeypatch, caplog, folder):
    (tmp_path / "file").touch()
    monkeypatch.setattr(os, "fsync", full_disk)
    writer = IncidentWriter(tmp_path / folder)
    assert [writer.write(incident) for _ in range(3)] == [None] * 3
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_the_picture_shows_norms_limits_skips_and_layers(incident, tmp_path):
    over_time, by_layer = incident.plot(tmp_path / "run.png").axes
    drawn = {line.get_label(): list(line.get_ydata()[:2]) for line in over_time.lines}
    assert drawn["norm"] == [0.5, 1.5] and drawn["clip above"] == [1.0, 1.0]
    assert [segment[0][0] for segment in over_time.collections[0].get_segments()] == [3]
    assert [segment[1][0] for segment in by_layer.collections[0].get_segments()] == [0.25, 2.5]
    assert [label.get_text() for label in by_layer.get_yticklabels() if label.get_color() != "black"] == [
        "head.weight"
    ]
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("culprit", [0, 83, 84, 160])
def test_among_many_layers_the_culprit_keeps_its_label(culprit):
    gradients = [TensorFigures(f"w{n}", 1, 0, 0, 0, 1e9 if n == culprit else 1.0, 1.0) for n in range(161)]
    by_layer = Incident(1, "spike", bad=[f"w{culprit}", "w82"], gradients=gradients).plot().axes[1]
    labels = [label.get_text() for label in by_layer.get_yticklabels()]
    assert f"w{culprit}" in labels and len(labels) <= 24


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("norms", [[], [0.0], [math.nan, math.inf, -1.0], [5e-324, 1.7e308, 1e-90, 1e90]])
def test_any_norms_and_names_can_be_drawn(norms):
    history = [
        PastStep(step, norm, skipped, norm, norm, lr=norm, terms={AWKWARD: norm, "_": -norm * skipped})
        for step, norm in enumerate(norms)
        for skipped in (False, True)
    ]
    gradients = [TensorFigures(AWKWARD, 1, 1, 0, 0, norm, norm) for norm in norms * 300]
    picture = io.BytesIO()
    by_tensor = TensorNorms([Sample(step, [AWKWARD], array("d", [norm])) for step, norm in enumerate(norms)])
    Incident(1, AWKWARD, gradients=gradients, history=history, weight_norms=by_tensor).plot().savefig(
        picture, dpi=30
    )
    assert picture.getvalue().startswith(b"\x89PNG")


def test_without_matplotlib_plot_names_the_extra(incident, monkeypatch):
    monkeypatch.delitem(sys.modules, "gradsan.diagnose.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="`plot` extra"):
        incident.plot()
