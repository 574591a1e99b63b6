"""The tables of docs/photos.md, from docs/results/photos.json."""

import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from bench.photos.answers import BASELINES
from bench.photos.speed import FAST_SETTING
from bench.rows import MISSING, duration, times

_METRICS = "error", "auroc"
_METHODS = *BASELINES, "ours"
_TRAININGS = {"untrained": "No training", "plain": "Without the mixes", "hypermix": "HyperMix"}
# The work, its baseline, and the speed-up that it aims at.
_SPEED_ROWS = {
    "default": ("`predict timm:...`", "the timm script", 3),
    "fp32": ("`predict --precision fp32`, the path of CPUs without bf16", "the timm script", 1),
    "fast": (f"`predict {' '.join(FAST_SETTING)}`", "the timm script", 6),
    "int8": ("`predict` on the int8 export", "OpenVINO in bf16", 1.3),
    "support": ("Again, with one more photo a class", "the first run", None),
    "labels": ("Again, with a photo moved to another class", "the first run", None),
    "threshold": ("Again, with `--keep 0.95`", "the first run", None),
    "call": ("One photo against 1,000 classes, in a running program", "the backbone alone", 1 / 1.1),
    "process": ("One photo against 1,000 classes, as a command", "the backbone alone", 1 / 1.1),
}


