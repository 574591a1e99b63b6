"""Copying photos into a folder for each class. No file is ever overwritten, moved or removed."""

import filecmp
import os
import re
import shutil
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

_UNKNOWN_FOLDER = "_unknown"
# What some file system refuses or hides: these characters, a dot or space at either end, Windows's devices.
_UNSAFE = re.compile(
    r'[<>:"\\|?*\x00-\x1f\ud800-\udfff]|^[. ]|[. ]$|^$|^(?=(con|prn|aux|nul|com\d|lpt\d)(\.|$))',
    re.IGNORECASE,
)
_LONGEST = 200  # bytes in a name, which leaves room for a number
_NUMBER = re.compile(r"( \(\d+\))+$")


class Sorter:
    """A photo that one of the class folders already holds stays there, so corrections by hand survive."""

    def __init__(self, top: Path, classes: Sequence[str]) -> None:
        self.top = top
        self.folders = {label: top / name for label, name in _folder_names(classes).items()}
        self._resolved = {folder.resolve() for folder in self.folders.values()}
        self._counts: Counter[str] = Counter()
        self._present: dict[tuple[str, int], list[Path]] = defaultdict(list)
        for folder in self.folders.values():
            for file in filter(Path.is_file, folder.glob("*")):
                self._present[_key(file)].append(file)

    def holds(self, photo: Path) -> bool:
        """Whether this file lies in one of the class folders."""
        return photo.parent.resolve() in self._resolved

    def add(self, photo: Path, label: str | None) -> None:
        folder, similar = self.folders[label], self._present[_key(photo)]
        places = {file.parent for file in similar if filecmp.cmp(photo, file, shallow=False)}
        if not places:
            similar.append(_copy(photo, folder))
        self._counts["copied" if not places else "there" if folder in places else "elsewhere"] += 1

    def __str__(self) -> str:
        copied, there, elsewhere = (self._counts[key] for key in ("copied", "there", "elsewhere"))
        parts = [f"Photos copied into {self.top}: {copied:,}"]
        if there:
            parts.append(f"Already there: {there:,}")
        if elsewhere:
            parts.append(
                f"Left in another class's folder: {elsewhere:,} (to sort those afresh, name a new folder)"
            )
        return ". ".join(parts)


def _folder_names(classes: Sequence[str]) -> dict[str | None, str]:
    """A class "a/b" gets nested folders. Names that a file system could take for one another get a number."""
    safe: dict[str | None, str] = {
        name: "/".join(_shortened(_UNSAFE.sub("_", part)) for part in name.split("/")) for name in classes
    }
    safe[None] = _UNKNOWN_FOLDER
    names, taken = {}, set[str]()
    for label in sorted(safe, key=lambda label: safe[label] != label):
        names[label] = next(name for name in _numbered(safe[label]) if _folded(name) not in taken)
        taken.add(_folded(names[label]))
    return names


def _copy(photo: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    targets = (folder / f"{stem}{photo.suffix}" for stem in _numbered(_shortened(photo.stem)))
    target = next(path for path in targets if not os.path.lexists(path))
    target.touch(exist_ok=False)  # This fails if another program has just taken the name.
    try:
        shutil.copy2(photo, target)
    except BaseException:
        target.unlink()
        raise
    return target


def _key(file: Path) -> tuple[str, int]:
    """What a photo and its copy have in common."""
    return _NUMBER.sub("", _shortened(file.stem)), file.stat().st_size


def _numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name} ({number})" for number in count(2))


def _shortened(name: str) -> str:
    while len(os.fsencode(name)) > _LONGEST:
        name = name[:-1]
    return name


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
