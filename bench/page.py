"""The tables and plots of the speed page, from the JSON files beside it."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.results import Results
from bench.rows import MISSING, Row, copy_share, cpu_rows, duration, gpu_rows, times


def results_of(docs: Path, machine: str) -> Results:
    return Results(docs / "results" / f"speed-{machine}.json")


def render(docs: Path, cpu: Results, gpu: Results) -> None:
    """Replace what lies between `<!-- name -->` and `<!-- end -->` in docs/speed.md."""
    blocks = {
        "cpu": _targets(docs, "cpu", cpu, list(cpu_rows(cpu))),
        "gpu": _targets(docs, "gpu", gpu, list(gpu_rows(gpu))),
        "cpu ops": _ops(cpu, "cpu"),
        "gpu ops": _ops(gpu, "gpu"),
        "sweep": _sweep(gpu),
        "wide": _grid(cpu, "cpu: wide ", "Feature"),
        "readers": _grid(cpu, "cpu: reader ", "Source"),
        "commands": _grid(cpu, "cpu: command ", "Command").replace("| ours |", "| Time |"),
    }
    page = docs / "speed.md"
    text = re.sub(
        r"<!-- ([a-z ]+) -->\n.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n{blocks[match[1]]}\n<!-- end -->",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )
    page.write_text(text, encoding="utf-8")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    top = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    return "\n".join(top + lines) if lines else f"{MISSING.capitalize()}."


def _targets(docs: Path, machine: str, results: Results, rows: list[Row]) -> str:
    verdicts = {True: "yes", False: "**no**", None: ""}
    cells = (
        [
            r.work,
            r.ours,
            r.baseline,
            times(r.ratio) if r.ratio else "",
            r.target,
            verdicts[r.met],
            f"`{r.suite}`",
        ]
        for r in rows
    )
    parts = [
        *_hardware(results),
        _table(["Work", "Ours", "Baseline", "Ratio", "Target", "Met", "Suite"], cells),
    ]
    if failed := [test for test, entry in results.tests.items() if entry["outcome"] == "failed"]:
        parts.append(f"These failed, and have no figures: {', '.join(f'`{test}`' for test in failed)}.")
    if _plot(docs / "results" / f"speed-{machine}.png", [row for row in rows if row.ratio]):
        parts.append(f"![Speed-ups over the baselines, and their targets](results/speed-{machine}.png)")
    return "\n\n".join(parts)


def _hardware(results: Results) -> list[str]:
    lines = []
    for run in sorted({entry["run"] for entry in results.measured()}):
        machine = results.runs[run]
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        cpu = f"{machine['cpu']} ({machine['vectors']}, {'with' if machine['bf16'] else 'no'} bf16)"
        gpu = f"{machine['gpu']} and " if machine["gpu"] else ""
        lines.append(f"Measured on {gpu}{machine['threads']} threads of {cpu}, with {versions}.")
    return list(dict.fromkeys(lines))


def _ops(results: Results, machine: str) -> str:
    rows = []
    for case in results.cases(f"{machine}: op "):
        sides = results.sides(case)
        if ours := sides.get("ours"):
            rivals = (sides.get(name) for name in ("eager", "compile"))
            ratios = [times(rival["seconds"] / ours["seconds"]) if rival else MISSING for rival in rivals]
            rows.append([case.partition(": op ")[2], duration(ours["seconds"]), *ratios])
            if machine == "gpu":
                share = copy_share(results, ours)
                rows[-1].append(MISSING if share is None else f"{share:.0%}")
    header = ["Op", "Ours", "Against eager", "Against `torch.compile`"]
    return _table(header + ["Share of a copy"] * (machine == "gpu"), rows)


def _sweep(results: Results) -> str:
    rows = []
    for case in results.cases("gpu: sweep "):
        entries = results.sides(case).values()
        best = min(entries, key=lambda entry: entry["seconds"])
        in_use = next((duration(entry["seconds"]) for entry in entries if entry["in_use"]), MISSING)
        rows.append([case.rpartition(" ")[2], in_use, duration(best["seconds"]), f"`{best['side']}`"])
    return _table(["Op", "Settings in use", "Best", "Its settings"], rows)


def _grid(results: Results, prefix: str, title: str) -> str:
    cases = {case.removeprefix(prefix): results.sides(case) for case in results.cases(prefix)}
    columns = list(dict.fromkeys(side for sides in cases.values() for side in sides))

    def cell(entry: dict | None) -> str:
        if not entry:
            return ""
        return duration(entry["seconds"]) + (f" ({entry['episodes']:,})" if "episodes" in entry else "")

    rows = ([name, *(cell(sides.get(column)) for column in columns)] for name, sides in cases.items())
    return _table([title, *columns], rows)


def _plot(path: Path, rows: list[Row]) -> bool:
    if not rows:
        return False
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.33 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names, ratios = [row.work.replace("`", "") for row in rows], [row.ratio for row in rows]
    colours = ["#2a7ab0" if row.met else "#d08a2e" for row in rows]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.scatter(
        [row.goal for row in rows], names, marker="|", s=260, color="black", label="target", zorder=3
    )
    for name, row in zip(names, rows, strict=True):
        axes.text(1.1 * max(row.ratio, row.goal), name, times(row.ratio), va="center")
    limits = min(1, *ratios), 2.2 * max(max(row.ratio, row.goal) for row in rows)
    axes.set(xscale="log", xlim=limits, xlabel="times as fast as the baseline")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
    return True
