"""The HTML report: one file, drawn from results.json alone."""

import base64
from collections.abc import Iterable
from html import escape
from typing import Any

from hypermix_fast.reproduction import plots
from hypermix_fast.reproduction.default_experiments import DEFAULT
from hypermix_fast.reproduction.paper_experiments import COMPARED
from hypermix_fast.reproduction.results import paper_row

_METRICS = {"accuracy": "accuracy", "auroc": "AUROC", "fpr90": "FPR@90"}
_TITLES = {
    "table1": "Table 1: classification and detection",
    "table2": "Table 2: mixed outliers, at 10 shots",
    "table3": "Table 3: noisy support sets, at 10 shots",
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 76rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; display: block; overflow-x: auto }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #ddd; text-align: right; vertical-align: top }
td { white-space: nowrap } td:first-child, th:first-child { text-align: left }
small { display: block; color: #666 } img { max-width: 100% }
"""

# A cell is its text, or its text and a smaller second line.
Cell = str | tuple[str, str]


def render(results: dict[str, Any]) -> str:
    setup, figures = results["setup"], results["figures"]
    parts = [
        "<h1>HyperMix, reproduced</h1>",
        _text(
            f"Backbone: {setup['backbone_name']} at {setup['image_size']} px. Test classes: "
            f"{setup['benchmark'] or 'not those of the paper, so its figures are left out'}. Figures are "
            f"percentages with 95% intervals over {setup['episodes']:,} episodes, the same for every row. "
            "A row that is marked with fewer has the first of them. Gains are paired differences, on the "
            "episodes that both rows have. Each model was trained once: no interval covers training seeds."
        ),
    ]
    if "tables" in results:
        parts += _paper_sections(results)
    parts += [
        "<h2>The default model: what each part adds, at 5 shots</h2>",
        _table(
            ["", "accuracy", "AUROC", "added to", "accuracy gain", "AUROC gain"],
            (
                [e["row"], *_pair(figures[e["row"]]["5 shots"]), e["added_to"] or "", *_pair(e, "+")]
                for e in results["ablation"]
            ),
        ),
        _text(
            "The last row adds the base correction. Validation chose a weight of {base_correction:g} for it, "
            "and kept {strength:.0%} of the hypernetwork's output.".format(**results["tuned"][DEFAULT])
        ),
        "<h2>The default model against cosine prototypes</h2>",
        _table(
            ["", "accuracy", "AUROC", "against", "accuracy gain", "AUROC gain"],
            (
                [e["test"], *_pair(figures[DEFAULT][e["test"]]), e["against"], *_pair(e, "+")]
                for e in results["stress"]
            ),
        ),
        _image("ROC curves at 5 shots, pooled over episodes", plots.roc_plot(results["curves"])),
        _image("Scores at 5 shots (MSP as log-odds)", plots.histogram_plot(results["curves"])),
    ]
    head = f'<meta charset="utf-8"><title>HyperMix, reproduced</title><style>{_STYLE}</style>'
    return f'<!doctype html>\n<html lang="en">{head}\n' + "\n".join(parts) + "\n</html>\n"


def _paper_sections(results: dict[str, Any]) -> list[str]:
    figures = results["figures"]
    parts = ["<h2>How this run differs from the paper</h2><ul>"]
    parts += [*(f"<li>{escape(line)}</li>" for line in results["differences"]), "</ul>"]
    for name, table in results["tables"].items():
        parts += [f"<h2>{_TITLES[name]}</h2>", _results_table(table, figures, results["setup"]["episodes"])]
        if name == "table1":
            parts += _readings_section(results)
    searches = (
        [
            s["method"],
            str(s["shots"]),
            s["setting"],
            _value(s["chosen"]),
            _value(s["paper"]) if s["paper"] else "",
            _spread(s["candidates"]),
        ]
        for s in results["searches"]
    )
    claims = (
        [
            f"{c['better']} beats {c['worse']}",
            c["test"],
            _METRICS[c["metric"]],
            _figure(c["gain"], "+"),
            "" if c["paper"] is None else f"{c['paper']:+.2f}",
            c["verdict"],
        ]
        for c in results["claims"]
    )
    trained = ["MSP", "OE", "OEC", "ParamMix", "OOE-Mix", "HyperMix", DEFAULT]
    return [
        *parts,
        "<h2>Table 4: the search on the validation classes</h2>",
        _table(["", "shots", "setting", "chosen", "the paper's", "AUROC over the candidates"], searches),
        "<h2>The paper's claims</h2>",
        _table(["", "test", "metric", "gain", "the paper's", "verdict"], claims),
        _image("Figure 4: accuracy with a noisy support set", plots.noise_plot(figures, trained)),
        _image("Figure 5: the spectrum of the shared covariance", plots.spectrum_plot(results["spectra"])),
    ]


def _readings_section(results: dict[str, Any]) -> list[str]:
    figures, published = results["figures"], results["tables"]["table1"]["paper"]
    rows: list[list[Cell]] = []
    if published:
        plain, mixed = (published[row][:2] for row in COMPARED)
        texts = [text for pair in (plain, mixed) for text in (*(f"{value:.2f}" for value in pair), "")]
        rows.append(["The paper", *texts, f"{mixed[1] - plain[1]:+.2f}"])
    for entry in results["readings"]:
        cells = [
            text
            for row, gain in zip(entry["rows"], entry["auroc_gains"], strict=True)
            for text in (*_pair(figures[row]["5 shots"]), _figure(gain, "+"))
        ]
        name = entry["reading"].capitalize() or "The reading of Table 1"
        label = _label(name, figures[entry["rows"][0]]["5 shots"], results["setup"]["episodes"])
        rows.append([label, *cells, _figure(entry["hypermix_gain"], "+")])
    head = [
        (column, method)
        for method in ("plain hypernetwork", "HyperMix")
        for column in ("accuracy", "AUROC", "AUROC over Table 1")
    ]
    return [
        "<h2>Other readings of the paper, at 5 shots</h2>",
        _text(
            "Table 1 gives the hypernetwork the backbone's features as they are, applies the weights and "
            "bias that it writes, and scores a query by its top softmax probability (MSP). The top logit is "
            "the score before the softmax. A cosine classifier has features at length 10, weights at length "
            "1 and no bias."
        ),
        _table(["", *head, "HyperMix's AUROC gain"], rows),
    ]


def _label(name: str, figures: dict[str, Any], episodes: int) -> Cell:
    return name if figures["episodes"] == episodes else (name, f"{figures['episodes']:,} episodes")


def _results_table(table: dict[str, Any], figures: dict[str, Any], episodes: int) -> str:
    columns = table["columns"]
    tests = list(dict.fromkeys(test for test, _ in columns))
    rows = []
    for row, gains in table["auroc_gains"].items():
        published = table["paper"].get(paper_row(row))
        cells: list[Cell] = [
            (_figure(figures[row][test][metric]), f"paper {published[i]:.2f}" if published else "")
            if test in gains
            else ""
            for i, (test, metric) in enumerate(columns)
        ]
        label = _label(row, figures[row][tests[0]], episodes)
        rows.append([label, *cells, *(_figure(gains.get(test), "+") for test in tests)])
    head: list[Cell] = [(_METRICS[metric], test) for test, metric in columns]
    return _table(["", *head, *((f"AUROC over {table['auroc_gain_over']}", test) for test in tests)], rows)


def _table(head: Iterable[Cell], rows: Iterable[Iterable[Cell]]) -> str:
    def line(tag: str, cells: Iterable[Cell]) -> str:
        pairs = ((cell, "") if isinstance(cell, str) else cell for cell in cells)
        texts = (escape(text) + (f"<small>{escape(small)}</small>" if small else "") for text, small in pairs)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>\n"

    return "<table>" + line("th", head) + "".join(line("td", row) for row in rows) + "</table>"


def _figure(estimate: dict[str, float] | None, sign: str = "") -> str:
    return f"{estimate['mean']:{sign}.2f} ± {estimate['ci95']:.2f}" if estimate else ""


def _pair(estimates: dict[str, Any], sign: str = "") -> list[str]:
    return [_figure(estimates.get(metric), sign) for metric in ("accuracy", "auroc")]


def _value(value: Any) -> str:
    return ", ".join(f"{part:g}" for part in (value if isinstance(value, list | tuple) else [value]))


def _spread(candidates: list[dict[str, Any]]) -> str:
    aurocs = [candidate["auroc"] for candidate in candidates]
    return f"{min(aurocs):.2f} to {max(aurocs):.2f}"


def _text(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _image(title: str, svg: bytes) -> str:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return f'<h2>{title}</h2><img alt="{title}" src="{source}">'
