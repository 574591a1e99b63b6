"""The validation episodes that pick a run's best checkpoint, and the thresholds that a model stores."""

from typing import Any

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data import ImageSet
from hypermix_fast.data.images.identity import find_among, hashes_from_text
from hypermix_fast.engines.embedding import embed_images
from hypermix_fast.engines.torch_engine import TorchEngine
from hypermix_fast.evaluation.detectors import prepare
from hypermix_fast.evaluation.embedded import Embedded
from hypermix_fast.evaluation.protocols import MetaTest, Sampled
from hypermix_fast.evaluation.scoring import measure
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.prediction.fallback import HISTORY_KEY, measure_fallback
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.holdout import at_most, of_classes

EPISODES = 2000
QUERIES = 2  # from each known class, in the paper's protocol
SPARE_IMAGES, _TRAINED_PER_CLASS = 300, 20


class Validation:
    """The same episodes of the paper's protocol each time, at fewer ways if the classes are too few."""

    def __init__(self, images: ImageSet, n_way: int, n_shot: int) -> None:
        # The classes outside an episode must supply two unknown queries for each of its ways.
        sizes = np.sort(np.bincount(images.labels))
        ways = max((n for n in range(2, n_way + 1) if sizes[:-n].sum() >= 2 * n), default=2)
        test = MetaTest(n_way=ways, n_shot=n_shot)
        self.images, self.episodes = images, Sampled(test, EPISODES, images.labels, images.classes)

    def __call__(self, model: HyperMix, features: Floats | None = None) -> dict[str, float]:
        """Pass the images' `features` if the backbone has not changed."""
        engine = engine_for(model)
        embedded = Embedded(engine, embed_images(engine, self.images) if features is None else features)
        results = measure(embedded, self.episodes, EPISODES, prepare(None, engine, 1)[0])
        return {name: 100 * float(results.per_episode[name].mean()) for name in ("accuracy", "auroc")}


def measure_features(model: HyperMix, data: BaseData, *, frozen: bool, early: bool = False) -> dict[str, Any]:
    """The features of validation and spare images, under the names that `measure_fallback` has for them."""
    measured = _trained_and_held_out(data, model.history.get("training_images", ""), early)
    if data.val:
        features = data.val_features if frozen and not early else data.embed(data.val, early=early)
        measured |= {"features": features, "labels": data.val.labels}
    return measured


def store_thresholds(model: HyperMix, measured: dict[str, Any]) -> None:
    """Record the thresholds that `predict` uses when a support set cannot give its own."""
    if measured:
        model.history[HISTORY_KEY] = measure_fallback(engine_for(model), **measured)


def _trained_and_held_out(data: BaseData, learned: str, early: bool) -> dict[str, Any]:
    """Features and labels of some training images, and of unseen images of the same classes, if any exist."""
    spare = data.spare and of_classes(data.spare, data.train.classes)
    spare = spare and of_classes(spare, spare.classes[: SPARE_IMAGES // 2])
    if not spare:
        return {}
    spare = at_most(spare, SPARE_IMAGES // len(spare.classes))
    features, hashes = data.embed_and_hash(spare, early=early)
    unseen = ~find_among(hashes, hashes_from_text(learned), spare.labels)
    trained = of_classes(data.train, spare.classes)
    if not unseen.any() or not trained:
        return {}
    trained = at_most(trained, _TRAINED_PER_CLASS)
    labels = np.array([trained.classes.index(name) for name in spare.classes])[spare.labels]
    return {
        "trained": (data.embed(trained, early=early), trained.labels),
        "held_out": (features[unseen], labels[unseen]),
    }


def engine_for(model: HyperMix) -> TorchEngine:
    return TorchEngine(model.head, model.backbone, model.backbone.mean.device, score=model.score)
