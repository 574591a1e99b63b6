"""Scoring users' images and labels with an exported model: ragged episodes, and a fixed support set."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import repeat, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats, as_array
from hypermix_fast.common.errors import InputError, check_choice
from hypermix_fast.common.machine import ahead
from hypermix_fast.data import ImageSource, Resize, each_image, open_support, read_images
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.failures import raise_failures
from hypermix_fast.data.images.pixels import Pixels, is_array
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.engines.batching import chunk_size
from hypermix_fast.engines.onnx import folder as files
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.engines.support import FittedSupport

_GROUP_IMAGES = 1024


class SupportSet:
    """One support set, whose weights stay on the device. `EpisodeScorer.with_support` makes it.

    The attribute `classes` holds its labels, one for each logit.

    Args:
        engine: The scorer that runs the model.
        images: The S support images, or any kind of labelled data.
        labels: Numbers or text [S], or soft labels [S, N]. Leave them out for labelled data.
    """

    def __init__(self, engine: Engine, images: Any, labels: Any = None) -> None:
        if labels is None:
            images = open_support(images)
            labels = np.array(images.classes)[images.labels]
        pixels, numbers, self.classes = _read_support(each_image(images), labels, engine.resize)
        self._support = FittedSupport(engine, engine.embed(pixels), numbers)

    def score(self, images: Iterable[ImageSource], output: str | None = None) -> tuple[Floats, NDArray[Any]]:
        """Return the scores [Q] and the predicted labels [Q] of Q images.

        Args:
            images: Paths, Pillow images or arrays of any size, a folder, or any other kind of data.
            output: The name of a score, or "logits". The default is the model's own score.
        """
        score = choose_score(self._support.engine, output)
        none = np.empty((0, len(self.classes)) if score == "logits" else 0, np.float32), self.classes[:0]
        scores, labels = zip(none, *self._batches(images, score, None), strict=True)
        return np.concatenate(scores), np.concatenate(labels)

    def stream(
        self, images: Iterable[ImageSource], output: str | None = None, batch_size: int = 64
    ) -> Iterator[tuple[Any, Any]]:
        """Yield (score, predicted label) for each image in turn, in bounded memory.

        Args:
            images: Any iterable of paths, Pillow images or arrays, even an endless one.
            output: The name of a score, or "logits". The default is the model's own score.
            batch_size: How many images are scored together.
        """
        for scores, labels in self._batches(images, choose_score(self._support.engine, output), batch_size):
            yield from zip(scores.tolist(), labels.tolist(), strict=True)

    def _batches(
        self, images: Iterable[ImageSource], score: str, size: int | None
    ) -> Iterator[tuple[Floats, NDArray[Any]]]:
        for batch in self._support.score_images(each_image(images), score, size):
            raise_failures(batch.images.failures)
            yield batch.scores, self.classes[batch.best]


class _Episode(NamedTuple):
    support: Pixels
    labels: NDArray[Any]  # One-hot or soft, [S, N].
    classes: NDArray[Any]
    queries: Pixels


class _Group(NamedTuple):
    """Episodes padded to one shape. A padded support image has no weight, and a padded query is dropped."""

    episodes: list[_Episode]
    pixels: Pixels
    support: Indices
    labels: Floats
    queries: Indices


def score_images(
    engine: Engine, support: Any, labels: Any, queries: Any, score: str | None
) -> tuple[Any, Any]:
    """See `EpisodeScorer.score`."""
    score = choose_score(engine, score)
    counts = [
        len(part) for part in (support, labels, queries) if hasattr(part, "__len__") and not is_path(part)
    ]
    if len(counts) < 3 or len(set(counts)) > 1 or not counts[0]:
        raise InputError(
            "the support images, their labels and the query images each need one entry for every episode; "
            "for one support set, use with_support"
        )
    episodes = (_read_episode(i, support[i], labels[i], queries[i], engine.resize) for i in range(counts[0]))
    groups = _groups(episodes, max(_GROUP_IMAGES, chunk_size(engine.hardware, engine.image_size)))
    # The next group is read while this one is scored.
    ready = takewhile(bool, ahead(repeat(partial(next, groups, None))))
    results = (result for group in ready if group for result in _score_group(engine, group, score))
    scores, predictions = map(list, zip(*results, strict=True))
    if not is_array(queries):
        return scores, predictions
    ways = {part.shape[1] for part in scores} if score == "logits" else set()
    if len(ways) > 1:  # A class that an episode lacks never wins.
        scores = [
            np.pad(part, [(0, 0), (0, max(ways) - part.shape[1])], constant_values=-np.inf) for part in scores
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


def _read_episode(number: int, support: Any, labels: Any, queries: Any, size: Resize) -> _Episode:
    try:
        pixels, labels, classes = _read_support(support, labels, size)
        soft = labels if labels.ndim == 2 else labels[:, None] == np.arange(len(classes))
        return _Episode(pixels, soft, classes, read_images(queries, size))
    except InputError as error:
        raise InputError(f"episode {number}: {error}") from error


def _read_support(
    images: Iterable[ImageSource], labels: Any, size: Resize
) -> tuple[Pixels, NDArray[Any], NDArray[Any]]:
    """Return pixels [S, H, W, 3], class numbers [S] or soft labels [S, N], and each class's label."""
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


def _groups(episodes: Iterable[_Episode], limit: int) -> Iterator[_Group]:
    """Gather episodes into groups of at most `limit` images, padding included."""
    group: list[_Episode] = []
    largest = 0
    for episode in episodes:
        size = len(episode.support) + len(episode.queries)
        if group and (len(group) + 1) * max(largest, size) > limit:
            yield _padded(group)
            group, largest = [], 0
        group.append(episode)
        largest = max(largest, size)
    yield _padded(group)


def _padded(episodes: list[_Episode]) -> _Group:
    shots, ways, asked = np.array([(*episode.labels.shape, len(episode.queries)) for episode in episodes]).T
    labels = np.zeros((len(episodes), shots.max(), ways.max()), np.float32)
    for row, episode in enumerate(episodes):
        labels[row, : shots[row], : ways[row]] = episode.labels

    def rows(starts: Indices, counts: Indices) -> Indices:
        places = np.arange(counts.max())
        return np.where(places < counts[:, None], starts[:, None] + places, 0)

    ends = np.cumsum(shots + asked)
    pixels = np.concatenate([part for episode in episodes for part in (episode.support, episode.queries)])
    return _Group(episodes, pixels, rows(ends - asked - shots, shots), labels, rows(ends - asked, asked))


def _score_group(engine: Engine, group: _Group, score: str) -> Iterator[tuple[Floats, NDArray[Any]]]:
    table = engine.encode(engine.embed(group.pixels))
    scores, best = engine.score_episodes(table, group.support, group.queries, score, group.labels)
    for row, episode in enumerate(group.episodes):
        asked, ways = len(episode.queries), len(episode.classes)
        own = scores[row, :asked, :ways] if score == "logits" else scores[row, :asked]
        yield own, episode.classes[best[row, :asked]]
