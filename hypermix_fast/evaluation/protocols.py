"""Which episodes a meta-test runs."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import ArrayLike

from hypermix_fast.common.errors import InputError, check_choice, check_range
from hypermix_fast.data.episodes import MAX_EPISODES, Episodes, EpisodeSampler, Outliers, images_needed


class _Defaults(NamedTuple):
    episodes: int
    n_query: int
    unknown_classes: int  # With 0, unknown queries come from all other classes.


PROTOCOLS = {
    "paper": _Defaults(400, 2, 0),
    "open-set": _Defaults(600, 15, 5),
    "closed-set": _Defaults(600, 15, 0),
}


class EpisodeSource(Protocol):
    """The same blocks of episodes, each time that it is iterated."""

    count: int
    settings: dict[str, Any]  # For the report. It holds n_way and n_shot.
    may_repeat: bool  # Whether an episode can name one image twice.

    def __iter__(self) -> Iterator[Episodes]: ...


@dataclass(frozen=True)
class MetaTest:
    """The options that decide the episodes, as `evaluate` takes them. The protocol fills in those of None."""

    protocol: str = "paper"
    n_way: int = 5
    n_shot: int = 5
    noise: float = 0.0
    outliers: Outliers = "novel"
    seed: int = 0
    n_query: int | None = None
    n_unknown: int | None = None
    unknown_classes: int | None = None

    def sampler_options(self, second_set: bool = False) -> dict[str, Any]:
        """The options of an `EpisodeSampler`. `second_set` says that the unknowns have their own data."""
        check_choice("the protocol", self.protocol, PROTOCOLS)
        usual, closed = PROTOCOLS[self.protocol], self.protocol == "closed-set"
        n_query = usual.n_query if self.n_query is None else self.n_query
        n_unknown = self.n_unknown
        if n_unknown is None:
            n_unknown = (
                0 if closed else n_query * (self.unknown_classes or usual.unknown_classes or self.n_way)
            )
        classes = self.unknown_classes
        if classes is None:
            classes = 0 if second_set else min(usual.unknown_classes, n_unknown)
        if (closed or self.n_unknown == 0) and (
            n_unknown or classes or second_set or self.outliers != "novel"
        ):
            raise InputError("a closed-set test has no unknown queries: leave out the options about them")
        shape = {"n_way": self.n_way, "n_shot": self.n_shot, "n_query": n_query, "n_unknown": n_unknown}
        return shape | {"unknown_classes": classes, "noise": self.noise, "outliers": self.outliers}

    def fewest_images(self, second_set: bool) -> tuple[int, int]:
        """The images that a class must have, and those that a class of the second set must."""
        return images_needed(**self.sampler_options(second_set), second_set=second_set)


class Sampled:
    """The episodes of a meta-test on these labels. `EpisodeSampler` describes the last two arguments."""

    may_repeat = False

    def __init__(
        self,
        test: MetaTest,
        count: int | None,
        labels: ArrayLike,
        class_names: Sequence[str] | None = None,
        unknown_labels: ArrayLike | None = None,
    ) -> None:
        options = test.sampler_options(unknown_labels is not None)
        self.count = PROTOCOLS[test.protocol].episodes if count is None else count
        check_range("the number of episodes", self.count, 1, MAX_EPISODES)
        self.seed, self.settings = test.seed, asdict(test) | options
        self.sampler = EpisodeSampler(
            labels, class_names=class_names, unknown_labels=unknown_labels, **options
        )

    def __iter__(self) -> Iterator[Episodes]:
        return self.sampler.blocks(self.count, self.seed)
