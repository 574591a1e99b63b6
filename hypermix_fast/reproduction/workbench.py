"""What every experiment shares: one backbone's features, the episodes, and a folder of finished jobs."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.files import read_json, write_json
from hypermix_fast.common.outputs import Output
from hypermix_fast.common.progress import note
from hypermix_fast.data import ImageSet
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.identity import group_copies
from hypermix_fast.data.sets.cache import digest
from hypermix_fast.data.sets.hashing import hash_images
from hypermix_fast.engines.embedding import embed_images
from hypermix_fast.engines.torch_engine import TorchEngine
from hypermix_fast.evaluation.copies import CopiesApart
from hypermix_fast.evaluation.detectors import Detector, prepare
from hypermix_fast.evaluation.embedded import Embedded
from hypermix_fast.evaluation.protocols import MetaTest, Sampled
from hypermix_fast.evaluation.scoring import measure, score_blocks
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.devices import using
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.processes import World
from hypermix_fast.training.run import Run
from hypermix_fast.training.settings import train_settings
from hypermix_fast.training.train import meta_train

# Row name -> test name -> each episode's accuracy and AUROC, and the test's FPR@90.
# A row may also hold "scores".
Cells = dict[str, dict[str, Any]]

NOISES = {f"{round(100 * share)}% noise": share for share in (0.1, 0.2, 0.3, 0.4)}
TESTS = {
    "1 shot": MetaTest(n_shot=1),
    "5 shots": MetaTest(),
    "10 shots": MetaTest(n_shot=10),
    "15 ways": MetaTest(n_way=15),
    "INE-OOE": MetaTest(n_shot=10, outliers="ine-ooe"),
    "INE-INE": MetaTest(n_shot=10, outliers="ine-ine"),
    **{name: MetaTest(n_shot=10, noise=share) for name, share in NOISES.items()},
}
_SCORED_EPISODES = 1000


@dataclass(frozen=True)
class Budget:
    steps: int  # a method, in feature space
    search_steps: int  # a candidate of the grid search
    input_steps: int  # a method, in input space with the backbone frozen
    finetune_steps: int  # a ProtoNet method, which trains the backbone
    episodes: int
    seed: int

    @property
    def odin_search_episodes(self) -> int:
        return max(2, self.episodes // 10)


class Workbench:
    def __init__(self, folder: Path, test: ImageSet, budget: Budget, progress: bool) -> None:
        self.folder, self.test_images, self.budget, self.progress = folder, test, budget, progress
        self._features: dict[tuple[Backbone, ImageSet, type], Floats] = {}
        self._groups: dict[ImageSet, Indices] = {}

    def job(self, name: str, work: Callable[[], Any]) -> Any:
        """The result of `work`, which runs only if no earlier run finished it."""
        path = self.folder / f"{quote(name, safe=' ,=()')}.json"
        if not path.exists():
            note(f"== {name}", self.progress)
            write_json(path, work())
            self._clear_runs()
        return read_json(path)

    def _clear_runs(self) -> None:
        """Delete the finished job's models. Anything else that has been put among them stays."""
        for folder in self.folder.glob("training/*/"):
            Output(folder).remove()
            with suppress(OSError):
                folder.rmdir()
                folder.parent.rmdir()

    def train(self, data: BaseData, preset: str, **changes: Any) -> HyperMix:
        """Meta-train, from the checkpoint of the interrupted job if there is one."""
        settings = train_settings(preset, data.backbone.image_size, {"seed": self.budget.seed} | changes)
        if settings.finetune:
            shared, data = data, BaseData(copy.deepcopy(data.backbone), data.train, data.val)
            data.pixels = shared.pixels
        # A kill between a job's result and its clean-up leaves a run behind, so each has a folder of its own.
        out = (
            self.folder / "training" / digest([asdict(settings), data.backbone.widths, data.backbone.mirror])
        )
        world = World(data.backbone.mean.device)
        run = Run(world, asdict(settings), out, resume=True, progress=self.progress)
        with using(world.device), run:
            return meta_train(data, settings, run)

    def test(self, model: HyperMix, test: str, detector: Detector | None = None) -> dict[str, Any]:
        return self.measure(model, TESTS[test], detector, self.test_images, self.budget.episodes)

    def measure(
        self, model: HyperMix, test: MetaTest, detector: Detector | None, images: ImageSet, count: int
    ) -> dict[str, Any]:
        embedded, detector = self._embed(model, images, detector)
        metrics = measure(embedded, self._apart(test, images, count), count, detector, self.progress)
        values = {name: values.tolist() for name, values in metrics.per_episode.items()}
        return values | {"fpr90": asdict(metrics.fpr90)}

    def scores(self, model: HyperMix) -> dict[str, list[float]]:
        """The 5-shot scores of known and unknown queries, pooled over episodes."""
        embedded, detector = self._embed(model, self.test_images, None)
        episodes = self._apart(MetaTest(), self.test_images, min(self.budget.episodes, _SCORED_EPISODES))
        _, known, unknown = (
            np.concatenate(part) for part in zip(*score_blocks(embedded, episodes, detector), strict=True)
        )
        return {"known": known.ravel().tolist(), "unknown": unknown.ravel().tolist()}

    def episodes(self, test: MetaTest, images: ImageSet, count: int) -> Sampled:
        return Sampled(replace(test, seed=self.budget.seed), count, images.labels, images.classes)

    def _apart(self, test: MetaTest, images: ImageSet, count: int) -> CopiesApart:
        if images not in self._groups:
            self._groups[images] = group_copies(hash_images(images), images.labels)
        return CopiesApart(self.episodes(test, images, count), images, self._groups[images])

    def features(self, model: HyperMix) -> Floats:
        return self._embed(model, self.test_images, None)[0].features

    def _embed(
        self, model: HyperMix, images: ImageSet, detector: Detector | None
    ) -> tuple[Embedded, Detector]:
        backbone = model.backbone
        detector, engine = prepare(
            detector, TorchEngine(model.head, backbone, backbone.mean.device), n_shot=2
        )
        key = backbone, images, type(engine)
        if key not in self._features:
            self._features[key] = embed_images(engine, images, progress=self.progress)
        return Embedded.of(engine, self._features[key], images, np.arange(len(images))), detector

    def last_stage(self, data: BaseData) -> BaseData:
        """The same data with the backbone's last stage alone, cut from the features of all its stages."""
        narrow = BaseData(data.backbone.with_options(stages=1), data.train, data.val, self.progress)
        last = slice(-narrow.backbone.widths[0], None)
        narrow.train_features = data.train_features[:, last].copy()
        narrow.val_features = data.val_features[:, last].copy()
        whole = self.features(HyperMix(data.backbone, "cosine"))
        self._features[narrow.backbone, self.test_images, TorchEngine] = whole[:, last].copy()
        return narrow
