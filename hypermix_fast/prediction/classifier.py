"""One support set, with class names and a threshold."""

import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Self, overload

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError, check_range, printable
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.outputs import Output
from hypermix_fast.common.progress import note
from hypermix_fast.data import Failure, each_image, open_support
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.failures import raise_failures
from hypermix_fast.data.images.identity import Hashes
from hypermix_fast.engines.embedding import stream_features
from hypermix_fast.engines.engine import ModelSource, open_engine
from hypermix_fast.prediction.adaptation import Adaptation
from hypermix_fast.prediction.answers import Prediction as Prediction
from hypermix_fast.prediction.answers import Ranking, probabilities, stream_answers
from hypermix_fast.prediction.calibration import Calibration, calibrate_scores, shared, usable_examples
from hypermix_fast.prediction.examples import (
    UNKNOWN,
    Examples,
    checked_features,
    embed_examples,
    examples_of_features,
)
from hypermix_fast.prediction.saving import read_classifier, restore_state, write_classifier
from hypermix_fast.prediction.state import Lesson, State
from hypermix_fast.prediction.support import AdaptedSupport, Support
from hypermix_fast.prediction.suspects import Suspect, find_suspects
from hypermix_fast.prediction.threshold import DEFAULT_KEEP, Threshold, check_threshold_options

OnError = Callable[[Failure], object]


