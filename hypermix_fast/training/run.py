"""A run's output folder: its checkpoint, its metrics, and at last its model."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from hypermix_fast.common.errors import InputError, check_range
from hypermix_fast.common.files import StrPath, atomic
from hypermix_fast.common.outputs import CHECKPOINT, CONFIG, METRICS, WEIGHTS, Output, claim, own_files
from hypermix_fast.data import ImageSet
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.config import header, read_config
from hypermix_fast.models.hypermix import HyperMix, write_model
from hypermix_fast.models.tensors import load_state, raw_bytes, read_tensors, write_tensors
from hypermix_fast.training.processes import World

_AFRESH = "To start afresh, pass --overwrite"
Record = dict[str, Any]
Callback = Callable[[Record], object]


class Run:
    """A context that claims and checks `out` before any work. With `out=None` nothing is written.

    `identity` is everything that decides the result; a run resumes only if all of it is the same.
    `earlier_classes` are those that the backbone has trained on already.
    """

    def __init__(
        self,
        world: World,
        identity: dict[str, Any],
        out: StrPath | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
        save_every: int | None = None,
        callback: Callback | None = None,
        progress: bool = False,
        earlier_classes: Sequence[str] = (),
    ) -> None:
        if save_every is not None:
            check_range("save_every", save_every, 1)
        if resume and out is None:
            raise InputError("resume needs the folder of the run, as out")
        self.world, self.save_every, self.callback = world, save_every, callback
        self.identity = json.loads(json.dumps(identity, default=lambda number: number.item()))
        self.progress, self.earlier_classes = progress and world.leads, earlier_classes
        self.folder = None if out is None else Path(out)
        self.output: Output | None = None  # Only the first process writes.
        self._resume, self._overwrite = resume, overwrite
        self.records: list[Record] = []
        self.checkpoint: tuple[dict[str, Tensor], dict[str, Any]] | None = None
        self.finished = False

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self.folder and self.world.leads:
                self.output = stack.enter_context(claim(self.folder))
            if self.folder:
                self._inspect(self.folder, self._resume, self._overwrite)
            self.world.wait()
            self._claim = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._claim.close()

    def _inspect(self, folder: Path, resume: bool, overwrite: bool) -> None:
        if resume and (folder / CHECKPOINT).exists():
            tensors, state = read_tensors(folder / CHECKPOINT, "checkpoint")
            if not overwrite:
                check_same(state["identity"], self.identity, folder, _AFRESH)
            if not _changes(state["identity"], self.identity):
                self.checkpoint, self.records = (tensors, state), state["records"]
            overwrite = True  # The run was allowed here when it began.
        elif resume and (folder / CONFIG).exists():
            before = read_config(folder, "model")["history"].get("settings", {})
            if not overwrite:
                check_same(before, self.identity, folder, _AFRESH)
            self.finished = before == self.identity
        elif (folder / CHECKPOINT).exists() and not overwrite:
            raise InputError(
                f"{folder} holds an unfinished run: pass --resume to continue it, or --overwrite"
            )
        if self.output and not self.finished:
            left_by_a_kill = own_files(folder) & {METRICS, WEIGHTS} if resume else ()
            self.output.check(
                (CONFIG, WEIGHTS, CHECKPOINT, METRICS), overwrite=overwrite, allowed=left_by_a_kill
            )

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
        if self.output:
            config = header("checkpoint") | {"identity": self.identity, "records": self.records, **state}
            with atomic(self.output.folder / CHECKPOINT) as scratch:
                write_tensors(scratch, tensors, config)

    def finish(self, model: HyperMix, validation: dict[str, Any], train: ImageSet, val: ImageSet) -> HyperMix:
        trained = list(dict.fromkeys([*self.earlier_classes, *train.classes]))
        classes = {"training_classes": trained, "validation_classes": val.classes}
        model.history |= {"settings": self.identity, "validation": validation, **classes}
        if self.output:
            with self.output.replace(last=CONFIG, keep=[METRICS]) as scratch:
                write_model(model, scratch)
        self.world.wait()
        return model.requires_grad_(True).eval()

    def result(self, model: HyperMix) -> HyperMix:
        """Fill `model` from a run that had finished already."""
        assert self.folder
        tensors, config = read_tensors(self.folder / WEIGHTS, "model")
        load_state(model, tensors, self.folder / WEIGHTS)
        model.history = config["history"]
        return model.eval()


def check_same(before: dict[str, Any], now: dict[str, Any], folder: Path, advice: str) -> None:
    if changes := _changes(before, now):
        raise InputError(f"cannot resume {folder}: {'; '.join(changes)}. {advice}")


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{key} was {before.get(key)!r} and is now {value!r}"
        for key, value in now.items()
        if before.get(key) != value
    ]


def describe_inputs(backbone: Backbone, train: ImageSet, val: ImageSet) -> dict[str, Any]:
    """The part of a run's identity that is not a setting."""
    digest = hashlib.sha256()
    for tensor in backbone.state_dict().values():
        digest.update(raw_bytes(tensor))
    return {
        **backbone.preprocessing(),
        "mirror": backbone.mirror,
        "backbone": digest.hexdigest()[:16],
        "training_data": train.fingerprint(),
        "validation_data": val.fingerprint(),
    }
