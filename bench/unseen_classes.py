"""What the hypernetwork gains from classes that its backbone has not fitted.

python -m bench.unseen_classes DATA NAME=BACKBONE... trains the default head on made-up classes, for each
backbone. With --pretrain it also tries the two ways that change the `quick` preset's pretraining. All figures
are on the validation classes, with no base correction. They go to docs/results/unseen-classes.json.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import hypermix_fast as hm
from bench.results import ROOT
from hypermix_fast.cli import keep_freed_memory
from hypermix_fast.common.files import read_json, write_json
from hypermix_fast.data import ImageSet
from hypermix_fast.models.devices import pick_device
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.holdout import at_most
from hypermix_fast.training.loop import fit
from hypermix_fast.training.meta import MetaObjective
from hypermix_fast.training.presets import PRESETS
from hypermix_fast.training.processes import World, seeded
from hypermix_fast.training.run import Run
from hypermix_fast.training.settings import TrainSettings

RESULTS = ROOT / "docs" / "results" / "unseen-classes.json"
VARIANTS, PER_VARIANT = 3, 20  # Each base class gives this many new classes, of this many images.
HELD_OUT_SHARE, EARLY_EPOCHS = 4, 1.0
DEVICE = pick_device("auto")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("backbones", nargs="*", metavar="NAME=BACKBONE")
    parser.add_argument("--pretrain", action="store_true")
    args = parser.parse_args()
    keep_freed_memory()
    train, val = hm.open_split(args.data, "train"), at_most(hm.open_split(args.data, "val"), 150)
    results = read_json(RESULTS) if RESULTS.exists() else {}
    for name, source in (each.split("=", 1) for each in args.backbones):
        base = base_data(hm.load(source), train, val)
        results[name] = {"Base classes": attempt(base, base)} | {
            row: attempt(base, BaseData(base.backbone, images, val))
            for row, images in made_up(base.train, base.backbone.image_size)
        }
    if args.pretrain:
        results["quick"] = results.get("quick", {}) | dict(with_other_pretraining(train, val))
    write_json(RESULTS, results)
    print(results, flush=True)


def base_data(model: hm.HyperMix, train: ImageSet, val: ImageSet) -> BaseData:
    backbone = model.backbone.with_options(stages=2).to(DEVICE)
    return BaseData(backbone, at_most(train, VARIANTS * PER_VARIANT), val)


def made_up(base: ImageSet, size: int) -> Iterator[tuple[str, ImageSet]]:
    order, rng = np.argsort(base.labels, kind="stable"), np.random.default_rng(0)
    pixels = base.load_all(size)[order].reshape(-1, VARIANTS, PER_VARIANT, size, size, 3)
    parts = list(pixels.swapaxes(0, 1))
    kinds = {
        "Rotated classes": [np.rot90(part, 1 + index, (2, 3)) for index, part in enumerate(parts)],
        "Recoloured classes": [np.roll(parts[0], 1, -1), parts[1][..., ::-1], 255 - parts[2]],
        "Blends of two classes": [part // 2 + rng.permutation(part) // 2 for part in parts],
    }
    for row, variants in kinds.items():
        images = np.stack(variants).reshape(-1, size, size, 3)
        yield row, ImageSet.from_arrays(images, np.arange(len(images)) // PER_VARIANT)


def with_other_pretraining(train: ImageSet, val: ImageSet) -> Iterator[tuple[str, dict]]:
    held = train.labels % HELD_OUT_SHARE == 0
    model = hm.pretrain({"train": train.select(np.flatnonzero(~held)), "val": val})
    base = base_data(model, train, val)
    unseen = BaseData(base.backbone, at_most(train.select(np.flatnonzero(held)), 240), val)
    yield "A quarter of the classes, held out of pretraining", attempt(base, unseen)

    data, epochs = {"train": train, "val": val}, PRESETS["quick"].small.stages[0].epochs
    early = hm.pretrain(data, epochs=EARLY_EPOCHS)
    model = hm.pretrain(data, backbone=early, epochs=epochs - EARLY_EPOCHS, seed=1)
    yield (
        "Features of an early checkpoint",
        attempt(*(base_data(each, train, val) for each in (model, early))),
    )


def attempt(base: BaseData, lessons: BaseData) -> dict:
    """Whiten on `base` and meta-train on `lessons`. Gives the start, and the state with the best AUROC."""
    lessons.val_features, records = base.val_features, []
    with seeded(0, DEVICE):
        model = hm.HyperMix(base.backbone).to(DEVICE)
    model.head.whiten(torch.from_numpy(base.train_features), torch.from_numpy(base.train.labels))
    with Run(World(DEVICE), {}, callback=records.append) as run:
        fit(MetaObjective(model, lessons, TrainSettings()), run, 0, validate_start=True)
    start, *trained = (
        {name: record[name] for name in ("step", "accuracy", "auroc")}
        for record in records
        if "auroc" in record
    )
    return {"start": start, "trained": max(trained, key=lambda figures: figures["auroc"])}


if __name__ == "__main__":
    main()
