"""The paired comparison of two reports."""

from dataclasses import asdict, dataclass
from typing import Any

from hypermix_fast.common.errors import InputError, printable
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.text import aligned
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.evaluation.metrics import Estimate, paired_difference
from hypermix_fast.evaluation.protocols import MetaTest
from hypermix_fast.evaluation.report import MEANS, Report

_DATA = ("data_fingerprint", "unknown_fingerprint")
# A protocol only fills in the other options, so two protocols can give the same episodes.
_DRAWN = ("episodes", "skipped_classes", *MetaTest().sampler_options(), "seed")
# These can differ while the episodes are the same, but when those differ they may say why.
_REASONS = ("data", "split", "unknown_data", "protocol", "replay")
_SHOWN = (
    "model",
    "weights",
    "head",
    "detector",
    "user_method",
    "image_size",
    "mirror",
    "precision",
    "engine",
)


@dataclass(frozen=True, eq=False)
class Comparison:
    """The first report minus the second, on the same episodes.

    Args:
        first: The first report.
        second: The second report.
        differences: For each of accuracy, auroc, aupr, aupr_out and oscr that both reports have, the `mean`
            of the difference and its `ci95`, in points.
    """

    first: Report
    second: Report
    differences: dict[str, Estimate]

    def to_dict(self) -> dict[str, Any]:
        """The differences and both reports, as plain values for JSON."""
        differences = {name: asdict(value) for name, value in self.differences.items()}
        return {"differences": differences, "first": self.first.to_dict(), "second": self.second.to_dict()}

    def __str__(self) -> str:
        rows = [("", "first", "second", "difference", "")]
        for name, change in self.differences.items():
            clear = change.ci95 is not None and abs(change.mean) > change.ci95
            verdict = f"the {'first' if change.mean > 0 else 'second'} is higher" if clear else "unclear"
            own = str(getattr(self.first, name)), str(getattr(self.second, name))
            rows.append((MEANS[name], *own, "+" * (change.mean >= 0) + str(change), verdict))
        changes = _changes(self.first.to_dict(), self.second.to_dict(), (*_SHOWN, "replaced_images"))
        summary = f"Paired over {self.first.episodes:,} episodes, with 95% intervals."
        return "\n".join([*aligned(rows), summary, *changes])


def compare(first: Report | StrPath, second: Report | StrPath) -> Comparison:
    """Subtract the second report's figures from the first's, episode by episode.

    Such a paired difference has a far tighter interval than the two reports' own. Reports whose episodes
    differ are refused.

    Args:
        first: A `Report`, or the file of a saved one.
        second: The one to compare it with, such as a baseline.
    """
    first, second = _opened(first), _opened(second)
    one, other = first.to_dict(), second.to_dict()
    replayed = "replay" in one or "replay" in other
    if changes := _changes(one, other, (*_DATA, *(("episodes_digest",) if replayed else _DRAWN))):
        lines = "".join(f"\n  {line}" for line in changes + _changes(one, other, _REASONS))
        raise InputError(f"the reports cannot be paired, because their episodes differ:{lines}")
    shared = [name for name in MEANS if name in first.per_episode and name in second.per_episode]
    differences = {
        name: paired_difference(first.per_episode[name], second.per_episode[name]) for name in shared
    }
    return Comparison(first, second, differences)


def _opened(report: Any) -> Report:
    if isinstance(report, Report):
        return report
    if not is_path(report):
        raise InputError(f"compare takes two reports or their files, not a {type(report).__name__}")
    return Report.load(report)


def _changes(first: dict[str, Any], second: dict[str, Any], names: tuple[str, ...]) -> list[str]:
    pairs = ((name, first.get(name), second.get(name)) for name in names)
    return [printable(f"{name}: {one} against {other}") for name, one, other in pairs if one != other]
