"""The report's figures, as SVG."""

import io
from typing import Any

from matplotlib.figure import Figure

from hypermix_fast.reproduction.workbench import NOISES


def noise_plot(figures: dict[str, Any], rows: list[str]) -> bytes:
    figure, (axes,) = _figure(1)
    for row in rows:
        accuracies = [figures[row][test]["accuracy"]["mean"] for test in ("10 shots", *NOISES)]
        axes.plot([0, *(100 * share for share in NOISES.values())], accuracies, marker="o", label=row)
    axes.set(xlabel="Noise in the support set (%)", ylabel="Accuracy (%)")
    axes.legend(fontsize="small")
    return _svg(figure)


def spectrum_plot(spectra: dict[str, list[float]]) -> bytes:
    figure, (axes,) = _figure(1)
    for name, values in spectra.items():
        axes.plot(range(1, len(values) + 1), values, label=name)
    top = max(values[0] for values in spectra.values())
    axes.set(xlabel="Rank", ylabel="Singular value", yscale="log", ylim=(top * 1e-7, top * 2))
    axes.legend()
    return _svg(figure)


def roc_plot(curves: dict[str, Any]) -> bytes:
    figure, (axes,) = _figure(1)
    for row, curve in curves.items():
        axes.plot(curve["unknown_accepted"], curve["known_accepted"], label=row)
    axes.plot([0, 1], [0, 1], color="grey", linestyle=":")
    axes.set(xlabel="Unknown queries accepted", ylabel="Known queries accepted")
    axes.legend()
    return _svg(figure)


def histogram_plot(curves: dict[str, Any]) -> bytes:
    figure, panels = _figure(len(curves))
    for axes, (row, curve) in zip(panels, curves.items(), strict=True):
        for name in ("known", "unknown"):
            axes.stairs(curve[name], curve["edges"], fill=True, alpha=0.55, label=name)
        axes.set(title=row, xlabel="Score", ylabel="Queries")
        axes.legend()
    return _svg(figure)


def _figure(panels: int) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(6.0, 3.6 * panels), 3.8), layout="constrained")
    return figure, figure.subplots(1, panels, squeeze=False)[0]


def _svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
