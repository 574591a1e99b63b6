"""Writes that happen whole or not at all."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from hypermix_fast.common.errors import InputError

StrPath = str | os.PathLike[str]

# Scratch folders and lock files start with this, so no file of a user's is taken for one.
SCRATCH = ".partial-hypermix-"


@contextmanager
def lock(path: Path) -> Iterator[bool]:
    """Try to lock the file `path` against other threads and processes, and yield whether that worked.

    The system releases the lock when its process dies. SQLite is the standard library's only portable lock.
    """
    import sqlite3

    try:
        database = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    except sqlite3.Error as error:
        raise InputError(f"cannot write to {path.parent}: {error}") from error
    with closing(database):
        try:
            database.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
            held = path.exists()  # The last holder may have deleted the file since we opened it.
        except sqlite3.Error as error:
            if path.exists() and error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise InputError(f"cannot lock {path}: {error}") from error
            held = False
        try:
            yield held
        finally:
            if held:
                if os.name == "nt":  # Windows cannot delete an open file.
                    database.close()
                with suppress(OSError):
                    path.unlink()


@contextmanager
def created(folder: Path) -> Iterator[None]:
    """Create a folder and its parents if need be. Those that are still empty afterwards are removed again."""
    check_writable(folder)
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for path in missing:
                path.rmdir()


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield an empty folder in `parent`, and remove it afterwards. After a kill, the next call does."""
    clear_scratch(parent)
    scratch = parent / f"{SCRATCH}{os.urandom(8).hex()}"
    with lock(_lock_of(scratch)):
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def clear_scratch(parent: Path) -> None:
    """Remove the scratch folders whose process has died."""
    for scratch in parent.glob(f"{SCRATCH}*/"):
        # In a shared folder, another user's lock may not be ours to open.
        with suppress(InputError), lock(_lock_of(scratch)) as abandoned:
            if abandoned:
                shutil.rmtree(scratch, ignore_errors=True)


def _lock_of(scratch: Path) -> Path:
    return scratch.with_name(f"{scratch.name}.lock")


def move_files(scratch: Path, folder: Path, last: str | None = None) -> None:
    """Move the files of `scratch` into `folder`, once all are on disk. The one named `last` goes last."""
    files = sorted(scratch.iterdir(), key=lambda file: file.name == last)
    for file in files:
        with file.open("r+b") as stream:
            os.fsync(stream.fileno())
    for file in files:
        file.replace(folder / file.name)


@contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it is written in full."""
    path = Path(path)
    with created(path.parent), scratch_folder(path.parent) as scratch:
        yield scratch / path.name
        move_files(scratch, path.parent)


def check_new_file(path: StrPath) -> None:
    if Path(path).exists():
        raise InputError(f"{path} exists already: choose another file")
    check_writable(Path(path).parent)


@contextmanager
def new_text_file(path: StrPath) -> Iterator[TextIO]:
    """Write a file that does not exist yet, whole or not at all."""
    check_new_file(path)
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        yield file


def write_json(path: StrPath, value: object) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def read_json(path: StrPath) -> Any:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged or is not JSON: {error}") from error


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise InputError(f"cannot write to {folder}: {nearest} is a file")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
