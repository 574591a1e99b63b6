"""One support set, with class names and a threshold."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError, check_range
from hypermix_fast.common.files import StrPath
from hypermix_fast.data import Failure, ImageSource
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.batches import refuse
from hypermix_fast.data.images.reading import describe, is_path
from hypermix_fast.engines.engine import ModelSource, open_engine
from hypermix_fast.prediction.calibration import Calibration, calibrate_scores
from hypermix_fast.prediction.examples import Examples, embed_examples, open_support
from hypermix_fast.prediction.fallback import stored_threshold
from hypermix_fast.prediction.queries import Scored, score_images
from hypermix_fast.prediction.saving import check_same_model, read_classifier, write_classifier
from hypermix_fast.prediction.support import Support
from hypermix_fast.prediction.suspects import Suspect, find_suspects
from hypermix_fast.prediction.threshold import MIN_SHOTS, support_threshold

OnError = Callable[[Failure], object]

DEFAULT_KEEP = 0.9


class Prediction(NamedTuple):
    """`best` is the nearest class, and `label` is that, or None for unknown. Only a file has a `path`."""

    path: str | None
    label: str | None
    best: str
    score: float


class _State(NamedTuple):
    """Replaced whole, so a change that fails leaves the classifier as it was."""

    examples: Examples
    support: Support
    keep: float
    threshold: float
    source: str


class FewShotClassifier:
    """Labels images as one of a few classes, or as unknown when their score is below `threshold`.

    `model` is a saved folder, an exported folder, "timm:NAME", a HyperMix model or a backbone module.
    Images are a folder, files, Pillow images, arrays or tensors: one, or any number.
    """

    def __init__(
        self,
        model: ModelSource,
        *,
        device: str = "auto",
        image_size: int | None = None,
        progress: bool = False,
    ) -> None:
        self.engine = open_engine(model, device=device, image_size=image_size)
        self.progress = progress
        self._fitted: _State | None = None

    def fit(
        self, support: Any, labels: Any = None, *, keep: float = DEFAULT_KEEP, threshold: float | None = None
    ) -> Self:
        """Learn class folders, or images and their labels, in place of any earlier classes.

        The threshold is set to keep about `keep` of known images, unless `threshold` gives it.
        """
        check_aim(keep, threshold)
        examples = embed_examples(self.engine, open_support(support, labels), self.progress)
        return self._settle(examples, keep, threshold, "given")

    def predict(self, images: Any) -> list[Prediction]:
        """One prediction an image, in order. The error names every image that cannot be read."""
        failures: list[Failure] = []
        predictions = list(self.stream(images, on_error=failures.append))
        _refuse(*failures)
        return predictions

    def stream(self, images: Any, *, on_error: OnError | None = None) -> Iterator[Prediction]:
        """Yield predictions in bounded memory. A bad image raises, unless `on_error` takes it."""
        state = self._state
        for result in score_images(state.support, images):
            if isinstance(result, Scored):
                best = state.examples.classes[result.best]
                label = best if result.score >= state.threshold else None
                yield Prediction(
                    str(result.source) if is_path(result.source) else None, label, best, result.score
                )
            else:
                (on_error or _refuse)(result)

    def add(self, support: Any, labels: Any = None) -> Self:
        """Add images as `fit` takes them, to old classes or new ones. Only they are embedded."""
        examples = self._state.examples
        more = embed_examples(self.engine, open_support(support, labels), self.progress)
        return self._change(examples.joined(more))

    def remove_class(self, name: str) -> Self:
        if str(name) not in self.classes:
            raise InputError(f"there is no class named {name!r}")
        rows = np.flatnonzero(self.labels == self.classes.index(str(name)))
        return self._change(self._state.examples.without(rows))

    def remove_example(self, example: StrPath | int) -> Self:
        """Remove a support image by its file's path, or by its row in `names`."""
        if isinstance(example, int | np.integer):
            check_range("the row", example, 0, len(self.labels) - 1)
            rows = [example]
        else:
            path = Path(example).resolve()
            rows = [row for row, file in self._files().items() if file == path]
            if not rows:
                raise InputError(f"{example} is not in the support set")
        return self._change(self._state.examples.without(np.array(rows)))

    def calibrate(self, known: Any, unknown: Any = None, *, keep: float | None = None) -> Calibration:
        """Set the threshold from further images of the classes, which must not be in the support set.

        It keeps `keep` of such images. With `unknown` images and no `keep`, it best tells the two apart.
        """
        state = self._state
        if keep is not None:
            check_aim(keep, None)
        elif unknown is None:
            keep = state.keep if state.keep < 1 else DEFAULT_KEEP
        others = None if unknown is None else self._scores(unknown, "unknown")
        result = calibrate_scores(self._scores(known, "known"), others, keep)
        self._fitted = state._replace(
            keep=keep or state.keep, threshold=result.threshold, source="calibrated"
        )
        return result

    def set_threshold(self, threshold: float | None = None, *, keep: float | None = None) -> Self:
        """Give a threshold, or have one estimated for `keep` as `fit` does."""
        keep = self._state.keep if keep is None else keep
        check_aim(keep, threshold)
        return self._settle(self._state.examples, keep, threshold, "given")

    def suspects(self) -> list[Suspect]:
        """The support images that look mislabelled, the clearest first."""
        classes, names = self.classes, self.names
        return [
            Suspect(row, names[row], classes[self.labels[row]], None if other is None else classes[other])
            for row, other in find_suspects(self._state.support)
        ]

    def save(self, folder: StrPath, *, overwrite: bool = False) -> None:
        """Write the classifier with a copy of its model, so that the folder needs nothing else."""
        state = self._state
        settings = {"classes": self.classes, "names": self.names, "score": self.score, "keep": state.keep}
        settings |= {"threshold": state.threshold, "threshold_source": state.source}
        write_classifier(folder, state.support, settings, overwrite)

    @classmethod
    def load(cls, folder: StrPath, model: "ModelSource | None" = None, *, device: str = "auto") -> Self:
        """Open a saved classifier. `model` stands in for its copy, and must be the same model."""
        config, arrays = read_classifier(folder)
        self = cls(folder if model is None else model, device=device, image_size=config["image_size"])
        check_same_model(self.engine, arrays, folder)
        examples = Examples(arrays["features"], arrays["labels"], config["classes"], config["names"])
        self._settle(examples, config["keep"], config["threshold"], config["threshold_source"])
        if self.score != config["score"]:
            raise InputError(
                f"the classifier in {folder} scores by {config['score']}, and this model does not"
            )
        return self

    @property
    def classes(self) -> list[str]:
        return list(self._state.examples.classes)

    @property
    def features(self) -> Floats:
        """The support images' features [n, D]."""
        return self._state.examples.features

    @property
    def labels(self) -> Indices:
        """Their numbers [n] in `classes`."""
        return self._state.examples.labels

    @property
    def names(self) -> list[str]:
        """Their absolute paths, or class/row for images that were not files."""
        return list(self._state.examples.names)

    @property
    def score(self) -> str:
        """The name of the score: "top_logit" or "log_odds"."""
        return self._state.support.score

    @property
    def threshold(self) -> float:
        return self._state.threshold

    @property
    def threshold_source(self) -> str:
        """Where the threshold came from: "support", "model", "calibrated" or "given"."""
        return self._state.source

    @property
    def _state(self) -> _State:
        if self._fitted is None:
            raise InputError("the classifier has no classes yet: call fit first")
        return self._fitted

    def _files(self) -> dict[int, Path]:
        return {row: path.resolve() for row, path in enumerate(map(Path, self.names)) if path.is_absolute()}

    def _scores(self, images: ImageSource, kind: str) -> Floats:
        predictions, own = self.predict(images), set(self._files().values())
        if not predictions:
            raise InputError(f"there are no {kind} examples")
        for path in (item.path for item in predictions if item.path and Path(item.path).resolve() in own):
            raise InputError(f"{path} is in the support set, so it scores too high to calibrate on")
        return np.array([prediction.score for prediction in predictions])

    def _change(self, examples: Examples) -> Self:
        """A threshold that the user chose stays, as long as it is a value of the same score."""
        state = self._state
        same = Support(self.engine, examples.features, examples.labels).score == self.score
        stays = same and state.source in ("given", "calibrated")
        return self._settle(examples, state.keep, state.threshold if stays else None, state.source)

    def _settle(self, examples: Examples, keep: float, threshold: float | None, source: str) -> Self:
        support = Support(self.engine, examples.features, examples.labels)
        if support.ways == 1 and not support.classify(examples.features[:1])[0].any():
            raise InputError("this model's head learns by telling classes apart, so it needs at least two")
        if threshold is None:
            threshold, source = _estimate(support, keep)
        self._fitted = _State(examples, support, float(keep), float(threshold), source)
        return self


def check_aim(keep: float, threshold: float | None) -> None:
    if not 0 < keep <= 1:
        raise InputError(f"keep is a share above 0 and at most 1, such as 0.9, not {keep}")
    if threshold is not None and math.isnan(threshold):
        raise InputError("the threshold must be a number, not NaN")


def _estimate(support: Support, keep: float) -> tuple[float, str]:
    if keep == 1:
        return -math.inf, "given"
    for source, estimate in {"support": support_threshold, "model": stored_threshold}.items():
        if (threshold := estimate(support, keep)) is not None:
            return threshold, source
    raise InputError(
        f"the support set is too small to set a threshold, as no class has {MIN_SHOTS} different images, and "
        "the model stores none for this use. Add images, calibrate on known examples (predict --known), "
        "give a threshold (--threshold), or label every image and see the scores (--keep 1)"
    )


def _refuse(*failures: Failure) -> None:
    refuse([(describe(source, f"image {position}"), reason) for position, source, reason in failures])
