"""The one evaluator, for every engine."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath, check_new_file
from hypermix_fast.common.version import __version__
from hypermix_fast.data import DataSource
from hypermix_fast.data.episodes import Outliers
from hypermix_fast.data.sets.cache import digest
from hypermix_fast.engines.engine import ModelSource, open_engine
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.evaluation.details import detailed
from hypermix_fast.evaluation.detectors import Detector, needs_of, prepare
from hypermix_fast.evaluation.embedded import Embedded
from hypermix_fast.evaluation.pool import Pool
from hypermix_fast.evaluation.protocols import MetaTest
from hypermix_fast.evaluation.replay import Replayed, episodes_digest, write_episodes
from hypermix_fast.evaluation.report import Report
from hypermix_fast.evaluation.scoring import Method, Metrics, measure
from hypermix_fast.evaluation.selection import FeatureSelection, Selection, name_of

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
    n_query: int | None = None,
    n_unknown: int | None = None,
    unknown_classes: int | None = None,
    unknown_data: DataSource | None = None,
    skip_small_classes: bool = False,
    details: bool = False,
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
        episodes: How many to draw. The default is 400 in the paper's protocol, and 600 in the others.
        seed: Decides the episodes.
        n_way: The known classes in an episode.
        n_shot: The support images of each class.
        protocol: "paper", "open-set" or "closed-set", which set the defaults of the next three options.
        n_query: The known queries of each class: 2 in the paper's protocol, and 15 in the others.
        n_unknown: The unknown queries in an episode. The default is `n_query` for each unknown class, or else
            as many as the known ones. With 0 the test is closed-set, and measures only accuracy.
        unknown_classes: How many classes those come from: 5 in the open-set protocol. With 0, which is the
            default in the paper's protocol and with `unknown_data`, they come from all others.
        unknown_data: A second data set to take the unknown queries from, or images with no labels. Classes
            and pictures that `data` has too are left out of it.
        skip_small_classes: Leave out the classes that have too few different pictures for an episode.
        details: Also give AUPR, OSCR, FPR@95, each class's accuracy, the confusions, and each query's answer.
            This keeps all queries in memory.
        detector: What scores a query as known or unknown: a name, or a function of an `EpisodeBatch`. The
            default is the model's own score, or "msp" with a `method`.
        method: Your own few-shot method, in place of the model's head. It is called for each episode with
            numpy arrays: support features [S, D], their labels [S] in 0..N-1, and query features [Q, D] in
            shuffled order. It returns logits [Q, N].
        noise: The share of each class's support images to replace with images of a class outside the episode.
        outliers: The unknown queries: "novel" for other classes, "ine-ooe" for mixes of an in-episode image
            with an outside one, or "ine-ine" for mixes of two in-episode images.
        split: "train", "val" or "test". Data without splits is used whole. It applies to `unknown_data` too.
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
    test = MetaTest(protocol, n_way, n_shot, noise, outliers, seed, n_query, n_unknown, unknown_classes)
    if replay and (test != MetaTest() or episodes or skip_small_classes):
        raise InputError("a replay runs its file's episodes: leave out the options that draw episodes")
    if save_episodes:
        check_new_file(save_episodes)
    _check_method(method, head, detector)
    selection = Selection(data, unknown_data, split, test, skip_small_classes)
    images = selection.images
    source = Replayed(replay, images) if replay else selection.sample(episodes)
    engine = open_engine(model, device=device, image_size=image_size, head=head, precision=precision)
    detector, engine, names = _choose(detector, method, engine, source.settings["n_shot"])

    pool = Pool(engine, images, selection.own, source, progress)
    metrics = measure(pool.embedded, pool, source.count, detector, progress, method, details)
    settings = source.settings | names | pool.findings() | selection.record() | engine.describe()
    settings |= {"model": name_of(model), "image_size": engine.image_size}
    if save_episodes:
        write_episodes(save_episodes, pool.episodes, images)
    if file := replay or save_episodes:
        settings["episodes_digest"] = episodes_digest(file)
    more = {}
    if details:
        shown, classes = np.array(images.names(pool.used), object), np.array(images.classes, object)
        more = detailed(metrics, shown, images.labels[pool.used], classes)
    return _report(metrics, engine, start, settings, more)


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
    n_query: int | None = None,
    n_unknown: int | None = None,
    unknown_classes: int | None = None,
    unknown_features: ArrayLike | None = None,
    skip_small_classes: bool = False,
    details: bool = False,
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
        episodes: How many to draw. The default is 400 in the paper's protocol, and 600 in the others.
        seed: Decides the episodes.
        head: A `Head`, or the name of one that needs no training. The default is "cosine".
        protocol: "paper", "open-set" or "closed-set", as for `evaluate`.
        n_query: The known queries of each class.
        n_unknown: The unknown queries in an episode, or 0 for a closed-set test.
        unknown_classes: How many classes those come from, or 0 for all others.
        unknown_features: Features [m, D] of other data, to take the unknown queries from.
        skip_small_classes: Leave out the classes that have too few rows for an episode.
        details: Also give the further figures and each query's answer, as for `evaluate`.
        detector: What scores a query as known or unknown, as for `evaluate`.
        method: Your own few-shot method, as for `evaluate`.
        noise: The share of each class's support images to replace with images of a class outside the episode.
        device: "auto", "cpu", "cuda" or "cuda:N".
        progress: Whether to show progress on stderr.
    """
    from hypermix_fast.engines.torch_engine import feature_engine

    start = time.perf_counter()
    test = MetaTest(protocol, n_way, n_shot, noise, "novel", seed, n_query, n_unknown, unknown_classes)
    _check_method(method, head, detector)
    selection = FeatureSelection(features, labels, unknown_features, test, skip_small_classes)
    source, table = selection.sample(episodes), selection.features
    engine: Engine = feature_engine("cosine" if head is None else head, table.shape[1], device)
    detector, engine, names = _choose(detector, method, engine, n_shot)
    metrics = measure(Embedded(engine, table), source, source.count, detector, progress, method, details)
    settings = source.settings | names | selection.record | engine.describe()
    # The features stand for the backbone, so that two models' features of the same images can be compared.
    settings |= {"model": "features", "weights": digest([selection.checksum, settings["weights"]])}
    settings |= {"image_size": None}
    more = detailed(metrics, selection.rows, selection.labels, selection.classes) if details else {}
    return _report(metrics, engine, start, settings, more)


def _report(
    metrics: Metrics, engine: Engine, start: float, settings: dict[str, Any], more: dict[str, Any]
) -> Report:
    # An option may have been given as a numpy number, which JSON cannot hold.
    plain = {
        name: value.item() if isinstance(value, np.generic) else value for name, value in settings.items()
    }
    plain["version"], seconds = __version__, time.perf_counter() - start
    return replace(Report(metrics.per_episode, metrics.fpr90, engine.name, seconds, plain), **more)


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
    names["head"] = engine.head_name if method is None else None
    return *prepare(detector, engine, n_shot), names


def _name(function: object) -> str:
    return function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
