"""The tables and plots of the speed pages, from the JSON files beside them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from bench.cpu_targets import cpu_rows
from bench.gpu_targets import bandwidth_share, gpu_rows
from bench.results import ROOT, WAITING, Entry, Results, suite_of
from bench.rows import MISSING, Row, Sides, duration, speed_up, times
from bench.suites import expand
from hypermix_fast.common.files import read_json

PAGES = "speed.md", "results/speed-details.md"
SINGLE_RUNS = ROOT / "docs" / "results" / "speed-gpu-single-runs.json"


def results_of(docs: Path, machine: str) -> Results:
    return Results(docs / "results" / f"speed-{machine}.json")


def render(docs: Path, cpu: Results, gpu: Results) -> None:
    """Replace what lies between `<!-- name -->` and `<!-- end -->` in each page."""
    blocks = {
        "cpu": _targets(docs, "cpu", cpu, list(cpu_rows(cpu))),
        "gpu": _targets(docs, "gpu", gpu, _with_single_runs(gpu_rows(gpu))),
        "cpu ops": _ops(cpu, "cpu: op ", "eager", "compile"),
        "gpu ops": _ops(gpu, "gpu: op ", "eager", "compile"),
        "plain calls": _ops(gpu, "gpu: plain ", "eager"),
        "shapes": _shapes(gpu),
        "sweep": _sweep(gpu),
        "wide": _grid(cpu, "cpu: wide ", "Feature"),
        "readers": _grid(cpu, "cpu: reader ", "Source"),
        "commands": _grid(cpu, "cpu: command ", "Command").replace("| ours |", "| Time |"),
    }
    for page in (docs / name for name in PAGES):
        text = re.sub(
            r"<!-- ([a-z ]+) -->\n.*?<!-- end -->",
            lambda match: f"<!-- {match[1]} -->\n{blocks[match[1]]}\n<!-- end -->",
            page.read_text(encoding="utf-8"),
            flags=re.DOTALL,
        )
        page.write_text(text, encoding="utf-8")


def _table(results: Results, header: Sequence[str], rows: list[tuple[list[str], Sequence[Entry]]]) -> str:
    """Each row is its cells and the entries behind them. Figures of different ages get a Commit column."""
    commits = [_commits(results, entries) for _, entries in rows]
    if not rows:
        return f"{MISSING.capitalize()}."
    lines, caption = (
        [list(header), *(cells for cells, _ in rows)],
        f"Commit {commits[0]}:\n\n" * bool(commits[0]),
    )
    if len(set(commits)) > 1:
        lines, caption = (
            [[*cells, commit] for cells, commit in zip(lines, ["Commit", *commits], strict=True)],
            "",
        )
    top, *others = (f"| {' | '.join(cells)} |" for cells in lines)
    return caption + "\n".join([top, "|---" * len(lines[0]) + "|", *others])


def _commits(results: Results, entries: Iterable[Entry]) -> str:
    return ", ".join(dict.fromkeys(results.commit(run) for run in sorted({e["run"] for e in entries})))


def _with_single_runs(rows: Iterable[Row]) -> list[Row]:
    """Until a report has measured a row, it quotes what another script once found."""
    single = read_json(SINGLE_RUNS)
    notes = {work: f"{MISSING} ({single['commit']}: {text})" for work, text in single["figures"].items()}
    return [row if row.entries else row._replace(ours=notes.get(row.work, MISSING)) for row in rows]


def _targets(docs: Path, machine: str, results: Results, rows: list[Row]) -> str:
    gaps = {
        suite_of(test) for test, entry in results.tests.items() if entry["outcome"] in ("failed", WAITING)
    }

    def cells(row: Row) -> list[str]:
        verdict = {True: "yes", False: "**no**", None: ""}[row.met]
        if row.met and row.is_summary and gaps & expand([row.suite]):
            verdict = "incomplete"
        ratio = times(row.ratio) if row.ratio else ""
        return [row.work, row.ours, row.baseline, ratio, row.target, verdict, f"`{row.suite}`"]

    header = ["Work", "Ours", "Baseline", "Ratio", "Target", "Met", "Suite"]
    parts = [*_hardware(results), _table(results, header, [(cells(row), row.entries) for row in rows])]
    parts += _problems(results)
    if raced := [row for row in rows if row.ratio]:
        commits = _commits(results, (entry for row in raced for entry in row.entries))
        _plot(docs / "results" / f"speed-{machine}.png", raced, commits)
        parts.append(f"![Speed-ups over the baselines, and their targets](results/speed-{machine}.png)")
    return "\n\n".join(parts)


def _hardware(results: Results) -> list[str]:
    lines = []
    for run in sorted({entry["run"] for entry in results.measured()}):
        machine = results.runs[run]
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        cpu = f"{machine['cpu']} ({machine['vectors']}, {'with' if machine['bf16'] else 'no'} bf16)"
        gpu = f"{machine['gpu']} and " if machine["gpu"] else ""
        line = f"Commit {results.commit(run)} was measured on {gpu}{machine['threads']} threads of {cpu}"
        lines.append(f"{line}, with {versions}. {machine.get('note', '')}".strip())
    return list(dict.fromkeys(lines))


def _problems(results: Results) -> list[str]:
    lines, tests = [], results.tests.items()
    if counted := results.tests.get("tests", {}).get("counts"):
        outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in counted.items())
        lines.append(f"The tests at commit {results.commit(results.tests['tests']['run'])}: {outcomes}.")
    if failed := {test: entry for test, entry in tests if entry["outcome"] == "failed"}:
        names = ", ".join(f"`{test}`" for test in list(failed)[:10]) + ", and more" * (len(failed) > 10)
        lines.append(f"Failed at commit {_commits(results, failed.values())}: {names}.")
    if late := dict.fromkeys(f"`{suite_of(test)}`" for test, entry in tests if entry["outcome"] == WAITING):
        lines.append(f"The time limit cut these suites short: {', '.join(late)}.")
    return lines


def _ratio(sides: Sides, *rivals: str) -> str:
    """A loss is bold."""
    if not sides.keys() >= set(rivals):
        return MISSING
    ratio = speed_up(sides, *rivals)
    return times(ratio) if ratio >= 1 else f"**{times(ratio)}**"


def _ops(results: Results, prefix: str, *rivals: str) -> str:
    rows, with_shares = [], prefix == "gpu: op "
    for sides in results.each_case(prefix, "ours"):
        ours = sides["ours"]
        cells = [ours["case"].removeprefix(prefix), duration(ours["seconds"])]
        cells += [_ratio(sides, rival) for rival in rivals]
        if with_shares:
            cells.append(f"{share:.0%}" if (share := bandwidth_share(results, ours)) else MISSING)
        rows.append((cells, [ours]))
    names = {"eager": "Against eager", "compile": "Against `torch.compile`"}
    return _table(results, ["Op", "Ours", *map(names.get, rivals), *["Bandwidth"] * with_shares], rows)


def _shapes(results: Results) -> str:
    grid: dict[str, dict[str, Sides]] = {}
    for sides in results.each_case("gpu: shape ", "ours"):
        ours = sides["ours"]
        shape = (
            ", ".join(map(str, ours["shape"])) + f"; {ours['dtype']}" + "; not tuned" * (not ours["tuned"])
        )
        grid.setdefault(shape + "; with backward" * ours["backward"], {})[ours["op"]] = sides
    ops = list(dict.fromkeys(op for cases in grid.values() for op in cases))
    rows = [
        (
            [shape, *(_shape_cell(cases[op]) if op in cases else "" for op in ops)],
            [sides["ours"] for sides in cases.values()],
        )
        for shape, cases in grid.items()
    ]
    return _table(results, ["Episodes, ways, queries, features", *(f"`{op}`" for op in ops)], rows)


def _shape_cell(sides: Sides) -> str:
    text = _ratio(sides, "eager", "compile")
    if "triton" in sides:
        text += f" ({_ratio(sides | {'ours': sides['triton']}, 'eager', 'compile')})"
    return text


def _sweep(results: Results) -> str:
    rows = []
    for case in results.cases("gpu: sweep "):
        entries = results.sides(case).values()
        best = min(entries, key=lambda entry: entry["seconds"])
        in_use = next((duration(entry["seconds"]) for entry in entries if entry["in_use"]), MISSING)
        cells = [case.removeprefix("gpu: sweep "), in_use, duration(best["seconds"]), f"`{best['side']}`"]
        rows.append((cells, [best]))
    return _table(results, ["Op", "Settings in use", "Best", "Its settings"], rows)


def _grid(results: Results, prefix: str, title: str) -> str:
    cases = {case.removeprefix(prefix): results.sides(case) for case in results.cases(prefix)}
    columns = list(dict.fromkeys(side for sides in cases.values() for side in sides))

    def cell(entry: Entry | None) -> str:
        if not entry:
            return ""
        return duration(entry["seconds"]) + (f" ({entry['episodes']:,})" if "episodes" in entry else "")

    rows = [
        ([name, *(cell(sides.get(column)) for column in columns)], list(sides.values()))
        for name, sides in cases.items()
    ]
    return _table(results, [title, *columns], rows)


def _plot(path: Path, rows: list[Row], commits: str) -> None:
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
    limits = min(1, *ratios, *(row.goal for row in rows)), 2.2 * max(max(row.ratio, row.goal) for row in rows)
    axes.set(xscale="log", xlim=limits, xlabel=f"times as fast as the baseline, at commit {commits}")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", frameon=False)
    figure.savefig(path, dpi=110)
