"""Running the frozen network once on each image, however many rows and tests use that image."""

import hashlib
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats
from hypermix_fast.engines.torch_engine import TorchEngine
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.heads import CosineHead, Head
from hypermix_fast.training.base_data import BaseData


class FeatureMemory:
    """The features of every stage of one network, for each picture that it has seen."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone.with_options(stages=len(backbone.stage_widths(None)), mirror=False)
        self._engines: dict[str, TorchEngine] = {}
        self._known: dict[str, dict[bytes, Floats]] = defaultdict(dict)

    def __call__(self, images: NDArray[Any], precision: str) -> Floats:
        known, images = self._known[precision], np.ascontiguousarray(images)
        keys = [hashlib.sha256(image).digest() for image in images]
        if new := [row for row, key in enumerate(keys) if key not in known]:
            features = self._engine(precision).embed(images[new])
            known.update(zip((keys[row] for row in new), features, strict=True))
        return np.stack([known[key] for key in keys])

    def _engine(self, precision: str) -> TorchEngine:
        if precision not in self._engines:
            head, device = CosineHead(self.backbone.widths), self.backbone.mean.device
            self._engines[precision] = TorchEngine(head, self.backbone, device, precision=precision)
            if precision == "auto":  # A published backbone's features are kept on disk, as in `train`.
                self._engines[precision].use_cache()
        return self._engines[precision]


class RememberingEngine(TorchEngine):
    """An engine that takes its features from `memory`. `backbone` must wrap the memory's network."""

    def __init__(
        self, memory: FeatureMemory, head: Head, backbone: Backbone, precision: str = "fp32"
    ) -> None:
        super().__init__(head, backbone, backbone.mean.device)
        self.memory, self.memory_precision, self.mirror = memory, precision, backbone.mirror
        self.early_dim = 0

    def embed(self, images: NDArray[Any], early: bool = False) -> Floats:
        views = [images, images[:, :, ::-1]] if self.mirror else [images]
        features = [self.memory(view, self.memory_precision)[:, -self.dim :] for view in views]
        return np.asarray(np.mean(features, axis=0))


class RememberedData(BaseData):
    """Training and validation images whose features come from `memory`."""

    def __init__(self, memory: FeatureMemory, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.memory = memory

    def with_options(self, **options: Any) -> "RememberedData":
        """The same images, with the backbone's stages or mirror averaging changed."""
        backbone = self.backbone.with_options(**options)
        return RememberedData(self.memory, backbone, self.train, self.val, self.progress)

    def _engine(self, precision: str) -> TorchEngine:
        head = CosineHead(self.backbone.widths)
        return RememberingEngine(self.memory, head, self.backbone, "auto" if self._as_predict else precision)
