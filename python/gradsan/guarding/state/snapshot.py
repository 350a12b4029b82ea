"""A whole training state in host memory: the trained weights, the optimizers' state and the buffers."""

import contextlib
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradsan.compat.module_tables import buffer_table
from gradsan.compat.modules import is_persistent, plain_parts
from gradsan.diagnose.nesting import state_of, state_tensors
from gradsan.guarding.state.buffer_copy import form_of
from gradsan.guarding.state.model_state import ModelState
from gradsan.guarding.state.tensors import is_trained


class _Copy(NamedTuple):
    """Stands for a tensor."""

    parts: list[Tensor]  # on the host
    device: torch.device
    wrapper: Tensor | None  # the tensor itself, if it is of a subclass and so cannot be made anew


def _weights(state: ModelState) -> list[Tensor]:
    trained = filter(is_trained, state.tensors.parameters)
    return [*trained, *(entry.owner for entry in state.buffers.frozen.written)]  # type: ignore[list-item]


def _buffers(state: ModelState) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Those that a checkpoint would hold. The others are caches, which their modules keep in step."""
    for module in state.tensors.modules:
        for key, buffer in buffer_table(module).items():
            if (
                buffer is not None
                and is_persistent(module, key)
                and not (nn.parameter.is_lazy(buffer) or buffer.is_meta)
            ):
                yield module, key, buffer


class Snapshot:
    """It can be taken again and again, into the same memory."""

    def __init__(self, state: ModelState) -> None:
        self._state = state
        self._memory: list[Tensor] = []
        self._copying: list[tuple[torch.device, torch.cuda.Event]] = []

    @torch.no_grad()
    def take(self, group_keys: Collection[str]) -> None:
        """From a GPU it returns before the copy is done: `protect_from_update` must precede the next update.

        `group_keys` are the entries of `param_groups` in which the optimizers keep state.
        """
        state, self._spare, self._memory = self._state, deque(self._memory), []
        self._wait()
        # The next forward pass writes to buffers, so these go on the training stream.
        self._buffers = [(module, key, self._copy(buffer)) for module, key, buffer in _buffers(state)]
        weights = _weights(state)
        self._frozen = [(weight, self._copy(weight)) for weight in weights if not is_trained(weight)]
        with contextlib.ExitStack() as streams:
            devices = {weight.device for weight in weights if weight.is_cuda}
            for device in devices:
                stream = torch.cuda.Stream(device)
                stream.wait_stream(torch.cuda.current_stream(device))
                streams.enter_context(torch.cuda.stream(stream))
            self._weights = [(weight, self._copy(weight)) for weight in weights if is_trained(weight)]
            self._optimizer_states = [self._copy(dict(state_of(each))) for each in state.tensors.optimizers]
            groups = state.tensors.groups()
            self._groups = [
                self._copy({key: group[key] for key in group_keys if key in group}) for group in groups
            ]
            self._copying = [(device, torch.cuda.current_stream(device).record_event()) for device in devices]
        self._spare.clear()

    @torch.no_grad()
    def add(self, weights: Collection[Tensor]) -> None:
        """Weights that are about to be trained for the first time, and so are still as they were."""
        held = {weight for weight, _ in (*self._weights, *self._frozen)}
        self._weights += [(weight, self._copy(weight)) for weight in weights if weight not in held]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            is_plain = type(value) in (Tensor, nn.Parameter)
            return _Copy(
                list(map(self._to_host, plain_parts(value))), value.device, None if is_plain else value
            )
        if isinstance(value, dict):
            return {key: self._copy(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self._copy, value))
        return deque(map(self._copy, value), value.maxlen) if type(value) is deque else value

    def _to_host(self, tensor: Tensor) -> Tensor:
        host = self._spare.popleft() if self._spare else None
        if tensor.layout is not torch.strided or tensor.is_quantized:
            host = tensor.to("cpu", copy=True)
        else:
            if host is None or form_of(host) != form_of(tensor):
                host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            host.copy_(tensor, non_blocking=tensor.is_cuda)
            if tensor.is_cuda:  # the optimizer may drop it while it is being read
                tensor.record_stream(torch.cuda.current_stream(tensor.device))
        self._memory.append(host)
        return host

    def protect_from_update(self) -> None:
        """Has the training stream, and not the host, wait for the copy."""
        for device, event in self._copying:
            torch.cuda.current_stream(device).wait_event(event)

    def _wait(self) -> None:
        while self._copying:
            self._copying[-1][1].synchronize()
            self._copying.pop()

    @torch.no_grad()
    def restore(self) -> None:
        """In place. If it is cut short, calling it again finishes it."""
        self._wait()
        tensors = self._state.tensors
        for weight, copy in (*self._weights, *self._frozen):
            _fill(weight, copy)
        for module, key, copy in self._buffers:
            _fill(dict(buffer_table(module).items()).get(key), copy)  # one that has a new shape stays
        for optimizer, saved in zip(tensors.optimizers, self._optimizer_states, strict=True):
            _restored(state_of(optimizer), saved)
        for group, saved in zip(tensors.groups(), self._groups, strict=False):  # one may have been added
            group.update({key: _restored(group.get(key), value) for key, value in saved.items()})


def _fill(tensor: object, copy: _Copy) -> bool:
    """Returns False, and writes nothing, if the shapes differ."""
    parts = plain_parts(tensor) if isinstance(tensor, Tensor) else []
    if [part.shape for part in parts] != [part.shape for part in copy.parts]:
        return False
    for part, saved in zip(parts, copy.parts, strict=True):
        if part.layout is not torch.strided or 0 not in part.stride() or part.numel() <= 1:
            with torch.inference_mode(part.is_inference()), torch.no_grad():
                part.copy_(saved)
    return True


def _restored(live: Any, saved: Any) -> Any:
    """What `saved` stands for, made of the tensors and dicts of `live` wherever those fit."""
    if isinstance(saved, _Copy):
        for tensor in (live, saved.wrapper):
            if _fill(tensor, saved):
                return tensor
        return saved.parts[0].to(saved.device, copy=True)
    if isinstance(saved, dict):
        live = live if isinstance(live, dict) else {}
        for key in live.keys() - saved.keys():
            del live[key]
        live.update({key: _restored(live.get(key), item) for key, item in saved.items()})
        return live
    if type(saved) in (list, tuple, deque):
        known = list(live) if type(live) is type(saved) else []
        items = [_restored(known[i] if i < len(known) else None, item) for i, item in enumerate(saved)]
        return deque(items, saved.maxlen) if type(saved) is deque else type(saved)(items)
    return saved


def snapshot_bytes(state: ModelState) -> int:
    """For an optimizer that has made no state yet, its settings tell how much that will be."""

    def size(tensors: Any) -> int:
        sizes = (
            (part.numel() * part.element_size(), part.is_cuda)
            for each in tensors
            for part in plain_parts(each)
        )
        # torch rounds each pinned allocation up to a power of two.
        return sum(1 << (count - 1).bit_length() if is_pinned else count for count, is_pinned in sizes)

    total = size(_weights(state)) + size(buffer for *_, buffer in _buffers(state))
    for optimizer in state.tensors.optimizers:
        total += size(tensor for _, tensor in state_tensors(optimizer, {}))
        for group in () if state_of(optimizer) else optimizer.param_groups:
            moments = 2 if "betas" in group else bool(group.get("momentum")) + ("alpha" in group)
            total += moments * size(filter(is_trained, group["params"]))
    return total
