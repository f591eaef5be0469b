"""Figures as Markdown, and into the manual with a plot."""

import re
from pathlib import Path
from statistics import median

from benchmarks.figure import Figure, number

DOCS = Path(__file__).parents[1] / "docs"
_HEADINGS = ["Work", "Result", "Baseline", "Ratio", "Target"]


def table(figures: list[Figure]) -> str:
    rows = [figure.row() for figure in figures]
    used = [index for index in range(len(_HEADINGS)) if any(row[index] for row in rows)]
    lines = [_HEADINGS, ["---"] * len(_HEADINGS), *rows]
    return "".join(f"| {' | '.join(line[index] for index in used)} |\n" for line in lines)


def write(name: str, figures: list[Figure]) -> None:
    """Replace the table that follows this benchmark's marker."""
    page, marker = DOCS / "benchmarks.md", f"<!-- {name} -->\n"
    before, after = page.read_text().split(marker)
    page.write_text(before + marker + table(figures) + re.sub(r"\A(\|.*\n)*", "", after))
    if name == "throughput":
        ours, by_hand, quiet, traefik = figures[:4]
        bars = {ours.baseline: ours.base_values, by_hand.baseline: by_hand.base_values}
        bars |= {"Towpath, no access log": quiet.values, "Towpath": ours.values}
        _plot(name, "HTTP requests a second", bars | {"Traefik": traefik.values})
    elif name == "routes":
        _, ours, traefik, many = figures
        bars = {"Towpath": ours.values, "Towpath, among 3,000": many.values}
        bars |= {"Traefik": traefik.values, "Reloading HAProxy": ours.base_values}
        _plot(name, "Milliseconds from a new route to its first 200", bars)


def _plot(name: str, title: str, bars: dict[str, list[float]]) -> None:
    from matplotlib.figure import Figure as Canvas

    canvas = Canvas(figsize=(7, 2.2), layout="constrained")
    axes = canvas.subplots()
    for label, values in bars.items():
        middle, colour = median(values), "#1f6f8b" if "Towpath" in label else "#a9b4bb"
        axes.bar_label(axes.barh(label, middle, color=colour), [number(middle)], padding=4)
    axes.set_title(f"{title}, median", loc="left")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    canvas.savefig(DOCS / "images" / f"{name}.png", dpi=110)
