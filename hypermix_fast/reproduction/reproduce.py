"""Run every experiment, continuing where an earlier run stopped, and write the results."""

from dataclasses import asdict, replace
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
from hypermix_fast.models.config import check_header, header
from hypermix_fast.models.devices import DeviceName, pick_device, use_bf16
from hypermix_fast.models.sources import BackboneSource, history_of, open_backbone, trained_classes
from hypermix_fast.reproduction.default_experiments import run_default
from hypermix_fast.reproduction.differences import backbone_name, differences
from hypermix_fast.reproduction.features import RememberedData
from hypermix_fast.reproduction.paper_experiments import PaperExperiments, covariance_spectra
from hypermix_fast.reproduction.results import summarise
from hypermix_fast.reproduction.workbench import TESTS, Budget, Cells, Workbench, draw_episodes
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.decoded import decode_once
from hypermix_fast.training.holdout import at_most, unseen_rows
from hypermix_fast.training.meta_data import VALIDATION_PER_CLASS
from hypermix_fast.training.pretrain import pretrain
from hypermix_fast.training.processes import seeded
from hypermix_fast.training.run import check_same, describe_inputs
from hypermix_fast.training.settings import TrainSettings
from hypermix_fast.training.validation import QUERIES, Validation

RESULTS, REPORT, WORK, SETUP = "results.json", "report.html", "work", "setup.json"
_LEAST = {"input_steps": 0, "finetune_steps": 0, "episodes": 2, "slow_episodes": 2, "seed": 0}
_NEEDS_NEW_CLASSES = "reproduce needs a {} split whose classes are apart from those that it trains on"


def reproduce(
    data: DataSource,
    out: StrPath,
    *,
    backbone: BackboneSource | None = None,
    image_size: int | None = None,
    steps: int = 10_000,
    search_steps: int = 2000,
    input_steps: int | None = None,
    finetune_steps: int = 100,
    episodes: int = 600,
    slow_episodes: int = 100,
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
        input_steps: Training steps for the rows that augment and mix images, as the paper does. With 0 those
            rows are left out. The default is `steps` on a GPU, and 0 on a CPU, where they would take hours.
        finetune_steps: Steps of one episode for the rows that fine-tune the backbone. 0 leaves them out.
        episodes: The episodes of each test.
        slow_episodes: How many of those episodes to use where the backbone must run again: for ODIN, and for
            a fine-tuned backbone. ODIN's search uses a fifth as many.
        default_only: Run only the default model's ablation.
        seed: Decides the training runs and the episodes.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: Whether to show progress on stderr.

    Returns:
        The content of results.json.
    """
    if not find_spec("matplotlib"):
        raise InputError("the report's figures need matplotlib: pip install matplotlib")
    target = pick_device(device)
    if input_steps is None:
        input_steps = steps if target.type == "cuda" else 0
    budget = Budget(steps, search_steps, input_steps, finetune_steps, episodes, slow_episodes, seed)
    for name, value in asdict(budget).items():
        check_range(name, value, _LEAST.get(name, 1))
    budget = replace(budget, slow_episodes=min(slow_episodes, episodes))
    with claim(out) as output:
        _check_folder(output)
        return _reproduce(data, output.folder, backbone, image_size, budget, default_only, target, progress)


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
    for name in ("5 shots",) if default_only else ("40% noise", "INE-INE"):
        draw_episodes(TESTS[name], test, episodes, seed)
    shots = 5 if default_only else 10
    Validation(val, 5, shots)
    val = _screened(base, at_most(val, VALIDATION_PER_CLASS), test, backbone, shots)

    _record_setup(folder / WORK / SETUP, {})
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
    setup |= {"backbone_name": backbone_name(opened), "benchmark": benchmark_of(test)}
    setup |= {"default_only": default_only, "precision": "bf16" if use_bf16("auto", target) else "fp32"}
    _record_setup(folder / WORK / SETUP, setup)

    if not default_only:  # The paper's rows read each image many times.
        base, val, test = (decode_once(images, opened.resize, progress) for images in (base, val, test))
    bench = Workbench(folder / WORK, opened, test, budget, progress)
    cells: Cells = {}
    results = header("reproduction") | {"setup": setup}
    if not default_only:
        plain = RememberedData(bench.memory, opened.with_options(stages=1, mirror=False), base, val, progress)
        results |= _run_paper(bench, plain, setup["benchmark"], cells)
        results["differences"] = differences(budget, setup, history_of(backbone), test)
    few = at_most(base, TrainSettings().images_per_class)
    joined = opened.with_options(stages=opened.adapter.transfer_stages(opened.network))
    default = RememberedData(bench.memory, joined, few, val, progress)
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


def _run_paper(bench: Workbench, data: BaseData, benchmark: str | None, cells: Cells) -> dict[str, Any]:
    results: dict[str, Any] = {"searches": [], "best_steps": {}}
    for n_shot in (5, 10):
        experiments = PaperExperiments(bench, data, n_shot, benchmark)
        experiments.run()
        results["searches"] += experiments.searches
        results["best_steps"] |= experiments.best_steps
        for row, tests in experiments.cells.items():
            cells.setdefault(row, {}).update(tests)
    return results | {"spectra": bench.job("spectra", partial(covariance_spectra, bench, data))}


def _record_setup(path: Path, setup: dict[str, Any]) -> None:
    """Add to the record of what this folder's results come from, which a later call must match."""
    before = check_header(read_json(path), path, "reproduction") if path.exists() else header("reproduction")
    if "steps" in before and "slow_episodes" not in before:
        raise InputError(
            f"{path.parents[1]} holds results of an earlier version, whose experiments were different: "
            "choose another folder"
        )
    check_same(setup | before, setup, path.parents[1], "Choose another folder")
    write_json(path, before | setup)


def benchmark_of(test: ImageSet) -> str | None:
    """Which of the paper's data sets has these test classes. miniImageNet's are WordNet ids."""
    if set(test.classes) == set(SPLITS["test"].split()):
        return "CIFAR-FS"
    return "miniImageNet" if len(test.classes) == 20 and "n01930112" in test.classes else None
