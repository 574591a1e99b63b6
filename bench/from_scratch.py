"""Time and accuracy from random weights: python -m bench.from_scratch DATA MODELS RUN...

A run is PRESET:SEED or PRESET:SEED:EPOCHS. It times `pretrain` and `train` as whole processes, keeps their
models in the folder MODELS, and adds its figures on the test classes to docs/results/from-scratch.json.
A run may also be NAME=BACKBONE, for a backbone that is pretrained already. That one is not timed.
A GPU is used if there is one, and its runs are kept apart from the CPU's.
"""

import argparse
import json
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
from hypermix_fast.models.backbone import is_cifar_sized, resnet12_backbone
from hypermix_fast.reproduction.reproduce import benchmark_of
from hypermix_fast.training.presets import PAPER
from hypermix_fast.training.rotation import RotationObjective

RESULTS = ROOT / "docs" / "results" / "from-scratch.json"
EPISODES = 10_000
_BASELINE_STEPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("runs", nargs="+", metavar="RUN")
    parser.add_argument("--commit", help="The commit to record, in a copy of the code with no .git folder.")
    args = parser.parse_args()
    keep_freed_memory()
    data = args.data.absolute()
    benchmark = benchmark_of(hm.open_split(data, "test")) or data.name
    for run in args.runs:
        machine = describe_machine() | ({"commit": args.commit} if args.commit else {})
        name, _, backbone = run.partition("=")
        folder = args.models.absolute() / name.replace(":", "-")
        entry = (
            on_backbone(data, folder, Path(backbone).absolute()) if backbone else timed(data, folder, name)
        )
        entry |= figures(folder / "model", data) | {"machine": machine}
        results = read_json(RESULTS) if RESULTS.exists() else {}
        results.setdefault(benchmark, {})[f"{name}, GPU" if machine["gpu"] else name] = entry
        write_json(RESULTS, results)
        print(name, entry, flush=True)


def timed(data: Path, folder: Path, run: str) -> dict:
    preset, seed, *epochs = run.split(":")
    options = ["--preset", preset, "--seed", seed, *(["--epochs", *epochs] if epochs else [])]
    entry = {}
    if is_cifar_sized(hm.open_split(data, "val").native_size) and not torch.cuda.is_available():
        entry["paper_seconds"] = paper_seconds(data)
    start = time.perf_counter()
    cli("pretrain", data, *options, "--out", folder / "backbone")
    cli("train", data, "--backbone", folder / "backbone", "--seed", seed, "--out", folder / "model")
    return entry | {"seconds": time.perf_counter() - start, "stages": stages(folder / "backbone")}


def stages(folder: Path) -> dict:
    """Each stage's last validation record, which also has its steps and the seconds of its loop."""
    records = map(json.loads, (folder / "metrics.jsonl").read_text(encoding="utf-8").splitlines())
    return {record.pop("stage", "pretraining"): record for record in records if "auroc" in record}


def on_backbone(data: Path, folder: Path, backbone: Path) -> dict:
    cli("train", data, "--backbone", backbone, "--mirror", "--out", folder / "model")
    return {"stages": stages(backbone)} if (backbone / "metrics.jsonl").exists() else {}


def figures(folder: Path, data: Path) -> dict:
    model, found = hm.load(folder), {}
    for protocol in "paper", "open-set":
        found[protocol] = tested(model, data, protocol)
    model.head.correction = None
    found["open-set, no base correction"] = tested(model, data, "open-set")
    return found | {"validation": model.history["validation"]}


def tested(model: hm.HyperMix, data: Path, protocol: str) -> dict:
    engine = open_engine(model, precision="fp32")
    engine.use_cache()  # The three tests share their features.
    report = hm.evaluate(engine, data, protocol=protocol, episodes=EPISODES).to_dict()
    return {name: report[name] for name in ("accuracy", "auroc", "fpr90")}


def paper_seconds(data: Path) -> float:
    """The paper's 200 epochs in the usual eager fp32 loop, from the time of a few of its steps."""
    images, backbone = hm.open_split(data, "val"), resnet12_backbone(hm.ResNet12(), SIZE)
    ours = RotationObjective(hm.HyperMix(backbone, "cosine"), images, images, PAPER)
    dataset = pillow.Augmented(images.load_all(SIZE), images.labels, backbone.normalisation)
    steps = training.Pretraining(ours).usual(dataset, ours.batch_size, torch.device("cpu"))
    times = []
    for _ in range(1 + _BASELINE_STEPS):
        start = time.perf_counter()
        next(steps).item()
        times.append(time.perf_counter() - start)
    return PAPER_STEPS * min(times)


if __name__ == "__main__":
    main()
