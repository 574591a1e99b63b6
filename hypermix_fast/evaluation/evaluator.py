"""The one evaluator, for every engine."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hypermix_fast.common.arrays import Floats, as_array, check_finite
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.progress import track
from hypermix_fast.data import DataSource, ImageSet, open_split
from hypermix_fast.data.episodes import Episodes, Indices, Outliers
from hypermix_fast.engines.engine import Engine, ModelSource, embed_images, open_engine
from hypermix_fast.evaluation.detectors import Detector, prepare
from hypermix_fast.evaluation.embedded import Embedded, EpisodeBatch
from hypermix_fast.evaluation.metrics import auroc, fpr_at_tpr
from hypermix_fast.evaluation.protocols import EpisodeSource, MetaTest, Sampled
from hypermix_fast.evaluation.replay import Replayed, check_episodes_file, write_episodes
from hypermix_fast.evaluation.report import METRICS, Report

if TYPE_CHECKING:
    from hypermix_fast.models.heads import Head

_DETECTOR_FLOATS = 2**20


def evaluate(
    model: ModelSource,
    data: DataSource,
    *,
    episodes: int | None = None,
    seed: int = 0,
    n_way: int = 5,
    n_shot: int = 5,
    protocol: str = "paper",
    detector: Detector | None = None,
    noise: float = 0.0,
    outliers: Outliers = "novel",
    split: str = "test",
    head: str | None = None,
    image_size: int | None = None,
    precision: str | None = None,
    device: str = "auto",
    save_episodes: StrPath | None = None,
    replay: StrPath | None = None,
    progress: bool = False,
) -> Report:
    """Meta-test a model: a saved or exported folder, "timm:NAME", a HyperMix model, or a backbone module.

    Only the images that the episodes use are decoded, and each is embedded once. The same images and seed
    give the same episodes on every engine. `head` swaps the model's for one that needs no training.
    """
    start = time.perf_counter()
    images = open_split(data, split)
    test = MetaTest(protocol, n_way, n_shot, noise, outliers, seed)
    if replay and (test != MetaTest() or episodes):
        raise InputError("a replay runs its file's episodes: leave out the options that draw episodes")
    if save_episodes:
        check_episodes_file(save_episodes)
    source = Replayed(replay, images) if replay else Sampled(test, episodes, images.labels, images.classes)
    engine = open_engine(model, device=device, image_size=image_size, head=head, precision=precision)
    name = _name(detector or engine.default_score)
    detector, engine = prepare(detector, engine, source.settings["n_shot"])

    used = _used(source, images)
    embedded = Embedded.of(engine, embed_images(engine, images, used, progress), images, used)
    rows = np.zeros(len(images), np.int64)
    rows[used] = np.arange(len(used))
    results = measure(embedded, (block.renumber(rows) for block in source), source.count, detector, progress)
    if save_episodes:
        write_episodes(save_episodes, source, images)
    settings = source.settings | {"detector": name, "novel_classes": _novel(images, engine)}
    return Report(results, engine.name, time.perf_counter() - start, settings)


def evaluate_features(
    features: ArrayLike,
    labels: ArrayLike,
    *,
    n_way: int = 5,
    n_shot: int = 5,
    episodes: int | None = None,
    seed: int = 0,
    head: "Head | str" = "cosine",
    protocol: str = "paper",
    detector: Detector | None = None,
    noise: float = 0.0,
    device: str = "auto",
    progress: bool = False,
) -> Report:
    """Meta-test anyone's features [n, D] with labels [n], with a model's `head` or an untrained one."""
    from hypermix_fast.engines.torch_engine import feature_engine

    start = time.perf_counter()
    features, labels = as_array(features), as_array(labels)
    if features.ndim != 2 or not features.size or labels.shape != features.shape[:1]:
        raise InputError(f"features must be [n, D] and labels [n], not {features.shape} and {labels.shape}")
    features = features.astype(np.float32, copy=False)
    check_finite(features)
    if (labels != labels).any():
        raise InputError("some labels are NaN")
    source = Sampled(MetaTest(protocol, n_way, n_shot, noise, seed=seed), episodes, labels)
    engine = feature_engine(head, features.shape[1], device)
    settings = source.settings | {"detector": _name(detector or engine.default_score)}
    detector, _ = prepare(detector, engine, n_shot)
    results = measure(Embedded(engine, features), source, source.count, detector, progress)
    return Report(results, engine.name, time.perf_counter() - start, settings)


def measure(
    embedded: Embedded, blocks: Iterable[Episodes], count: int, detector: Detector, progress: bool = False
) -> dict[str, Floats]:
    """Each metric for each of `count` episodes, which index the rows of `embedded`."""
    results = np.empty((len(METRICS), count))
    done = 0
    with track("Scoring episodes", count, progress) as advance:
        for correct, known, unknown in score_blocks(embedded, blocks, detector):
            values = correct.mean(1), auroc(known, unknown), fpr_at_tpr(known, unknown)
            results[:, done : done + len(known)] = values
            done += len(known)
            advance(len(known))
    return dict(zip(METRICS, results, strict=True))


def score_blocks(
    embedded: Embedded, blocks: Iterable[Episodes], detector: Detector
) -> Iterator[tuple[Any, Floats, Floats]]:
    """A few episodes at a time: which known queries were right, their scores, and the unknowns' scores."""
    for block in blocks:
        view, block = embedded.with_mixes(block) if block.partner.size else (embedded, block)
        scored: Iterable[tuple[Floats, Indices]]
        if isinstance(detector, str):
            scored = [view.engine.score_episodes(view.table, block.support, block.queries, detector)]
        else:
            each = (block.support[0].size + block[:1].queries.size) * view.features.shape[1]
            size = max(1, _DETECTOR_FLOATS // each)
            scored = (_detect(view, block[i : i + size], detector) for i in range(0, len(block), size))
        targets = block.targets
        for scores, best in scored:
            yield best[:, : len(targets)] == targets, scores[:, : len(targets)], scores[:, len(targets) :]


def _detect(
    embedded: Embedded, episodes: Episodes, detector: Callable[[EpisodeBatch], ArrayLike]
) -> tuple[Floats, Indices]:
    queries = episodes.queries
    logits, best = embedded.engine.score_episodes(embedded.table, episodes.support, queries, "logits")
    scores = as_array(detector(EpisodeBatch(logits, episodes.support, queries, embedded)))
    if scores.shape != queries.shape:
        raise InputError(f"the detector must return scores of shape {queries.shape}, not {scores.shape}")
    return scores, best


def _used(source: EpisodeSource, images: ImageSet) -> Indices:
    used = np.zeros(len(images), bool)
    for block in source:
        for part in block.parts():
            used[part] = True
        if used.all():
            break
    return np.flatnonzero(used)


def _novel(images: ImageSet, engine: Engine) -> bool:
    trained_on = engine.history.get("training_classes", ())
    return images.novel and not (images.named and set(images.classes).intersection(trained_on))


def _name(detector: Detector) -> str:
    return detector if isinstance(detector, str) else getattr(detector, "__name__", type(detector).__name__)
