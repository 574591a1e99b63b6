"""Where a set's images live: files, one array, or anything that can be indexed."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.errors import InputError
from hypermix_fast.data.images.batches import read_batch
from hypermix_fast.data.images.failures import Failure
from hypermix_fast.data.images.pixels import Pixels, channels_last, to_uint8
from hypermix_fast.data.images.reading import ImageSource, read_pixels
from hypermix_fast.data.images.resizing import CROP_RULE, Resize
from hypermix_fast.data.sets.order import spread

_SAMPLED_FILES = 1024
_SAMPLED_ITEMS = 64
_WINDOW = 2**16


class Store(ABC):
    """Images by row number. `rows_at_once` bounds how many are fetched before they are resized."""

    rows_at_once = 512

    @abstractmethod
    def source(self, row: int) -> ImageSource: ...

    @abstractmethod
    def contents(self, rows: Sequence[int]) -> Iterator[object]:
        """Values for the fingerprint. They depend on the images, but not on where they are kept."""

    def version(self, rows: Sequence[int]) -> Iterator[object] | None:
        """Values that change whenever an image does, for the cache. None if there is no cheap way to tell."""
        return None

    def name(self, row: int, class_name: str) -> str:
        return f"{class_name}/{row}"

    def read(self, rows: Sequence[int], resize: Resize) -> tuple[Pixels, list[Failure]]:
        return read_batch([self.source(row) for row in rows], resize)


class Files(Store):
    """Image files, by their paths under `root` with forward slashes."""

    def __init__(self, root: Path, names: Sequence[str]) -> None:
        self.prefix, self.names = f"{root.absolute()}{os.sep}", names

    def source(self, row: int) -> str:
        return self.prefix + self.names[row]

    def name(self, row: int, class_name: str) -> str:
        return self.names[row]

    def contents(self, rows: Sequence[int]) -> Iterator[object]:
        yield [status.st_size for status in self._statuses(rows)]
        for row in spread(rows, _SAMPLED_FILES):
            path = Path(self.source(row))
            if path.is_file():
                with path.open("rb", buffering=0) as stream:
                    stream.seek(max(0, stream.seek(0, os.SEEK_END) - _WINDOW) // 2)
                    yield zlib.crc32(stream.read(_WINDOW))

    def version(self, rows: Sequence[int]) -> Iterator[object]:
        yield [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in self._statuses(rows)]

    def _statuses(self, rows: Sequence[int]) -> Iterator[os.stat_result]:
        try:
            yield from map(os.stat, map(self.source, rows))
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


class Array(Store):
    """Images of one shape in one array, which is not copied."""

    def __init__(self, images: NDArray[Any]) -> None:
        self.given, self.images = images, channels_last(images)
        to_uint8(self.images[:_SAMPLED_ITEMS])  # Refuse a wrong type or range before any work.

    def source(self, row: int) -> ImageSource:
        return self.given[row]

    def read(self, rows: Sequence[int], resize: Resize) -> tuple[Pixels, list[Failure]]:
        if self.images.shape[1:] == (resize.size, resize.size, 3) and self.images.dtype == np.uint8:
            return np.ascontiguousarray(self.images[list(rows)]), []
        return super().read(rows, resize)

    def contents(self, rows: Sequence[int]) -> Iterator[object]:
        yield self.given.shape[1:], self.given.dtype.str
        yield [zlib.crc32(self.given[row].tobytes()) for row in rows]

    def version(self, rows: Sequence[int]) -> Iterator[object]:
        return self.contents(rows)


class Items(Store):
    """Images that a function hands out one by one, such as those of a list or a torch Dataset."""

    rows_at_once = 16  # They may come already decoded, at full size.

    def __init__(self, get: Callable[[int], ImageSource]) -> None:
        self.get = get

    def source(self, row: int) -> ImageSource:
        return self.get(row)

    def contents(self, rows: Sequence[int]) -> Iterator[object]:
        resize = Resize(32, CROP_RULE)  # Checkpoints saved under this rule must still recognise their data.
        yield [zlib.crc32(read_pixels(self.get(row), resize).data) for row in spread(rows, _SAMPLED_ITEMS)]
