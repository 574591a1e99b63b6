"""A classifier's answers on labelled images that it did not learn from, and the figures that they give."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import printable
from hypermix_fast.common.text import aligned, listed
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.support import Mask
from hypermix_fast.evaluation.metrics import auroc

NO_CLASS = -1
_Z = NormalDist().inv_cdf(0.975)


class Share(NamedTuple):
    """`hits` of `total` images, with a 95% Wilson interval. That assumes independent images.

    Args:
        hits: The images that count towards the share.
        total: All images that could have.
    """

    hits: int
    total: int

    @property
    def value(self) -> float:
        """The share, from 0 to 1, or NaN if there were no images."""
        return self.hits / self.total if self.total else np.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The lower and upper end of the interval."""
        hits, total = self
        middle = (hits + _Z**2 / 2) / (total + _Z**2)
        half = _Z * (hits * (total - hits) / max(total, 1) + _Z**2 / 4) ** 0.5 / (total + _Z**2)
        return max(middle - half, 0.0), min(middle + half, 1.0)

    def to_dict(self) -> dict[str, Any]:
        """The counts, the value and the interval, ready for JSON."""
        return self._asdict() | {"value": self.value if self.total else None, "interval": self.interval}

    def __str__(self) -> str:
        low, high = self.interval
        return f"{self.value:.1%} ({self.hits:,} of {self.total:,}; 95% interval {low:.1%} to {high:.1%})"


@dataclass(frozen=True, eq=False, repr=False)
class Measurement:
    """What `measure` found. Print it for a summary.

    Args:
        classes: The classifier's class names.
        names: The path of each image that was judged.
        truth: Each image's class, as its place in `classes`, or -1 if it belongs to none.
        best: Each image's nearest class.
        scores: Each image's score.
        threshold: The score below which an image is unknown.
        left_out: How many images were not judged, by reason.
        remarks: Sentences on how the folders' names were read.
    """

    classes: list[str]
    names: list[str]
    truth: Indices
    best: Indices
    scores: Floats
    threshold: float
    left_out: dict[str, int] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    @property
    def known(self) -> Mask:
        """Whether each image belongs to one of the classes."""
        return np.asarray(self.truth != NO_CLASS)

    @property
    def answers(self) -> Indices:
        """The class that each image was given, or -1 for unknown."""
        return np.where(self.scores.astype(np.float64) >= self.threshold, self.best, NO_CLASS)

    @property
    def accuracy(self) -> Share:
        """The known images whose nearest class is the right one, whatever the threshold."""
        return _share((self.best == self.truth)[self.known])

    @property
    def known_rejected(self) -> Share:
        """The known images that were called unknown."""
        return _share(self.answers[self.known] == NO_CLASS)

    @property
    def unknown_caught(self) -> Share:
        """The unknown images that were called unknown."""
        return _share(self.answers[~self.known] == NO_CLASS)

    @property
    def shares(self) -> dict[str, Share]:
        """Those three, by their titles."""
        return {
            "Accuracy": self.accuracy,
            "Known photos rejected": self.known_rejected,
            "Unknown photos caught": self.unknown_caught,
        }

    @property
    def auroc(self) -> float | None:
        """The probability that a known image scores above an unknown one. None without both kinds."""
        known = self.known
        return float(auroc(self.scores[known], self.scores[~known])) if 0 < known.sum() < len(known) else None

    @property
    def class_accuracy(self) -> dict[str, Share]:
        """The accuracy on each class's images."""
        hits, totals = (
            np.bincount(self.truth[rows], minlength=len(self.classes)).tolist()
            for rows in (self.best == self.truth, self.known)
        )
        return dict(zip(self.classes, map(Share, hits, totals), strict=True))

    @property
    def confused(self) -> list[tuple[str, str, int]]:
        """(true class, nearest class, images) for each kind of mix-up, the most frequent first."""
        wrong = self.known & (self.best != self.truth)
        pairs = Counter(zip(self.truth[wrong].tolist(), self.best[wrong].tolist(), strict=True))
        return [
            (self.classes[true], self.classes[best], count) for (true, best), count in pairs.most_common()
        ]

    @property
    def notes(self) -> list[str]:
        """The `remarks`, and what was left out."""
        reasons = [f"{count:,} {reason}" for reason, count in self.left_out.items()]
        return self.remarks + ([f"Left out: {'; '.join(reasons)}."] if reasons else [])

    def to_dict(self) -> dict[str, Any]:
        """The figures, ready for JSON. Shares run from 0 to 1."""
        return {
            "accuracy": self.accuracy.to_dict(),
            "known_rejected": self.known_rejected.to_dict(),
            "unknown_caught": self.unknown_caught.to_dict(),
            "auroc": self.auroc,
            "threshold": self.threshold if np.isfinite(self.threshold) else None,
            "classes": {name: share.to_dict() for name, share in self.class_accuracy.items()},
            "confused": [
                dict(zip(("class", "taken_for", "count"), row, strict=True)) for row in self.confused
            ],
            "left_out": self.left_out,
            "remarks": self.remarks,
        }

    def __str__(self) -> str:
        rows = [
            (title, str(share) if share.total else "no such photos") for title, share in self.shares.items()
        ]
        if self.auroc is not None:
            rows.append(("AUROC", f"{self.auroc:.1%}"))
        parts = [aligned(rows), confusion_lines(self), list(map(printable, self.notes))]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)


def confusion_lines(measurement: Measurement) -> list[str]:
    totals = measurement.class_accuracy
    lines = [
        f"{true} taken for {best}: {count:,} of {totals[true].total:,}"
        for true, best, count in measurement.confused
    ]
    return listed("Confused classes", lines)


def _share(hits: Mask) -> Share:
    return Share(int(hits.sum()), len(hits))
