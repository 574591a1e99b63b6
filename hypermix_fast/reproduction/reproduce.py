"""Run every experiment, continuing where an earlier run stopped, and write the results."""

from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hypermix_fast.common.errors import InputError, check_range
from hypermix_fast.common.files import StrPath, atomic, read_json, write_json
from hypermix_fast.common.outputs import Output, claim, has_mark
from hypermix_fast.data import DataSource, ImageSet, open_split, open_training
from hypermix_fast.data.images.identity import find_among, hashes_from_text
from hypermix_fast.data.sets.cifar import SPLITS
from hypermix_fast.data.sets.hashing import hash_images
from hypermix_fast.evaluation.pool import seen_classes
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.config import check_header, header
from hypermix_fast.models.devices import DeviceName, pick_device, use_bf16
from hypermix_fast.models.sources import BackboneSource, history_of, open_backbone, trained_classes
from hypermix_fast.reproduction.default_experiments import run_default
from hypermix_fast.reproduction.paper_experiments import PaperExperiments, covariance_spectra
from hypermix_fast.reproduction.results import summarise
from hypermix_fast.reproduction.workbench import TESTS, Budget, Cells, Workbench
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.holdout import at_most, unseen_rows
from hypermix_fast.training.meta_data import VALIDATION_PER_CLASS
from hypermix_fast.training.pretrain import pretrain
from hypermix_fast.training.processes import seeded
from hypermix_fast.training.run import check_same, describe_inputs
from hypermix_fast.training.settings import TrainSettings
from hypermix_fast.training.validation import QUERIES, Validation

RESULTS, REPORT, WORK, SETUP = "results.json", "report.html", "work", "setup.json"
_NEEDS_NEW_CLASSES = "reproduce needs a {} split whose classes are apart from those that it trains on"


def reproduce(
    data: DataSource,
    out: StrPath,
    *,
    backbone: BackboneSource | None = None,
    image_size: int | None = None,
    steps: int = 10_000,
    search_steps: int = 2000,
    input_steps: int = 500,
    finetune_steps: int = 50,
    episodes: int = 600,
    default_only: bool = False,
    seed: int = 0,
    device: DeviceName = "auto",
    progress: bool = False,
) -> dict[str, Any]:
    """Run the paper's experiments and the default model's, and write results.json and report.html in `out`.

    Without a `backbone`, the quick preset pretrains one first. The same call continues a stopped run.

    Args:
        data: A data set with a test split whose classes are not among the training classes.
        out: A new or empty folder, or that of a stopped run.
        backbone: What `train` takes as a backbone.
        image_size: The side in pixels, if not the backbone's own.
        steps: Training steps for each method, on cached features.
        search_steps: Training steps for each candidate of the grid search.
        input_steps: Training steps for the methods that mix images, as the paper does.
        finetune_steps: Training steps for the ProtoNet methods, which train the backbone.
        episodes: The episodes of each test.
        default_only: Run only the default model's ablation.
        seed: Decides the training runs and the episodes.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: Whether to show progress on stderr.

    Returns:
        The content of results.json.
    """
    if not find_spec("matplotlib"):
        raise InputError("the report's figures need matplotlib: pip install matplotlib")
    budget = Budget(steps, search_steps, input_steps, finetune_steps, episodes, seed)
    for name, value in asdict(budget).items():
        check_range(name, value, {"episodes": 2, "seed": 0}.get(name, 1))
    with claim(out) as output:
        _check_folder(output)
        return _reproduce(
            data, output.folder, backbone, image_size, budget, default_only, pick_device(device), progress
        )


def _check_folder(output: Output) -> None:
    """Allow an empty folder, or one that an earlier call began: our setup.json is the first file in it."""
    began = has_mark(output.folder / WORK / SETUP)
    output.check(allowed=(RESULTS, REPORT, WORK) if began else ())


def _reproduce(
    data: DataSource,
    folder: Path,
    backbone: BackboneSource | None,
    image_size: int | None,
    budget: Budget,
    default_only: bool,
    target: torch.device,
    progress: bool,
) -> dict[str, Any]:
    seed, episodes = budget.seed, budget.episodes
    base, val = open_training(data, seed, seen=trained_classes(backbone))
    test = open_split(data, "test")
    assert val is not None
    if not test.novel or (test.named and not set(test.classes).isdisjoint(base.classes + val.classes)):
        raise InputError(_NEEDS_NEW_CLASSES.format("test"))
    bench = Workbench(folder / WORK, test, budget, progress)
    for name in ("5 shots",) if default_only else ("40% noise", "INE-INE"):
        bench.episodes(TESTS[name], test, episodes)
    shots = 5 if default_only else 10
    Validation(val, 5, shots)
    val = _screened(base, at_most(val, VALIDATION_PER_CLASS), test, backbone, shots)

    _record_setup(bench.folder / SETUP, {})
    if backbone is None:
        options: dict[str, Any] = {
            "image_size": image_size,
            "seed": seed,
            "device": target,
            "progress": progress,
        }
        backbone = pretrain(data, folder / WORK / "backbone", resume=True, **options)
    with seeded(seed, target):
        opened = open_backbone(backbone, image_size, base.native_size).to(target)
    setup = asdict(budget) | describe_inputs(opened, base, val) | {"test_data": test.fingerprint()}
    setup |= {"backbone_name": _name(opened), "benchmark": _benchmark(test), "default_only": default_only}
    setup["precision"] = "bf16" if use_bf16("auto", target) else "fp32"
    _record_setup(bench.folder / SETUP, setup)

    cells: Cells = {}
    results = header("reproduction") | {"setup": setup}
    if not default_only:
        plain = BaseData(opened.with_options(stages=1, mirror=False), base, val, progress)
        results |= _run_paper(bench, plain, cells) | {
            "differences": _differences(budget, opened, backbone, setup)
        }
    few = at_most(base, TrainSettings().images_per_class)
    default = BaseData(
        opened.with_options(stages=opened.adapter.transfer_stages(opened.network)), few, val, progress
    )
    cells |= run_default(bench, default, beside_paper=not default_only)
    write_json(folder / RESULTS, results | summarise(cells, setup["benchmark"]))

    from hypermix_fast.reproduction.page import render

    saved: dict[str, Any] = read_json(folder / RESULTS)
    with atomic(folder / REPORT) as scratch:
        scratch.write_text(render(saved), encoding="utf-8")
    return saved


