"""The features of images that were embedded before, in one SQLite file that only its owner can read.

An entry's key is a hash of the resized pixels and of all that turns them into features. So it survives
renaming a file, and an edited file or another model never finds it. The file holds no names and no pixels.
"""

import hashlib
import os
import sqlite3
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.data.sets.cache import cache_folder

LIMIT_VARIABLE = "HYPERMIX_FAST_FEATURE_CACHE_MB"
_DEFAULT_MB = 1000
_VERSION = 1  # Raise this when a change to our own code changes any model's features.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE, used REAL, checksum INTEGER, value BLOB);
CREATE INDEX IF NOT EXISTS by_use ON features (used);
"""
_SIZE = """
SELECT (page_count - freelist_count) * page_size
FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_EVICT = "DELETE FROM features WHERE rowid IN (SELECT rowid FROM features ORDER BY used LIMIT 16)"


def cache_limit() -> int:
    """The most bytes that the cache may hold. 0 turns it off."""
    text = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_MB)
    if not text.isdecimal():
        raise InputError(f"{LIMIT_VARIABLE} must be a whole number of megabytes, not {text!r}")
    return int(text) * 10**6


class FeatureCache:
    """One model's view of the cache. It holds no connection, so threads and processes can share it."""

    def __init__(self, *identity: object) -> None:
        """`identity` is everything but the pixels that the features depend on."""
        self._identity = repr((_VERSION, *identity)).encode()
        self._usable = True

    def through(self, embed: Callable[[NDArray[Any]], Floats], images: NDArray[Any], width: int) -> Floats:
        """`embed(images)`, which is [n, width], with only the images that are not in the cache embedded."""
        start = hashlib.sha256(self._identity + f"{images.shape[1:]} {images.dtype} {width}".encode())
        keys = []
        for image in images:
            (state := start.copy()).update(np.ascontiguousarray(image).data)
            keys.append(state.digest())
        features, found = np.empty((len(keys), width), np.float32), np.zeros(len(keys), bool)
        self._attempt(_read, keys, features, found)
        if not found.all():
            features[~found] = embed(images[~found])
        self._attempt(_write, keys, features, found)
        return features

    def _attempt(self, action: Callable[..., None], *arguments: Any) -> None:
        """A cache that is full, locked or read-only costs time, and must not stop the work."""
        if self._usable:
            try:
                with _database() as database:
                    action(database, *arguments)
            except (sqlite3.Error, OSError, InputError) as error:
                self._usable = False
                warnings.warn(f"going on without the feature cache: {error}", stacklevel=2)


@contextmanager
def _database() -> Iterator[sqlite3.Connection]:
    folder = cache_folder("features")
    folder.chmod(0o700)  # This fails for another user's folder, whose entries must not be trusted.
    path = folder / "features.sqlite"
    if not path.exists():  # Opening and closing a file that is in use would release SQLite's locks on it.
        path.touch(0o600)
    try:
        with closing(sqlite3.connect(path, timeout=30)) as database, database:
            database.executescript(_SCHEMA)
            yield database
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            path.unlink(missing_ok=True)  # The next run starts a new one.
        raise


def _read(
    database: sqlite3.Connection, keys: list[bytes], features: Floats, found: NDArray[np.bool_]
) -> None:
    for row, key in enumerate(keys):
        entry = database.execute("SELECT checksum, value FROM features WHERE key = ?", (key,)).fetchone()
        if entry and entry[0] == zlib.crc32(entry[1]):
            features[row], found[row] = np.frombuffer(entry[1], np.float32), True


def _write(
    database: sqlite3.Connection, keys: list[bytes], features: Floats, found: NDArray[np.bool_]
) -> None:
    now = time.time()
    database.executemany("UPDATE features SET used = ? WHERE key = ?", [(now, key) for key in keys])
    new = [
        (keys[row], now, zlib.crc32(features[row]), features[row].tobytes()) for row in np.flatnonzero(~found)
    ]
    database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?, ?)", new)
    while database.execute(_SIZE).fetchone()[0] > cache_limit() and database.execute(_EVICT).rowcount:
        pass
