"""Support images that look mislabelled."""

from typing import NamedTuple

import numpy as np

from hypermix_fast.prediction.support import Support

_FAR = 5.0  # median absolute deviations, which is 3.4 standard deviations of a normal distribution
_ENOUGH = 8


class Suspect(NamedTuple):
    """A row of the support set. `resembles` is the class that it fits better, or None if it fits none."""

    row: int
    name: str
    label: str
    resembles: str | None


def find_suspects(support: Support) -> list[tuple[int, int | None]]:
    """(row, better class) of the images that the rest would not label as given, the clearest first."""
    support, original = support.without_copies()
    folds, testable = support.folds(), support.sizes[support.labels] > 1
    if not testable.any():
        return []
    asked = (folds == np.arange(folds.max() + 1)[:, None]) & testable
    rows = np.nonzero(asked)[1]
    logits = np.concatenate(list(support.held_out(~asked, asked, "logits")))
    own, top = logits[np.arange(len(rows)), support.labels[rows]], logits.max(1)
    middle = np.median(top)
    floor = middle - _FAR * np.median(np.abs(top - middle)) if len(rows) >= _ENOUGH else -np.inf
    doubt = np.maximum(top, floor) - own
    return [
        (int(original[rows[i]]), int(logits[i].argmax()) if top[i] >= floor else None)
        for i in np.argsort(-doubt, kind="stable")[: np.count_nonzero(doubt > 0)]
    ]
