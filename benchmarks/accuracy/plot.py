"""Draws docs/images/arrivals.png."""

from bisect import bisect_right
from pathlib import Path

from matplotlib.figure import Figure

IMAGES = Path(__file__).parents[2] / "docs" / "images"
ACCEPTED, REFUSED, INK = "#2b6cb0", "#d1341f", "#555555"
SECONDS = 10


def draw_arrivals(title, runs, limit):
    """A panel for each sender. A dot is a request, at the count that the receiver then saw."""
    figure = Figure(figsize=(11, 7.5), layout="constrained")
    panels = figure.subplots((len(runs) + 2) // 3, 3, sharex=True, sharey=True)
    for panel, (name, arrivals) in zip(panels.flat, runs.items(), strict=False):
        accepted, dots = [], {False: [], True: []}
        for at, _, refused in (each for each in arrivals if each.at < SECONDS):
            dots[refused].append((at, len(accepted) - bisect_right(accepted, at - 1) + 1))
            if not refused:
                accepted.append(at)
        for refused, colour, marker in ((False, ACCEPTED, "."), (True, REFUSED, "x")):
            times, counts = [at for at, _ in dots[refused]], [n for _, n in dots[refused]]
            label = "refused with 429" if refused else "accepted"
            panel.scatter(times, counts, s=22, c=colour, marker=marker, label=label)
        panel.axhline(limit + 0.5, color=INK, linewidth=0.8, linestyle="--", label="the limit")
        weight = "bold" if name.startswith("Sluicegate") else "normal"
        panel.set_title(name.partition(", `")[0], loc="left", fontsize=10, fontweight=weight)
        summary = f"{len(dots[True])} refused"
        panel.set_title(summary, loc="right", fontsize=10, color=REFUSED if dots[True] else INK)
        panel.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Arrivals at the receiver. {title}")
    figure.supylabel("Requests in the past second, with this one", fontsize=10)
    for panel in panels[-1]:
        panel.set_xlabel("Seconds from the first arrival")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    IMAGES.mkdir(exist_ok=True)
    figure.savefig(IMAGES / "arrivals.png", dpi=110)
