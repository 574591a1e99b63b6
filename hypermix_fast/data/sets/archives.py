"""Zip and tar files, unpacked once into the cache."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import scratch_folder
from hypermix_fast.data.sets.cache import cache_folder, check_space, digest
from hypermix_fast.data.sets.unpickle import check_not_web_page

MAX_BYTES = 256 * 2**30
MAX_ENTRIES = 2_000_000
# Images hardly compress, so an archive that unpacks to over 1 GiB at a higher ratio is not a data set.
MAX_RATIO = 100

_MAX_HEADER = 2**20
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def unpack(archive: Path) -> Path:
    """The folder with the archive's files. It is unpacked anew when the archive changes."""
    check_not_web_page(archive)
    home, status = cache_folder("archives"), archive.stat()
    identity = digest([str(archive.resolve())])
    folder = home / f"{identity}-{digest([status.st_size, status.st_mtime_ns, status.st_ctime_ns])}"
    if folder.is_dir():
        return folder
    for stale in set(home.glob(f"{identity}-*")) - {folder}:
        shutil.rmtree(stale, ignore_errors=True)
    check_space(home, status.st_size, f"unpacking {archive}")
    try:
        with scratch_folder(home) as scratch:
            _extract(archive, scratch, min(MAX_BYTES, max(2**30, MAX_RATIO * status.st_size)))
            scratch.rename(folder)
    except _DAMAGE as error:
        raise InputError(f"{archive} is cut short, damaged or encrypted: download it again") from error
    except (InputError, OSError) as error:
        if not folder.is_dir():  # Otherwise another process got there first.
            raise InputError(f"cannot unpack {archive}: {error}") from error
    return folder


def _extract(archive: Path, folder: Path, limit: int) -> None:
    entries = _zip_files if archive.suffix.lower() == ".zip" else _tar_files
    for name, stream in entries(archive, limit):
        # Windows' rules are stricter, since they also cover drive letters and backslashes.
        path = PureWindowsPath(name)
        if path.anchor or ".." in path.parts:
            raise InputError(f"its entry {name!r} points outside it")
        target = folder.joinpath(*path.parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with stream, target.open("wb") as file:
            shutil.copyfileobj(stream, file)


def _zip_files(path: Path, limit: int) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        _check_limits(len(entries), sum(entry.file_size for entry in entries), limit)
        for entry in entries:
            # With other compression methods, zipfile can use any amount of memory.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise InputError("it uses an unusual compression method: unpack it yourself")
            if not entry.is_dir():
                yield _zip_name(entry), archive.open(entry)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 names without setting the flag that says so."""
    try:
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


def _tar_files(path: Path, limit: int) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(path, tarinfo=_TarEntry) as archive:
        total = 0
        for count, entry in enumerate(archive, 1):
            total += entry.size
            _check_limits(count, total, limit)
            if entry.isfile() and (stream := archive.extractfile(entry)):
                yield entry.name, stream
            elif not entry.isdir():
                raise InputError(f"its entry {entry.name!r} is a link or a device: unpack it yourself")
        # tarfile stops quietly at a bad or missing header. Reading on also reaches gzip's checksum.
        if archive.fileobj and not archive.fileobj.read(_MAX_HEADER).startswith(bytes(tarfile.BLOCKSIZE)):
            raise EOFError


class _TarEntry(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        # tarfile reads a long name or an extended header whole, whatever size it claims.
        if not self.isfile() and self.size > _MAX_HEADER:
            raise InputError(f"it has a header of {self.size:,} bytes, past the limit of {_MAX_HEADER:,}")
        return super()._proc_member(archive)  # type: ignore[misc]


def _check_limits(entries: int, size: int, limit: int) -> None:
    if entries > MAX_ENTRIES:
        raise InputError(f"it is past the limit of {MAX_ENTRIES:,} entries")
    if size > limit:
        raise InputError(f"it unpacks past the limit of {limit / 2**30:,.1f} GiB for an archive of its size")
