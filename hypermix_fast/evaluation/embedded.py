"""Embedded images, and the view of them that a detector gets."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from hypermix_fast.common.arrays import Floats, check_finite
from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet
from hypermix_fast.data.episodes import Episodes, Indices
from hypermix_fast.engines.engine import Engine

_MIX_PIXELS = 2**21


@dataclass(frozen=True, eq=False)
class Embedded:
    """Features [n, D]. Row i is the even mix of the images `sources[i]`, which are mostly one image twice."""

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
        pairs = self.images.load(wanted, self.engine.image_size)[places.reshape(-1, 2)]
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
    """What a detector sees of E episodes. It returns scores [E, Q], higher for more likely known."""

    logits: Floats  # [E, Q, N]
    support: Indices  # [E, N, K], rows of `embedded`
    queries: Indices  # [E, Q]
    embedded: Embedded

    @property
    def support_features(self) -> Floats:
        """[E, N, K, D]"""
        return self.embedded.features[self.support]

    @property
    def query_features(self) -> Floats:
        """[E, Q, D]"""
        return self.embedded.features[self.queries]
