"""What every experiment shares: one backbone's features, the episodes, and a folder of finished jobs."""

from collections.abc import Callable, Iterable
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
from hypermix_fast.evaluation.copies import CopiesApart
from hypermix_fast.evaluation.detectors import Detector, needs_of, prepare
from hypermix_fast.evaluation.embedded import Embedded
from hypermix_fast.evaluation.evaluator import evaluate
from hypermix_fast.evaluation.protocols import MetaTest, Sampled
from hypermix_fast.evaluation.report import Report
from hypermix_fast.evaluation.scoring import Metrics, measure, score_blocks
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.devices import using
from hypermix_fast.models.heads import CosineHead, head_name
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.reproduction.features import FeatureMemory, RememberingEngine
from hypermix_fast.reproduction.objective import PaperObjective
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.fields import as_record
from hypermix_fast.training.loop import fit
from hypermix_fast.training.processes import World
from hypermix_fast.training.run import Run
from hypermix_fast.training.settings import train_settings
from hypermix_fast.training.train import meta_train, new_model

# Row name -> test name -> each episode's accuracy and AUROC, and the test's FPR@90.
# A row may also hold "scores" and "tuned".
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
FINE_TUNING_RATE = 1e-4  # At the paper's 1e-3, steps of one episode can wreck the backbone.


def draw_episodes(test: MetaTest, images: ImageSet, count: int, seed: int) -> Sampled:
    """A smaller `count` gives the first of the same episodes, so that all rows can be compared in pairs."""
    return Sampled(replace(test, seed=seed), count, images.labels, images.classes)


@dataclass(frozen=True)
class Budget:
    """The arguments of `reproduce` that have these names."""

    steps: int
    search_steps: int
    input_steps: int
    finetune_steps: int
    episodes: int
    slow_episodes: int
    seed: int

    @property
    def protonet_steps(self) -> int:
        """It starts as a good classifier, where a hypernetwork starts from random weights."""
        return max(1, self.steps // 5)

    @property
    def odin_search_episodes(self) -> int:
        return max(2, self.slow_episodes // 5)


class Workbench:
    def __init__(
        self, folder: Path, backbone: Backbone, test: ImageSet, budget: Budget, progress: bool
    ) -> None:
        self.folder, self.test_images, self.budget, self.progress = folder, test, budget, progress
        self.memory, self.world = FeatureMemory(backbone), World(backbone.mean.device)
        self._features: dict[tuple[ImageSet, int, bool], Floats] = {}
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
        """Delete the finished job's checkpoints. Anything else that has been put among them stays."""
        for folder in self.folder.glob("training/*/"):
            Output(folder).remove()
            with suppress(OSError):
                folder.rmdir()
                folder.parent.rmdir()

    def train_default(self, data: BaseData, **changes: Any) -> HyperMix:
        """What `train` gives with these changes to its default preset."""
        settings = train_settings("default", data.backbone.image_size, {"seed": self.budget.seed} | changes)
        with using(self.world.device), Run(self.world, None, progress=self.progress) as run:
            return meta_train(data, settings, run)

    def train_paper(self, data: BaseData, validations: int = 8, **changes: Any) -> HyperMix:
        """The paper's preset with these changes. It keeps the best validated state, or else the last."""
        settings = train_settings("paper", data.backbone.image_size, {"seed": self.budget.seed} | changes)
        model, identity = new_model(data.backbone, settings), as_record(settings)
        identity["head"] = head_name(settings.head)
        # Only a run that feeds images to the backbone is long enough to need checkpoints.
        out = self.folder / "training" / digest([identity]) if settings.mix_space == "input" else None
        run = Run(self.world, identity, out, resume=out is not None, progress=self.progress)
        with using(self.world.device), run:
            objective = PaperObjective(model, data, settings, validations)
            model.history["validation"] = fit(objective, run, settings.seed, validate_start=False)
        return model.eval()

    def test(self, model: HyperMix, tests: Iterable[str], detector: Detector | None = None) -> dict[str, Any]:
        """The figures of each of these `TESTS`."""
        count = self.budget.slow_episodes if needs_of(detector) == "gradients" else self.budget.episodes
        embedded, detector = self._embed(model, self.test_images, detector)
        return {test: self._measure(embedded, TESTS[test], count, detector) for test in tests}

    def test_tuned(self, model: HyperMix, n_shot: int) -> dict[str, Any]:
        """The figures of a model with a fine-tuned backbone, which has to embed the images again."""
        test: dict[str, Any] = {
            "episodes": self.budget.slow_episodes,
            "seed": self.budget.seed,
            "n_shot": n_shot,
        }
        test |= {"precision": "fp32", "device": str(self.world.device), "progress": self.progress}
        return _cell(evaluate(model, self.test_images, **test))

    def validation_auroc(self, model: HyperMix, images: ImageSet, n_shot: int, odin: Detector) -> float:
        embedded, count = self._embed(model, images, odin)[0], self.budget.odin_search_episodes
        return 100 * float(np.mean(self._measure(embedded, MetaTest(n_shot=n_shot), count, odin)["auroc"]))

    def _measure(self, embedded: Embedded, test: MetaTest, count: int, detector: Detector) -> dict[str, Any]:
        assert embedded.images
        episodes = self._apart(test, embedded.images, count)
        return _cell(measure(embedded, episodes, count, detector, self.progress))

    def scores(self, model: HyperMix) -> dict[str, list[float]]:
        """The 5-shot scores of known and unknown queries, pooled over episodes."""
        embedded, detector = self._embed(model, self.test_images, None)
        episodes = self._apart(MetaTest(), self.test_images, min(self.budget.episodes, _SCORED_EPISODES))
        _, known, unknown = (
            np.concatenate(part) for part in zip(*score_blocks(embedded, episodes, detector), strict=True)
        )
        return {"known": known.ravel().tolist(), "unknown": unknown.ravel().tolist()}

    def _apart(self, test: MetaTest, images: ImageSet, count: int) -> CopiesApart:
        if images not in self._groups:
            self._groups[images] = group_copies(hash_images(images), images.labels)
        return CopiesApart(draw_episodes(test, images, count, self.budget.seed), images, self._groups[images])

    def features(self, backbone: Backbone, images: ImageSet) -> Floats:
        key = images, backbone.stages, backbone.mirror
        if key not in self._features:
            engine = RememberingEngine(self.memory, CosineHead(backbone.widths), backbone)
            self._features[key] = embed_images(engine, images, progress=self.progress)
        return self._features[key]

    def _embed(
        self, model: HyperMix, images: ImageSet, detector: Detector | None
    ) -> tuple[Embedded, Detector]:
        backbone = model.backbone
        detector, engine = prepare(detector, RememberingEngine(self.memory, model.head, backbone), n_shot=2)
        if needs_of(detector) == "stages":
            backbone = self.memory.backbone.with_options(mirror=backbone.mirror)
        return Embedded.of(engine, self.features(backbone, images), images, np.arange(len(images))), detector


def _cell(metrics: Metrics | Report) -> dict[str, Any]:
    assert metrics.fpr90
    values = {name: metrics.per_episode[name].tolist() for name in ("accuracy", "auroc")}
    return values | {"fpr90": asdict(metrics.fpr90)}
