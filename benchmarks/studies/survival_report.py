"""The survival study as tables and as a chart."""

import textwrap

from gradsan.text import table

KINDS = {"diverging": "diverges by itself", "injected": "injected fault", "healthy": "healthy"}


def grouped(runs, key):
    """In the order of the study."""
    groups = {}
    for run in runs:
        groups.setdefault(run[key], []).append(run)
    return groups


def count(runs, key):
    return sum(bool(run[key]) for run in runs)


def survivors(runs):
    stopped = count(runs, "stopped")
    return f"{count(runs, 'survived')}/{len(runs)}" + (f" ({stopped} stopped)" if stopped else "")


def text(runs):
    sections, protections = [], list(grouped(runs, "protection"))

    def row(title, some, cell=survivors):
        return [title, *map(cell, grouped(some, "protection").values())]

    for kind, of_kind in grouped(runs, "kind").items():
        rows = []
        for group, of_group in grouped(of_kind, "group").items():
            rows.append(row(group, of_group))
            rows += [row(f"  {name}", some) for name, some in grouped(of_group, "name").items()]
            if kind == "healthy":
                for key in ("identical", "worse", "skipped", "rollbacks", "warnings"):
                    rows.append(row(f"  runs: {key}", of_group, lambda some, key=key: count(some, key)))
        sections.append(table([f"{KINDS[kind]}: survived", *protections], rows))
    return "\n\n".join("\n".join(lines) for lines in sections)


def chart(runs, path):
    """A cell for each protection and group of runs, coloured by the share that survived."""
    from matplotlib.figure import Figure

    kinds = grouped(runs, "kind")
    kinds = {kind: kinds[kind] for kind in KINDS if kind in kinds}
    widths = [len(grouped(some, "group")) for some in kinds.values()]
    figure = Figure(figsize=(11, 4.4), dpi=120, layout="constrained")
    (panels,) = figure.subplots(1, len(kinds), sharey=True, squeeze=False, width_ratios=widths)
    for axes, (kind, some) in zip(panels, kinds.items(), strict=True):
        _panel(axes, some)
        axes.set_title(KINDS[kind], fontsize=11)

    protections = grouped(runs, "protection")
    panels[0].set_yticks([y + 0.5 for y in range(len(protections))], protections)
    for label in panels[0].get_yticklabels():
        label.set_fontweight("bold" if label.get_text().startswith("gradsan") else "normal")
    panels[0].invert_yaxis()
    figure.suptitle("Training runs that end within 10% of a sound run", fontweight="bold")
    figure.savefig(path)


def _panel(axes, runs):
    rows = [list(grouped(some, "group").values()) for some in grouped(runs, "protection").values()]
    shares = [[count(cell, "survived") / len(cell) for cell in row] for row in rows]
    axes.pcolormesh(shares, cmap="RdBu", vmin=-0.25, vmax=1.25, edgecolors="white", linewidth=2)
    for y, row in enumerate(rows):
        for x, cell in enumerate(row):
            colour = "white" if abs(shares[y][x] - 0.5) > 0.4 else "black"
            label = f"{count(cell, 'survived')}/{len(cell)}"
            axes.text(x + 0.5, y + 0.5, label, ha="center", va="center", color=colour)
    groups = [textwrap.fill(group, 10) for group in grouped(runs, "group")]
    axes.set_xticks([x + 0.5 for x in range(len(groups))], groups, fontsize=9)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
