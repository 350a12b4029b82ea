"""Random scripts of faults, accumulation, skip(), rollbacks and checkpoints, against a reference.

That is bare torch. It is told where the faults are, and never runs a pass that should leave no trace.
"""

import contextlib
import copy
import gc
import json
import pickle
import random
from collections import Counter
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from guard.training import NAN, assert_same_bits, batch, both_ways, network, snapshot
from launcher import on_ranks
from torch.nn.parallel import DistributedDataParallel

import gradsan

EVENTS = 50
HARMFUL = ("input", "gradient", "spike")  # the other fault, "loss", spoils only the watched value
# With more of these the guard would rightly take the spikes for a new level, or give up rolling back.
MOST_SPIKES, MOST_BREAKS = 4, 3


class Pass(NamedTuple):
    batch: int
    fault: str | None = None
    ranks: tuple[int, ...] = ()  # that have the fault

    def own_fault(self):
        return self.fault if rank() in self.ranks else None

    def inputs(self):
        return batch(self.batch + rank()) * (NAN if self.own_fault() == "input" else 1)


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


class Training:
    """A network with BatchNorm, and a buffer of its own, `total`, that sums every input."""

    def __init__(self, seed=0):
        self.net = network(seed)
        self.net.register_buffer("total", torch.zeros(()))
        self.model = DistributedDataParallel(self.net, broadcast_buffers=False) if world() > 1 else self.net
        self.optimizer = torch.optim.AdamW(self.net.parameters(), 0.01, fused=True)

    def backward(self, each, syncs):
        with contextlib.nullcontext() if syncs or world() == 1 else self.model.no_sync():
            loss = (self.model(each.inputs()) - 1).square().mean()
            (loss * {"gradient": NAN, "spike": 1e6}.get(each.own_fault(), 1)).backward()

    def values(self):
        """Not through the optimizer's state_dict(), since the guard's would mend what a step had left bad."""
        moments = [self.optimizer.state.get(weight, {}) for weight in self.net.parameters()]
        tensors = [*self.net.state_dict().values(), *(held[key] for held in moments for key in sorted(held))]
        return torch.cat([tensor.flatten() for tensor in tensors])

    def load(self, state):
        weights, moments = copy.deepcopy(state)
        self.net.load_state_dict(weights)
        self.optimizer.load_state_dict(moments)


class Guarded(Training):
    def __init__(self, options, seed=0):
        super().__init__(seed)
        self.optimizer = gradsan.guard(self.optimizer, self.model, patience=None, **options)

    def step(self, passes, accumulates=False, gives_up=False, no_sync=False):
        """Returns what accumulate() said of each pass."""
        self.optimizer.zero_grad()
        answers = []
        for each in passes:
            self.net.total += each.inputs().sum()
            self.backward(each, syncs=not no_sync or each is passes[-1])
            # A level loss, so that only a broken weight calls for a rollback.
            self.optimizer.watch(loss=NAN if each.own_fault() in ("input", "loss") else 1.0)
            if accumulates:
                answers.append(self.optimizer.accumulate())
        self.optimizer.skip() if gives_up else self.optimizer.step()
        return answers


class Reference(Training):
    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.past = {}  # the states since the last load that a rollback may return to, by step

    def step(self, passes, accumulates, gives_up, no_sync):
        """Returns whether the step is skipped, and what accumulate() says of each pass."""
        # A buffer that is no statistic keeps every value, even that of a bad pass, until it turns NaN.
        for group in [[each] for each in passes] if accumulates else [passes]:
            total = sum((each.inputs().sum() for each in group), self.net.total)
            if not total.isnan():
                self.net.total.copy_(total)

        kept = [each for each in passes if not (accumulates and each.fault in HARMFUL)]
        skipped = (
            gives_up
            or any(each.fault in HARMFUL for each in kept)
            or all(each.fault == "loss" and len(each.ranks) == world() for each in kept)
        )
        if not skipped:
            self.optimizer.zero_grad()
            for each in kept:
                self.backward(each, syncs=not no_sync or each is kept[-1])
            if not self.past:  # the first state is the one that the first update starts from
                self.past[self.counts["steps"]] = snapshot(self.net, self.optimizer)
            self.optimizer.step()
            self.past[self.counts["steps"] + 1] = snapshot(self.net, self.optimizer)
        self.counts.update(steps=1, skipped=int(skipped), dropped=len(passes) - len(kept))
        return skipped, [each in kept for each in passes] if accumulates else []


