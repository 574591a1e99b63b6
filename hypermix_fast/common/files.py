"""Writes that happen whole or not at all, and the guard on output folders."""

import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hypermix_fast.common.errors import InputError

StrPath = str | os.PathLike[str]

_PARTIAL = ".partial-"
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


@contextmanager
def staged(folder: StrPath, last: str | None = None) -> Iterator[Path]:
    """Yield a scratch folder whose files move into `folder` once all of them are on disk.

    `last` names the file that marks the folder as finished, so it goes in after the others.
    After a failure, `folder` is as it was.
    """
    folder = Path(folder)
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=_PARTIAL, dir=folder))
    try:
        yield scratch
        files = sorted(scratch.iterdir(), key=lambda file: file.name == last)
        for file in files:
            with file.open("r+b") as stream:
                os.fsync(stream.fileno())
        for file in files:
            file.replace(folder / file.name)
    finally:
        shutil.rmtree(scratch)
        if created and not any(folder.iterdir()):
            folder.rmdir()


@contextmanager
def atomic(path: StrPath) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` once it is written in full."""
    path = Path(path)
    with staged(path.parent) as scratch:
        yield scratch / path.name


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


def check_output(folder: StrPath, *, overwrite: bool = False, allowed: Collection[str] = ()) -> Path:
    """Before long work, make sure that `folder` can be written and holds nothing that would be lost.

    Files named in `allowed` may be there already. Leftovers of a killed write are removed.
    """
    folder = Path(folder)
    check_writable(folder)
    leftovers = set(folder.glob(f"{_PARTIAL}*"))
    others = sorted({path.name for path in set(folder.glob("*")) - leftovers} - {*allowed, *_DESKTOP_LITTER})
    if others and not overwrite:
        shown = ", ".join(others[:3]) + (", ..." if len(others) > 3 else "")
        raise InputError(f"{folder} is not empty ({shown}): choose another folder, or pass --overwrite")
    for path in leftovers:
        shutil.rmtree(path, ignore_errors=True)
    return folder
