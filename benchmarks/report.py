"""Figures as Markdown, and into the manual with a plot."""

import re
from pathlib import Path
from statistics import median

from benchmarks.figure import Figure, number

DOCS = Path(__file__).parents[1] / "docs"
_HEADINGS = ["Work", "Result", "Baseline", "Ratio", "Target"]


def table(rows: list[list[str]]) -> str:
    used = [index for index in range(len(_HEADINGS)) if any(row[index] for row in rows)]
    lines = [_HEADINGS, ["---"] * len(_HEADINGS), *rows]
    return "".join(f"| {' | '.join(line[index] for index in used)} |\n" for line in lines)


def _is_listed(figure: Figure, rows: list[str]) -> bool:
    found = (row for row in rows if row.startswith(f"| {figure.work} |"))
    if figure.baseline:
        return any(f"| {figure.baseline}:" in row for row in found)
    return any(found)


def write(name: str, figures: list[Figure]) -> None:
    """Update the rows after this benchmark's marker, if the page has one, and add every miss.

    To put another figure on the page, add a row with its work and the name of its baseline.
    """
    page, marker = DOCS / "benchmarks.md", f"<!-- {name} -->\n"
    before, found, after = page.read_text().partition(marker)
    rest = re.sub(r"\A(\|.*\n)*", "", after)
    listed = after[: len(after) - len(rest)].splitlines()
    rows = [each.row(brief=True) for each in figures if each.missed or _is_listed(each, listed)]
    if rows:
        page.write_text(before + (found or f"\n{marker}") + table(rows) + rest)
    if name == "throughput":
        ours, by_hand, quiet, traefik = figures[:4]
        bars = {ours.baseline: ours.base_values, by_hand.baseline: by_hand.base_values}
        bars |= {"Towpath, no access log": quiet.values, "Towpath": ours.values}
        _plot(name, "HTTP requests a second", bars | {"Traefik": traefik.values})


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
