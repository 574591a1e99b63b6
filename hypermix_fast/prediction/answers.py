"""What a classifier says about each image."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError, check_range
from hypermix_fast.data import Failure, each_image
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.prediction.probabilities import softmax
from hypermix_fast.prediction.state import State
from hypermix_fast.prediction.support import Support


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


class Ranking(NamedTuple):
    """The answer for one image, with its nearest classes.

    Args:
        prediction: The answer.
        top: (class, probability) pairs, the nearest first. The probabilities assume that the image is known.
    """

    prediction: Prediction
    top: list[tuple[str, float]]


def stream_answers(state: State, images: Any, top: int | None) -> Iterator[Prediction | Ranking | Failure]:
    """Yield each image's result, in order."""
    support, classes = state.support, state.examples.classes
    if top is not None:
        check_range("top", top, 1)
    for batch, features, scores, nearest in support.score_images(each_image(images), support.score):
        results: dict[int, Prediction | Ranking | Failure] = {item.position: item for item in batch.failures}
        shares = probabilities(support, logits := support.answer(features)[1]) if top else None
        for row, (position, source) in enumerate(zip(batch.positions, batch.sources, strict=True)):
            best, score = classes[nearest[row]], float(scores[row])
            label = best if score >= state.threshold.value else None
            results[position] = answer = Prediction(
                str(source) if is_path(source) else None, label, best, score
            )
            if shares is not None:
                ranked = np.argsort(-logits[row], kind="stable")[:top]
                results[position] = Ranking(answer, [(classes[n], float(shares[row, n])) for n in ranked])
        yield from (results[position] for position in sorted(results))


def probabilities(support: Support, logits: Floats) -> Floats:
    """Logits [n, N] -> calibrated probabilities [n, N]."""
    if support.temperature is None:
        raise InputError("probabilities cannot be calibrated on one picture a class: add a second to some")
    return softmax(logits, support.temperature)
