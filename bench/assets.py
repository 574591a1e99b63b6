"""The data, models and exports that the benchmarks share. Each is made on first use, and kept in a folder."""

import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import hypermix_fast as hm
from hypermix_fast.data import ImageSet, synthetic_images, write_class_folders
from hypermix_fast.models.backbone import resnet12_backbone
from hypermix_fast.models.timm_models import TimmAdapter
from hypermix_fast.training.presets import PRESETS

SIZE = 32
_SMALL_WIDTHS = 8, 16, 32, 64
_SMOKE_WIDTHS = 4, 4, 8, 16
_DINOV2 = {"kind": "timm", "name": "vit_small_patch14_dinov2"}
_SMOKE_DINOV2 = _DINOV2 | {"arguments": {"depth": 1, "embed_dim": 32, "num_heads": 2}}
_PHOTO_CLASSES, _SCENES_A_CLASS = 5, 8


class Assets:
    def __init__(self, folder: Path, data: Path | None, trained: Path | None, smoke: bool) -> None:
        self.folder, self.real_data, self.trained, self.smoke = folder, data, trained, smoke

    def made(self, name: str, make: Callable[[Path], object]) -> Path:
        """Several processes may make the same asset at once, and then the first to finish is kept."""
        path = self.folder / name
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                make(Path(scratch, name))
                try:
                    Path(scratch, name).rename(path)
                except OSError:
                    if not path.exists():
                        raise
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

    @property
    def splits(self) -> Path:
        """Training and validation images: the real ones, or as many generated PNG files as CIFAR-FS has."""

        def write(path: Path) -> None:
            train, val, per_class = (6, 6, 20) if self.smoke else (64, 16, 600)
            images = synthetic_images(train + val, per_class, SIZE, seed=1)
            for split, rows in ("train", images.labels < train), ("val", images.labels >= train):
                write_class_folders(images.select(np.flatnonzero(rows)), path / split, SIZE)

        return self.real_data or self.made("splits", write)

    @property
    def photos(self) -> Path:
        """JPEG files in support/CLASS and queries. Each is a different crop of a generated scene."""
        count, width, height = (16, 64, 48) if self.smoke else (6144, 1024, 768)

        def write(path: Path) -> None:
            scenes = synthetic_images(_PHOTO_CLASSES, _SCENES_A_CLASS, width + width // 8)
            pixels, rng = scenes.load_all(width + width // 8), np.random.default_rng(0)
            support = (row for row in range(len(scenes)) if row % _SCENES_A_CLASS < 5)
            files = {path / "support" / str(scenes.labels[row]) / f"{row}.jpg": row for row in support}
            files |= {path / "queries" / f"{number:05}.jpg": number % len(scenes) for number in range(count)}

            def save(file: Path, row: int, corner: np.ndarray) -> None:
                file.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels[row, corner[0] :, corner[1] :][:height, :width]).save(file, quality=81)

            corners = rng.integers((width + width // 8 - height, width // 8), size=(len(files), 2))
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(save, files, files.values(), corners))

        return self.made("photos", write)

    def dinov2(self) -> hm.HyperMix:
        """DINOv2-S with random weights and cosine prototypes."""
        description, size = (_SMOKE_DINOV2, 28) if self.smoke else (_DINOV2, 224)
        adapter = TimmAdapter(description)
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            network = adapter.build(description, size)
            for name, weight in network.named_parameters():
                if name.endswith("gamma"):  # It starts near 0, which gives every image the same features.
                    weight.fill_(0.3)
            return hm.HyperMix(hm.Backbone(network, size, adapter=adapter), "cosine").eval()

    def model(self, name: str, size: int = SIZE) -> hm.HyperMix:
        """A model with random weights: "dinov2", or a ResNet-12 named "paper", "best" or "small".

        A ResNet-12 gets the BatchNorm statistics of real activations.
        """
        if name == "dinov2":
            return self.dinov2()
        preset = PRESETS["quick" if name == "small" else name].small.stages[0]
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
        if self.smoke and name != "dinov2":  # Each export takes seconds, so few serve for all.
            name, size, precision = "paper", SIZE, precision.replace("fp16", "fp32")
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
