"""A run's output folder: its checkpoint, its metrics, and at last its model."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath, atomic
from hypermix_fast.common.outputs import CHECKPOINT, CONFIG, METRICS, WEIGHTS, Output, claim, own_files
from hypermix_fast.data import ImageSet
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.config import header, read_config
from hypermix_fast.models.hypermix import HyperMix, write_model
from hypermix_fast.models.tensors import load_state, raw_bytes, read_tensors, write_tensors
from hypermix_fast.training.processes import World

# Version 2 screens the validation images and checks for mirrored classes. Older runs resume without either.
VERSION = 2
_OLDER_IDENTITY: dict[str, Any] = {"version": 1, "merged_by": [], "flips": None, "guarded": False}
_OLDER_IDENTITY |= {"strength": 1.0, "base_correction": 0.0}
_OLDER_PRETRAINING: dict[str, Any] = {
    "schedule": None,
    "cutout": 0.0,
    "mixup": 0.0,
    "teachers": None,
    "presets": 1,
}
_STAGE = ".hypermix-"  # starts the name of an earlier stage's folder, which is in `out` until the run ends
_AFRESH = "To start afresh, pass --overwrite"

Record = dict[str, Any]
Callback = Callable[[Record], object]


class Run:
    """A context that claims and checks `out` before any work. With `out=None` nothing is written.

    `identity` is everything that decides the result, and a run resumes only if all of it is the same. It may
    be None, and given to `begin` later, so that the folder is locked before any data is opened.
    """

    def __init__(
        self,
        world: World,
        identity: Record | None,
        out: StrPath | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
        save_every: int | None = None,
        callback: Callback | None = None,
        progress: bool = False,
    ) -> None:
        if save_every is not None and not (isinstance(save_every, Integral) and save_every >= 1):
            raise InputError(f"save_every must be a whole number of at least 1, not {save_every!r}")
        if callback is not None and not callable(callback):
            raise InputError(f"callback must be a function, not {callback!r}")
        if out is not None and not is_path(out):
            raise InputError(f"out must be the path of a folder, not a {type(out).__name__}")
        if resume and out is None:
            raise InputError("resume needs out, the folder of the run to continue")
        self.world, self.save_every, self.callback = world, save_every, callback
        self.identity, self.progress = identity, progress and world.leads
        self.folder = None if out is None else Path(out)
        self.output: Output | None = None  # Only the first process writes.
        self._resume, self._overwrite = resume, overwrite
        self.earlier: Record | None = None  # the identity of the run that the folder holds, when resuming
        self.records: list[Record] = []
        self.checkpoint: tuple[dict[str, Tensor], Record] | None = None
        self.finished = self._unfinished = False
        self.label: str | None = None  # the stage's name in metrics and progress, if there are several
        self._is_stale = False  # The folder may hold files of a run that this one replaces.
        self._parent: Run | None = None  # the run of which this one is a stage

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self.folder and self.world.leads:
                self.output = stack.enter_context(claim(self.folder))
            if self.folder:
                self._inspect(self.folder)
            self.world.wait()
            if self.identity is not None:
                self.begin(self.identity)
            self._claim = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._claim.close()

    def _inspect(self, folder: Path) -> None:
        stages = _stage_folders(folder)
        unfinished = (folder / CHECKPOINT).exists() or any(map(own_files, stages))
        if unfinished and not self._resume and not self._overwrite:
            raise InputError(
                f"{folder} holds an unfinished run: pass --resume to continue it, or --overwrite"
            )
        if self._resume and (folder / CHECKPOINT).exists():
            tensors, state = read_tensors(folder / CHECKPOINT, "checkpoint")
            self.checkpoint = (tensors, state) if tensors else None
            self.earlier = _completed(state["identity"])
        elif self._resume and not unfinished and (folder / CONFIG).exists():
            config = read_config(folder, "model", *["export"] * self._overwrite)
            if config["kind"] == "model":
                self.earlier = _completed(config["history"].get("settings", {}))
        self._unfinished = unfinished
        if self.output:
            # A run that is being resumed was allowed here when it began.
            resumed = self._resume and (unfinished or self.earlier is not None)
            left_by_a_kill = own_files(folder) & {METRICS, WEIGHTS} if self._resume else set()
            self.output.check(
                (CONFIG, WEIGHTS, CHECKPOINT, METRICS),
                overwrite=self._overwrite or resumed,
                allowed={*left_by_a_kill, *(stage.name for stage in stages)},
            )

    def replaces_earlier(self, identity: Record) -> bool:
        """Whether the folder holds a different run, which `overwrite` lets this one replace."""
        return self._overwrite and self.earlier is not None and bool(_changes(self.earlier, _plain(identity)))

    def begin(self, identity: Record) -> None:
        """Resume the folder's run if it has this identity. Another is an error, without `overwrite`."""
        self.identity = _plain(identity)
        if self.earlier is None or self.replaces_earlier(identity):
            self.checkpoint, self._is_stale = None, True
            return
        assert self.folder
        check_same(self.earlier, self.identity, self.folder, _AFRESH)
        self.finished = not self._unfinished
        self.records = self.checkpoint[1]["records"] if self.checkpoint else []

    def stage(self, name: str, identity: Record) -> "Run":
        """A run that comes before this one, in a folder inside it. `finish` removes that folder."""
        if self.output and self._is_stale:
            self.output.remove([CHECKPOINT])
            if not self._resume:  # Otherwise each stage keeps what matches its own identity.
                _remove_stages(self.output.folder)
        self._is_stale = False
        self.world.wait()
        stage = Run(
            self.world,
            identity,
            self._stage_folder(name),
            resume=self._resume,
            overwrite=self._overwrite,
            save_every=self.save_every,
            callback=self.callback,
            progress=self.progress,
        )
        stage._parent = self
        return stage

    def earlier_stage(self, name: str) -> Record | None:
        """The identity of a stage that is being resumed, if the run itself recorded none.

        In an older release, a run recorded its identity only in its last stage.
        """
        if self.earlier or not self._resume:
            return None
        stage = Run(World(self.world.device), None, self._stage_folder(name), resume=True)
        assert stage.folder
        stage._inspect(stage.folder)
        return stage.earlier

    def _stage_folder(self, name: str) -> Path | None:
        return self.folder and self.folder / (_STAGE + name.replace(" ", "-"))

    def _tell_parent(self) -> None:
        """Before a stage saves anything, its run records its own identity, as a checkpoint with no tensors.

        Otherwise a different run could resume in that folder, and would discard the finished stages.
        """
        if self._parent and self._parent.output and not (self._parent.output.folder / CHECKPOINT).exists():
            self._parent.save({}, {})

    def all_records(self) -> list[Record]:
        """The metrics so far. Those of a run that had finished already are read from its file."""
        if not (self.finished and self.output and (self.output.folder / METRICS).exists()):
            return self.records
        return [json.loads(line) for line in (self.output.folder / METRICS).read_text().splitlines()]

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Keep the metrics file up to date. A run that fails before its first checkpoint leaves nothing."""
        if not self.output:
            yield
            return
        path = self.output.folder / METRICS
        earlier = path.read_bytes() if path.exists() else None
        with atomic(path) as scratch:
            scratch.write_text("".join(json.dumps(record) + "\n" for record in self.records))
        try:
            yield
        except BaseException:
            with suppress(OSError):
                if not (self.output.folder / CHECKPOINT).exists():
                    path.unlink() if earlier is None else path.write_bytes(earlier)
            raise

    def log(self, record: Record) -> None:
        self.records.append(record)
        if self.output:
            with (self.output.folder / METRICS).open("a") as file:
                print(json.dumps(record), file=file)
        if self.callback and self.world.leads:
            self.callback(dict(record))

    def save(self, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        self._tell_parent()
        if self.output:
            config = header("checkpoint") | {"identity": self.identity, "records": self.records, **state}
            with atomic(self.output.folder / CHECKPOINT) as scratch:
                write_tensors(scratch, tensors, config)

    def finish(
        self, model: HyperMix, validation: Record, train: ImageSet | None, val: ImageSet | None
    ) -> HyperMix:
        trained = list(
            dict.fromkeys([*model.history.get("training_classes", ()), *(train.classes if train else ())])
        )
        classes = {"training_classes": trained, "validation_classes": val.classes if val else []}
        model.history |= {"settings": self.identity, "validation": validation, **classes}
        self._tell_parent()
        if self.output:
            with self.output.replace(last=CONFIG, keep=[METRICS] if self.records else []) as scratch:
                write_model(model, scratch)
            _remove_stages(self.output.folder)
        self.world.wait()
        return model.requires_grad_(True).eval()

    def result(self, model: HyperMix) -> HyperMix:
        """Fill `model` with the weights and history of a run that had finished already."""
        assert self.folder
        tensors, config = read_tensors(self.folder / WEIGHTS, "model")
        load_state(model, tensors, self.folder / WEIGHTS)
        model.history = config["history"]
        return model.eval()


def _stage_folders(folder: Path) -> list[Path]:
    return [
        path for name in ("pretraining", "teacher-*") for path in folder.glob(_STAGE + name) if path.is_dir()
    ]


def _remove_stages(folder: Path) -> None:
    for stage in _stage_folders(folder):
        with claim(stage) as output:
            _remove_stages(stage)
            output.remove()
        with suppress(OSError):
            stage.rmdir()


def _completed(identity: Record) -> Record:
    """A recorded identity, with the values that its run had for the settings that were added since."""
    identity = _OLDER_IDENTITY | _OLDER_PRETRAINING | identity
    if identity.get("pretraining"):
        identity["pretraining"] = _OLDER_PRETRAINING | identity["pretraining"]
    return identity


def check_same(before: dict[str, Any], now: dict[str, Any], folder: Path, advice: str) -> None:
    if changes := _changes(before, now):
        raise InputError(f"cannot resume {folder}: {'; '.join(changes)}. {advice}")


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{key} was {before.get(key)!r} and is now {value!r}"
        for key, value in now.items()
        if before.get(key) != value
    ]


def _plain(identity: Record) -> Record:
    """As it will be after a trip through JSON."""
    return dict(json.loads(json.dumps(identity, default=lambda number: number.item())))


def describe_inputs(backbone: Backbone, train: ImageSet, val: ImageSet) -> dict[str, Any]:
    """The part of a run's identity that is not a setting."""
    return describe_backbone(backbone) | describe_data(train, val)


def describe_backbone(backbone: Backbone) -> Record:
    return {**backbone.preprocessing(), "mirror": backbone.mirror, "backbone": weights_digest(backbone)}


def describe_data(train: ImageSet, val: ImageSet | None) -> Record:
    return {"training_data": train.fingerprint(), "validation_data": val.fingerprint() if val else None}


def weights_digest(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(raw_bytes(tensor))
    return digest.hexdigest()[:16]