def render(page: Path, results: dict) -> None:
    """Replace what lies between `<!-- name -->` and `<!-- end -->`."""
    blocks = {
        "targets": ("answers", _targets),
        "answers": ("answers", _answers),
        "sets": ("answers", _sets),
        "losses": ("answers", _losses),
        "threshold": ("answers", _threshold),
        "negatives": ("answers", _negatives),
        "training": ("training", _training),
        "speed": ("speed", _speed),
    }

    def block(match: re.Match) -> str:
        part, write = blocks[match[1]]
        text = write(results[part]) if part in results else f"{MISSING.capitalize()}."
        return f"<!-- {match[1]} -->\n{text}\n<!-- end -->"

    text = re.sub(r"(?s)<!-- (\w+) -->\n.*?<!-- end -->", block, page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    top, *others = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([top, "|---" * len(header) + "|", *others])


def _by_shots(part: dict, title: str, rows: Iterable[tuple[str, str, Callable[[dict], str]]]) -> str:
    """Each row is a label, a group of tasks, and a function from that group's figures to a cell."""
    columns = part["figures"]
    cells = ([label, *(cell(groups[group]) for groups in columns.values())] for label, group, cell in rows)
    return _table([title, *(f"{shots} shots" for shots in columns)], cells)


def _by_set(part: dict, title: str, cell: Callable[[dict], str]) -> str:
    return _by_shots(part, title, [(name, name, cell) for name in [*part["photos"], "mean"]])


def _interval(figure: list[float], style: str = ".1f") -> str:
    return f"{figure[0]:{style}} ± {figure[1]:{style.lstrip('+')}}"


def _pair(method: str, digits: int = 1) -> Callable[[dict], str]:
    return lambda figures: " / ".join(f"{figures[f'{method} {metric}'][0]:.{digits}f}" for metric in _METRICS)


def _lead(other: str) -> Callable[[dict], str]:
    return lambda figures: " / ".join(_interval(figures[f"{m} lead over {other}"], "+.2f") for m in _METRICS)


def _source(part: dict) -> str:
    model = f"`{part['model']}` at {part['image_size']} px ({part['engine']})"
    count = sum(part["photos"].values())
    return f"Measured at commit {part['machine']['commit']} with {model}, on {count:,} photos."


def _verdict(figure: list[float], target: float) -> str:
    value, half_width = figure
    if abs(value - target) < half_width:
        return "on the line" if value >= target else "**missed**, narrowly"
    return "met" if value >= target else "**missed**"


def _targets(part: dict) -> str:
    means = {shots: groups["mean"] for shots, groups in part["figures"].items()}

    def row(text: str, target: float, names: list[str], among: Iterable[str] = means) -> list[str]:
        """The target must hold for all of `names` at all of these shots, so the worst one is shown."""
        found = [(means[shots][name], shots, name) for shots in among for name in names]
        figure, shots, name = min(found)
        where = f", at {shots} shots" * (len(found) > 1) + f", over {name.partition(' over ')[2]}" * (
            len(names) > 1
        )
        return [text, _interval(figure, "+.2f" if target < 10 else ".1f") + where, _verdict(figure, target)]

    rows = [
        row("25% fewer errors than nearest mean at 5 shots", 25, ["fewer errors"], ["5"]),
        row("40% fewer at 20 shots", 40, ["fewer errors"], ["20"]),
        row("1 more point of AUROC than nearest mean", 1, ["auroc lead over nearest mean"]),
        row("Behind no baseline in errors (our lead)", 0, [f"error lead over {name}" for name in BASELINES]),
        row("Behind no baseline in AUROC (our lead)", 0, [f"auroc lead over {name}" for name in BASELINES]),
        row("Negatives add 5 points of AUROC on their kinds", 5, ["those kinds"]),
        row("Negatives cost no AUROC on other kinds", 0, ["other kinds"]),
    ]
    kept = [groups[name]["kept"][0] for groups in part["figures"].values() for name in part["photos"]]
    inside = sum(map(_keeps_enough, kept))
    found = f"{min(kept):.1f} to {max(kept):.1f}; {inside} of {len(kept)} cells are inside"
    rows.append(
        ["`--keep 0.9` keeps 87 to 93% on each set", found, "met" if inside == len(kept) else "**missed**"]
    )
    return f"{_source(part)}\n\n{_table(['Target', 'Measured', 'Result'], rows)}"


def _keeps_enough(kept: float) -> bool:
    return 87 <= kept <= 93


def _answers(part: dict) -> str:
    rows = [(method.capitalize(), "mean", _pair(method, 2)) for method in _METHODS]
    rows.append(
        ("Fewer errors than nearest mean, %", "mean", lambda figures: _interval(figures["fewer errors"]))
    )
    rows += [(f"Our lead over {name}", "mean", _lead(name)) for name in BASELINES]
    return _by_shots(part, "Error / AUROC, mean of the sets", rows)


def _sets(part: dict) -> str:
    groups = [group for group in part["figures"]["5"] if group.endswith(" ways")]
    return "\n\n".join(
        _by_shots(
            part, f"{group}: error / AUROC", [(name.capitalize(), group, _pair(name)) for name in _METHODS]
        )
        for group in groups
    )


def _losses(part: dict) -> str:
    rows, small = [], 0
    for name in part["photos"]:
        for shots, groups in part["figures"].items():
            for metric, title in zip(_METRICS, ("errors", "AUROC"), strict=True):
                lead, rival = min((groups[name][f"{metric} lead over {rival}"], rival) for rival in BASELINES)
                if lead[0] < -lead[1]:
                    rows.append([name, shots, title, rival, _interval([-lead[0], lead[1]], ".2f")])
                else:
                    small += lead[0] < 0
    total = len(part["photos"]) * len(part["figures"]) * len(_METRICS)
    text = (
        f"Of {total} cells (set, shots and metric), a baseline is ahead by more than the interval in "
        f"{len(rows)}, and by less in {small}."
    )
    table = _table(["Set", "Shots", "Metric", "Ahead of us", "By points"], rows)
    return f"{text}\n\n{table}" if rows else text


def _threshold(part: dict) -> str:
    def kept(figures: dict) -> str:
        text = _interval(figures["kept"])
        return f"{text if _keeps_enough(figures['kept'][0]) else f'**{text}**'} / {figures['caught'][0]:.1f}"

    calibration = _by_set(part, "Calibration error", lambda figures: _interval(figures["calibration error"]))
    return f"{_by_set(part, 'Known kept / unknown caught', kept)}\n\n{calibration}"


def _negatives(part: dict) -> str:
    def change(figures: dict) -> str:
        return " / ".join(_interval(figures[kinds], "+.1f") for kinds in ("those kinds", "other kinds"))

    return _by_set(part, "AUROC gained: their kinds / other kinds", change)


def _training(part: dict) -> str:
    cells = {title: _pair(method) for method, title in _TRAININGS.items()}
    cells |= {
        "HyperMix's lead over no training": _lead("untrained"),
        "Its lead from the mixes": _lead("plain"),
    }
    rows = (
        [name, shots, *(cell(groups[name]) for cell in cells.values())]
        for name in [*part["photos"], "mean"]
        for shots, groups in part["figures"].items()
    )
    return f"{_source(part)}\n\n{_table(['Error / AUROC', 'Shots', *cells], rows)}"


def _speed(rows: dict) -> str:
    machines = dict.fromkeys(_machine(row) for row in rows.values())
    header = (
        "Work",
        "Baseline",
        "Ours",
        "Theirs",
        "Ratio",
        "Target",
        "Result",
        "Same labels",
        "Change in error / AUROC",
    )
    table = _table(header, (_speed_row(name, rows.get(name)) for name in _SPEED_ROWS))
    scored = [(_SPEED_ROWS[name][0], name, "ours") for name in ("fp32", "default", "fast", "int8")]
    scored += [
        ("The timm script", "default", "baseline"),
        ("OpenVINO, with nearest mean", "int8", "baseline"),
    ]
    sides = [(title, rows[name][side]) for title, name, side in scored if side in rows.get(name, ())]
    scores = ([title, *(f"{side[metric]:.1f}" for metric in _METRICS)] for title, side in sides)
    return "\n\n".join([*machines, table, _table(["Answers on this job", "Error", "AUROC"], scores)])


def _machine(row: dict) -> str:
    machine = row["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    cpu = f"{machine['threads']} threads of {machine['cpu']} ({'with' if machine['bf16'] else 'no'} bf16)"
    return f"Commit {machine['commit']} was measured on {row['count']:,} photos, on {cpu}, with {versions}."


def _speed_row(name: str, row: dict | None) -> list[str]:
    work, rival, goal = _SPEED_ROWS[name]
    target = "embeds only new photos" if goal is None else f"{goal}x" if goal >= 1 else "within 10%"
    if row is None:
        return [work, rival, MISSING, "", "", target, "", "", ""]
    ours, theirs = row["ours"], row.get("baseline")
    ratio = theirs and theirs["seconds"] / ours["seconds"]
    cells = [duration(theirs["seconds"]), times(ratio)] if theirs else [MISSING, ""]
    checks, agreement, count = {}, ["", ""], ""
    if goal is None:
        checks["new photos"] = ours["embedded"] == row["new"]
        count = f": {ours['embedded']} embedded, {row['new']} new"
    elif theirs:
        checks["speed"] = ratio >= goal
    if "same" in row:
        changes = [ours[metric] - row["fp32"][metric] for metric in _METRICS]
        agreement = [f"{row['same']:.1f}%", " / ".join(f"{change:+.2f}" for change in changes)]
        if name == "fast":
            checks["accuracy"] = ours["error"] <= theirs["error"] and ours["auroc"] >= theirs["auroc"]
        else:
            checks |= {"labels": row["same"] >= 99, "metrics": max(map(abs, changes)) <= 0.3 + 1e-9}
    missed = ", ".join(what for what, passed in checks.items() if not passed)
    result = f"**missed** ({missed})" if missed else "met" if theirs else ""
    return [work, rival, duration(ours["seconds"]), *cells, target, result + count, *agreement]
