"""A run's results as a file, a table and a chart."""

import json

from gradsan.text import table


def duration(seconds):
    for unit, size in [("s", 1), ("ms", 1e-3)]:
        if seconds >= 0.9995 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} us"


def heading(run):
    return ", ".join(f"{key} {value}" for key, value in run["environment"].items())


def save(run, path):
    if path:
        path.write_text(json.dumps(run, indent=1) + "\n")


def text(run):
    cuda = run["device"] == "cuda"
    times = ["device", "wall"] if cuda else ["time"]
    gains = ["device", "wall"] if cuda else ["speed-up"]
    header = ["row", "fastest rival", *times, "GB/s", "of read", "target", *gains, "target", "extra MB", ""]
    lines = [heading(run), ""]
    lines += table(header, [_cells(row, ["device", "wall"] if cuda else ["wall"]) for row in run["rows"]], 2)
    lines.append("")
    for name, found in run["startup"].items():
        verdict = "met" if found["seconds"] < found["target"] else "MISSED"
        lines.append(f"{name}: {duration(found['seconds'])}, target {duration(found['target'])}, {verdict}")
    met = sum(not row["missed"] for row in run["rows"])
    lines.append(
        f"{met} of {len(run['rows'])} rows met their targets; extra memory's is 1% of the input + 1 MB."
    )
    if cuda:
        lines.append("Cold cache. Read rates are judged by device time, speed-ups by wall time.")
    reasons = {(name, reason) for row in run["rows"] for name, reason in row["left_out"].items()}
    lines += [f"left out of some rows, {name}: {reason}" for name, reason in sorted(reasons)]
    lines += [f"FAILED {name}: {reason}" for name, reason in run["failed"].items()]
    if run["not_run"]:
        lines.append(f"NOT RUN: {', '.join(run['not_run'])}")
    return "\n".join(lines)


def _cells(row, clocks):
    ours, read, rival, targets = row["timings"]["gradsan"], row["read"], row["rival"], row["targets"]
    return [
        row["name"],
        rival["wall"]["name"] if rival else None,
        *(duration(ours[clock]) for clock in clocks),
        f"{row['bytes'] / ours[clocks[0]] / 1e9:.1f}",
        f"{read[clocks[0]]['ratio']:.0%}" if read else None,
        f"{targets['read_share']:.0%}" if targets["read_share"] else "",
        *(f"{rival[clock]['ratio']:.2f}x" if rival else None for clock in clocks),
        f"{targets['speedup']:.2g}x",
        None if row["extra_bytes"] is None else f"{row['extra_bytes'] / 1e6:.2f}",
        f"MISSED {'+'.join(row['missed'])}" if row["missed"] else "met",
    ]


def chart(run, path):
    """A bar for each row's speed-up and, where it has that target, its share of the read limit."""
    from matplotlib.figure import Figure

    rows = [row for row in run["rows"] if row["rival"] and row["read"]]
    figure = Figure(figsize=(11, 1.5 + 0.25 * len(rows)), dpi=120, layout="constrained")
    gains, shares = figure.subplots(1, 2, sharey=True, width_ratios=[3, 2])
    clock = "device" if run["device"] == "cuda" else "wall"
    for place, row in enumerate(rows):
        targets = row["targets"]
        _bar(gains, place, row["rival"]["wall"]["ratio"], targets["speedup"], "{:.1f}x")
        if targets["read_share"]:
            _bar(shares, place, row["read"][clock]["ratio"], targets["read_share"], "{:.0%}")
    gains.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=9)
    gains.set(xscale="log", xlabel="times as fast as the fastest rival", ylim=(len(rows), -1))
    gains.set_xlim(left=min([0.5, *(0.8 * row["rival"]["wall"]["ratio"] for row in rows)]))
    gains.xaxis.set_major_formatter("{x:g}x")
    gains.xaxis.set_minor_formatter("")
    shares.set(xlabel="share of the read limit")
    shares.xaxis.set_major_formatter("{x:.0%}")
    hardware = (
        run["environment"].get("gpu")
        or f"{run['environment']['cpu']}, {run['environment']['threads']} threads"
    )
    figure.suptitle(f"gradsan on {hardware}. A black mark is the target; an orange bar misses it.")
    figure.savefig(path)


def _bar(axes, place, value, target, label):
    axes.barh(place, value, color="tab:blue" if value >= target else "tab:orange")
    axes.plot(target, place, "k|", markersize=12)
    position = max(value, target), place
    axes.annotate(label.format(value), position, (4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.margins(x=0.15)
