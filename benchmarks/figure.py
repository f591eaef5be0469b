"""One measured figure, its baseline from the same run, and its target."""

from dataclasses import dataclass, field
from statistics import median


@dataclass
class Figure:
    work: str
    unit: str
    values: list[float]
    """One for each round."""
    baseline: str = ""
    base_values: list[float] = field(default_factory=list)
    """The same rounds of the baseline. With them, the target is for the ratio."""
    at_most: float | None = None
    at_least: float | None = None

    @property
    def judged(self) -> list[float]:
        if not self.baseline:
            return self.values
        return [ours / base for ours, base in zip(self.values, self.base_values, strict=True)]

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return median(self.judged) <= self.at_most
        return None if self.at_least is None else median(self.judged) >= self.at_least

    @property
    def missed(self) -> bool:
        return self.met is False

    def row(self, *, brief: bool = False) -> list[str]:
        """A brief row gives the range of the ratio alone, if there is one."""
        result = number(median(self.values)) if brief and self.baseline else spread(self.values)
        bound = f"≤ {number(self.at_most)}" if self.at_most is not None else ""
        bound = f"≥ {number(self.at_least)}" if self.at_least is not None else bound
        if bound and not self.baseline:
            bound = f"{bound} {self.unit}".strip()
        base = f"{self.baseline}: {number(median(self.base_values))}" if self.baseline else ""
        return [
            self.work,
            f"{result} {self.unit}".strip(),
            base,
            spread(self.judged) if self.baseline else "",
            {None: "", True: f"{bound}: met", False: f"{bound}: **missed**"}[self.met],
        ]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{float(f'{value:.3g}'):g}"


def spread(values: list[float]) -> str:
    """The median, then the least and the most."""
    middle = number(median(values))
    if min(values) == max(values):
        return middle
    return f"{middle} ({number(min(values))} to {number(max(values))})"
