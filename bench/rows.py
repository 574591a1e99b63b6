"""A row of the speed page: a target, and the figures that a report has for it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from bench.results import Entry, Results

MISSING = "not measured"

Sides = dict[str, Entry]


class Row(NamedTuple):
    """`ratio` and `goal` are set where the target is a speed-up. `entries` are what the figures come from."""

    suite: str
    work: str
    target: str
    ours: str = MISSING
    baseline: str = ""
    met: bool | None = None
    ratio: float | None = None
    goal: float | None = None
    entries: Sequence[Entry] = ()
    is_summary: bool = False


def duration(seconds: float) -> str:
    for unit, size in ("min", 60), ("s", 1), ("ms", 1e-3):
        if seconds >= size * (2 if unit == "min" else 1):
            return f"{seconds / size:.3g} {unit}" if seconds < 999 * size else f"{seconds / size:,.0f} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def times(ratio: float) -> str:
    return f"{ratio:,.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"


def a_call(entry: Entry) -> str:
    return duration(entry["seconds"])


def images_a_second(entry: Entry) -> str:
    return f"{entry['images'] / entry['seconds']:,.0f} images/s"


def run_of(episodes: int) -> Callable[[Entry], str]:
    return lambda entry: duration(episodes * entry["seconds"])


def speed_up(sides: Sides, *rivals: str) -> float:
    """Ours against the fastest of these rivals."""
    return min(sides[rival]["seconds"] for rival in rivals) / sides["ours"]["seconds"]


class Rows:
    """Makes the rows of one machine, "cpu" or "gpu"."""

    def __init__(self, results: Results, machine: str) -> None:
        self.results, self.machine = results, machine

    def entries(self, case: str, *names: str) -> list[Entry]:
        """These sides of a case, or nothing if no run has them all."""
        sides = self.results.sides(f"{self.machine}: {case}", *names)
        return [sides[name] for name in names if sides]

    def cases(self, prefix: str, *rivals: str) -> list[Sides]:
        return self.results.each_case(f"{self.machine}: {prefix}", "ours", *rivals)

    def race(
        self, suite: str, work: str, case: str, pair: tuple[str, str], goal: float, show: Callable = a_call
    ) -> Row:
        """The first side of `pair` must be `goal` times as fast as the second."""
        row = Row(suite, work, f"{goal:g}x", goal=goal, entries=self.entries(case, *pair))
        if not row.entries:
            return row
        ours, theirs = row.entries
        ratio = theirs["seconds"] / ours["seconds"]
        return row._replace(ours=show(ours), baseline=show(theirs), ratio=ratio, met=ratio >= goal)


def limit(suite: str, work: str, target: str, entries: list[Entry], judge: Callable) -> Row:
    """`judge(*entries)` gives the figure as text, and whether it meets the target."""
    if not entries:
        return Row(suite, work, target)
    ours, met = judge(*entries)
    return Row(suite, work, target, ours, met=met, entries=entries)


def summary(suite: str, work: str, target: str, cases: list[Sides], judge: Callable) -> Row:
    """One row for many cases, which `judge` gets as a list."""
    row = limit(suite, work, target, [sides["ours"] for sides in cases], lambda *_: judge(cases))
    return row._replace(is_summary=True)


def each(
    suite: str, work: str, cases: list[Sides], figure: Callable, goal: float, show: Callable = times
) -> Row:
    """The `figure` of every case must reach `goal`."""

    def judge(cases: list[Sides]) -> tuple[str, bool]:
        values = [figure(sides) for sides in cases]
        passed = sum(value >= goal for value in values)
        text = f"{show(min(values))} to {show(max(values))}; {passed} of {len(values)} meet it"
        return text, passed == len(values)

    return summary(suite, work, f"{goal:.3g}x" if show is times else show(goal), cases, judge)
