"""The result of an evaluation."""

from dataclasses import asdict, dataclass, field
from typing import Any

from hypermix_fast.common.arrays import Floats
from hypermix_fast.evaluation.metrics import Estimate

METRICS = ("accuracy", "auroc", "fpr90")


@dataclass(frozen=True, eq=False)
class Report:
    """The figures of a test. `accuracy`, `auroc` and `fpr90` each have a `mean` and a `ci95`, in percent.

    Args:
        per_episode: For each of those three, its fraction in each episode.
        fpr90: The share of unknown queries accepted by the one threshold that keeps 90% of the known ones.
        engine: What ran the model.
        seconds: How long the test took.
        settings: The test's settings, and what was found among its images.
    """

    per_episode: dict[str, Floats] = field(repr=False)
    fpr90: Estimate
    engine: str
    seconds: float
    settings: dict[str, Any]

    @property
    def accuracy(self) -> Estimate:
        return Estimate.of(self.per_episode["accuracy"])

    @property
    def auroc(self) -> Estimate:
        return Estimate.of(self.per_episode["auroc"])

    @property
    def episodes(self) -> int:
        return len(self.per_episode["accuracy"])

    def to_dict(self) -> dict[str, Any]:
        """Everything but `per_episode`, as plain values for JSON."""
        metrics = {name: asdict(getattr(self, name)) for name in METRICS}
        run = {"engine": self.engine, "episodes": self.episodes, "seconds": round(self.seconds, 3)}
        return metrics | run | self.settings

    def __str__(self) -> str:
        settings = self.settings
        lines = [
            f"accuracy  {self.accuracy}",
            f"AUROC     {self.auroc}",
            f"FPR@90    {self.fpr90}",
            f"{self.episodes:,} episodes, {settings['n_way']}-way {settings['n_shot']}-shot, "
            f"scored by {settings['detector']} on {self.engine} in {self.seconds:.1f} s",
        ]
        if name := settings.get("user_method"):
            lines.append(
                f"The logits are from the user's own method, {name}. "
                "It sees all queries of an episode at once, so it may be transductive."
            )
        if settings.get("novel_classes") is False:
            lines.append("These classes are not novel: some are among the training classes.")
        if count := settings.get("training_images"):
            lines.append(f"Images that the model trained on: {count:,}.")
        if settings.get("copies") or settings.get("replaced_images"):
            lines.append(
                f"Images that are copies of another: {settings['copies']:,}. "
                f"Replaced so that no episode repeats a picture: {settings['replaced_images']:,}."
            )
        return "\n".join(lines)
