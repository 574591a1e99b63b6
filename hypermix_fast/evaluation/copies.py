"""Keeping copies of one picture out of the same episode."""

from collections.abc import Iterator

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet
from hypermix_fast.data.episodes import Episodes, Indices
from hypermix_fast.evaluation.protocols import EpisodeSource

SKIP_ADVICE = "`evaluate` leaves such classes out with --skip-small-classes (skip_small_classes=True)"


class CopiesApart:
    """The episodes of `source`, in which no picture appears twice.

    Images with the same number in `groups` [n] show one picture. Where an episode repeats a picture, the next
    image of the same class takes the later place. Every other episode stays as it was drawn. After a full
    pass, `replaced` is the number of places that changed.
    """

    def __init__(self, source: EpisodeSource, images: ImageSet, groups: Indices) -> None:
        self.source, self.images, self.groups = source, images, groups
        self.count, self.settings, self.replaced = source.count, source.settings, 0
        self.may_repeat = False
        self._checks = source.may_repeat or bool((groups != np.arange(len(groups))).any())
        self._sizes = np.bincount(images.labels)
        self._starts = self._sizes.cumsum() - self._sizes

    def __iter__(self) -> Iterator[Episodes]:
        self.replaced = 0
        return map(self._separated, self.source) if self._checks else iter(self.source)

    def _separated(self, block: Episodes) -> Episodes:
        drawn = block.flat()
        rows, steps = drawn.copy(), np.zeros_like(drawn)
        ordered = np.sort(self.groups[rows], axis=1)
        pending = np.flatnonzero((ordered[:, 1:] == ordered[:, :-1]).any(1))
        while len(pending):
            groups = self.groups[rows[pending]]
            order = groups.argsort(axis=1, kind="stable")
            episode, place = np.nonzero(np.diff(np.take_along_axis(groups, order, 1), axis=1) == 0)
            repeats = pending[episode], order[episode, place + 1]
            labels = self.images.labels[rows[repeats]]
            steps[repeats] += 1
            for label in labels[steps[repeats] >= self._sizes[labels]]:
                raise self._too_few(label)
            starts = self._starts[labels]
            rows[repeats] = starts + (rows[repeats] - starts + 1) % self._sizes[labels]
            pending = pending[np.unique(episode)]
        self.replaced += int(np.count_nonzero(steps))
        return block.with_flat(rows)

    def _too_few(self, label: int) -> InputError:
        different = len(np.unique(self.groups[self.images.labels == label]))
        return InputError(
            f"class {self.images.classes[label]!r} has too few different pictures for an episode: its "
            f"{self._sizes[label]:,} images show {different:,}, and copies may not meet in an episode. "
            f"Add pictures, or use fewer shots. {SKIP_ADVICE}"
        )
