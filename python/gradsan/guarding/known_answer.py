"""Checks the guard's kernels against known answers on each GPU, before they may judge a user's step."""

import math
import warnings
import weakref

import torch

from gradsan._native import CudaError, GuardRecord
from gradsan.arrays import collect
from gradsan.backends import chosen
from gradsan.backends.base import Backend
from gradsan.backends.cuda import CudaBackend
from gradsan.backends.cuda.known_answer import waiting_allowed
from gradsan.guarding.device_kernels import PIECE_BYTES, DeviceKernels, Voters
from gradsan.guarding.findings import Findings
from gradsan.guarding.loss_terms import Term
from gradsan.ops import measure

_has_passed: "weakref.WeakKeyDictionary[Backend, bool]" = weakref.WeakKeyDictionary()


def has_kernels(device: torch.device) -> bool:
    """Whether the guard's kernels work on this device.

    The first call for a GPU compiles and checks them, so it waits. If they fail, a warning says so.
    """
    backend = chosen[str(device)]
    if isinstance(backend, CudaBackend) and backend.name == "cuda" and backend not in _has_passed:
        try:
            _check_known_answers(device)
        except (ImportError, CudaError) as error:  # a lack of memory is neither, and is tried again
            _has_passed[backend] = False
            message = f"the guard's CUDA kernels cannot serve {backend.device}, so every step will wait"
            warnings.warn(f"{message} as with wait=True: {error}.", RuntimeWarning, stacklevel=2)
        else:
            _has_passed[backend] = True
    return backend.name in ("cpu", "cuda") and _has_passed.get(backend, True)


def _expect(what: str, given: list[float], right: list[float]) -> None:
    if len(given) != len(right) or not all(
        math.isclose(a, b, rel_tol=1e-5) for a, b in zip(given, right, strict=True)
    ):
        raise CudaError(f"the known-answer check gave {given} for {what}, not {right}")


@waiting_allowed()
def _check_known_answers(device: torch.device) -> None:
    """Four steps that take each way through the kernels. All that the host learns comes through the rings."""
    # One value of the statistic is in a second piece.
    sizes = {torch.float32: PIECE_BYTES // 4 + 1, torch.int64: 1, torch.bfloat16: 3}
    pairs = [
        (torch.full((size,), 2, dtype=dtype, device=device), torch.ones(size, dtype=dtype, device=device))
        for dtype, size in sizes.items()
    ]
    lives, copies = zip(*pairs, strict=True)
    kernels, names = DeviceKernels(device, 100, lambda message: None), ["statistic", "counter"]
    kernels.queue.make_room(1, 1, len(names))
    four_alike = Voters(4, [1.0], lambda ballot: ballot.mul_(4))
    clipping = GuardRecord()
    clipping.max_norm = 1.0
    kernels.upload(clipping, bytes([1, 1]), pairs[:2], pairs[2:], four_alike)

    def step(values: list[float], votes: bool = False, divides: bool = False) -> tuple[Findings, list[float]]:
        gradient = torch.tensor(values, dtype=torch.float32, device=device)
        gradients = collect([gradient if values else None], write=True)
        findings = Findings(gradients=measure(gradients), terms={"loss": Term(0.5, 0.5)})
        kernels.judge(kernels.queue.issue_ticket(findings, names, False), gradients, findings, votes, divides)
        record, evidence_count = kernels.download()
        try:
            (heard,) = kernels.queue.all(record.counts.steps, evidence_count)
        except (KeyError, ValueError):
            raise CudaError("the known-answer check did not get its step's report") from None
        return heard, [heard.verdict.norm, heard.verdict.loss, kernels.found_inf.item(), *gradient.tolist()]

    def ends(tensors: tuple[torch.Tensor, ...]) -> list[float]:
        return [tensor[index].item() for tensor in tensors for index in (0, -1)]

    _expect("a clipped step", step([3, 4])[1], [5, 0.5, 0, 0.6, 0.8])
    _expect("the saved buffers", ends(copies), [2, 2, 2, 2, 1, 1])

    for live in lives:
        live.add_(1)
    lives[0][-1] = lives[2][-1] = math.nan
    heard, figures = step([math.nan, 4])
    _expect("a skipped step", figures, [4, 0.5, 1, 0, 0])
    _expect("the restored buffers", ends(lives), [2, 2, 2, 2, 3, 1])
    _expect("the evidence", [heard.gradients.nan, *(found.nan for found in heard.restored)], [1, 1])

    figures = step([3, 4], votes=True, divides=True)[1]
    _expect("a step on four ranks", [*figures, kernels.divisor.item()], [10, 0.5, 0, 3, 4, 10])

    lives[0].add_(1)
    _expect("a step without gradients", [*step([])[1], *ends(copies[:1])], [0, 0.5, 0, 3, 3])
