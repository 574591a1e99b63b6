"""Output folders. A command claims its folder, and then replaces our files there and no others."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import (
    SCRATCH,
    StrPath,
    clear_scratch,
    created,
    lock,
    move_files,
    scratch_folder,
)

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
METRICS = "metrics.jsonl"
EXAMPLES = "classifier.npz"
GRAPHS = ("backbone", "backbone-cpu", "backbone-cuda", "hypernetwork", "head", "queries", "classifier")

# Other programs use the same file names, so each file of ours is also known by a mark near its start.
_HEADER = rb'"library\\?": \\?"hypermix-fast'
_MARKS = {
    **dict.fromkeys((CONFIG, WEIGHTS, CHECKPOINT, EXAMPLES), _HEADER),
    **dict.fromkeys((f"{name}.onnx" for name in GRAPHS), rb"(?s)\A\x08.\x12\x0dhypermix-fast"),
    METRICS: rb'\A(\{"step": \d+, "(loss|accuracy)": .*"seconds": [\d.]+\}\s|\Z)',
}
_MARK_BYTES = 1024
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def own_files(folder: Path) -> set[str]:
    """The names of the model, checkpoint, classifier and export files in `folder` that we wrote."""
    return {name for name, mark in _MARKS.items() if has_mark(folder / name, mark)}


def has_mark(path: Path, mark: bytes = _HEADER) -> bool:
    """Whether the regular expression `mark` matches near the start of a file. The default is our header."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return bool(re.search(mark, stream.read(_MARK_BYTES)))


@dataclass(frozen=True)
class Output:
    """A folder that `claim` has locked."""

    folder: Path

    def check(
        self, writes: Collection[str] = (), *, overwrite: bool = False, allowed: Collection[str] = ()
    ) -> None:
        """Before long work, refuse a folder in which something would be lost.

        Without `overwrite`, it may hold only the `allowed` names. With it, it may hold anything but another
        program's file under one of the names that the command `writes`.
        """
        present = {path.name for path in self.folder.iterdir() if not path.name.startswith(SCRATCH)}
        others = sorted(present - {*allowed, *_DESKTOP_LITTER})
        if foreign := sorted(present.intersection(writes) - own_files(self.folder)):
            raise InputError(
                f"{self.folder} is not empty, and its {foreign[0]} was not written by hypermix-fast: "
                "move that file, or choose another folder"
            )
        if others and not overwrite:
            shown = ", ".join(others[:3]) + (", ..." if len(others) > 3 else "")
            advice = ", or pass --overwrite" if writes else ""
            raise InputError(f"{self.folder} is not empty ({shown}): choose another folder{advice}")

    @contextmanager
    def replace(self, last: str, keep: Collection[str] = ()) -> Iterator[Path]:
        """Yield a scratch folder. Its files then replace all of our old files, but for those in `keep`.

        `last` names the file that marks the folder as finished. After a failure, the folder is as it was.
        """
        with scratch_folder(self.folder) as scratch:
            yield scratch
            names = {path.name for path in scratch.iterdir()}
            self.check(names, overwrite=True)
            stale = own_files(self.folder) - names - set(keep)
            # A kill must not leave an old classifier beside a new model, nor a run with no checkpoint.
            self.remove(stale - {CHECKPOINT, WEIGHTS})
            move_files(scratch, self.folder, last)
            self.remove(stale)

    def remove(self, names: Collection[str] = _MARKS) -> None:
        """Delete those of these files that are ours. By default, all of ours go."""
        for name in own_files(self.folder).intersection(names):
            (self.folder / name).unlink()


@contextmanager
def claim(folder: StrPath) -> Iterator[Output]:
    """Create and lock a folder, and clear what a killed command left in it. A second claim is refused."""
    folder = Path(folder)
    with created(folder), lock(folder / f"{SCRATCH}folder.lock") as held:
        if not held:
            raise InputError(f"another command is writing to {folder}: wait for it, or choose another folder")
        clear_scratch(folder)
        yield Output(folder)
