"""The four photo sets: which photos are used, their features, and the random tasks drawn from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

import hypermix_fast as hm
from hypermix_fast.common.files import atomic
from hypermix_fast.data.sets.cache import digest

# The most photos that a class gives, by file name. Grocery's test_* photos are only ever queries, because
# its other photos include nearly equal shots.
SAMPLES = {
    "grocery": {"train_*": 22, "test_*": 10},
    "birds": {"*": 28},
    "caltech101": {"*": 28},
    "steel": {"*": 80},
}
SPLIT_SETS = "grocery", "birds", "caltech101"  # Steel has too few classes to set half of them aside.
SHOTS = 3, 5, 10, 20
_UNKNOWN_CLASSES, _QUERIES, _NEGATIVES = 10, 20, 10


class Task(NamedTuple):
    """`support`, `queries` and `negatives` are rows of a set. An unknown query's `truth` is -1."""

    support: np.ndarray
    labels: np.ndarray
    queries: np.ndarray
    truth: np.ndarray
    negatives: np.ndarray


def class_folders(data: Path, name: str, half: str) -> list[Path]:
    """The "validation" or the "report" classes of a set: every second one by name."""
    folders = sorted(path for path in (data / name).iterdir() if path.is_dir())
    if name == "birds":  # Half of the species. Runs of neighbours keep those that look alike together.
        folders = folders[:50] + folders[100:150]
    return folders[half == "report" :: 2] if name in SPLIT_SETS else folders


@dataclass(frozen=True)
class Photos:
    name: str
    files: list[Path]

    @classmethod
    def open(cls, data: Path, name: str, half: str) -> "Photos":
        rng, files = np.random.default_rng(0), []
        for folder in class_folders(data, name, half):
            for pattern, count in SAMPLES[name].items():
                found = sorted(folder.glob(pattern))
                files += [found[row] for row in rng.permutation(len(found))[:count]]
        return cls(name, files)

    @cached_property
    def labels(self) -> np.ndarray:
        return np.unique([file.parent.name for file in self.files], return_inverse=True)[1]

    @cached_property
    def ways(self) -> list[int]:
        """5 known classes, and two thirds of all. A set of 6 classes has only the second."""
        most = round(2 * (self.labels.max() + 1) / 3)
        return [5, most] if most > 5 else [most]

    def features(self, model: str, classifier: hm.FewShotClassifier, work: Path) -> np.ndarray:
        """What `classifier` makes of each photo. It is computed once for each model, and kept in `work`."""
        path = work / f"{self.name}-{digest([model, classifier.engine.name, *self.files])}.npy"
        if not path.exists():
            with atomic(path) as scratch:
                np.save(scratch, classifier.embed(self.files))
        return np.load(path)

    def tasks(self, ways: int, shots: int, draws: int) -> Iterator[Task]:
        """The same tasks on every call. With many ways there are a tenth as many: each has more queries."""
        rng = np.random.default_rng([ways, shots])
        for _ in range(draws if ways <= 5 else max(2, draws // 10)):
            classes = rng.permutation(self.labels.max() + 1)
            yield self._task(classes[: ways + _UNKNOWN_CLASSES] if ways <= 5 else classes, ways, shots, rng)

    @cached_property
    def _only_queries(self) -> np.ndarray:
        return np.array([file.name.startswith("test_") for file in self.files])

    def _task(self, classes: np.ndarray, ways: int, shots: int, rng: np.random.Generator) -> Task:
        """The first `ways` classes are known. The next two give negatives, or one if only two are left."""
        kinds = min(2, (len(classes) - ways) // 2)
        counts = [shots] * ways + [_NEGATIVES // kinds] * kinds + [0] * (len(classes) - ways - kinds)
        given, asked = [], []
        for label, count in zip(classes, counts, strict=True):
            rows = rng.permutation(np.flatnonzero(self.labels == label))
            apart = self._only_queries[rows]
            given.append(rows[~apart][:count])
            asked.append((rows[apart] if apart.any() else rows[count:])[:_QUERIES])
        labels, truth = (
            np.repeat(range(len(parts)), list(map(len, parts))) for parts in (given[:ways], asked)
        )
        support, queries, negatives = map(np.concatenate, (given[:ways], asked, given[ways:]))
        return Task(support, labels, queries, np.where(truth < ways, truth, -1), negatives)
