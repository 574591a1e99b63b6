"""Support images that look mislabelled."""

from typing import NamedTuple

import numpy as np

from hypermix_fast.prediction.support import Support

_FOLDS = 20
_FAR = 5.0  # median absolute deviations, which is 3.4 standard deviations of a normal distribution
_ENOUGH = 8  # Fewer scores than this do not show what is far.


class Suspect(NamedTuple):
    """A support image that looks mislabelled.

    Args:
        row: Its row in the classifier's `names`.
        name: Its path, or class/row if it was not a file.
        label: The class that it was given.
        resembles: The class that it fits better, or None if it fits no class.
    """

    row: int
    name: str
    label: str
    resembles: str | None


def find_suspects(support: Support) -> list[tuple[int, int | None]]:
    """(row, better class) of the images that the others would not label as given, the clearest first."""
    # These folds ignore sittings, or a whole sitting that differs from the others would be listed.
    folds, testable = (
        support.places(np.arange(len(support.labels))) % _FOLDS,
        support.sizes[support.labels] > 1,
    )
    if not testable.any():
        return []
    asked = (folds == np.arange(folds.max() + 1)[:, None]) & testable
    # The logits of all images would not fit in memory, so each part is reduced as it comes.
    parts = [
        (rows, logits[np.arange(len(rows)), support.labels[rows]], logits.max(1), best)
        for _, rows, logits, best in support.score_folds(~asked, asked, "logits")
    ]
    rows, own, top, best = map(np.concatenate, zip(*parts, strict=True))
    middle = np.median(top)
    floor = middle - _FAR * np.median(np.abs(top - middle)) if len(rows) >= _ENOUGH else -np.inf
    doubt = np.maximum(top, floor) - own
    return [
        (int(rows[i]), int(best[i]) if top[i] >= floor else None)
        for i in np.argsort(-doubt, kind="stable")[: np.count_nonzero(doubt > 0)]
    ]
