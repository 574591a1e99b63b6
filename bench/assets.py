"""The data, models and exports that the benchmarks share. Each is made on first use, and kept in a folder."""

import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

import hypermix_fast as hm
from hypermix_fast.data import ImageSet, synthetic_images, write_class_folders
from hypermix_fast.models.backbone import resnet12_backbone
from hypermix_fast.training.rotation import PRESETS

SIZE = 32
_SMALL_WIDTHS = 8, 16, 32, 64
_SMOKE_WIDTHS = 4, 4, 8, 16


class Assets:
    def __init__(self, folder: Path, data: Path | None, trained: Path | None, smoke: bool) -> None:
        self.folder, self.real_data, self.trained, self.smoke = folder, data, trained, smoke

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        path, partial = self.folder / name, self.folder / f"partial-{name}"
        if not path.exists():
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(path)
        return path

    def pngs(self, classes: int, per_class: int) -> Path:
        def write(path: Path) -> None:
            write_class_folders(synthetic_images(classes, per_class, SIZE), path, SIZE)

        return self.made(f"pngs-{classes}x{per_class}", write)

    @property
    def data(self) -> Path:
        """Test images: the real ones, or as many generated PNG files as CIFAR-FS has."""
        return self.real_data or (self.pngs(8, 20) if self.smoke else self.pngs(20, 600))

    @cached_property
    def test(self) -> ImageSet:
        return hm.open_split(self.data, "test")

    @cached_property
    def train(self) -> ImageSet:
        """Enough images that the paper's 200 epochs count as a long run, which is compiled on a GPU."""
        return synthetic_images(*((8, 20) if self.smoke else (64, 100)), SIZE, seed=1)

    def model(self, name: str, size: int = SIZE) -> hm.HyperMix:
        """ "paper", "best" or "small", with random weights and BatchNorm statistics of real activations."""
        preset = PRESETS["quick" if name == "small" else name]
        widths = _SMOKE_WIDTHS if self.smoke else _SMALL_WIDTHS if name == "small" else preset.widths
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            backbone = resnet12_backbone(hm.ResNet12(widths, preset.pooling), size)
            for module in backbone.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.momentum = 1.0
            sample = synthetic_images(16, 2, SIZE).load(np.arange(32), size)
            backbone.train()(torch.from_numpy(sample))
            backbone = backbone.with_options(mirror=True, stages=2) if name == "best" else backbone
            return hm.HyperMix(backbone, "mlp" if name == "paper" else "residual").eval()

    def saved(self, name: str, size: int = SIZE) -> Path:
        """A model of `model`, or the "trained" one."""
        if name == "trained":
            return self.trained or self.saved("paper")
        return self.made(f"{name}-{size}", lambda path: self.model(name, size).save(path))

    def exported(self, name: str, precision: str = "fp32", size: int = SIZE) -> Path:
        if self.smoke:  # Each export takes seconds, so one model serves for all.
            name, size = "paper", SIZE
        options = {"precision": precision, "calibrate": self.data if precision == "int8" else None}
        return self.made(
            f"{name}-{size}-{precision}",
            lambda path: hm.export_onnx(self.saved(name, size), path, device="cpu", **options),
        )


def clustered_features(classes: int, per_class: int, width: int = 640) -> tuple[np.ndarray, np.ndarray]:
    """Classes that overlap enough for accuracy and AUROC to lie well below 100."""
    rng, labels = np.random.default_rng(0), np.arange(classes).repeat(per_class)
    centres = 0.2 * rng.standard_normal((classes, width), np.float32)
    return centres[labels] + rng.standard_normal((len(labels), width), np.float32), labels
