"""The cache folder, and decoded images that are too large for memory."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import atomic, clear_scratch
from hypermix_fast.data.images.pixels import Pixels

_VARIABLE = "HYPERMIX_FAST_CACHE"
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cache_folder(name: str) -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "hypermix-fast"
    folder = Path(os.environ.get(_VARIABLE) or base).expanduser() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Set {_VARIABLE}") from error
    clear_scratch(folder)  # What a killed run left behind.
    return folder


def check_space(folder: Path, needed: int, purpose: str) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"{purpose} needs {needed / 1e9:,.1f} GB in {folder}, which has {free / 1e9:,.1f} GB free. "
            f"Set {_VARIABLE} to a folder on a larger disk"
        )


def digest(values: Iterable[object]) -> str:
    """Hash plain Python values."""
    state = hashlib.sha256()
    for value in values:
        state.update(ascii(value).encode())
    return state.hexdigest()[:32]


def memory_budget() -> int:
    """The most bytes of pixels to hold in memory: a quarter of the machine's, or of the container's."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_bytes()))
    return min(limits, default=2**33) // 4


def mapped(
    shape: tuple[int, ...], chunks: Callable[[], Iterable[Pixels]], identity: str, version: str | None
) -> Pixels:
    """Map the decoded images from disk, writing them first unless this version is there.

    The map is copy-on-write: it is writable, and the file stays as it is. `identity` names the set and
    `version` its present content. With no version, the file is temporary.
    """
    folder, length = cache_folder("pixels"), int(np.prod(shape))
    if version is None:
        check_space(folder, length, "decoding the images")
        with tempfile.TemporaryFile(dir=folder) as scratch:
            scratch.writelines(chunk.data for chunk in chunks())
            scratch.flush()
            return np.memmap(scratch, np.uint8, "c", shape=shape)
    path = folder / f"{identity}-{version}.rgb"
    with suppress(OSError, ValueError):  # It is not there yet, or is cut short.
        return np.memmap(path, np.uint8, "c", shape=shape)
    for stale in set(folder.glob(f"{identity}-*.rgb")) - {path}:
        with suppress(OSError):  # Windows cannot delete a file that another process has mapped.
            stale.unlink()
    check_space(folder, length, "decoding the images")
    with atomic(path) as partial, partial.open("wb") as stream:
        stream.writelines(chunk.data for chunk in chunks())
    return np.memmap(path, np.uint8, "c", shape=shape)
