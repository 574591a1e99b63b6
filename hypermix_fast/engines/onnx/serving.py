"""Scoring users' images and labels with an exported model: ragged episodes, and a fixed support set."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats, as_array
from hypermix_fast.common.errors import InputError, check_choice
from hypermix_fast.data import ImageSource, read_images
from hypermix_fast.data.images.batches import refuse
from hypermix_fast.data.images.pixels import Pixels, is_array
from hypermix_fast.data.images.reading import describe, is_path
from hypermix_fast.engines.onnx import folder as files
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.engines.support import FittedSupport

_GROUP_IMAGES = 1024  # padding included


class SupportSet:
    """One support set, whose weights stay on the device. `classes` are its labels, one for each logit."""

    def __init__(self, engine: Engine, images: Iterable[ImageSource], labels: Any) -> None:
        pixels, numbers, self.classes = _read_support(images, labels, engine.image_size)
        self._support = FittedSupport(engine, engine.embed(pixels), numbers)

    def score(self, images: Iterable[ImageSource], output: str | None = None) -> tuple[Floats, NDArray[Any]]:
        """Q images -> (scores [Q], predicted labels [Q])."""
        output = choose_score(self._support.engine, output)
        none = np.empty((0, len(self.classes)) if output == "logits" else 0, np.float32), self.classes[:0]
        scores, labels = zip(none, *self._batches(images, output, None), strict=True)
        return np.concatenate(scores), np.concatenate(labels)

    def stream(
        self, images: Iterable[ImageSource], output: str | None = None, batch_size: int | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """Yield (score, predicted label) for each image in turn, in bounded memory."""
        for scores, labels in self._batches(images, choose_score(self._support.engine, output), batch_size):
            yield from zip(scores.tolist(), labels.tolist(), strict=True)

    def _batches(
        self, images: Iterable[ImageSource], score: str, size: int | None
    ) -> Iterator[tuple[Floats, NDArray[Any]]]:
        for batch in self._support.score_images(images, score, size):
            failures = batch.images.failures
            refuse([(describe(source, f"image {row}"), reason) for row, source, reason in failures])
            yield batch.scores, self.classes[batch.best]


class _Episode(NamedTuple):
    support: Pixels
    labels: Floats
    classes: NDArray[Any]
    queries: Pixels


def score_images(
    scorer: Engine, support: Any, labels: Any, queries: Any, output: str | None
) -> tuple[Any, Any]:
    """See `EpisodeScorer.score`."""
    output = choose_score(scorer, output)
    counts = [
        len(part) for part in (support, labels, queries) if hasattr(part, "__len__") and not is_path(part)
    ]
    if len(counts) < 3 or len(set(counts)) > 1 or not counts[0]:
        raise InputError(
            "the support images, their labels and the query images each need one entry for every episode; "
            "for one support set, use with_support"
        )
    episodes = (
        _read_episode(i, support[i], labels[i], queries[i], scorer.image_size) for i in range(counts[0])
    )
    results = (result for group in _groups(episodes) for result in _score_group(scorer, group, output))
    scores, predictions = map(list, zip(*results, strict=True))
    if not is_array(queries):
        return scores, predictions
    if output == "logits":  # A class that an episode lacks never wins.
        ways = max(part.shape[1] for part in scores)
        scores = [
            np.pad(part, [(0, 0), (0, ways - part.shape[1])], constant_values=-np.inf) for part in scores
        ]
    return np.stack(scores), np.stack(predictions)


def choose_score(engine: Engine, score: str | None) -> str:
    score = score or engine.default_score
    check_choice("score", score, (*files.SCORE_OUTPUTS, "logits"))
    return score


def check_soft_labels(labels: Floats) -> None:
    """Soft labels [..., S, N] must give each episode a class."""
    if not (np.isfinite(labels) & (labels >= 0)).all():
        raise InputError("soft labels must be finite, and not negative")
    if not labels.any((-2, -1)).all():
        raise InputError("an episode's soft labels are all zero, so it has no class")


def _read_episode(number: int, support: Any, labels: Any, queries: Any, size: int) -> _Episode:
    try:
        pixels, labels, classes = _read_support(support, labels, size)
        soft = labels if labels.ndim == 2 else labels[:, None] == np.arange(len(classes))
        return _Episode(pixels, soft, classes, read_images(queries, size))
    except InputError as error:
        raise InputError(f"episode {number}: {error}") from error


def _read_support(
    images: Iterable[ImageSource], labels: Any, size: int
) -> tuple[Pixels, NDArray[Any], NDArray[Any]]:
    """-> pixels [S, H, W, 3], class numbers [S] or soft labels [S, N], and each class's label."""
    pixels, labels = read_images(images, size), as_array(labels)
    if not len(pixels):
        raise InputError("there are no support images")
    if labels.ndim not in (1, 2) or len(labels) != len(pixels):
        raise InputError(f"labels must be [{len(pixels)}] or [{len(pixels)}, N], not {list(labels.shape)}")
    if labels.ndim == 2:
        soft = labels.astype(np.float32)
        check_soft_labels(soft)
        return pixels, soft, np.arange(soft.shape[1])
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise InputError("the labels hold NaN or infinity")
    classes, columns = np.unique(labels, return_inverse=True)
    return pixels, columns, classes


def _groups(episodes: Iterable[_Episode]) -> Iterator[list[_Episode]]:
    group: list[_Episode] = []
    largest = 0
    for episode in episodes:
        size = len(episode.support) + len(episode.queries)
        if group and (len(group) + 1) * max(largest, size) > _GROUP_IMAGES:
            yield group
            group, largest = [], 0
        group.append(episode)
        largest = max(largest, size)
    yield group


def _score_group(scorer: Engine, group: list[_Episode], output: str) -> Iterator[tuple[Floats, NDArray[Any]]]:
    """Pad the episodes to one shape. A padded support image has no weight, and a padded query is dropped."""
    sizes = [(*episode.labels.shape, len(episode.queries)) for episode in group]
    most_shots, most_ways, most_asked = np.max(sizes, 0)
    support = np.zeros((len(group), most_shots), np.int64)
    queries = np.zeros((len(group), most_asked), np.int64)
    labels = np.zeros((len(group), most_shots, most_ways), np.float32)
    start = 0
    for row, (shots, ways, asked) in enumerate(sizes):
        support[row, :shots], queries[row, :asked] = np.split(start + np.arange(shots + asked), [shots])
        labels[row, :shots, :ways] = group[row].labels
        start += shots + asked
    pixels = np.concatenate([part for episode in group for part in (episode.support, episode.queries)])
    scores, best = scorer.score_episodes(
        scorer.encode(scorer.embed(pixels)), support, queries, output, labels
    )
    for row, (_, ways, asked) in enumerate(sizes):
        own = scores[row, :asked, :ways] if output == "logits" else scores[row, :asked]
        yield own, group[row].classes[best[row, :asked]]
