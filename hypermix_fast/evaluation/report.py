"""The result of an evaluation."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError, printable
from hypermix_fast.common.files import StrPath, new_text_file, read_json
from hypermix_fast.common.text import aligned, listed, some_of
from hypermix_fast.evaluation.metrics import Estimate
from hypermix_fast.evaluation.queries import Queries

METRICS = ("accuracy", "auroc", "fpr90")
# The figures that are plain means over episodes, and those that depend on one threshold for the whole test.
MEANS = {"accuracy": "accuracy", "auroc": "AUROC", "aupr": "AUPR", "aupr_out": "AUPR-out", "oscr": "OSCR"}
_RATES = {"fpr90": "FPR@90", "fpr95": "FPR@95"}


@dataclass(frozen=True, eq=False)
class Report:
    """The figures of a test. Each has a `mean` and a `ci95`, in percent, and is None if it was not measured.

    Every test has `accuracy`, and those with unknown queries have `auroc` and `fpr90`. `details=True` adds
    `per_class`, `confusions` and `queries`, and with unknown queries `aupr`, `aupr_out`, `oscr` and `fpr95`.

    Args:
        per_episode: For each figure that was measured, its fraction in each episode.
        fpr90: The share of unknown queries accepted by the one threshold that keeps 90% of the known ones.
        engine: What ran the model.
        seconds: How long the test took.
        settings: The test's settings, its model and data, and what was found among its images.
        fpr95: As `fpr90`, for the threshold that keeps 95%.
        confusions: The number of known queries for each pair (class, predicted class) that occurred.
        queries: Each query's image, prediction and score. A saved report does not hold them.
    """

    per_episode: dict[str, Floats] = field(repr=False)
    fpr90: Estimate | None
    engine: str
    seconds: float
    settings: dict[str, Any]
    fpr95: Estimate | None = None
    confusions: dict[tuple[Any, Any], int] | None = field(default=None, repr=False)
    queries: Queries | None = field(default=None, repr=False)

    @property
    def accuracy(self) -> Estimate:
        return Estimate.of(self.per_episode["accuracy"])

    @property
    def auroc(self) -> Estimate | None:
        return self._mean("auroc")

    @property
    def aupr(self) -> Estimate | None:
        return self._mean("aupr")

    @property
    def aupr_out(self) -> Estimate | None:
        return self._mean("aupr_out")

    @property
    def oscr(self) -> Estimate | None:
        return self._mean("oscr")

    @property
    def episodes(self) -> int:
        return len(self.per_episode["accuracy"])

    @property
    def per_class(self) -> dict[Any, float] | None:
        """The accuracy in percent of each class that was in an episode, over all of its known queries."""
        if self.confusions is None:
            return None
        totals: Counter[Any] = Counter()
        for (label, _), count in self.confusions.items():
            totals[label] += count
        return {
            label: 100 * self.confusions.get((label, label), 0) / total for label, total in totals.items()
        }

    def to_dict(self) -> dict[str, Any]:
        """Everything but `per_episode` and `queries`, as plain values for JSON."""
        values: dict[str, Any] = dict.fromkeys(METRICS)
        values |= {name: asdict(figure) for name in MEANS | _RATES if (figure := getattr(self, name))}
        values |= {"engine": self.engine, "episodes": self.episodes, "seconds": round(self.seconds, 3)}
        values |= self.settings
        if self.confusions and (per_class := self.per_class):
            values["per_class"] = [{"label": label, "accuracy": value} for label, value in per_class.items()]
            values["confusions"] = [
                {"label": label, "prediction": prediction, "count": count}
                for (label, prediction), count in self.confusions.items()
            ]
        return values

    def save(self, path: StrPath) -> None:
        """Write `to_dict()` and `per_episode` as JSON, for `Report.load` and `compare`.

        Args:
            path: A new file.
        """
        per_episode = {name: values.tolist() for name, values in self.per_episode.items()}
        with new_text_file(path) as file:
            print(json.dumps(self.to_dict() | {"per_episode": per_episode}), file=file)

    @staticmethod
    def load(path: StrPath) -> "Report":
        """Open a saved report.

        Args:
            path: A file that `save` or `evaluate --save-report` wrote.
        """
        saved = read_json(path)
        if not isinstance(saved, dict) or "per_episode" not in saved:
            raise InputError(
                f"{path} does not hold each episode's figures: write it with `evaluate --save-report FILE` "
                "or Report.save. The output of --json has only the means"
            )
        try:
            per_episode = {name: np.array(values, float) for name, values in saved.pop("per_episode").items()}
            if {values.shape for values in per_episode.values()} != {(saved.pop("episodes"),)}:
                raise ValueError("the figures do not match the number of episodes")
            fpr90, fpr95 = (Estimate(**rate) if (rate := saved.pop(name, None)) else None for name in _RATES)
            confusions = {
                (row["label"], row["prediction"]): row["count"] for row in saved.pop("confusions", ())
            }
            engine, seconds = saved.pop("engine"), saved.pop("seconds")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a whole report: {error!r}") from error
        settings = {name: value for name, value in saved.items() if name not in (*MEANS, "per_class")}
        return Report(per_episode, fpr90, engine, seconds, settings, fpr95, confusions or None)

    def __str__(self) -> str:
        settings = self.settings
        titles = (MEANS | _RATES).items()
        lines = [f"{title:9} {figure}" for name, title in titles if (figure := getattr(self, name))]
        scored = f"scored by {settings['detector']}" if self.fpr90 else "closed-set"
        lines.append(
            f"{self.episodes:,} episodes, {settings['n_way']}-way {settings['n_shot']}-shot, "
            f"{scored} on {self.engine} in {self.seconds:.1f} s"
        )
        return "\n".join([*lines, *map(printable, self._notes()), *self._class_lines()])

    def _mean(self, name: str) -> Estimate | None:
        return Estimate.of(self.per_episode[name]) if name in self.per_episode else None

    def _notes(self) -> list[str]:
        settings, lines = self.settings, []
        if name := settings.get("user_method"):
            lines.append(
                f"The logits are from the user's own method, {name}. "
                "It sees all queries of an episode at once, so it may be transductive."
            )
        if settings.get("novel_classes") is False:
            lines.append("These classes are not novel: some are among the training classes.")
        if settings.get("novel_unknowns") is False:
            lines.append("The unknown data is not novel: some of its classes are among the training classes.")
        if settings.get("copies") or settings.get("replaced_images"):
            lines.append(
                f"Images that are copies of another: {settings['copies']:,}. "
                f"Replaced so that no episode repeats a picture: {settings['replaced_images']:,}."
            )
        for key, title in {
            "training_images": "Images that the model trained on",
            "unknown_training_images": "Images of the unknown data that the model trained on",
            "skipped_classes": "Classes left out as too small",
            "shared_classes": "Classes left out of the unknown data, because the test's data has them too",
            "shared_images": "Pictures left out of the unknown data, because the test's data has them too",
        }.items():
            if found := settings.get(key):
                lines.append(
                    f"{title}: {f'{found:,}' if isinstance(found, int) else some_of([*map(str, found)])}."
                )
        return lines

    def _class_lines(self) -> list[str]:
        lowest = sorted((self.per_class or {}).items(), key=lambda item: item[1])
        pairs = [
            (pair, count) for pair, count in Counter(self.confusions).most_common() if pair[0] != pair[1]
        ]
        accuracies = aligned([(str(label), f"{value:6.2f}") for label, value in lowest])
        mistakes = aligned([(f"{label} as {other}", f"{count:,}") for (label, other), count in pairs])
        return listed("Accuracy by class, lowest first", accuracies) + listed("Most often confused", mistakes)
