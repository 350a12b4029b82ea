"""Scores find_origin and torch.autograd.detect_anomaly on the corpus, and times one replay.

    python benchmarks/studies/origin_study.py                  # right lines and false alarms, then the cost
    python benchmarks/studies/origin_study.py --device cuda    # time larger models on a GPU

The corpus always runs on the CPU. It has small faulty programs, and healthy models that hold harmless NaN or
Inf, among them GPT-2, Llama, BERT, T5, ResNet and ViT at toy sizes. The right answers are model-labelled,
from how each fault was built.
"""

import argparse
import json
import re
import sys
import warnings
from pathlib import Path

import torch
import torchvision
import transformers
from origin_corpus import FAULTS, HEALTHY
from torch.nn import functional as F

import gradsan
from gradsan.diagnose.environment import environment
from gradsan.diagnose.origin.replay import Step
from gradsan.diagnose.origin.trace import trace
from gradsan.text import table

sys.path.append(str(Path(__file__).parents[1] / "speed"))  # for the speed benchmarks' timer
from timing import race

TORCH = str(Path(torch.__file__).parent)
LEAST_RIGHT, MOST_COST = 0.95, 3.0


def anomaly_step(loss_fn):
    """Whether anomaly mode objects, and the innermost line outside torch of the traceback that it prints."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            with torch.autograd.detect_anomaly():
                loss_fn().backward()
        except RuntimeError as error:
            if "returned nan values" not in str(error):
                raise
            text = next((str(w.message) for w in caught if "Error detected in" in str(w.message)), "")
            frames = re.findall(r'File "(.+)", line (\d+)', text.partition("Previous calculation")[0])
            lines = [(name, int(number)) for name, number in frames if not name.startswith(TORCH)]
            return True, lines[-1] if lines else (None, None)
    return False, (None, None)


def score(case):
    origin = gradsan.find_origin(*case.build())
    alarm, line = anomaly_step(case.build()[0])
    return {
        "case": case.name,
        "batch": case.batch,
        "found": origin.found,
        "line": case.is_guilty(origin.filename, origin.lineno),
        "phase and cause": (origin.phase, origin.cause) == (case.phase, case.cause),
        "anomaly found": alarm,
        "anomaly line": case.is_guilty(*line),
    }


def report_scores(faults, healthy):
    def count(rows, key):
        return f"{sum(row[key] for row in rows)} of {len(rows)}"

    rows = [["faults noticed", count(faults, "found"), count(faults, "anomaly found")]]
    rows += [["right line", count(faults, "line"), count(faults, "anomaly line")]]
    for batch in dict.fromkeys(row["batch"] for row in faults):
        part = [row for row in faults if row["batch"] == batch]
        rows += [[f"  {batch}", count(part, "line"), count(part, "anomaly line")]]
    rows += [["right phase and cause", count(faults, "phase and cause"), None]]
    rows += [["false alarms", count(healthy, "found"), count(healthy, "anomaly found")]]
    print(*table(["", "find_origin", "detect_anomaly"], rows), sep="\n")
    for row in faults:
        if not (row["line"] and row["phase and cause"]):
            print("missed:", row["case"])
    met = sum(row["line"] for row in faults) >= LEAST_RIGHT * len(faults)
    met &= not any(row["found"] for row in healthy)
    print(f"{LEAST_RIGHT:.0%} right lines and no false alarm: {'met' if met else 'missed'}\n")


def workloads(large):
    """Name, model, the loss as a function of a factor for each sample, and the batch size."""
    layers, width, batch, length = (12, 768, 8, 1024) if large else (4, 256, 4, 128)
    config = transformers.GPT2Config(vocab_size=4096, n_layer=layers, n_embd=width, n_head=4)
    gpt2, ids = transformers.GPT2LMHeadModel(config), torch.randint(4096, (batch, length))
    yield (
        f"GPT-2, {layers} x {width}, {batch} x {length} tokens",
        gpt2,
        lambda factor: gpt2(inputs_embeds=gpt2.transformer.wte(ids) * factor[..., 0], labels=ids).loss,
        batch,
    )
    batch, size = (128, 224) if large else (8, 64)
    resnet, images = torchvision.models.resnet18(), torch.randn(batch, 3, size, size)
    labels = torch.randint(1000, (batch,))
    yield (
        f"ResNet-18, {batch} x {size} x {size}",
        resnet,
        lambda factor: F.cross_entropy(resnet(images * factor), labels),
        batch,
    )


def cost(model, loss_of, batch, device, seconds):
    """Each contender's time as a multiple of a plain forward and backward pass."""
    ones = torch.ones(batch, 1, 1, 1, device=device)
    one_bad = ones.clone()
    one_bad[0] = float("nan")
    rng = gradsan.rng_state()
    contenders = {
        "plain": lambda: loss_of(ones).backward(),
        "replay": lambda: trace(Step(lambda: loss_of(ones), model, rng)),
        "replay with a NaN": lambda: trace(Step(lambda: loss_of(one_bad), model, rng)),
        "detect_anomaly": lambda: anomaly_step(lambda: loss_of(ones)),
    }
    timings = race(contenders, device, reset=model.zero_grad, seconds=seconds)
    plain = timings.pop("plain").wall
    return {"plain step, ms": plain * 1e3} | {name: timing.wall / plain for name, timing in timings.items()}


def report_costs(costs):
    header = ["time as a multiple of a plain step", *next(iter(costs.values()))]
    print(*table(header, [[name, *row.values()] for name, row in costs.items()]), sep="\n")
    worst = max(max(row["replay"], row["replay with a NaN"]) for row in costs.values())
    print(f"one replay within {MOST_COST:g}x: {'met' if worst <= MOST_COST else 'missed'}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--seconds", type=float, default=5.0, help="timing for each model; 0 skips the timing"
    )
    parser.add_argument("--json", type=Path, help="also write every result here")
    options = parser.parse_args(arguments)
    transformers.logging.set_verbosity_error()

    faults, healthy = ([score(case) for case in cases] for cases in (FAULTS, HEALTHY))
    report_scores(faults, healthy)
    costs = {}
    if options.seconds:
        with torch.device(options.device):
            timed = list(workloads(large=options.device != "cpu"))
        costs = {name: cost(*work, options.device, options.seconds) for name, *work in timed}
        report_costs(costs)
    if options.json:
        results = {"environment": environment(), "faults": faults, "healthy": healthy, "costs": costs}
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
