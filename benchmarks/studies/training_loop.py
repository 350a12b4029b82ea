"""The one training loop of the studies."""

import hashlib
import logging
import math
from dataclasses import dataclass, field

import torch

import gradsan

TOLERANCE = 0.1


@dataclass
class Outcome:
    score: float = math.nan
    weights: str = ""  # a hash of the final model
    stopped: bool = False  # by a NonFiniteError
    skipped: int = 0
    rollbacks: int = 0
    warnings: list[str] = field(default_factory=list)

    def is_near(self, score):
        """Whether the run ended without an error, and no more than 10% below this score."""
        return not self.stopped and self.score >= score - TOLERANCE * abs(score)


def train(build, seed, protect, limits=(None, None)):
    """Runs of one seed meet the same weights and batches. `limits` are the task's and its opponent's."""
    torch.set_num_threads(1)  # torch's sums, and so the results, depend on the count
    torch.manual_seed(seed)
    task, outcome = build(), Outcome()
    players = [task, task.opponent] if task.opponent else [task]
    turns = [
        (player, protect(player, limit), player.optimizer.param_groups[0]["lr"])
        for player, limit in zip(players, limits, strict=False)
    ]

    def collect(record):
        outcome.warnings.append(record.getMessage())
        return False

    logging.getLogger("gradsan").addFilter(collect)
    try:
        for step in range(task.steps):
            for player, update, rate in turns:
                player.optimizer.param_groups[0]["lr"] = rate * player.schedule(step / task.steps)
                update(player.loss(step / task.steps))
    except gradsan.NonFiniteError:
        outcome.stopped = True
    finally:
        logging.getLogger("gradsan").removeFilter(collect)

    for player in players:
        if counts := getattr(player.optimizer, "counts", None):
            outcome.skipped += counts.skipped
            outcome.rollbacks += counts.rollbacks
    values = b"".join(tensor.numpy().tobytes() for tensor in task.model.state_dict().values())
    outcome.weights = hashlib.sha256(values).hexdigest()
    task.model.eval()
    torch.manual_seed(seed)
    with torch.no_grad():
        outcome.score = task.score()
    return outcome
