"""The names of the tensors that modules hold as plain attributes."""

import torch
from torch import nn

from gradsan.names import module_names, plain_tensors


def test_plain_tensors_are_found_in_containers_and_weights_and_buffers_are_left_out():
    model = nn.ModuleDict({"rnn": nn.LSTM(2, 2), "norm": nn.BatchNorm1d(2)})  # an LSTM lists its weights
    h, c, keys, memory = torch.zeros(4, 2)
    model.rnn.state, model.memory = (h, c), memory
    model.norm.cache = {"layers": [None, {"keys": keys}], "mean": model.norm.running_mean, "again": h}
    found = plain_tensors(module_names(torch.compile(model, backend="eager")))
    expected = {"memory": memory, "rnn.state.0": h, "rnn.state.1": c, "norm.cache.layers.1.keys": keys}
    assert {name: id(t) for name, t in found.items()} == {name: id(t) for name, t in expected.items()}


def test_a_huge_or_circular_container_is_cut_short_and_hides_no_other_attribute():
    model = nn.Module()
    model.replay_memory, model.loop = list(torch.zeros(5_000, 1)), []
    model.loop.append(model.loop)
    model.hidden = torch.zeros(1)
    found = plain_tensors(module_names(model))
    assert {"replay_memory.0", "hidden"} <= found.keys() and len(found) < 500
