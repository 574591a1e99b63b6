"""The validation episodes that pick a run's best checkpoint."""

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data import ImageSet
from hypermix_fast.engines.engine import embed_images
from hypermix_fast.engines.torch_engine import TorchEngine
from hypermix_fast.evaluation.detectors import prepare
from hypermix_fast.evaluation.embedded import Embedded
from hypermix_fast.evaluation.evaluator import measure
from hypermix_fast.evaluation.protocols import MetaTest, Sampled
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.prediction.fallback import HISTORY_KEY, measure_fallback

EPISODES = 2000


class Validation:
    """The same episodes of the paper's protocol each time, at fewer ways if the classes are too few."""

    def __init__(self, images: ImageSet, n_way: int, n_shot: int) -> None:
        test = MetaTest(n_way=max(2, min(n_way, len(images.classes) - 1)), n_shot=n_shot)
        self.images, self.episodes = images, Sampled(test, EPISODES, images.labels, images.classes)

    def __call__(self, model: HyperMix, features: Floats | None = None) -> dict[str, float]:
        """Pass the images' `features` if the backbone has not changed."""
        embedded = self._embed(model, features)
        results = measure(embedded, self.episodes, EPISODES, prepare(None, embedded.engine, 1)[0])
        return {name: 100 * float(results[name].mean()) for name in ("accuracy", "auroc")}

    def store_thresholds(self, model: HyperMix, features: Floats | None = None) -> None:
        """Record the thresholds that `predict` uses when a support set is too small to give its own."""
        embedded = self._embed(model, features)
        model.history[HISTORY_KEY] = measure_fallback(embedded.engine, embedded.features, self.images.labels)

    def _embed(self, model: HyperMix, features: Floats | None) -> Embedded:
        engine = TorchEngine(model.head, model.backbone, model.backbone.mean.device, score=model.score)
        return Embedded(engine, embed_images(engine, self.images) if features is None else features)


def at_most(images: ImageSet, per_class: int | None) -> ImageSet:
    """Keep up to `per_class` images of each class, evenly spaced through it."""
    if per_class is None:
        return images
    sizes = np.bincount(images.labels)[images.labels]
    place = np.arange(len(images)) - np.searchsorted(images.labels, images.labels)
    return images.select(np.flatnonzero(place * per_class % sizes < per_class))
