"""Time against accuracy, from random weights: python -m bench.from_scratch DATA MODELS RUN...

A run is PRESET:SEED or PRESET:SEED:EPOCHS. It times `pretrain` and `train` as whole processes, keeps their
models in the folder MODELS, and adds its figures on the test classes to docs/results/from-scratch.json.
"""

import argparse
import time
from pathlib import Path

import torch

import hypermix_fast as hm
from bench.assets import SIZE
from bench.baselines import pillow, training
from bench.gpu_targets import PAPER_STEPS
from bench.results import ROOT, describe_machine
from bench.timing import cli
from hypermix_fast.cli import keep_freed_memory
from hypermix_fast.common.files import read_json, write_json
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.models.backbone import resnet12_backbone
from hypermix_fast.reproduction.paper import TABLES
from hypermix_fast.training.presets import PAPER, PRESETS
from hypermix_fast.training.rotation import RotationObjective

RESULTS = ROOT / "docs" / "results" / "from-scratch.json"
EPISODES = 10_000
_BASELINE_STEPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    args = parser.parse_args()
    keep_freed_memory()
    results = read_json(RESULTS) if RESULTS.exists() else {}
    for run in args.runs:
        results[run] = measure(args.data.absolute(), args.models.absolute() / run.replace(":", "-"), run)
        write_json(RESULTS, results)
        print(run, results[run], flush=True)
    plot(results)


def measure(data: Path, folder: Path, run: str) -> dict:
    preset, seed, *epochs = run.split(":")
    epochs = float(epochs[0]) if epochs else PRESETS[preset].small.stages[-1].epochs
    backbone, model = folder / "backbone", folder / "model"
    entry = {"preset": preset, "epochs": epochs, "machine": describe_machine()}
    entry["paper_seconds"] = paper_seconds(data)
    start = time.perf_counter()
    cli("pretrain", data, "--preset", preset, "--epochs", epochs, "--seed", seed, "--out", backbone)
    cli("train", data, "--backbone", backbone, "--mix-space", "feature", "--seed", seed, "--out", model)
    entry["seconds"] = time.perf_counter() - start

    return entry | figures(model, data)


def figures(model: Path, data: Path) -> dict:
    engine, found = open_engine(model), {}
    for protocol in "paper", "open-set":
        report = hm.evaluate(engine, data, protocol=protocol, episodes=EPISODES).to_dict()
        found[protocol] = {name: report[name] for name in ("accuracy", "auroc", "fpr90")}
    return found | {"validation": engine.history["validation"]}


def paper_seconds(data: Path) -> float:
    """The paper's 200 epochs in the usual eager fp32 loop, from the time of a few of its steps."""
    images, backbone = hm.open_split(data, "val"), resnet12_backbone(hm.ResNet12(), SIZE)
    ours = RotationObjective(hm.HyperMix(backbone, "cosine"), images, images, PAPER)
    dataset = pillow.Augmented(images.load_all(SIZE), images.labels, backbone.normalisation)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    steps = training.Pretraining(ours).to(device).usual(dataset, ours.batch_size, device)
    times = []
    for _ in range(1 + _BASELINE_STEPS):
        start = time.perf_counter()
        next(steps).item()
        times.append(time.perf_counter() - start)
    return PAPER_STEPS * min(times)


def plot(results: dict) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    accuracy, auroc, *_ = TABLES["table1"]["CIFAR-FS"]["HyperMix"]
    panels = ("accuracy", "Accuracy", accuracy), ("auroc", "AUROC", auroc)
    for axes, (key, title, paper) in zip(figure.subplots(1, 2), panels, strict=True):
        for preset in dict.fromkeys(entry["preset"] for entry in results.values()):
            runs = [entry for entry in results.values() if entry["preset"] == preset]
            points = ((entry["seconds"], entry["paper"][key]["mean"]) for entry in runs)
            axes.scatter(*zip(*points, strict=True), label=f"--preset {preset}")
        axes.axhline(paper, color="grey", linestyle="--", label="the paper")
        axes.set(xscale="log", xlabel="seconds of pretrain and train", title=title)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(RESULTS.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main()
