"""Timing whole commands on a folder of photos, and comparing their answers."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import torch

import hypermix_fast as hm
from bench.photos.figures import quality
from bench.photos.sets import class_folders
from bench.timing import cli, python
from hypermix_fast.engines.cache import LIMIT_VARIABLE

GROUPS = "predict", "again", "export", "one"
FAST_SETTING = "--image-size", "154"
_SHOTS = 5

Rows = Iterator[tuple[str, dict]]


class Run(NamedTuple):
    """One process: its time, its JSON answers in order of path, and the photos that it embedded."""

    seconds: float
    answers: list[dict]
    embedded: int | None


def prepare_exports(model: str, data: Path, work: Path) -> dict[str, Path]:
    """The model's exports by precision. They are made once. int8 is calibrated on validation classes."""
    folders = {
        precision: work / f"export-{Path(model).name.replace(':', '-')}-{precision}"
        for precision in ("fp32", "int8")
    }
    photos = [min(folder.glob("train_*")) for folder in class_folders(data, "grocery", "validation")]
    for precision, folder in folders.items():
        if not folder.exists():
            options = {"calibrate": photos} if precision == "int8" else {}
            hm.export_onnx(model, folder, precision=precision, device="cpu", **options)
    return folders


class Race:
    """A job of `count` grocery photos, laid out in the folder `scratch`. Each of `GROUPS` is a method."""

    def __init__(self, model: str, data: Path, work: Path, scratch: Path, count: int) -> None:
        self.model, self.data, self.work, self.scratch, self.count = model, data, work, scratch, count
        self.support, self.queries = scratch / "support", scratch / "queries"
        rng, folders = np.random.default_rng(0), class_folders(data, "grocery", "report")
        folders = rng.permutation(folders)[: max(3, count // 20)]  # A small trial gets few classes too.
        known = folders[: round(2 * len(folders) / 3)]
        shots = [rng.permutation(sorted(folder.glob("train_*"))) for folder in known]
        self.spare = [photos[_SHOTS] for photos in shots]
        _copy([photo for photos in shots for photo in photos[:_SHOTS]], self.support)
        tests = [photo for folder in folders for photo in sorted(folder.glob("test_*"))]
        _copy(rng.choice(tests, count, replace=False), self.queries)

    def predict(self) -> Rows:
        size = hm.FewShotClassifier(self.model, device="cpu").engine.image_size
        script = self._script("with_timm", self.model.removeprefix("timm:"), size)
        yield "default", self._row(self._first, script, self._exact)
        yield "fp32", self._row(self._exact, script, self._exact)
        yield "fast", self._row(self._predict("fast", *FAST_SETTING), script, self._exact)

    def again(self) -> Rows:
        """Each change is made to the first run's job, and then run on the cache that the runs so far left."""
        first, _ = self._first, self._exact
        more, moved = (shutil.copytree(self.support, self.scratch / name) for name in ("more", "moved"))
        _copy(self.spare, more)
        one, other = sorted(moved.iterdir())[:2]
        min(one.iterdir()).rename(other / "moved.jpg")
        changes = {
            "support": (more, [], len(self.spare)),
            "labels": (moved, [], 0),
            "threshold": (self.support, ["--keep", 0.95], 0),
        }
        for name, (support, options, new) in changes.items():
            ours = self._predict("default", *options, support=support)
            exact = self._predict("fp32", "--precision", "fp32", *options, support=support)
            yield name, self._row(ours, first, exact) | {"new": new}

    def export(self) -> Rows:
        exports = prepare_exports(self.model, self.data, self.work)
        arguments = "predict", exports["int8"], self.queries, "--support", self.support, "--device", "cpu"
        ours = self._run("int8", "hypermix_fast", *arguments, "--json")
        streams = sorted({1, torch.get_num_threads()}) if find_spec("openvino") else []
        peers = [self._script("with_openvino", exports["fp32"] / "backbone.onnx", each) for each in streams]
        yield "int8", self._row(ours, min(peers, key=lambda run: run.seconds, default=None), self._exact)

    def one(self) -> Rows:
        """The support features are random, which changes the answers but not the work."""
        photo, saved = min(self.queries.glob("*/*")), self.scratch / "classifier"
        with patch.dict(os.environ, {LIMIT_VARIABLE: "0"}):  # Else only the first call would embed the photo.
            classifier = hm.FewShotClassifier(self.model, device="cpu")
            shape = self.count * _SHOTS, classifier.embed(photo).shape[1]
            features = np.random.default_rng(0).standard_normal(shape, np.float32)
            classifier.fit_features(features, np.arange(len(features)) // _SHOTS).save(saved)
            engine = classifier.engine
            sides = (
                lambda: classifier.predict(photo),
                lambda: engine.embed(hm.read_images([photo], engine.resize)),
            )
            yield "call", self._in_turns(*sides, self.count // 10)
            ours = partial(cli, "predict", saved, photo, "--device", "cpu")
            alone = partial(python, "-m", "bench.photos.scripts.backbone_alone", saved, photo)
            yield "process", self._in_turns(ours, alone, self.count // 300)

    @cached_property
    def _first(self) -> Run:
        return self._predict("default")

    @cached_property
    def _exact(self) -> Run:
        return self._predict("fp32", "--precision", "fp32")

    def _predict(self, cache: str, *options: object, support: Path | None = None) -> Run:
        arguments = (
            self.model,
            self.queries,
            "--support",
            support or self.support,
            "--device",
            "cpu",
            "--json",
        )
        return self._run(cache, "bench.photos.scripts.counted", "predict", *arguments, *options)

    def _script(self, name: str, *arguments: object) -> Run:
        return self._run(name, f"bench.photos.scripts.{name}", *arguments, self.support, self.queries)

    def _run(self, cache: str, module: str, *arguments: object) -> Run:
        """Runs that name the same `cache` share a feature cache, which the first of them finds empty."""
        with patch.dict(os.environ, HYPERMIX_FAST_CACHE=str(self.scratch / f"cache-{cache}")):
            start = time.perf_counter()
            output = python("-m", module, *arguments)
            seconds = time.perf_counter() - start
        lines = [json.loads(line) for line in output.splitlines()]
        embedded = lines.pop()["embedded"] if "embedded" in lines[-1] else None
        assert len(lines) == self.count, f"{module} labelled {len(lines)} photos"
        return Run(seconds, sorted(lines, key=lambda answer: answer["path"]), embedded)

    def _row(self, ours: Run, baseline: Run | None, exact: Run) -> dict:
        same = [
            one["label"] == other["label"] for one, other in zip(ours.answers, exact.answers, strict=True)
        ]
        sides = {"ours": ours, "baseline": baseline, "fp32": exact}
        row = {name: self._side(run) for name, run in sides.items() if run}
        return row | {"same": 100 * float(np.mean(same)), "count": self.count}

    def _side(self, run: Run) -> dict:
        number = {folder.name: number for number, folder in enumerate(self.support.iterdir())}
        columns = (
            (number[a["best"]], a["score"], number.get(Path(a["path"]).parent.name, -1)) for a in run.answers
        )
        metrics = quality(*map(np.array, zip(*columns, strict=True)))
        return {"seconds": run.seconds, "embedded": run.embedded} | metrics

    def _in_turns(self, ours: Callable, baseline: Callable, rounds: int) -> dict:
        """The median time of each side. Taking turns spreads the machine's noise over both."""
        times = {"ours": [], "baseline": []}
        for _ in range(max(1, rounds)):
            for side, function in zip(times.values(), (ours, baseline), strict=True):
                start = time.perf_counter()
                function()
                side.append(time.perf_counter() - start)
        return {name: {"seconds": float(np.median(side))} for name, side in times.items()} | {
            "count": self.count
        }


def _copy(photos: list[Path], folder: Path) -> None:
    for photo in photos:
        (folder / photo.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, folder / photo.parent.name)
