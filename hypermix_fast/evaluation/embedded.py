"""Embedded images, and the view of them that a detector gets."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hypermix_fast.common.arrays import Floats, check_finite
from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet
from hypermix_fast.data.episodes import Episodes, Indices
from hypermix_fast.engines.protocol import Engine

_MIX_PIXELS = 2**21


@dataclass(frozen=True, eq=False)
class Embedded:
    """Features [n, D], and the images that they come from.

    Row i shows an even mix of the two images `sources[i]`. For an ordinary image, both are that image.
    """

    engine: Engine
    features: Floats
    images: ImageSet | None = None
    sources: Indices | None = None  # [n, 2]

    @staticmethod
    def of(engine: Engine, features: Floats, images: ImageSet, indices: Indices) -> "Embedded":
        return Embedded(engine, features, images, np.stack([indices, indices], 1))

    @cached_property
    def table(self) -> Any:
        return self.engine.encode(self.features)

    def pixels(self, rows: Indices) -> Floats:
        """The images of these rows, as float32 [len(rows), H, W, 3] in 0..255."""
        if self.images is None or self.sources is None:
            raise InputError("this test needs the images, and was given only features")
        wanted, places = np.unique(self.sources[rows], return_inverse=True)
        pairs = self.images.load(wanted, self.engine.resize)[places.reshape(-1, 2)]
        return np.asarray(pairs.mean(axis=1, dtype=np.float32))

    def with_mixes(self, episodes: Episodes) -> tuple["Embedded", Episodes]:
        """Embed the mixed outliers of these episodes as further rows, and point the episodes at them."""
        assert self.sources is not None
        pairs = np.stack([episodes.unknown.ravel(), episodes.partner.ravel()], 1)
        sources = np.concatenate([self.sources, self.sources[pairs, 0]])
        rows, grown = np.arange(len(self.sources), len(sources)), replace(self, sources=sources)
        chunks = np.array_split(
            rows, min(len(rows), 1 + len(rows) * self.engine.image_size**2 // _MIX_PIXELS)
        )
        features = np.concatenate(
            [self.features, *(self.engine.embed(grown.pixels(part)) for part in chunks)]
        )
        check_finite(features)
        return replace(grown, features=features), replace(episodes, unknown=rows.reshape(len(episodes), -1))


@dataclass(frozen=True, eq=False)
class EpisodeBatch:
    """What a detector sees of E episodes. It returns scores [E, Q], higher for more likely known.

    The evaluator makes these. The queries of an episode are in shuffled order.

    Args:
        logits: [E, Q, N]
        support: The support images [E, N, K], as rows of `embedded`.
        queries: The queries [E, Q], as rows of `embedded`.
        embedded: The test's features.
    """

    logits: Floats
    support: Indices
    queries: Indices
    embedded: Embedded

    @property
    def support_features(self) -> Floats:
        """[E, N, K, D]"""
        return self.embedded.features[self.support]

    @property
    def query_features(self) -> Floats:
        """[E, Q, D]"""
        return self.embedded.features[self.queries]

    @property
    def support_stages(self) -> list[Floats]:
        """`support_features` for each stage of the backbone. The detector must have `needs = "stages"`."""
        return self._by_stage(self.support_features)

    @property
    def query_stages(self) -> list[Floats]:
        """`query_features` for each stage of the backbone. The detector must have `needs = "stages"`."""
        return self._by_stage(self.query_features)

    def _by_stage(self, features: Floats) -> list[Floats]:
        if (widths := getattr(self.embedded.engine, "stage_widths", None)) is None:
            raise InputError(
                "this detector reads every stage of the backbone, so it must ask for them: "
                'pass hm.Mahalanobis() itself, or set `your_function.needs = "stages"`'
            )
        return np.split(features, np.cumsum(widths)[:-1], axis=-1)
