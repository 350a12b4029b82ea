"""Finds the rows of a batch that make a step fail, by halving the suspects.

A row is never judged by its own outputs, to which BatchNorm spreads the NaN of any other. Nor is it run
alone, where a variance or a mean over labels may be 0 / 0. It is run among rows that are known to be good.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from gradsan.diagnose.origin.replay import Check, Step, fails, replay, run_unobserved
from gradsan.diagnose.origin.report import describe_source
from gradsan.diagnose.origin.rng import RngState
from gradsan.diagnose.origin.rows import count_rows, take_rows
from gradsan.diagnose.origin.state import healed_state
from gradsan.diagnose.origin.steps import check_arguments, steps_to_try
from gradsan.diagnose.origin.trace import trace
from gradsan.diagnose.origin.undo import Attributes

logger = logging.getLogger("gradsan")

Rows = frozenset[int]
Test = Callable[[Rows], bool]  # whether the step fails on these rows

_FEW_PARTS = 16  # if each of so many parts of the batch fails, the weights are suspected


def search_samples(
    loss_of: Callable[[Any], Tensor], batch: Any, model: nn.Module, rng: RngState | None
) -> list[int]:
    if not callable(loss_of):
        raise TypeError(f"loss_of must be a function from a batch to its loss, not {type(loss_of).__name__}")
    check_arguments(model, rng)
    size = count_rows(batch)
    if not size:
        return []

    def loss_fn(rows: list[int]) -> Callable[[], Tensor]:
        return lambda: loss_of(take_rows(batch, size, rows))

    steps = steps_to_try(loss_fn(list(range(size))), model, rng)
    with healed_state(model) as broken:
        if failure := _first_failure(steps):
            return _Bisection(failure, loss_fn, size).bad_rows()
    with Attributes(model):  # what was healed may be a table, whose NaN only some rows look up
        failure = _first_failure(steps) if broken else None
        return _Bisection(failure, loss_fn, size).bad_rows() if failure else []


@dataclasses.dataclass(frozen=True)
class _Failure:
    """The way in which the whole batch fails, and in which its parts are then run."""

    step: Step
    only_as_given: bool = False
    raises: bool = False


def _first_failure(steps: list[Step]) -> _Failure | None:
    for step in steps:
        try:
            eagerly = replay(step, Check())
        except Exception:
            if trace(step).before_error:
                return _Failure(step, raises=True)
            if step is steps[-1]:
                raise
            continue  # it needs gradients
        if fails(step) if eagerly else run_unobserved(step):
            return _Failure(step, only_as_given=not eagerly)
    return None


class _Bisection:
    def __init__(
        self, failure: _Failure, loss_fn: Callable[[list[int]], Callable[[], Tensor]], size: int
    ) -> None:
        self._failure, self._loss_fn, self._all = failure, loss_fn, range(size)

    def bad_rows(self) -> list[int]:
        # With the batch's own size and places, each row keeps its dropout masks and its share of the
        # loss. But repeated rows can fail by themselves, as in a distance between samples.
        tests: list[Test] = [functools.cache(self._fails_repeated), functools.cache(self._fails_alone)]
        splits = list(_splits(self._all))
        few = [parts for parts in splits if len(parts) <= _FEW_PARTS]
        start = self._good_start(few, tests)
        if not start:
            if self._weights_are_broken():
                return []
            start = self._good_start(splits[len(few) :], tests[:1])
        return self._sort_out(*start) if start else list(self._all)

    @staticmethod
    def _good_start(splits: list[list[range]], tests: list[Test]) -> tuple[Rows, Test] | None:
        for parts, test in itertools.product(splits, tests):
            for rows in map(frozenset, parts):
                with contextlib.suppress(Exception):  # BatchNorm, for one, refuses a single row
                    if not test(rows):
                        return rows, test
        return None

    def _sort_out(self, good: Rows, test: Test) -> list[int]:
        """Add suspects to the good rows, in groups that are halved until they pass or are one row."""
        bad, groups = [], [[row for row in self._all if row not in good]]
        while groups:
            suspects = groups.pop()
            together = good.union(suspects)
            if len(together) < len(self._all) and not test(together):
                good = together
            elif len(suspects) == 1:
                bad += suspects
            else:
                groups += reversed(_halves(suspects))
        return bad

    def _weights_are_broken(self) -> bool:
        traced = trace(self._failure.step)
        source = traced.finding.source if traced.finding else traced.before_error
        if source is None or source.phase != "weights":
            return False
        logger.warning(
            "no row is to blame, since every part of the batch fails:\n%s", describe_source(source)
        )
        return True

    def _fails_repeated(self, rows: Rows) -> bool:
        """Each of `rows` stays in its place, and they take turns at filling the others."""
        fillers = itertools.cycle(sorted(rows))
        return self._fails([row if row in rows else next(fillers) for row in self._all])

    def _fails_alone(self, rows: Rows) -> bool:
        return self._fails(sorted(rows))

    def _fails(self, rows: list[int]) -> bool:
        step = dataclasses.replace(self._failure.step, loss_fn=self._loss_fn(rows))
        try:
            return bool(run_unobserved(step)) if self._failure.only_as_given else replay(step, Check())
        except Exception:
            if self._failure.raises:
                return True
            raise


def _halves(rows: Any) -> list[Any]:
    return [half for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :]) if half]


def _splits(rows: range) -> Iterator[list[range]]:
    """Its halves, then its quarters, and so on down to single rows."""
    parts = [rows]
    while len(parts) < len(rows):
        parts = [half for part in parts for half in _halves(part)]
        yield parts
