"""From per-episode figures to tables, paired comparisons and curves."""

from dataclasses import asdict
from typing import Any

import numpy as np

from hypermix_fast.evaluation.metrics import Estimate, paired_difference
from hypermix_fast.evaluation.report import METRICS
from hypermix_fast.reproduction import paper
from hypermix_fast.reproduction.default_experiments import (
    CENTRED,
    COSINE,
    DEFAULT,
    STRESS_TESTS,
    UNMIRRORED,
    ablation_pairs,
)
from hypermix_fast.reproduction.paper_experiments import COMPARED, INPUT_ROWS, INPUT_SPACE, READINGS, variant
from hypermix_fast.reproduction.workbench import NOISES, TESTS, Cells

_COLUMNS = {
    "table1": [(test, metric) for test in ("5 shots", "10 shots") for metric in METRICS],
    "table2": [(test, metric) for test in ("INE-OOE", "INE-INE") for metric in METRICS],
    "table3": [(test, metric) for test in NOISES for metric in ("auroc", "fpr90")],
}

# What the paper says, as (better row, worse row, test, metric).
_CLAIMS = [
    ("MSP", "ProtoNet MSP", "5 shots", "auroc"),
    ("MSP", "Fine-tune MSP", "5 shots", "auroc"),
    *(("MSP", row, "5 shots", "auroc") for row in ("Entropy", "DM", "pNML")),
    *((row, "MSP", "5 shots", "auroc") for row in ("ODIN", "OE", "OEC", "ParamMix", "OOE-Mix", "HyperMix")),
    ("HyperMix", "MSP", "5 shots", "accuracy"),
    *(("HyperMix", row, "5 shots", "auroc") for row in ("OE", "ParamMix", "OOE-Mix")),
    ("HyperMix", "MSP", "10 shots", "auroc"),
    ("OOE-Mix, input space", "MSP, input space", "5 shots", "auroc"),
    ("HyperMix, input space", "MSP, input space", "5 shots", "auroc"),
    ("HyperMix, input space", "OOE-Mix, input space", "5 shots", "auroc"),
    ("OOE-Mix", "ParamMix", "INE-OOE", "auroc"),
    ("ParamMix", "OOE-Mix", "INE-INE", "auroc"),
    ("HyperMix", "MSP", "40% noise", "auroc"),
]


def summarise(cells: Cells, benchmark: str | None) -> dict[str, Any]:
    """`benchmark` names the paper's figures to show beside ours, if the data is one of its two."""
    comparisons = {
        "ablation": [
            {"row": row, "added_to": base} | _gains(cells, row, base, "5 shots")
            for row, base in ablation_pairs(cells).items()
        ],
        "stress": [
            {"test": test, "against": base} | _gains(cells, DEFAULT, base, test)
            for test in STRESS_TESTS
            if test in cells[DEFAULT]
            for base in (COSINE, CENTRED)
        ],
    }
    figures = {
        row: {
            test: {m: _estimate(values[m]) for m in ("accuracy", "auroc")}
            | {"fpr90": _rounded(values["fpr90"]), "episodes": len(values["auroc"])}
            for test, values in tests.items()
            if test in TESTS
        }
        for row, tests in cells.items()
    }
    curves = {row: _curves(**tests["scores"]) for row, tests in cells.items() if "scores" in tests}
    results = {"figures": figures, **comparisons, "curves": curves}
    results["tuned"] = {row: tests["tuned"] for row, tests in cells.items() if "tuned" in tests}
    if "MSP" in cells:
        results["tables"] = {name: _table(cells, name, benchmark) for name in _COLUMNS}
        results["readings"] = _readings(cells)
        results["claims"] = _claims(cells, benchmark)
    return results


