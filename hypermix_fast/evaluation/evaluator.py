"""The one evaluator, for every engine."""

import time
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hypermix_fast.common.arrays import as_array, check_finite
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.data import DataSource, open_split
from hypermix_fast.data.episodes import Outliers
from hypermix_fast.engines.engine import ModelSource, open_engine
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.evaluation.detectors import Detector, needs_of, prepare
from hypermix_fast.evaluation.embedded import Embedded
from hypermix_fast.evaluation.pool import Pool
from hypermix_fast.evaluation.protocols import MetaTest, Sampled
from hypermix_fast.evaluation.replay import Replayed, check_episodes_file, write_episodes
from hypermix_fast.evaluation.report import Report
from hypermix_fast.evaluation.scoring import Method, measure

if TYPE_CHECKING:
    from hypermix_fast.models.heads import Head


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
    method: Method | None = None,
    noise: float = 0.0,
    outliers: Outliers = "novel",
    split: str = "test",
    head: "Head | str | None" = None,
    image_size: int | None = None,
    precision: str | None = None,
    device: str = "auto",
    save_episodes: StrPath | None = None,
    replay: StrPath | None = None,
    progress: bool = False,
) -> Report:
    """Measure a model's accuracy, AUROC and FPR@90 over random few-shot episodes.

    Only the images that the episodes use are decoded, and each is embedded once. The same images and seed
    give the same episodes on every engine. Copies of a picture never meet in an episode.

    Args:
        model: A saved or exported folder, a name such as "timm:NAME", a model in memory, or a bare module.
        data: A path in any layout, an `ImageSet`, an (images, labels) pair, a torch Dataset, or a mapping of
            splits.
        episodes: How many to draw. The default is 400, or 600 in the open-set protocol.
        seed: Decides the episodes.
        n_way: The known classes in an episode.
        n_shot: The support images of each class.
        protocol: "paper" or "open-set", which differ in their queries.
        detector: What scores a query as known or unknown: a name, or a function of an `EpisodeBatch`. The
            default is the model's own score, or "msp" with a `method`.
        method: Your own few-shot method, in place of the model's head. It is called for each episode with
            numpy arrays: support features [S, D], their labels [S] in 0..N-1, and query features [Q, D] in
            shuffled order. It returns logits [Q, N].
        noise: The share of each class's support images to replace with images of a class outside the episode.
        outliers: The unknown queries: "novel" for other classes, "ine-ooe" for mixes of an in-episode image
            with an outside one, or "ine-ine" for mixes of two in-episode images.
        split: "train", "val" or "test". Data without splits is used whole.
        head: A `Head`, or the name of one that needs no training, in place of the model's.
        image_size: The side in pixels, if not the model's own. A bare module needs it.
        precision: The backbone's number type: "fp32", which is exact, "fp16" or "bf16". The default is the
            fastest one that gives the same figures on the device.
        device: "auto", "cpu", "cuda" or "cuda:N".
        save_episodes: A new file in which to list each episode's images.
        replay: Such a file, whose episodes are run in place of random ones.
        progress: Whether to show progress on stderr.
    """
    start = time.perf_counter()
    images = open_split(data, split)
    test = MetaTest(protocol, n_way, n_shot, noise, outliers, seed)
    if replay and (test != MetaTest() or episodes):
        raise InputError("a replay runs its file's episodes: leave out the options that draw episodes")
    if save_episodes:
        check_episodes_file(save_episodes)
    source = Replayed(replay, images) if replay else Sampled(test, episodes, images.labels, images.classes)
    _check_method(method, head, detector)
    engine = open_engine(model, device=device, image_size=image_size, head=head, precision=precision)
    detector, engine, names = _choose(detector, method, engine, source.settings["n_shot"])

    pool = Pool(engine, images, source, progress)
    metrics = measure(pool.embedded, pool, source.count, detector, progress, method)
    settings = source.settings | names | pool.findings()
    if save_episodes:
        write_episodes(save_episodes, pool.episodes, images)
    return Report(metrics.per_episode, metrics.fpr90, engine.name, time.perf_counter() - start, settings)


def evaluate_features(
    features: ArrayLike,
    labels: ArrayLike,
    *,
    n_way: int = 5,
    n_shot: int = 5,
    episodes: int | None = None,
    seed: int = 0,
    head: "Head | str | None" = None,
    protocol: str = "paper",
    detector: Detector | None = None,
    method: Method | None = None,
    noise: float = 0.0,
    device: str = "auto",
    progress: bool = False,
) -> Report:
    """`evaluate`, on features that you have computed yourself.

    Args:
        features: An array or tensor [n, D].
        labels: The class of each row, as numbers or text.
        n_way: The known classes in an episode.
        n_shot: The support images of each class.
        episodes: How many to draw. The default is 400, or 600 in the open-set protocol.
        seed: Decides the episodes.
        head: A `Head`, or the name of one that needs no training. The default is "cosine".
        protocol: "paper" or "open-set", which differ in their queries.
        detector: What scores a query as known or unknown, as for `evaluate`.
        method: Your own few-shot method, as for `evaluate`.
        noise: The share of each class's support images to replace with images of a class outside the episode.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: Whether to show progress on stderr.
    """
    from hypermix_fast.engines.torch_engine import feature_engine

    start = time.perf_counter()
    features, labels = as_array(features), as_array(labels)
    if features.ndim != 2 or not features.size or labels.shape != features.shape[:1]:
        raise InputError(f"features must be [n, D] and labels [n], not {features.shape} and {labels.shape}")
    features = features.astype(np.float32, copy=False)
    check_finite(features)
    source = Sampled(MetaTest(protocol, n_way, n_shot, noise, seed=seed), episodes, labels)
    _check_method(method, head, detector)
    engine: Engine = feature_engine("cosine" if head is None else head, features.shape[1], device)
    detector, engine, names = _choose(detector, method, engine, n_shot)
    metrics = measure(Embedded(engine, features), source, source.count, detector, progress, method)
    seconds = time.perf_counter() - start
    return Report(metrics.per_episode, metrics.fpr90, engine.name, seconds, source.settings | names)


def _check_method(method: object, head: object, detector: Detector | None) -> None:
    if method is None:
        return
    if not callable(method):
        raise InputError(
            f"method must be a function from support features, labels and query features to logits, "
            f"not {method!r}. To use one of our heads, pass head="
        )
    if head is not None:
        raise InputError("your method takes the place of a head, so pass only one of the two")
    if needs_of(detector) == "gradients":
        raise InputError("this detector differentiates the model's head, so it cannot go with your method")


def _choose(
    detector: Detector | None, method: Method | None, engine: Engine, n_shot: int
) -> tuple[Detector, Engine, dict[str, Any]]:
    """The detector, the engine that it needs, and the names for the report."""
    if detector is None:
        detector = engine.default_score if method is None else "msp"
    names = {"detector": _name(detector), "user_method": None if method is None else _name(method)}
    return *prepare(detector, engine, n_shot), names


def _name(function: object) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
