"""The images that a test uses: embedded once, with their copies and the model's training images found."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data import ImageSet
from hypermix_fast.data.episodes import Episodes, Indices
from hypermix_fast.data.images.identity import Hashes, find_among, group_copies, hashes_from_text
from hypermix_fast.engines.embedding import embed_and_hash
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.evaluation.copies import CopiesApart
from hypermix_fast.evaluation.embedded import Embedded
from hypermix_fast.evaluation.protocols import EpisodeSource

UNKNOWN = "unknown:"  # This starts the names of a second set's images and classes.
# Public data sets repeat a few pictures under different classes. The model has trained on a class when it has
# seen at least two of its images, and either this share of them or this many.
_TRAINED_SHARE, _TRAINED_COUNT = 0.05, 30


class Pool:
    """Embeds the images that `source` uses. Iterating gives its episodes as rows of `embedded`.

    The images after the first `own` are a second set of unknowns, which holds no copies.
    """

    def __init__(
        self, engine: Engine, images: ImageSet, own: int, source: EpisodeSource, progress: bool
    ) -> None:
        self.images, self.own, self.groups = images, own, np.arange(len(images))
        self.rows = np.full(len(images), -1)
        self.used: Indices = np.empty(0, np.int64)
        parts: list[tuple[Floats, Hashes]] = []
        self.episodes = CopiesApart(source, images, self.groups)
        # An image that replaces a copy may be new, and may be a copy itself.
        while len(new := self._missing()):
            parts.append(embed_and_hash(engine, images, new, progress and not parts))
            self.rows[new] = len(self.used) + np.arange(len(new))
            self.used = np.concatenate([self.used, new])
            self.hashes = np.concatenate([hashes for _, hashes in parts])
            self.is_own = self.used < own
            mine = self.used[self.is_own]
            self.groups[mine] = mine[group_copies(self.hashes[self.is_own], images.labels[mine])]
            self.episodes = CopiesApart(source, images, self.groups)
        features = np.concatenate([features for features, _ in parts])
        self.embedded = Embedded.of(engine, features, images, self.used)

    def __iter__(self) -> Iterator[Episodes]:
        return (block.renumber(self.rows) for block in self.episodes)

    def _missing(self) -> Indices:
        wanted = self.rows >= 0
        for block in self.episodes:
            if wanted.all():
                break
            for part in block.parts():
                wanted[part] = True
        return np.flatnonzero(wanted & (self.rows < 0))

    def findings(self) -> dict[str, Any]:
        """What a report says of the images, once the episodes have been scored."""
        images = self.images
        novel, trained = self._novelty(self.is_own, images.labels[: self.own])
        found = {"novel_classes": images.novel and novel, "training_images": trained}
        if not self.is_own.all():
            novel, trained = self._novelty(~self.is_own, images.labels[self.own :])
            found |= {"novel_unknowns": novel, "unknown_training_images": trained}
        copies = int(np.count_nonzero(self.groups != np.arange(len(images))))
        return found | {"copies": copies, "replaced_images": self.episodes.replaced}

    def _novelty(self, rows: NDArray[np.bool_], classes: Indices) -> tuple[bool, int]:
        """Whether the model trained on none of these classes, and on how many of these embedded rows."""
        history, labels = self.embedded.engine.history, self.images.labels[self.used[rows]]
        trained = find_among(self.hashes[rows], hashes_from_text(history.get("training_images", "")), labels)
        names = {self.images.classes[label].removeprefix(UNKNOWN) for label in np.unique(classes)}
        by_name = self.images.named and names.intersection(history.get("training_classes", ()))
        return not (by_name or seen_classes(labels, trained).any()), int(trained.sum())


def seen_classes(labels: Indices, seen: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """For each class, whether training has `seen` enough of its images to make it a training class."""
    enough = np.clip(_TRAINED_SHARE * np.bincount(labels), 2, _TRAINED_COUNT)
    return np.asarray(np.bincount(labels, seen) >= enough)
