"""What cross-validation on its own photos says about a classifier, and what would help it most."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hypermix_fast.common.text import aligned, listed, some_of
from hypermix_fast.prediction.classifier import FewShotClassifier
from hypermix_fast.prediction.measurement import Measurement, confusion_lines

_FEW = 3  # With fewer photos, a class cannot show how much it varies.
_CLASS_ROWS = 30
_WIDE_INTERVAL = 0.1
_MANY_REJECTED = 0.25


class Review:
    """Each photo is scored by a classifier that was fitted without it."""

    def __init__(self, classifier: FewShotClassifier) -> None:
        self.classifier, examples = classifier, classifier.examples
        rows, scores, best = classifier.cross_validate()
        names = [examples.names[row] for row in rows]
        self.held_out = Measurement(
            examples.classes, names, examples.labels[rows], best, scores, classifier.threshold
        )
        sizes = np.bincount(examples.labels[examples.distinct]).tolist()
        self.sizes = dict(zip(examples.classes, sizes, strict=True))
        self.suspects = classifier.suspects()
        self.mistakes = int(np.count_nonzero(best != self.held_out.truth))
        # With one class, the nearest class is always right.
        self.tested = len(self.sizes) > 1 and len(rows) > 0

    def to_dict(self) -> dict[str, Any]:
        figures = self.held_out.to_dict()
        return {
            "accuracy": figures["accuracy"] if self.tested else None,
            "threshold": figures["threshold"],
            "classes": {
                name: {"photos": size, "accuracy": figures["classes"][name] if self.tested else None}
                for name, size in self.sizes.items()
            },
            "confused": figures["confused"],
            "suspects": [
                {"path": name, "class": label, "resembles": other} for _, name, label, other in self.suspects
            ],
            "advice": self.advice(),
        }

    def __str__(self) -> str:
        suspects = [
            f"{_shortened(name)}: "
            + ("fits no class" if other is None else f"looks like {other}, not {label}")
            for _, name, label, other in self.suspects
        ]
        parts = [
            self._table() if self.tested else [],
            confusion_lines(self.held_out),
            listed("Suspect photos, the clearest first", suspects),
            listed("What would help most", self.advice()),
        ]
        return "\n\n".join("\n".join(lines) for lines in parts if lines)

    def advice(self) -> list[str]:
        """The quickest step, then those that bear on most mistakes, then what the figures cannot show."""
        check = "Check the labels of the clearest suspects. To drop one, use --update --remove PATH."
        remedies = [
            f"{step} ({count:,} of the {self.mistakes:,} mistakes)."
            for step, count in self._remedies().most_common(3)
        ]
        return [check] * bool(self.suspects) + remedies + list(self._gaps())

    def _table(self) -> list[str]:
        shares = sorted(
            self.held_out.class_accuracy.items(), key=lambda item: item[1].value if item[1].total else 2
        )
        rows = [
            (name, f"{self.sizes[name]:6,}", f"{share.value:8.0%}" if share.total else "untested")
            for name, share in shares[:_CLASS_ROWS]
        ]
        lines = aligned([("class", "photos", "accuracy"), *rows])
        if rest := len(shares) - len(rows):
            lines.append(f"and {rest:,} more classes, which --json lists")
        return [f"Cross-validated accuracy: {self.held_out.accuracy}", *(f"  {line}" for line in lines)]

    def _remedies(self) -> Counter[str]:
        """What to do, and how many mistakes each step bears on. A mistake counts towards one step."""
        confused = self.held_out.confused
        pairs, scattered, steps = Counter[frozenset[str]](), Counter[str](), Counter[str]()
        for true, best, count in confused:
            pairs[frozenset((true, best))] += count
        for true, best, count in confused:
            if pairs[frozenset((true, best))] > 1:
                first, second = sorted((true, best))
                steps[f"Add photos that show how {first} differs from {second}, or merge the two"] += count
            else:  # One mix-up does not show that two classes are alike.
                scattered[true] += count
        if scattered:
            steps[f"Add photos of {some_of([name for name, _ in scattered.most_common()])}"] = (
                scattered.total()
            )
        return steps

    def _gaps(self) -> Iterator[str]:
        result, examples = self.held_out, self.classifier.examples
        for name in self.sizes:
            if name.casefold().strip("_") == "unknown":
                yield f"Move {name} out of the photos, and pass it as --unknown: it is now an ordinary class."
        if few := [name for name, size in self.sizes.items() if size < _FEW]:
            yield f"Add photos of {some_of(few)}: fewer than {_FEW} cannot show how a class varies."
        if (copies := len(examples.names) - len(examples.distinct)) > len(examples.names) / 5:
            yield f"Vary the shots: {copies:,} of the {len(examples.names):,} photos only repeat another."
        if (rejected := result.known_rejected).interval[0] > _MANY_REJECTED:
            yield f"Lower the threshold, as with --keep 0.9: it rejects {rejected.value:.0%} of these photos."
        low, high = result.accuracy.interval
        if self.tested and high - low > _WIDE_INTERVAL:
            yield (
                f"Run measure on further photos: these {len(result.names):,} place the accuracy only between "
                f"{low:.0%} and {high:.0%}."
            )
        if np.isfinite(result.threshold) and self.classifier.adaptation and not self.classifier.negatives:
            yield "Give --unknown some photos that should be rejected: the classifier has seen none."


def _shortened(name: str) -> str:
    """A path from the current folder, if the file lies under it."""
    with suppress(ValueError):
        return os.fspath(Path(name).relative_to(Path.cwd()))
    return name
