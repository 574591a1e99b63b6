"""Predicting with classifier.onnx alone. Its classes, threshold and resize rule are in its metadata."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import Failure, ImageSource, Resize, stream_images
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.engines.onnx.folder import CLASSIFIER
from hypermix_fast.models.config import FORMAT
from hypermix_fast.prediction.answers import Prediction, Ranking
from hypermix_fast.prediction.saving import is_saved_classifier

_BATCH = {"cpu": 8, "cuda": 64}


def find_single_file(model: str) -> Path | None:
    """The file, if `model` is one, or is an exported folder whose only classifier it is."""
    path = Path(model)
    if path.is_file():
        return path if path.suffix.lower() == ".onnx" else None
    return path / CLASSIFIER if (path / CLASSIFIER).is_file() and not is_saved_classifier(path) else None


class SingleFile:
    """Answers as a `FewShotClassifier` does. With no support images, it cannot be changed or measured."""

    def __init__(self, path: Path, device: str, threshold: float | None = None) -> None:
        from hypermix_fast.engines.onnx.runtime import Runtime, choose_runtime

        self._graph = Runtime(device).open(path)
        metadata = self._graph.session.get_modelmeta().custom_metadata_map
        if not {"format", "classes", "threshold", "resize"} <= set(metadata):
            raise InputError(
                f"{path} holds no classifier: give the {CLASSIFIER} that export writes, or its folder"
            )
        if int(metadata["format"]) > FORMAT:
            raise InputError(f"{path} was written by a newer hypermix-fast: upgrade to open it")
        if self._graph.runtime.kind == "cuda" and metadata.get("precision") == "int8":
            self._graph = choose_runtime(device, "int8").open(path)
        self.classes: list[str] = json.loads(metadata["classes"])
        self.resize = Resize(int(metadata["image_size"]), metadata["resize"])
        self.score: str = metadata["score"]
        self.threshold = float(metadata["threshold"]) if threshold is None else threshold
        self.threshold_origin = f"read from {path.name}" if threshold is None else "given"

    def describe_threshold(self) -> str:
        return f"Threshold {self.threshold:.4f} on {self.score}, {self.threshold_origin}"

    def stream(
        self, images: Iterable[ImageSource], *, on_error: Callable[[Failure], object], top: int
    ) -> Iterator[Ranking]:
        """Yield each image's answer, and its `top` nearest classes with their probabilities."""
        if top and "probabilities" not in self._graph.outputs:
            raise InputError(
                "this file has no probabilities: export it again, with two photos a class or more"
            )
        outputs = ["score", "best", *["probabilities"] * bool(top)]
        for batch in stream_images(images, self.resize, _BATCH[self._graph.runtime.kind]):
            for failure in batch.failures:
                on_error(failure)
            if not batch.sources:
                continue
            scores, nearest, *probabilities = self._graph.run({"images": batch.pixels}, outputs)
            for row, (source, score) in enumerate(zip(batch.sources, scores.tolist(), strict=True)):
                if not np.isfinite(score):
                    on_error(Failure(batch.positions[row], source, "the model's output for it is not finite"))
                    continue
                best, shares = self.classes[nearest[row]], probabilities[0][row] if top else np.empty(0)
                path, label = (
                    str(source) if is_path(source) else None,
                    best if score >= self.threshold else None,
                )
                order = np.argsort(-shares, kind="stable")[:top]
                ranks = [(self.classes[number], float(shares[number])) for number in order]
                yield Ranking(Prediction(path, label, best, score), ranks)
