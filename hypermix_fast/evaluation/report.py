"""The result of a meta-test."""

from dataclasses import asdict, dataclass, field
from typing import Any

from hypermix_fast.common.arrays import Floats
from hypermix_fast.evaluation.metrics import Estimate

METRICS = ("accuracy", "auroc", "fpr90")


@dataclass(frozen=True, eq=False)
class Report:
    """Each metric is computed per episode; its `Estimate` is the mean and 95% interval, in percent."""

    per_episode: dict[str, Floats] = field(repr=False)  # fractions [episodes], for each of METRICS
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
    def fpr90(self) -> Estimate:
        return Estimate.of(self.per_episode["fpr90"])

    @property
    def episodes(self) -> int:
        return len(self.per_episode["accuracy"])

    def to_dict(self) -> dict[str, Any]:
        metrics = {name: asdict(getattr(self, name)) for name in METRICS}
        run = {"engine": self.engine, "episodes": self.episodes, "seconds": round(self.seconds, 3)}
        return metrics | run | self.settings

    def __str__(self) -> str:
        lines = [
            f"accuracy  {self.accuracy}",
            f"AUROC     {self.auroc}",
            f"FPR@90    {self.fpr90}",
            f"{self.episodes:,} episodes, {self.settings['n_way']}-way {self.settings['n_shot']}-shot, "
            f"scored by {self.settings['detector']} on {self.engine} in {self.seconds:.1f} s",
        ]
        if self.settings.get("novel_classes") is False:
            lines.append("These classes are not novel: some are among the training classes.")
        return "\n".join(lines)