class Script:
    """Draws events, has both sides go through them, and compares them. All ranks draw the same."""

    def __init__(self, seed, **options):
        self.random, self.options = random.Random(seed), options
        self.guarded, self.reference = Guarded(options), Reference()
        self.seen = Counter()
        self.save()

    def run(self):
        weights = {self.step: 30, self.save: 2, self.load: 1, self.duplicate: 1, self.break_weight: 2}
        for event in self.random.choices(list(weights), list(weights.values()), k=EVENTS):
            event()
            assert_same_bits(self.guarded.values(), self.reference.values())
        self.compare_counts()
        return self.seen

    def compare_counts(self):
        names = "steps", "skipped", "dropped", "rollbacks"
        counts = self.guarded.optimizer.counts
        assert {n: getattr(counts, n) for n in names} == {n: self.reference.counts[n] for n in names}

    def draw_ranks(self):
        return tuple(self.random.sample(range(world()), self.random.randint(1, world())))

    def draw_pass(self):
        counts = self.reference.counts
        may_spike = counts["steps"] > counts["skipped"] and self.seen["spike"] < MOST_SPIKES
        faults = ["input", "gradient", "loss", *["spike"] * may_spike]
        fault = self.random.choice(faults) if self.random.random() < 0.2 else None
        self.seen[fault] += 1
        return Pass(self.random.getrandbits(32), fault, self.draw_ranks())

    def step(self):
        passes = [self.draw_pass() for _ in range(self.random.choice([1, 1, 2, 3]))]
        accumulates, gives_up, no_sync = (self.random.random() < chance for chance in (0.5, 0.08, 0.5))
        skipped, answers = self.reference.step(passes, accumulates, gives_up, no_sync)
        assert self.guarded.step(passes, accumulates, gives_up, no_sync) == answers
        self.seen.update(given_up=int(gives_up), dropped=answers.count(False))
        if self.random.random() < 0.3:  # seldom, since with wait=False a read makes the host catch up
            last = self.guarded.optimizer.last
            assert (last.skipped, last.dropped) == (skipped, answers.count(False))
            assert (last.reason == "caller", last.rolled_back, last.lr_scale) == (gives_up, None, 1)
            self.compare_counts()

    def save(self):
        guard, reference = self.guarded.optimizer, self.reference
        self.checkpoint = snapshot(self.guarded.net, guard), json.dumps(guard.guard_state_dict())
        self.expected = snapshot(reference.net, reference.optimizer), reference.counts.copy()

    def load(self):
        if self.random.random() < 0.5:  # as after a restart
            self.guarded = Guarded(self.options, seed=1)
        self.guarded.load(self.checkpoint[0])
        self.guarded.optimizer.load_guard_state_dict(json.loads(self.checkpoint[1]))
        self.reference.load(self.expected[0])
        self.reference.counts, self.reference.past = self.expected[1].copy(), {}
        self.seen["load"] += 1

    def duplicate(self):
        is_pickled = self.random.random() < 0.5
        self.guarded = pickle.loads(pickle.dumps(self.guarded)) if is_pickled else copy.deepcopy(self.guarded)
        self.reference.past = {}  # a copy holds no earlier states
        self.seen["duplicate"] += 1

    def break_weight(self):
        if self.seen["rollback"] == MOST_BREAKS:
            return
        if rank() in self.draw_ranks():
            self.guarded.net.fc.weight.data[0, 0] = NAN
        reference = self.reference
        if not (self.options["rollback"] and reference.past):
            with pytest.raises(gradsan.NonFiniteError, match=r"NaN in fc\.weight"):
                self.step_on_broken_weight()
            self.seen["stop"] += 1
            self.load()
            return
        target = self.step_on_broken_weight()
        if target is None and not self.options["wait"]:  # the host has only just heard
            target = self.step_on_broken_weight()
        assert target in reference.past
        reference.load(reference.past[target])
        reference.past = {step: state for step, state in reference.past.items() if step <= target}
        reference.counts["rollbacks"] += 1
        self.seen["rollback"] += 1

    def step_on_broken_weight(self):
        self.reference.counts.update(steps=1, skipped=1)
        self.guarded.step([Pass(0)])
        return self.guarded.optimizer.last.rolled_back


def run_scripts(count, **options):
    seen = Counter()
    for seed in range(count):
        print("seed", seed)  # shown if it fails
        seen += Script(seed, **options).run()
    ending = "rollback" if options["rollback"] else "stop"
    assert seen.keys() >= {*HARMFUL, "loss", "given_up", "dropped", "load", "duplicate", ending}


@pytest.fixture
def small_heap():
    """A new guard's accumulate() searches the heap for a GradScaler, and other tests leave that large."""
    gc.freeze()
    yield
    gc.unfreeze()


@both_ways
@pytest.mark.parametrize("rollback", [False, True])
def test_guard_is_bit_for_bit_the_reference(wait, rollback, small_heap):
    run_scripts(3, wait=wait, rollback=rollback)


@pytest.mark.parametrize("rollback", [False, True])
@on_ranks(2)
def test_guard_is_bit_for_bit_the_reference_on_two_ranks(rollback):
    run_scripts(2, wait=True, rollback=rollback)
