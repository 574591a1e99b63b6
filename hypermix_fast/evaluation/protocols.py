"""Which episodes a meta-test runs."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from numpy.typing import ArrayLike

from hypermix_fast.common.errors import check_choice, check_range
from hypermix_fast.data.episodes import MAX_EPISODES, Episodes, EpisodeSampler, Outliers

DEFAULT_EPISODES = {"paper": 400, "open-set": 600}


class EpisodeSource(Protocol):
    """The same blocks of episodes, each time that it is iterated."""

    count: int
    settings: dict[str, Any]  # For the report. It holds n_way and n_shot.
    may_repeat: bool  # Whether an episode can name one image twice.

    def __iter__(self) -> Iterator[Episodes]: ...


@dataclass(frozen=True)
class MetaTest:
    """ "paper": 2 known queries a class, and as many unknown ones from all other classes.

    "open-set": 15 queries from each known class, and from each of 5 unknown classes.
    """

    protocol: str = "paper"
    n_way: int = 5
    n_shot: int = 5
    noise: float = 0.0
    outliers: Outliers = "novel"
    seed: int = 0


class Sampled:
    """The episodes of a meta-test on these labels."""

    may_repeat = False

    def __init__(
        self, test: MetaTest, count: int | None, labels: ArrayLike, class_names: Sequence[str] | None = None
    ) -> None:
        check_choice("the protocol", test.protocol, DEFAULT_EPISODES)
        self.count = DEFAULT_EPISODES[test.protocol] if count is None else count
        check_range("the number of episodes", self.count, 1, MAX_EPISODES)
        self.seed, self.settings = test.seed, asdict(test)
        paper = test.protocol == "paper"
        self.sampler = EpisodeSampler(
            labels,
            n_way=test.n_way,
            n_shot=test.n_shot,
            n_query=2 if paper else 15,
            n_unknown=2 * test.n_way if paper else 75,
            unknown_classes=0 if paper else 5,
            noise=test.noise,
            outliers=test.outliers,
            class_names=class_names,
        )

    def __iter__(self) -> Iterator[Episodes]:
        return self.sampler.blocks(self.count, self.seed)
