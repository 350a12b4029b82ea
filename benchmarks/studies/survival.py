"""Which training runs survive, under each kind of protection.

    python benchmarks/studies/survival.py --json survival.json --chart docs/survival.png

There are runs that diverge by themselves, runs with injected faults, and healthy runs that look alarming.
Each is held against a sound, unprotected run with the same weights and batches. The distilgpt2 case downloads
its model (distilbert/distilgpt2, by Hugging Face, Apache 2.0, 350 MB). The study is seeded, and
prints a row for each model. A run's score is a classifier's held-out accuracy, and for most other models the
held-out loss.

The constants of rollback were settled on the tuning runs and on the flipped weights. The held-out runs came
afterwards.

Diverging runs, with 3 seeds each. The learning rate warms up, creeps or jumps to 20 to 1,000 times the sound
one, or starts there.
    tuning      perceptron with SGD, VAE, post-norm transformer, Gaussian regression, ReLU RNN, float16
                residual network
    held out    perceptron with Adam, convolutional network, normalising flow, LSTM, float16 autoencoder, a
                fine-tune of distilgpt2's last attention layer

Healthy runs, with 3 seeds each.
    tuning      labels that change, a growing KL weight, one cycle, memorisation, GAN, Q-learning, data that
                gets harder
    held out    inputs that change, a late L1 penalty, warm restarts, pruning, policy gradient, a negative
                loss, regression with RMSprop

Faults are injected into a convolutional network with BatchNorm, a perceptron and an LSTM, with 7 seeds each.
An explosion multiplies the loss, and a bit flip changes one exponent bit of one value. An unprotected run can
survive a flipped weight by luck, when BatchNorm's variance overflows and mutes that channel.
"""

import argparse
import functools
import json
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import diverging
import faults
import healthy
import survival_report
from protections import PROTECTIONS, unprotected
from torch import nn
from tqdm import tqdm
from training_loop import train

from gradsan.diagnose.environment import environment

SEEDS = {"diverging": 3, "healthy": 3, "injected": 7}
CHARTED = [name for name in PROTECTIONS if "auto" not in name]


class Case(NamedTuple):
    kind: str  # "diverging", "injected" or "healthy"
    group: str  # the half of the study, or the fault
    name: str
    seed: int
    sound: Callable
    tried: Callable


def cases(seeds):
    sound = {name: functools.partial(faults.sound, build) for name, build in faults.MODELS.items()}
    for seed in seeds:
        for group, half in [("tuning", diverging.TUNING), ("held out", diverging.HELD_OUT)]:
            yield from (Case("diverging", group, name, seed, *twins) for name, twins in half.items())
        for group, half in [("tuning", healthy.TUNING), ("held out", healthy.HELD_OUT)]:
            yield from (Case("healthy", group, name, seed, build, build) for name, build in half.items())
        for group, fault in faults.FAULTS.items():
            for name, build in faults.MODELS.items():
                faulty = functools.partial(faults.faulty, build, fault, seed)
                yield Case("injected", group, name, seed, sound[name], faulty)


@functools.cache
def reference(build, seed):
    """The sound run, and for each of its optimizers a limit that would clip a tenth of the steps."""
    norms = []

    def measured(task, limit):
        norms.append(own := [])

        def measure(*_):
            gradients = [weight.grad for weight in task.model.parameters() if weight.grad is not None]
            own.append(nn.utils.get_total_norm(gradients).item())

        task.optimizer.register_step_post_hook(measure)
        return unprotected(task, limit)

    outcome = train(build, seed, measured)
    return outcome, [statistics.quantiles(filter(math.isfinite, own), n=10)[-1] for own in norms]


def run(case, protection):
    sound, limits = reference(case.sound, case.seed)
    outcome = train(case.tried, case.seed, PROTECTIONS[protection], limits)
    return {
        **{key: getattr(case, key) for key in ("kind", "group", "name", "seed")},
        "protection": protection,
        "score": outcome.score,
        "sound_score": sound.score,
        "survived": outcome.is_near(sound.score),
        "worse": outcome.stopped or not outcome.score >= sound.score,
        "identical": outcome.weights == sound.weights,
        **{key: getattr(outcome, key) for key in ("stopped", "skipped", "rollbacks", "warnings")},
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, help="by default 7 for injected faults, and 3 for the rest")
    parser.add_argument("--only", nargs="+", default=[], help="kinds, groups or names; all must match")
    parser.add_argument("--protections", nargs="+", choices=PROTECTIONS, default=CHARTED)
    parser.add_argument("--json", type=Path, help="write every run here")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args(arguments)
    seeds = SEEDS if options.seeds is None else dict.fromkeys(SEEDS, options.seeds)
    chosen = [
        case
        for case in cases(range(max(seeds.values())))
        if case.seed < seeds[case.kind] and {*options.only} <= {case.kind, case.group, case.name}
    ]
    if not chosen:
        parser.error("no run matches --seeds and --only")

    progress = tqdm(chosen, leave=False, disable=None)
    runs = [run(case, protection) for case in progress for protection in options.protections]
    if options.json:
        options.json.write_text(json.dumps({"environment": environment(), "runs": runs}, indent=1))
    print(survival_report.text(runs))
    if options.chart:
        survival_report.chart(runs, options.chart)


if __name__ == "__main__":
    main()
