"""A measurement as one HTML page: its figures, confusion matrix, threshold curve and worst mistakes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hypermix_fast.data import Resize
from hypermix_fast.data.episodes import Indices
from hypermix_fast.prediction.measurement import NO_CLASS, Measurement
from hypermix_fast.prediction.page import CLASS_IMAGES, Card, class_index, document, pictures, section, text
from hypermix_fast.prediction.text import UNKNOWN

_MATRIX_CLASSES = 20
_WORST = 20
_ROW = 10  # pictures
_KEEPS = (1.0, 0.99, 0.95, 0.9, 0.8, 0.5)
_WIDTH, _HEIGHT = 400, 200

_STYLE = """
.tiles, .charts { display: flex; flex-wrap: wrap; gap: .8rem }
.tiles p { flex: 1 0 160px; margin: 0; padding: .6rem .9rem; border: 1px solid var(--line);
  border-radius: 6px }
.tiles b { display: block; font-size: 1.8rem }
.charts { column-gap: 3rem }
.charts > div { flex: 1 1 440px; min-width: 0; overflow-x: auto }
.charts > div:first-child { flex: 0 1 auto }
.charts p { width: 0; min-width: max(100%, 460px) }
table { border-collapse: collapse; font-size: 12px; font-variant-numeric: tabular-nums }
th { font-weight: normal; text-align: right; white-space: nowrap }
td { border: 1px solid var(--line); text-align: center; min-width: 24px; height: 22px }
th bdi { display: inline-block; max-inline-size: 190px; overflow: hidden; text-overflow: ellipsis;
  vertical-align: bottom; padding-inline: .4rem }