def _screened(
    base: ImageSet, val: ImageSet, test: ImageSet, backbone: BackboneSource | None, shots: int
) -> ImageSet:
    """Check both splits by their pictures. Gives the validation set without copies and training images."""
    earlier = hashes_from_text(history_of(backbone).get("training_images", ""))
    learned = np.concatenate([earlier, hash_images(base)])
    if seen_classes(test.labels, find_among(hash_images(test), learned, test.labels)).any():
        raise InputError(_NEEDS_NEW_CLASSES.format("test"))
    if (rows := unseen_rows(val, hash_images(val), learned, shots + QUERIES)) is None:
        raise InputError(_NEEDS_NEW_CLASSES.format("validation"))
    return val.select(rows)


def _run_paper(bench: Workbench, data: BaseData, cells: Cells) -> dict[str, Any]:
    results: dict[str, Any] = {"searches": [], "best_steps": {}}
    for n_shot in (5, 10):
        experiments = PaperExperiments(bench, data, n_shot)
        experiments.run()
        results["searches"] += experiments.searches
        results["best_steps"] |= experiments.best_steps
        for row, tests in experiments.cells.items():
            cells.setdefault(row, {}).update(tests)
    return results | {"spectra": bench.job("spectra", partial(covariance_spectra, bench, data))}


def _record_setup(path: Path, setup: dict[str, Any]) -> None:
    """Add to the record of what this folder's results come from, which a later call must match."""
    before = check_header(read_json(path), path, "reproduction") if path.exists() else header("reproduction")
    if before["format"] == 1:
        raise InputError(
            f"{path.parents[1]} holds results of version 0.1, which measured FPR@90 in each episode alone: "
            "choose another folder"
        )
    check_same(setup | before, setup, path.parents[1], "Choose another folder")
    write_json(path, before | setup)


def _benchmark(test: ImageSet) -> str | None:
    """Which of the paper's data sets has these test classes. miniImageNet's are WordNet ids."""
    if set(test.classes) == set(SPLITS["test"].split()):
        return "CIFAR-FS"
    return "miniImageNet" if len(test.classes) == 20 and "n01930112" in test.classes else None


def _name(backbone: Backbone) -> str:
    network = backbone.adapter.describe(backbone.network)
    if network["kind"] != "resnet12":
        return str(network["name"])
    return f"ResNet-12 of widths {'/'.join(map(str, network['widths']))} with {network['pooling']} pooling"


def _recipe(source: BackboneSource) -> str:
    settings = history_of(source).get("settings", {})
    if settings.get("command") != "pretrain":
        return "trained elsewhere"
    rotated = "each image four ways" if settings["all_turns"] else f"{settings['turned_share']:.0%} of images"
    optimizer = {"muon": "Muon", "sgd": "SGD"}[settings["optimizer"]]
    return f"pretrained for {settings['epochs']:g} epochs with {optimizer}, rotating {rotated}"


def _differences(
    budget: Budget, backbone: Backbone, source: BackboneSource, setup: dict[str, Any]
) -> list[str]:
    return [
        f"The backbone is {_name(backbone)}, {_recipe(source)}. The paper's is a ResNet-12 of widths "
        "64/160/320/640 with average pooling, pretrained for 200 epochs with SGD, rotating each image "
        "four ways.",
        f"The backbone sees training images in {setup['precision']}, and validation and test images in fp32.",
        f"Hypernetworks train for {budget.steps:,} steps on cached features of unaugmented images, and mix "
        "those features. The paper trains for 10,000 steps on augmented images, and mixes the images.",
        f'The rows marked "input space" augment and mix images as the paper does, for {budget.input_steps:,} '
        "steps, at 5 shots only, with the settings that the feature-space search chose. Their gains are "
        "over their own MSP row.",
        "The backbone stays frozen under a hypernetwork; the paper says that fine-tuning it helps somewhat.",
        f"ProtoNet methods fine-tune the backbone for {budget.finetune_steps:,} steps in input space, with "
        "AdamW at 1e-5, BatchNorm in eval mode, and the hypernetwork's choices for OE and ODIN.",
        "Every run keeps its best state on the validation classes, which may be its start.",
        f"The search keeps the best validation AUROC after {budget.search_steps:,} steps in feature space. "
        f"ODIN's runs on {budget.odin_search_episodes:,} episodes.",
        f"Tests have {budget.episodes:,} episodes; the paper's have 400. Mixed outliers are even mixes of "
        "two images, tested at 10 shots: the paper states neither.",
        "The default model is not in the paper. It is trained once, at 5 shots, and scores by its top logit. "
        + ("Only its last row averages in the mirror image's features." if backbone.mirror else ""),
    ]
