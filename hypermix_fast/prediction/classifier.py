"""One support set, with class names and a threshold."""

import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError, check_range, printable
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.progress import note
from hypermix_fast.data import Failure, each_image, open_support
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.failures import raise_failures
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.engines.engine import ModelSource, open_engine
from hypermix_fast.prediction.calibration import Calibration, calibrate_scores, usable_examples
from hypermix_fast.prediction.examples import Examples, embed_examples
from hypermix_fast.prediction.saving import read_classifier, restore_state, write_classifier
from hypermix_fast.prediction.state import State, estimate
from hypermix_fast.prediction.support import Support
from hypermix_fast.prediction.suspects import Suspect, find_suspects
from hypermix_fast.prediction.threshold import DEFAULT_KEEP, Threshold, check_threshold_options

OnError = Callable[[Failure], object]


class Prediction(NamedTuple):
    """The answer for one image.

    Args:
        path: The image's file, or None if it was not a file.
        label: Its class, or None if it is unknown.
        best: The nearest class, even for an unknown image.
        score: Higher means more likely known.
    """

    path: str | None
    label: str | None
    best: str
    score: float


class FewShotClassifier:
    """Labels images as one of a few classes, or as unknown when their score is below `threshold`.

    Threads may share a classifier: changes apply one after another, and each prediction call sees the
    classes and threshold of one moment.

    Args:
        model: A saved or exported folder, a name such as "timm:NAME", a HyperMix model or a backbone module.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
        image_size: The side that images are resized to. The default is the model's own.
        precision: A torch backbone's: "fp32", "fp16" or "bf16". The default is fp16 on a GPU, and else fp32.
        progress: Whether to print progress on stderr, and where an estimated threshold came from.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        device: str = "auto",
        image_size: int | None = None,
        precision: str | None = None,
        progress: bool = False,
    ) -> None:
        self.engine = open_engine(model, device=device, image_size=image_size, precision=precision)
        self.progress = progress
        self._fitted: State | None = None
        self._changing = threading.Lock()

    def fit(
        self, support: Any, labels: Any = None, *, keep: float | None = None, threshold: float | None = None
    ) -> Self:
        """Learn these classes, in place of any earlier ones. Copies and nearly equal shots count once.

        Args:
            support: A folder of class folders, any other labelled data, or images that `labels` labels.
            labels: One label for each image, or one label for all of them.
            keep: The share of new known images that the estimated threshold should keep. The default is 0.9.
            threshold: A threshold to use, in place of an estimate.
        """
        keep, given = _aim(keep, threshold, DEFAULT_KEEP)
        examples = self._embed(support, labels)
        with self._changing:
            self._fitted = state = State.fit(self.engine, examples, keep, given)
        if copies := len(examples.names) - len(state.counted):
            note(f"{copies:,} support images repeat another picture, and are not counted", self.progress)
        note(self.describe_threshold(), self.progress and self.threshold_source != "given")
        return self

    def predict(self, images: Any) -> list[Prediction]:
        """Give one prediction for each image, in order. An error names every image that cannot be read.

        Args:
            images: One image or many: a folder, paths, bytes, Pillow images, arrays, tensors or a Dataset.
        """
        failures: list[Failure] = []
        predictions = list(self.stream(images, on_error=failures.append))
        raise_failures(failures)
        return predictions

    def stream(self, images: Any, *, on_error: OnError | None = None) -> Iterator[Prediction]:
        """Yield the predictions in order, in bounded memory.

        Args:
            images: As `predict` takes them, or a generator of images.
            on_error: Called with the `Failure` of each image that cannot be read. By default that raises.
        """
        state = self._state
        for batch, _, scores, nearest in state.support.score_images(each_image(images), state.support.score):
            results: dict[int, Prediction | Failure] = {item.position: item for item in batch.failures}
            rows = zip(batch.positions, batch.sources, scores.tolist(), nearest.tolist(), strict=True)
            for position, source, score, number in rows:
                best = state.examples.classes[number]
                label = best if score >= state.threshold.value else None
                results[position] = Prediction(str(source) if is_path(source) else None, label, best, score)
            for _, result in sorted(results.items()):
                if isinstance(result, Prediction):
                    yield result
                elif on_error:
                    on_error(result)
                else:
                    raise_failures([result])

    def add(self, support: Any, labels: Any = None) -> Self:
        """Add images to old classes or new ones. A picture that is already in another class moves.

        Args:
            support: The new images, as `fit` takes them. Only they are embedded.
            labels: Their labels, as `fit` takes them.
        """
        more = self._embed(support, labels)
        return self._change(lambda examples: examples.joined(more))

    def remove_class(self, name: str) -> Self:
        """Remove a class with all of its images.

        Args:
            name: The name of the class.
        """

        def remove(examples: Examples) -> Examples:
            if str(name) not in examples.classes:
                raise InputError(f"there is no class named {name!r}")
            return examples.without(np.flatnonzero(examples.labels == examples.classes.index(str(name))))

        return self._change(remove)

    def remove_example(self, example: StrPath | int) -> Self:
        """Remove one support image. If it is the last of its class, the class goes too.

        Args:
            example: The path of its file, or its row in `names`.
        """

        def remove(examples: Examples) -> Examples:
            if isinstance(example, int | np.integer):
                check_range("the row", example, 0, len(examples.names) - 1)
                return examples.without(np.array([example]))
            wanted, paths = Path(example).resolve(), enumerate(map(Path, examples.names))
            if not (rows := [row for row, path in paths if path.is_absolute() and path.resolve() == wanted]):
                raise InputError(f"{example} is not in the support set")
            return examples.without(np.array(rows))

        return self._change(remove)

    def calibrate(self, known: Any, unknown: Any = None, *, keep: float | None = None) -> Calibration:
        """Set the threshold from further examples, which must not be in the support set.

        Copies count once, and images that the model trained on are left out.

        Args:
            known: Images of the classes, as `predict` takes them.
            unknown: Images of none of the classes.
            keep: The share of known images to keep. By default the threshold best separates the two kinds,
                or without `unknown` it keeps the share that `fit` aimed at.
        """
        check_threshold_options(keep, None)
        if keep is None and unknown is None:
            keep = self._state.keep if self._state.keep < 1 else DEFAULT_KEEP
        inside = self._embed(each_image(known), "known")
        outside = None if unknown is None else self._embed(each_image(unknown), "unknown")
        with self._changing:
            state = self._state

            def scored(examples: Examples, kind: str, opposite: Examples | None) -> tuple[Floats, str]:
                features, remark = usable_examples(self.engine, state.examples, examples, kind, opposite)
                return state.support.score_features(features, state.support.score)[0], remark

            high, remark = scored(inside, "known", outside)
            low, more = scored(outside, "unknown", inside) if outside else (None, "")
            result = calibrate_scores(high, low, keep)
            threshold = Threshold.of(result.threshold, "calibrated", f": it {result}{remark}{more}")
            self._fitted = state._replace(keep=keep or state.keep, threshold=threshold)
        return result

    def set_threshold(self, threshold: float | None = None, *, keep: float | None = None) -> Self:
        """Give a threshold, or have one estimated as `fit` does.

        Args:
            threshold: The score below which an image is unknown.
            keep: The share of known images that an estimate should keep. The default is the present share.
        """
        with self._changing:
            state = self._state
            keep, given = _aim(keep, threshold, state.keep)
            chosen = given or estimate(self.engine, state.examples, keep)
            self._fitted = state._replace(keep=keep, threshold=chosen)
        return self

    def describe_threshold(self) -> str:
        """One line that gives the threshold and where it came from."""
        state = self._state
        value, _, origin = state.threshold
        return f"Threshold {value:.4f} on {state.support.score}, {origin}"

    def suspects(self) -> list[Suspect]:
        """The support images that look mislabelled, the clearest first."""
        state = self._state
        examples = state.examples
        found: dict[int, int | None] = {row: examples.labels[other] for row, other in examples.disputed()}
        for row, other in find_suspects(state.support):
            found.setdefault(int(state.counted[row]), other)
        classes = examples.classes
        return [
            Suspect(
                row,
                examples.names[row],
                classes[examples.labels[row]],
                None if other is None else classes[other],
            )
            for row, other in found.items()
        ]

    def save(self, folder: StrPath, *, overwrite: bool = False) -> None:
        """Write the classifier with a copy of its model, so that the folder needs nothing else.

        Args:
            folder: The folder to write.
            overwrite: Whether to replace a model, export or classifier that is there. Other files stay.
        """
        write_classifier(folder, self._state, overwrite)

    @classmethod
    def load(
        cls,
        folder: StrPath,
        model: "ModelSource | None" = None,
        *,
        device: str = "auto",
        precision: str | None = None,
    ) -> Self:
        """Open a saved classifier.

        Args:
            folder: The folder that `save` wrote.
            model: The model that it was fitted with, to use in place of the saved copy. A model with a
                backbone or a head of your own has to be given here.
            device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
            precision: The backbone's precision, as the constructor takes it.
        """
        config, arrays = read_classifier(folder)
        self = cls(
            folder if model is None else model,
            device=device,
            image_size=config["image_size"],
            precision=precision,
        )
        self._fitted = restore_state(self.engine, config, arrays, folder)
        return self

    @property
    def classes(self) -> list[str]:
        """The names of the classes."""
        return list(self._state.examples.classes)

    @property
    def features(self) -> Floats:
        """The features [n, D] of the support images, copies included."""
        return self._state.examples.features

    @property
    def labels(self) -> Indices:
        """The class of each support image [n], as its place in `classes`."""
        return self._state.examples.labels

    @property
    def names(self) -> list[str]:
        """The absolute path of each support image, or class/row for one that was not a file."""
        return list(self._state.examples.names)

    @property
    def support(self) -> Support:
        """The fitted support set, in which each picture counts once. It holds the class `weights`."""
        return self._state.support

    @property
    def score(self) -> str:
        """The name of the score: "top_logit" or "log_odds"."""
        return self._state.support.score

    @property
    def threshold(self) -> float:
        """The score below which an image is unknown."""
        return self._state.threshold.value

    @property
    def threshold_source(self) -> str:
        """Where the threshold came from: "support", "model", "calibrated" or "given"."""
        return self._state.threshold.source

    @property
    def threshold_origin(self) -> str:
        """The same in words, such as "estimated from the support set"."""
        return self._state.threshold.origin

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_changing"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _changing=threading.Lock())

    @property
    def _state(self) -> State:
        if self._fitted is None:
            raise InputError("the classifier has no classes yet: call fit first")
        return self._fitted

    def _embed(self, support: Any, labels: Any) -> Examples:
        examples = embed_examples(self.engine, open_support(support, labels), self.progress)
        examples.check_labels()
        if self.progress and (pairs := examples.disputed()):
            second, first = (printable(examples.names[row]) for row in pairs[0])
            note(
                f"{first} and {second} look like one picture in two classes ({len(pairs):,} such pairs)", True
            )
        return examples

    def _change(self, change: Callable[[Examples], Examples]) -> Self:
        with self._changing:
            self._fitted = self._state.with_examples(change(self._state.examples))
        return self


def _aim(keep: float | None, threshold: float | None, default: float) -> tuple[float, Threshold | None]:
    """Both may be given: the share is then for later estimates."""
    check_threshold_options(keep, None)
    check_threshold_options(None, threshold)
    given = None if threshold is None else Threshold.of(threshold, "given")
    return float(default if keep is None else keep), given
