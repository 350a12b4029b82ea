"""Small checkpoints in each format, as their libraries write them."""

import math
import pathlib
import pickle

import numpy
import safetensors.torch
import torch

NAN, INF = math.nan, math.inf


def tensors(healthy=False):
    spoiled = [1.0, 2.0, 3.0, 4.0, 5.0] if healthy else [NAN, INF, INF, -INF, 1.0]
    return {"good": torch.ones(3, 4), "spoiled": torch.tensor(spoiled), "steps": torch.arange(3)}


def as_numpy(save):
    def saved(named, path):
        with path.open("wb") as file:
            save(file, **{name: tensor.numpy() for name, tensor in named.items()})

    return saved


SAVERS = {
    "model.safetensors": safetensors.torch.save_file,
    "model.pt": torch.save,
    "legacy.pth": lambda named, path: torch.save(named, path, _use_new_zipfile_serialization=False),
    "plain.pkl": lambda named, path: path.write_bytes(pickle.dumps(named)),
    "arrays.npz": as_numpy(numpy.savez),
    "packed.npz": as_numpy(numpy.savez_compressed),
}
SPOILED = {"name": "spoiled", "numel": 5, "nan": 1, "posinf": 2, "neginf": 1}


def save(name, named, like=None):
    path = pathlib.Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    SAVERS[like or path.name](named, path)
    return path


class Call:
    """Unpickling it would call the function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def bad_names(file):
    return [tensor["name"] for tensor in file["bad"]]
