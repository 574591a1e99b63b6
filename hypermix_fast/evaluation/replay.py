"""Episodes as JSON Lines of image names, one episode a line."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath, new_text_file
from hypermix_fast.data import ImageSet
from hypermix_fast.data.episodes import Episodes
from hypermix_fast.evaluation.protocols import EpisodeSource

_PARTS = [field.name for field in fields(Episodes)]
_BLOCK = 1024


def write_episodes(path: StrPath, source: EpisodeSource, images: ImageSet) -> None:
    names = np.array(images.names(np.arange(len(images))), dtype=object)
    with new_text_file(path) as file:
        for block in source:
            for episode in zip(*(names[part].tolist() for part in block.parts()), strict=True):
                print(
                    json.dumps({key: part for key, part in zip(_PARTS, episode, strict=True) if part}),
                    file=file,
                )


def episodes_digest(path: StrPath) -> str:
    """A hash of such a file, by which `compare` knows the same episodes. Line endings do not matter."""
    state = hashlib.sha256()
    with Path(path).open("rb") as file:
        for line in file:
            state.update(line.strip())
    return state.hexdigest()[:32]


class Replayed:
    """The episodes of a file that `write_episodes` wrote."""

    may_repeat = True

    def __init__(self, path: StrPath, images: ImageSet) -> None:
        self.path = Path(path)
        self.indices = {name: index for index, name in enumerate(images.names(np.arange(len(images))))}
        shapes, self.count = set(), 0
        for block in self:
            shapes.add(tuple(part.shape[1:] for part in block.parts()))
            self.count += len(block)
        if len(shapes) != 1:
            raise InputError(f"{path} must hold at least one episode, and all of one size")
        support, known, unknown, partner = shapes.pop()
        if (
            len(support) != 2
            or known[:-1] != support[:1]
            or len(unknown) != 1
            or partner not in ((0,), unknown)
        ):
            raise InputError(f"{path}: support and known need one list a class, and unknown one flat list")
        self.settings: dict[str, Any] = {"replay": str(path), "n_way": support[0], "n_shot": support[1]}
        self.settings |= {"n_query": known[1], "n_unknown": unknown[0]}

    def __iter__(self) -> Iterator[Episodes]:
        with self.path.open("rb") as file:
            lines = (line for line in file if line.strip())
            while block := list(islice(lines, _BLOCK)):
                try:
                    rows = [{"unknown": [], "partner": []} | json.loads(line) for line in block]
                    parts = [np.array([self._look_up(row[key]) for row in rows], np.int64) for key in _PARTS]
                except (ValueError, KeyError, TypeError) as error:
                    raise InputError(f"cannot replay the episodes in {self.path}: {error}") from error
                yield Episodes(*parts)

    def _look_up(self, names: Any) -> Any:
        if isinstance(names, list):
            return [self._look_up(name) for name in names]
        if names not in self.indices:
            raise InputError(f"the data has no image named {names!r}")
        return self.indices[names]