thead th { vertical-align: bottom; text-align: center }
thead bdi { writing-mode: vertical-rl; rotate: 180deg }
.keeps td, .keeps th { padding: 0 .6rem }
svg { width: 100%; max-width: 600px; font-size: 10px; fill: currentColor; margin-bottom: .6rem }
svg path { fill: none; stroke: var(--line) }
"""


def report_html(measurement: Measurement, resize: Resize) -> str:
    truth, answers, scores = measurement.truth, measurement.answers, measurement.scores
    shares = list(measurement.class_accuracy.values())
    tested = [label for label, share in enumerate(shares) if share.total]
    shown = sorted(tested, key=lambda label: shares[label].value)[:CLASS_IMAGES]
    counts = [
        (f"class-{label}", measurement.classes[label], f"{shares[label].hits:,} of {shares[label].total:,}")
        for label in shown
    ]
    if (caught := measurement.unknown_caught).total:
        counts.append((f"class-{NO_CLASS}", UNKNOWN, f"{caught.hits:,} of {caught.total:,}"))
        shown.append(NO_CLASS)
    hidden = max(len(tested) - CLASS_IMAGES, 0)

    def gallery(title: str, rows: Indices, limit: int, anchor: str = "") -> str:
        cards = list(_cards(measurement, rows[:limit]))
        return section(title, len(rows), len(cards), pictures(cards, resize), anchor) if cards else ""

    surest = np.argsort(-scores, kind="stable")
    labelled, wrong = answers != NO_CLASS, answers != truth
    mistakes = {
        "Worst mistakes: known photos with a wrong label": surest[
            (wrong & labelled & measurement.known)[surest]
        ],
        "Worst mistakes: unknown photos with a label": surest[(labelled & ~measurement.known)[surest]],
        "Worst mistakes: known photos rejected": surest[(wrong & ~labelled)[surest]][::-1],
    }
    wrong_first = np.lexsort((scores, ~wrong, measurement.best == truth))
    limit = int(np.clip(CLASS_IMAGES // len(shown), 1, _ROW))
    parts = [
        f'<div class="tiles">{"".join(_tiles(measurement))}</div>',
        "<h2>Accuracy of each class, the lowest first</h2>",
        class_index(counts),
        f"<p>Not shown: the {hidden:,} most accurate classes.</p>" if hidden else "",
        *(f"<p><small>{text(note)}</small></p>" for note in measurement.notes),
        f'<div class="charts"><div>{_matrix(measurement)}</div><div>{_curve(measurement)}</div></div>',
        *(gallery(title, rows, _WORST) for title, rows in mistakes.items()),
        "<h2>Each class</h2><p>Mistakes come first, with an orange frame.</p>",
        *(
            gallery(
                _name(measurement, label), wrong_first[truth[wrong_first] == label], limit, f"class-{label}"
            )
            for label in shown
        ),
    ]
    return document("Measurement", parts, _STYLE)


def _name(measurement: Measurement, label: int) -> str:
    return UNKNOWN if label == NO_CLASS else measurement.classes[label]


def _cards(measurement: Measurement, rows: Indices) -> Iterator[Card]:
    for row, answer in zip(rows, measurement.answers[rows], strict=True):
        true, nearest = measurement.truth[row], _name(measurement, measurement.best[row])
        if answer == NO_CLASS:
            remark = f"rejected, nearest {nearest}"
        else:
            remark = "right" if answer == true else f"taken for {nearest}"
        if true == NO_CLASS:
            remark = f"{Path(measurement.names[row]).parent.name} {remark}"
        remark += f", {measurement.scores[row]:.2f}"
        yield Card(
            measurement.names[row], _name(measurement, true), remark, "query" if answer == true else "wrong"
        )


def _tiles(measurement: Measurement) -> Iterator[str]:
    for title, share in measurement.shares.items():
        low, high = share.interval
        figure = f"<b>{share.value:.1%}</b><small>{share.hits:,} of {share.total:,}. 95% interval: "
        figure += f"{low:.1%} to {high:.1%}</small>"
        yield f"<p>{title}{figure if share.total else '<b>-</b><small>No such photos</small>'}</p>"
    if measurement.auroc is not None:
        yield f"<p>AUROC<b>{measurement.auroc:.1%}</b><small>How often known scores above unknown</small></p>"


def _matrix(measurement: Measurement) -> str:
    """With many classes, only the most confused get a row and a column of their own."""
    classes = measurement.classes
    numbers = {name: label for label, name in enumerate(classes)}
    confused = [numbers[name] for true, best, _ in measurement.confused for name in (true, best)]
    chosen = list(
        dict.fromkeys([*confused, *np.unique(measurement.truth[measurement.known]), *numbers.values()])
    )
    chosen = sorted(chosen[:_MATRIX_CLASSES])
    rest = len(classes) - len(chosen)
    names = [classes[label] for label in chosen] + [f"({rest:,} other classes)"] * bool(rest) + [UNKNOWN]
    place = np.full(len(classes) + 1, len(chosen))
    place[chosen], place[NO_CLASS] = np.arange(len(chosen)), len(names) - 1
    counts = np.zeros((len(names), len(names)), np.int64)
    np.add.at(counts, (place[measurement.truth], place[measurement.answers]), 1)

    def cell(row: int, column: int) -> str:
        if not (count := counts[row, column]):
            return "<td>"
        # Among the other classes, right and wrong answers share a cell.
        colour = "var(--bad)" if row != column else "gray" if row == len(chosen) and rest else "var(--good)"
        strength = 0.15 + 0.6 * count / counts[row].sum()
        return (
            f'<td title="{text(names[row])} as {text(names[column])}" '
            f'style="background: color-mix(in srgb, {colour} {strength:.0%}, transparent)">{count}'
        )

    heads = [f'<th title="{text(name)}"><bdi>{text(name)}</bdi>' for name in names]
    rows = (f"<tr>{head}{''.join(cell(i, j) for j in range(len(names)))}" for i, head in enumerate(heads))
    which = f" The {len(chosen)} most confused classes are shown one by one." if rest else ""
    return (
        "<h2>Confusion matrix</h2><p>Rows are true classes. "
        f"Columns are answers, after the threshold.{which}</p>"
        f"<table><thead><tr><th>{''.join(heads)}<tbody>{''.join(rows)}</table>"
    )


def _curve(measurement: Measurement) -> str:
    scores, threshold = measurement.scores.astype(np.float64), measurement.threshold
    known, unknown = np.sort(scores[measurement.known]), np.sort(scores[~measurement.known])
    ends = np.append(scores, [threshold] if np.isfinite(threshold) else [])
    margin = np.ptp(ends) / 50 or 1.0
    grid = np.linspace(ends.min() - margin, ends.max() + margin, _WIDTH + 1)
    parts = []
    for step in range(5):
        x, y = step * _WIDTH // 4, step * _HEIGHT // 4
        parts.append(
            f'<path d="M0 {y}H{_WIDTH}"/><text x="-6" y="{y + 4}" text-anchor="end">{1 - step / 4:.0%}</text>'
            f'<text x="{x}" y="{_HEIGHT + 16}" text-anchor="middle">{grid[x]:.2f}</text>'
        )
    lines = (("Known photos kept", known, "good", 0), ("Unknown photos caught", unknown, "bad", 130))
    for title, values, colour, x in lines:
        if len(values):
            below = np.searchsorted(values, grid) / len(values)
            heights = _HEIGHT * (below if values is known else 1 - below)
            points = " ".join(f"{x} {y:.1f}" for x, y in enumerate(heights))
            parts.append(
                f'<path d="M{points}" style="stroke: var(--{colour}); stroke-width: 2"/>'
                f'<text x="{x}" y="-10" fill="var(--{colour})" font-weight="bold">{title}</text>'
            )
    if np.isfinite(threshold):
        at = np.searchsorted(grid, threshold)
        parts.append(f'<path d="M{at} 0V{_HEIGHT}" style="stroke: currentColor; stroke-dasharray: 4"/>')
    now = (
        f"The dashed line is the present one, {threshold:.4f}"
        if np.isfinite(threshold)
        else "There is none now"
    )
    return (
        f"<h2>Threshold</h2><p>What each threshold would do to these photos. {now}.</p>"
        f'<svg role="img" viewBox="-40 -24 {_WIDTH + 60} {_HEIGHT + 44}">{"".join(parts)}</svg>'
        f"{_choices(measurement) if len(known) else ''}"
    )


def _choices(measurement: Measurement) -> str:
    """A table of thresholds. They are rounded first, so that typing one in gives the shares beside it."""
    scores = measurement.scores.astype(np.float64)
    known, unknown = scores[measurement.known], scores[~measurement.known]
    cuts = np.unique(np.floor(np.quantile(known, 1 - np.array(_KEEPS), method="lower") * 1e4) / 1e4)
    rows = {
        "Threshold": [f"{cut:.4f}" for cut in cuts],
        "Known kept": [f"{np.mean(known >= cut):.0%}" for cut in cuts],
    }
    if len(unknown):
        rows["Unknown caught"] = [f"{np.mean(unknown < cut):.0%}" for cut in cuts]
    cells = "".join(f"<tr><th>{title}<td>{'<td>'.join(row)}" for title, row in rows.items())
    return f'<table class="keeps">{cells}</table>'