class FewShotClassifier:
    """Labels images as one of a few classes, or as unknown when their score is below `threshold`.

    Threads may share a classifier: changes apply one after another, and each prediction call sees the
    classes and threshold of one moment.

    Args:
        model: A saved or exported folder, a name such as "timm:NAME", a HyperMix model or a backbone module.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
        image_size: The side that images are resized to. The default is the model's own.
        precision: A torch backbone's: "fp32", "fp16" or "bf16". The default is the fastest that is safe.
        cache: Whether to keep features on disk, so that no image is embedded again in a later run.
        progress: Whether to print progress on stderr, and where an estimated threshold came from.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        device: str = "auto",
        image_size: int | None = None,
        precision: str | None = None,
        cache: bool = False,
        progress: bool = False,
    ) -> None:
        self.engine = open_engine(model, device=device, image_size=image_size, precision=precision)
        if cache:
            self.engine.use_cache()
        self.progress = progress
        self._fitted: State | None = None
        self._changing = threading.Lock()

    def fit(
        self,
        support: Any,
        labels: Any = None,
        *,
        unknown: Any = None,
        adapt: bool | None = None,
        keep: float | None = None,
        threshold: float | None = None,
    ) -> Self:
        """Learn these classes, in place of any earlier ones. Copies and nearly equal shots count once.

        Args:
            support: A folder of class folders, any other labelled data, or images that `labels` labels.
            labels: One label for each image, or one label for all of them.
            unknown: Images of none of the classes. Images like these negatives then score lower.
            adapt: Whether to fit the feature space to the support set, which gives the "adapted" score. By
                default it does where it can, unless `threshold` is in the range of the unadapted score.
            keep: The share of new known images that the estimated threshold should keep. The default is 0.9.
            threshold: A threshold to use, in place of an estimate.
        """
        keep, given = _aim(keep, threshold, DEFAULT_KEEP)
        lesson = Lesson(self._embed_support(support, labels), None, keep, adapt)
        return self._fit(lesson.with_images(None, self._embed_unknown(unknown)), given)

    def fit_features(
        self,
        features: Any,
        labels: Any,
        *,
        unknown: Any = None,
        adapt: bool | None = None,
        keep: float | None = None,
        threshold: float | None = None,
    ) -> Self:
        """Do as `fit` does, from features. Without pixels, only equal rows are known to be copies.

        Args:
            features: [n, D], as `embed` gives them. The early features at their end may be left out.
            labels: One label for each row, or one label for all of them.
            unknown: The features of images of none of the classes.
            adapt: Whether to fit the feature space to the support set, as in `fit`.
            keep: The share of new known images that the estimated threshold should keep.
            threshold: A threshold to use, in place of an estimate.
        """
        keep, given = _aim(keep, threshold, DEFAULT_KEEP)
        lesson = Lesson(examples_of_features(self.engine, features, labels), None, keep, adapt)
        negatives = None if unknown is None else examples_of_features(self.engine, unknown, UNKNOWN)
        return self._fit(lesson.with_images(None, negatives), given)

    def predict(self, images: Any) -> list[Prediction]:
        """Give one prediction for each image, in order. An error names every image that cannot be read.

        Args:
            images: One image or many: a folder, paths, bytes, Pillow images, arrays, tensors or a Dataset.
        """
        failures: list[Failure] = []
        predictions = list(self.stream(images, on_error=failures.append))
        raise_failures(failures)
        return predictions

    @overload
    def stream(self, images: Any, *, on_error: OnError | None = None) -> Iterator[Prediction]: ...
    @overload
    def stream(self, images: Any, *, on_error: OnError | None = None, top: int) -> Iterator[Ranking]: ...
    def stream(
        self, images: Any, *, on_error: OnError | None = None, top: int | None = None
    ) -> Iterator[Prediction | Ranking]:
        """Yield the predictions in order, in bounded memory.

        Args:
            images: As `predict` takes them, or a generator of images.
            on_error: Called with the `Failure` of each image that cannot be read. By default that raises.
            top: Yield a `Ranking` of this many classes for each image, in place of a `Prediction`.
        """
        for result in stream_answers(self._state, images, top):
            if not isinstance(result, Failure):
                yield result
            elif on_error:
                on_error(result)
            else:
                raise_failures([result])

    def predict_proba(self, images: Any) -> Floats:
        """The calibrated probability [n, N] of each of `classes`, given that the image is of one of them.

        Args:
            images: As `predict` takes them.
        """
        state = self._state
        return probabilities(state.support, state.support.answer(self.embed(images))[1])

    def embed(self, images: Any) -> Floats:
        """The features [n, D] of images, in order. For a vision transformer they end in its early features.

        Args:
            images: As `predict` takes them.
        """
        parts, failures = [np.empty((0, self.engine.dim + self.engine.early_dim), np.float32)], []
        for batch, features in stream_features(self.engine, each_image(images), early=True):
            parts.append(features)
            failures += batch.failures
        raise_failures(failures)
        return np.concatenate(parts)

    def classify_features(self, features: Any) -> tuple[Floats, Indices, Floats | None]:
        """Give scores [n], nearest classes [n] and probabilities [n, N], or None if none can be calibrated.

        Args:
            features: [n, D], as `embed` gives them.
        """
        support = self._state.support
        widths = (support.features.shape[1], self.engine.dim + self.engine.early_dim)
        scores, logits = support.answer(checked_features(features, widths))
        return scores, logits.argmax(1), probabilities(support, logits) if support.temperature else None

    def cross_validate(self) -> tuple[Indices, Floats, Indices]:
        """Give rows of `names`, with the score and nearest class that each gets when it is held out.

        Copies, images that the model trained on, and the only image of a class are left out.
        """
        state = self._state
        if not (tested := state.support.tested):
            return np.empty(0, np.int64), np.empty(0, np.float32), np.empty(0, np.int64)
        rows = state.counted[tested.rows]
        order = np.argsort(rows)
        order = order[~state.examples.seen_by(self.engine)[rows[order]]]
        return rows[order], tested.scores[order], tested.best[order]

    def add(self, support: Any = None, labels: Any = None, *, unknown: Any = None) -> Self:
        """Add images to old classes or new ones. A picture that is already in another class moves.

        Args:
            support: The new images, as `fit` takes them. Only they are embedded.
            labels: Their labels, as `fit` takes them.
            unknown: More images of none of the classes.
        """
        more = None if support is None else self._embed_support(support, labels)
        negatives = self._embed_unknown(unknown)
        with self._changing:
            self._fitted = self._state.with_lesson(self._state.lesson.with_images(more, negatives))
        return self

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

        Copies count once, and images that the model trained on are left out. An adapted classifier also
        takes the unknown examples as negatives, and scores each of them without itself.

        Args:
            known: Images of the classes, as `predict` takes them.
            unknown: Images of none of the classes.
            keep: The share of known images to keep. By default the threshold best separates the two kinds,
                or without `unknown` it keeps the share that `fit` aimed at.
        """
        check_threshold_options(keep, None)
        if keep is None and unknown is None:
            keep = self._state.lesson.keep if self._state.lesson.keep < 1 else DEFAULT_KEEP
        inside, outside = self.embed_examples(each_image(known), "known"), self._embed_unknown(unknown)
        with self._changing:
            state = self._state
            high, remark = usable_examples(self.engine, state.examples, inside, "known", outside)
            lesson, low, more = state.lesson, None, ""
            if lesson.negatives:
                shared(
                    inside, lesson.negatives, "is among both the known and the unknown examples: remove one"
                )
            if outside:
                features, more = usable_examples(self.engine, state.examples, outside, UNKNOWN, inside)
                if state.adapted:
                    lesson = lesson.with_images(None, outside)
                    state = State.fit(self.engine, lesson, state.threshold, adapted=True)
                low = state.support.score_unknown(features)
            result = calibrate_scores(state.support.answer(high)[0], low, keep)
            used = np.concatenate([part.hashes[:, :1] for part in (inside, outside) if part])
            self._fitted = state._replace(
                lesson=lesson._replace(keep=keep or lesson.keep, calibrated_on=used),
                threshold=Threshold.of(result.threshold, "calibrated", f": it {result}{remark}{more}"),
            )
        return result

    def set_threshold(
        self, threshold: float | None = None, *, keep: float | None = None, adapt: bool | None = None
    ) -> Self:
        """Give a threshold, or have one estimated, as in `fit`.

        Args:
            threshold: The score below which an image is unknown.
            keep: The share of known images that an estimate should keep. The default is the present share.
            adapt: Whether to use the adapted score. The default is what `fit` was told.
        """
        with self._changing:
            lesson = self._state.lesson
            keep, given = _aim(keep, threshold, lesson.keep)
            lesson = lesson._replace(keep=keep, adapt=lesson.adapt if adapt is None else adapt)
            self._fitted = self._state.with_threshold(lesson, given)
        return self

    def embed_examples(self, support: Any, labels: Any = None) -> Examples:
        """Embed and hash labelled images, without learning from them.

        Args:
            support: The images, as `fit` takes them.
            labels: Their labels, as `fit` takes them.
        """
        return embed_examples(self.engine, open_support(support, labels), self.progress)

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
        # Adaptation would treat a mislabelled image as its class's own variation, and hide it.
        for row, other in find_suspects(state.lesson.support(self.engine, state.counted, adapted=False)):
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

    def save(self, folder: StrPath | Output, *, overwrite: bool = False) -> None:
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
        cache: bool = False,
        progress: bool = False,
    ) -> Self:
        """Open a saved classifier.

        Args:
            folder: The folder that `save` wrote.
            model: The model that it was fitted with, to use in place of the saved copy. A model with a
                backbone or a head of your own has to be given here.
            device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
            precision: The backbone's precision, as the constructor takes it.
            cache: Whether to keep features on disk, as the constructor takes it.
            progress: Whether to print progress on stderr.
        """
        config, arrays = read_classifier(folder)
        self = cls(
            folder if model is None else model,
            device=device,
            image_size=config["image_size"],
            precision=precision,
            cache=cache,
            progress=progress,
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
        return self._state.examples.features[:, : self.engine.dim]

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
        """The fitted support set, in which each picture counts once."""
        return self._state.support

    @property
    def examples(self) -> Examples:
        """The support images, embedded and hashed."""
        return self._state.examples

    @property
    def negatives(self) -> Examples | None:
        """The same for the images of none of the classes, if it has any."""
        return self._state.lesson.negatives

    @property
    def tuned_on(self) -> Hashes:
        """The hashes of its negatives and of the examples that it was last calibrated on."""
        lesson = self._state.lesson
        return np.concatenate(
            [lesson.calibrated_on, *([lesson.negatives.hashes[:, :1]] if lesson.negatives else [])]
        )

    @property
    def adaptation(self) -> Adaptation | None:
        """The arrays that define the adapted score, or None if it is not adapted."""
        support = self._state.support
        return support.adaptation if isinstance(support, AdaptedSupport) else None

    @property
    def temperature(self) -> float | None:
        """What the logits are divided by for probabilities, or None if no class has two pictures."""
        return self._state.support.temperature

    @property
    def score(self) -> str:
        """The name of the score: "adapted", "top_logit" or "log_odds"."""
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

    def _embed_support(self, support: Any, labels: Any) -> Examples:
        examples = self.embed_examples(support, labels)
        examples.check_labels()
        if self.progress and (pairs := examples.disputed()):
            second, first = (printable(examples.names[row]) for row in pairs[0])
            note(
                f"{first} and {second} look like one picture in two classes ({len(pairs):,} such pairs)", True
            )
        return examples

    def _embed_unknown(self, images: Any) -> Examples | None:
        return None if images is None else self.embed_examples(each_image(images), UNKNOWN)

    def _fit(self, lesson: Lesson, threshold: Threshold | None) -> Self:
        with self._changing:
            self._fitted = state = State.fit(self.engine, lesson, threshold)
        if copies := len(state.examples.names) - len(state.counted):
            note(f"{copies:,} support images repeat another picture, and are not counted", self.progress)
        note(self.describe_threshold(), self.progress and state.threshold.source != "given")
        return self

    def _change(self, change: Callable[[Examples], Examples]) -> Self:
        with self._changing:
            state = self._state
            self._fitted = state.with_lesson(state.lesson._replace(examples=change(state.examples)))
        return self


def _aim(keep: float | None, threshold: float | None, default: float) -> tuple[float, Threshold | None]:
    check_threshold_options(keep, threshold)
    given = None if threshold is None else Threshold.of(threshold, "given")
    return float(default if keep is None else keep), given
