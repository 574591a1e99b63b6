"""What an export wrote, and how far it is from the torch model."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class ExportReport:
    """The errors are fractions, which `checking.Errors` defines. `files` maps names to sizes in bytes."""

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
    seconds: float

    def to_dict(self) -> dict[str, Any]:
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
                f"The classifier has {len(self.classes):,} classes and a threshold of {self.threshold:.4g}"
            )
        return "\n".join(lines)
