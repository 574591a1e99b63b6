"""What an export wrote, and how far it is from the torch model."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class ExportReport:
    """What `export_onnx` returns. The classifier's fields are None if it wrote no classifier.onnx.

    Args:
        folder: The folder that was written.
        precision: The backbone's precision.
        engine: The ONNX Runtime provider that ran the check.
        files: Each graph's size in bytes, by file name.
        checked_images: How many images were compared with torch.
        feature_error: The worst image's distance from its torch features, as a share of their length.
        drift: For int8, how far the query vectors moved, as a share of their spread between images.
        head_error: The worst error in a logit or a score, as a share of the largest logit.
        calibration_images: How many images int8 was calibrated on.
        classes: The class names in classifier.onnx.
        threshold: Its threshold.
        threshold_source: Where that came from, as `FewShotClassifier.threshold_source` gives it.
        threshold_origin: The same as a phrase.
        seconds: How long the export took.
    """

    folder: str
    precision: str
    engine: str
    files: dict[str, int]
    checked_images: int
    feature_error: float
    drift: float | None
    head_error: float
    calibration_images: int
    classes: list[str] | None
    threshold: float | None
    threshold_source: str | None
    threshold_origin: str | None
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for `json.dumps`."""
        return asdict(self)

    def __str__(self) -> str:
        lines = [f"Exported in {self.precision} to {self.folder} in {self.seconds:.1f} s"]
        lines += [f"  {name:<18} {size / 1e6:8.2f} MB" for name, size in self.files.items()]
        lines.append(
            f"Checked against torch on {self.checked_images} images with {self.engine}: "
            f"features within {self.feature_error:.1e}, head within {self.head_error:.1e}"
        )
        if self.drift is not None:
            lines.append(
                f"Calibrated on {self.calibration_images} images: against fp32, "
                f"an image moves by {self.drift:.1%} of the spread between images"
            )
        if self.classes is not None:
            lines.append(
                f"The classifier has {len(self.classes):,} classes and a threshold of {self.threshold:.4g}, "
                f"{self.threshold_origin}"
            )
        return "\n".join(lines)
