"""Episodes as indices into a labelled set, drawn in batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hypermix_fast.common.arrays import as_array
from hypermix_fast.common.errors import InputError, check_choice, check_range
from hypermix_fast.common.machine import ahead, count_cores

Indices = NDArray[np.int64]
Outliers = Literal["novel", "ine-ooe", "ine-ine"]

MAX_WAYS = 10_000
MAX_EPISODES = 100_000_000
_BLOCK_IMAGES = 2**17
_FEW = 16
_MAX_THREADS = 8


@dataclass(frozen=True)
class Episodes:
    """E episodes of N ways. Class n of an episode is row n of `support` and of `known`."""

    support: Indices  # [E, N, K]
    known: Indices  # [E, N, queries a class]
    unknown: Indices  # [E, U]
    partner: Indices  # [E, U], the other half of each mixed outlier; [E, 0] without mixing

    def __len__(self) -> int:
        return len(self.support)

    def __getitem__(self, rows: slice) -> "Episodes":
        return Episodes(*(part[rows] for part in self.parts()))

    def parts(self) -> list[Indices]:
        return [getattr(self, field.name) for field in fields(self)]

    @property
    def queries(self) -> Indices:
        """[E, Q]: the known queries class by class, then the unknown ones."""
        return np.concatenate([self.known.reshape(len(self), -1), self.unknown], axis=1)

    @property
    def targets(self) -> Indices:
        """The class of each known query, which is the same in every episode."""
        return np.arange(self.known.shape[1]).repeat(self.known.shape[2])

    def flat(self) -> Indices:
        """[E, images]: the support set class by class, the known queries likewise, then the rest."""
        return np.concatenate([part.reshape(len(self), -1) for part in self.parts()], axis=1)

    def with_flat(self, flat: Indices) -> "Episodes":
        """Episodes of the same shape, whose `flat()` is the given one."""
        pieces = np.split(flat, np.cumsum([part[0].size for part in self.parts()[:-1]]), axis=1)
        return Episodes(*(new.reshape(old.shape) for new, old in zip(pieces, self.parts(), strict=True)))

    def renumber(self, rows: Indices) -> "Episodes":
        return Episodes(*(rows[part] for part in self.parts()))


class EpisodeSampler:
    """Draws episodes in which no image appears twice.

    It also works as a DataLoader's `batch_sampler`. A batch is then one episode: the support images class by
    class, the known queries class by class, and the unknown queries.

    Args:
        labels: The class of each image, as numbers or text.
        n_way: The known classes in an episode.
        n_shot: The support images of each class.
        n_query: The known queries of each class.
        n_unknown: The queries from classes outside the episode.
        unknown_classes: How many classes those come from, in shares as equal as possible. With 0, they come
            from all others.
        unknown_labels: The class of each image of a second set, which then supplies the unknown queries.
            Its image i has the index `len(labels) + i`.
        noise: The share of each class's support to replace with images of one class outside the episode.
        outliers: "ine-ooe" gives each unknown query an in-episode `partner` to be mixed with. "ine-ine" makes
            both from in-episode images of different classes. "novel" gives no partners.
        class_names: The name of each label, for error messages.
        episodes: The length of an epoch, as a `batch_sampler`.
        seed: Decides the episodes, as a `batch_sampler`.
    """

    def __init__(
        self,
        labels: ArrayLike,
        *,
        n_way: int = 5,
        n_shot: int = 5,
        n_query: int = 2,
        n_unknown: int = 10,
        unknown_classes: int = 0,
        unknown_labels: ArrayLike | None = None,
        noise: float = 0.0,
        outliers: Outliers = "novel",
        class_names: Sequence[str] | None = None,
        episodes: int = 100,
        seed: int = 0,
    ) -> None:
        check_range("the number of episodes", episodes, 1, MAX_EPISODES)
        check_range("the seed", seed, 0)
        self.episodes, self.seed, self._epoch = episodes, seed, 0
        self._second_set = unknown_labels is not None
        needed = images_needed(
            n_way, n_shot, n_query, n_unknown, unknown_classes, noise, outliers, self._second_set
        )
        self.n_way, self.n_shot, self.n_query, self.n_unknown = n_way, n_shot, n_query, n_unknown
        self.unknown_classes, self.outliers = unknown_classes, outliers
        self.n_noisy = int(noise * n_shot + 0.5)
        if noise and not 0 < self.n_noisy < n_shot:
            raise InputError(f"noise {noise} would replace {self.n_noisy} of a class's {n_shot} shots")
        self._spare = _spare_images(n_way, n_unknown, outliers)
        self._per_class = n_shot + n_query + self._spare

        # The classes of a second set follow the `_own` ones.
        values, dense = index_labels(labels)
        self._own, names = len(values), values.tolist()
        if unknown_labels is not None:
            others, more = index_labels(unknown_labels)
            names, dense = names + others.tolist(), np.concatenate([dense, more + self._own])
        self._sizes, self._order = np.bincount(dense), np.argsort(dense, kind="stable")
        self._starts = self._sizes.cumsum() - self._sizes
        self._check_enough([class_names[v] if class_names else str(v) for v in names], needed)

    def _check_enough(self, names: list[str], fewest: tuple[int, int]) -> None:
        own, second = np.split(self._sizes, [self._own])
        n_unknown, classes = (0, 0) if self._second_set else (self.n_unknown, self.unknown_classes)
        others = max(classes + self.n_way * bool(self.n_noisy), min(n_unknown, 1))
        if len(own) < self.n_way + others:
            outside = f" plus {others} outside the episode" if others else ""
            raise InputError(
                f"too few classes: there are {len(own)}, and {self.n_way} ways{outside} "
                f"need {self.n_way + others}"
            )
        if self._second_set and (len(second) < self.unknown_classes or second.sum() < self.n_unknown):
            raise InputError(
                f"the unknown data has {second.sum():,} usable images in {len(second):,} classes, "
                f"and an episode needs {self.n_unknown:,} from {self.unknown_classes or 'any'} classes"
            )
        needed = np.repeat(fewest, [len(own), len(second)])
        if (short := needed - self._sizes).max() > 0:
            worst = int(short.argmax())
            raise InputError(
                f"class {names[worst]!r} has {self._sizes[worst]} images, "
                f"and {self.n_shot} shots plus the queries need {needed[worst]}"
            )
        left, wanted = np.sort(own)[: -self.n_way].sum(), n_unknown + self.n_way * self.n_noisy
        if left < wanted:
            raise InputError(
                f"too few classes: an episode needs {wanted} images from classes outside its {self.n_way}, "
                f"but those may hold only {left}. Add classes or images, or use fewer ways or queries"
            )

    def __len__(self) -> int:
        return self.episodes

    def __iter__(self) -> Iterator[list[int]]:
        """One epoch, as a DataLoader's `batch_sampler`. Each epoch draws new episodes."""
        rng = np.random.default_rng([self.seed, self._epoch, 1])
        self._epoch += 1
        for start in range(0, self.episodes, self._block_size):
            yield from self.sample(min(self._block_size, self.episodes - start), rng).flat().tolist()

    @property
    def _block_size(self) -> int:
        return max(1, _BLOCK_IMAGES // (self.n_way * self._per_class + self.n_unknown))

    def blocks(self, episodes: int, seed: int = 0) -> Iterator[Episodes]:
        """Yield episodes a block at a time, in bounded memory. A longer run starts with the same ones.

        Args:
            episodes: How many in all.
            seed: Decides the episodes.
        """
        check_range("the number of episodes", episodes, 1, MAX_EPISODES)
        check_range("the seed", seed, 0)
        size = self._block_size

        def draw(start: int) -> Episodes:
            return self.sample(size, np.random.default_rng([seed, start // size]))[: episodes - start]

        # A GPU scores episodes far faster than one core draws them. Each block has its own seed, so spare
        # cores can draw several at once.
        starts, threads = range(0, episodes, size), min(_MAX_THREADS, count_cores() // 2)
        if threads > 1 and len(starts) > threads:
            yield from ahead((partial(draw, start) for start in starts), threads)
        else:
            yield from map(draw, starts)

    def sample(self, count: int, rng: np.random.Generator) -> Episodes:
        """Draw episodes as indices: `support` [E, N, K], `known` [E, N, n_query] and `unknown` [E, U].

        Args:
            count: How many, E.
            rng: The source of randomness.
        """
        ways, shots = self.n_way, self.n_shot
        drawn = ways + self.unknown_classes * (not self._second_set) + ways * bool(self.n_noisy)
        classes = distinct(rng, np.full(count, self._own), drawn)
        inside = self._pick(rng, classes[:, :ways], self._per_class)
        support, known, spare = np.split(inside, [shots, shots + self.n_query], axis=2)
        noise = support[:, :, : self.n_noisy]
        if self.n_noisy:
            noise[:] = self._pick(rng, classes[:, -ways:], self.n_noisy)
        if self._second_set:
            unknown = self._pick_second(rng, count)
        elif self.unknown_classes:
            unknown = self._pick_shares(rng, classes[:, ways : ways + self.unknown_classes])
        else:
            unknown = self._pick_outside(rng, classes[:, :ways], noise.reshape(count, -1))

        # The spare images alternate between the classes, so neighbours in a row are never of the same class.
        spare = spare.transpose(0, 2, 1)
        partner = spare.reshape(count, -1)[:, : self.n_unknown]
        if self.outliers == "ine-ine":
            unknown = np.roll(spare[:, self._spare // 2 :], 1, axis=2).reshape(count, -1)[:, : self.n_unknown]
        return Episodes(support, known, unknown, partner).renumber(self._order)

    def _pick(self, rng: np.random.Generator, classes: Indices, count: int) -> Indices:
        """`count` different images of each class, as positions in class order."""
        picks = distinct(rng, self._sizes[classes].ravel(), count).reshape(*classes.shape, count)
        picks += self._starts[classes][..., None]
        return picks

    def _pick_shares(self, rng: np.random.Generator, classes: Indices) -> Indices:
        """The unknown queries, from these classes. If they do not divide, the last classes give one fewer."""
        each = -(-self.n_unknown // self.unknown_classes)
        turns = np.arange(self.unknown_classes * each).reshape(each, -1).T.ravel()
        picks = self._pick(rng, classes, each).reshape(len(classes), -1)
        return picks.compress(turns < self.n_unknown, axis=1)

    def _pick_second(self, rng: np.random.Generator, count: int) -> Indices:
        """The unknown queries of `count` episodes, from the second set."""
        if self.unknown_classes:
            classes = distinct(rng, np.full(count, len(self._sizes) - self._own), self.unknown_classes)
            return self._pick_shares(rng, self._own + classes)
        start = int(self._starts[self._own])
        return start + distinct(rng, np.full(count, len(self._order) - start), self.n_unknown)

    def _pick_outside(self, rng: np.random.Generator, classes: Indices, taken: Indices) -> Indices:
        """Images from all classes but an episode's own, leaving out those in `taken`."""
        total = len(self._order)
        classes = np.sort(classes, axis=1)
        skipped = np.zeros((len(classes), self.n_way + 1), np.int64)
        skipped[:, 1:] = self._sizes[classes].cumsum(1)
        picks = distinct(rng, total - skipped[:, -1], self.n_unknown + taken.shape[1])

        # Each episode gets a range of its own, so one flat search serves them all.
        rows = np.arange(len(classes))[:, None]
        gaps = self._starts[classes] - skipped[:, :-1] + rows * total
        passed = np.searchsorted(gaps.ravel(), picks + rows * total, side="right") - rows * self.n_way
        picks += np.take_along_axis(skipped, passed, axis=1)
        if taken.size:
            clash = np.isin(picks + rows * total, taken + rows * total)
            picks = np.take_along_axis(picks, clash.argsort(axis=1, kind="stable"), axis=1)
        return picks[:, : self.n_unknown]


def index_labels(labels: ArrayLike) -> tuple[NDArray[Any], Indices]:
    """The different labels in order, and each label's index among them."""
    labels = as_array(labels)
    if labels.ndim != 1:
        raise InputError(f"labels must have one axis, not shape {labels.shape}")
    if labels.dtype.kind not in "iu" and any(
        value is None or value != value for value in set(labels.tolist())
    ):
        raise InputError("some labels are NaN or None")
    values, dense = np.unique(labels, return_inverse=True)
    return values, dense


def images_needed(
    n_way: int,
    n_shot: int,
    n_query: int,
    n_unknown: int,
    unknown_classes: int,
    noise: float,
    outliers: Outliers,
    second_set: bool,
) -> tuple[int, int]:
    """Check a sampler's options. Returns the fewest images of a class, and of a class of the second set."""
    check_range("the number of ways", n_way, 2, MAX_WAYS)
    check_range("the number of shots", n_shot, 1)
    check_range("the number of queries a class", n_query, 1)
    check_range("the number of unknown queries", n_unknown, 0)
    check_range("noise", noise, 0, 1)
    check_choice("outliers", outliers, get_args(Outliers))
    check_range("the number of unknown classes", unknown_classes, 0, n_unknown)
    if second_set and outliers == "ine-ine":
        raise InputError("ine-ine outliers are made of in-episode images, so they cannot use unknown data")
    inside = n_shot + n_query + _spare_images(n_way, n_unknown, outliers)
    outside = -(-n_unknown // unknown_classes) if unknown_classes else 0
    return inside if second_set else max(inside, outside), outside


def _spare_images(n_way: int, n_unknown: int, outliers: Outliers) -> int:
    """How many images each class of an episode gives to the mixed outliers."""
    return -(-n_unknown // n_way) * get_args(Outliers).index(outliers)


def distinct(rng: np.random.Generator, sizes: Indices, count: int) -> Indices:
    """For each of `sizes`, `count` different numbers below it, in random order: [len(sizes), count]."""
    picks = np.empty((len(sizes), count), np.int64)
    crowded = sizes < 4 * count
    if crowded.any():
        keys = rng.random((crowded.sum(), sizes[crowded].max()))
        keys[np.arange(keys.shape[1]) >= sizes[crowded, None]] = 1
        picks[crowded] = keys.argsort(axis=1)[:, :count]

    # With room to spare it is far cheaper to draw freely, then draw the repeats again.
    rows = np.flatnonzero(~crowded)
    picks[rows] = rng.random((len(rows), count)) * sizes[rows, None]
    if (
        count <= _FEW
    ):  # Most rows have no repeat, and comparing their few columns is faster than sorting them.
        columns = picks[rows].T.astype(np.int32, order="C")
        rows = rows[np.any([(columns[:place] == columns[place]).any(0) for place in range(count)], axis=0)]
    while len(rows) and count > 1:
        ranked = np.sort(picks[rows] * count + np.arange(count), axis=1)
        row, place = np.nonzero(np.diff(ranked // count, axis=1) == 0)
        picks[rows[row], ranked[row, place + 1] % count] = rng.random(len(row)) * sizes[rows[row]]
        rows = rows[np.unique(row)]
    return picks