def _table(cells: Cells, name: str, benchmark: str | None) -> dict[str, Any]:
    columns, published = _COLUMNS[name], paper.TABLES[name].get(benchmark or "", {})
    rows = [*paper.TABLES[name]["CIFAR-FS"], *(INPUT_ROWS if name == "table1" else ()), UNMIRRORED, DEFAULT]
    base = rows[0] if name == "table2" else "MSP"
    bases = {row: "MSP, input space" if row in INPUT_ROWS else base for row in rows if row in cells}
    gains = {
        row: {test: _gains(cells, row, own, test)["auroc"] for test, _ in columns if test in cells[row]}
        for row, own in bases.items()
    }
    return {"columns": columns, "paper": published, "auroc_gain_over": base, "auroc_gains": gains}


def _readings(cells: Cells) -> list[dict[str, Any]]:
    """Each reading's rows, their AUROC gains over those of Table 1, and HyperMix's gain between them."""

    def gain(row: str, base: str) -> Any:
        return _gains(cells, row, base, "5 shots")["auroc"]

    readings = {"": list(COMPARED)} | {name: [variant(row, name) for row in COMPARED] for name in READINGS}
    return [
        {
            "reading": name,
            "rows": rows,
            "auroc_gains": [*map(gain, rows, COMPARED)] if name else [None, None],
            "hypermix_gain": gain(rows[1], rows[0]),
        }
        for name, rows in readings.items()
        if rows[0] in cells
    ]


def _claims(cells: Cells, benchmark: str | None) -> list[dict[str, Any]]:
    """On one of the paper's data sets, the claims that it makes there. On other data, all of them."""
    claims = []
    for better, worse, test, metric in _CLAIMS:
        published = [_published(benchmark, row, test, metric) for row in (better, worse)]
        if better not in cells or (benchmark and None in published):
            continue
        gain = _gains(cells, better, worse, test)[metric]
        verdict = (
            "unclear" if abs(gain["mean"]) <= gain["ci95"] else "held" if gain["mean"] > 0 else "reversed"
        )
        claim = {"better": better, "worse": worse, "test": test, "metric": metric, "gain": gain}
        theirs = round(published[0] - published[1], 2) if benchmark else None
        claims.append(claim | {"paper": theirs, "verdict": verdict})
    return claims


def _published(benchmark: str | None, row: str, test: str, metric: str) -> Any:
    """The paper's figure, or None if it has none."""
    name = next(name for name, columns in _COLUMNS.items() if (test, metric) in columns)
    figures = paper.TABLES[name].get(benchmark or "", {}).get(paper_row(row))
    return figures and figures[_COLUMNS[name].index((test, metric))]


def paper_row(row: str) -> str:
    """The paper's name for a row."""
    return row.removesuffix(f", {INPUT_SPACE}")


def _gains(cells: Cells, row: str, base: str | None, test: str) -> dict[str, Any]:
    """Paired differences, on the episodes that both rows have."""
    if base is None:
        return {}
    first, second = cells[row][test], cells[base][test]
    count = min(len(first["auroc"]), len(second["auroc"]))
    return {
        m: _rounded(asdict(paired_difference(first[m][:count], second[m][:count])))
        for m in ("accuracy", "auroc")
    }


def _estimate(fractions: Any) -> dict[str, float]:
    return _rounded(asdict(Estimate.of(np.asarray(fractions))))


def _rounded(estimate: dict[str, float]) -> dict[str, float]:
    return {key: round(value, 2) for key, value in estimate.items()}


def _curves(known: list[float], unknown: list[float]) -> dict[str, Any]:
    everything = np.concatenate([known, unknown])
    thresholds = np.append(np.quantile(everything, np.linspace(0, 1, 101)), np.inf)
    edges = np.histogram_bin_edges(everything, 40)
    curves = {"edges": edges.round(4).tolist()}
    for name, scores in {"known": known, "unknown": unknown}.items():
        accepted = 1 - np.searchsorted(np.sort(scores), thresholds) / len(scores)
        curves |= {
            f"{name}_accepted": accepted.round(4).tolist(),
            name: np.histogram(scores, edges)[0].tolist(),
        }
    return curves
