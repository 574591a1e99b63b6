"""What the training loop runs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.optim import Optimizer

from hypermix_fast.models.backbone import Backbone
from hypermix_fast.ops.augment_images import augment_images, draw_augmentation

Batch = dict[str, Tensor]
Function = Callable[[Tensor], Tensor]

# torch.compile takes about a minute, which pays off only in long runs.
_COMPILE_FROM_IMAGES = 5_000_000


class Objective(nn.Module):
    """A loss over random batches. Its `state_dict` is what a checkpoint holds.

    `draw` makes every random choice, on the host. So a step depends only on the seed and the step's number,
    processes can split one batch, and `forward` can be replayed as a CUDA graph.
    """

    steps: int
    batch_size: int  # the length of every tensor in a batch
    validations: int  # 0 if there is nothing to validate on
    capturable = True  # False if `forward` runs other people's code, which may wait for the GPU

    def load(self) -> object:
        """Fetch the training data now, so that the wait is not part of the first step."""
        raise NotImplementedError

    def draw(self, step: int, rng: np.random.Generator, generator: Generator) -> Batch:
        raise NotImplementedError

    def forward(self, batch: Batch, phase: int) -> Tensor:
        """The mean loss. Within a phase no shape changes, and nothing waits for the device."""
        raise NotImplementedError

    def phase(self, step: int) -> int:
        return 0

    def optimizers(self) -> list[Optimizer]:
        raise NotImplementedError

    def rate(self, step: int) -> float:
        """The factor on every learning rate."""
        raise NotImplementedError

    def validate(self) -> dict[str, float]:
        """Accuracy and AUROC on the validation classes, in percent."""
        raise NotImplementedError


class ImageFeed:
    """uint8 images, held on the device if they fit, and the backbone that they feed."""

    def __init__(
        self, pixels: Any, backbone: Backbone, *, bf16: bool, reflect: bool = False, total_images: float = 0
    ) -> None:
        self.backbone, self.bf16, self.reflect = backbone, bf16, reflect
        self.device = device = backbone.mean.device
        self.resident = device.type != "cuda" or pixels.nbytes < torch.cuda.mem_get_info(device)[0] / 2
        self.pixels = torch.from_numpy(pixels).to(device if self.resident else "cpu")
        self._compiles = device.type == "cuda" and total_images >= _COMPILE_FROM_IMAGES
        self._features = self.compiled(backbone.features)

    def compiled(self, function: Function) -> Function:
        """A function that each step calls, compiled if this run is long enough to gain from that."""
        return torch.compile(function, dynamic=False) if self._compiles else function

    def rows(self, index: Tensor) -> Tensor:
        """What a batch carries for these images: their indices, or their pixels if those stay on the host."""
        return index if self.resident else self.pixels[index]

    def augment(self, rows: Tensor, params: Tensor, lam: Tensor | None = None) -> Tensor:
        """`rows(index [...])` and params [..., 7] -> normalised images [B, 3, H, W].

        With `lam`, the last axis of `index` holds pairs to mix, and the first of each has that weight.
        """
        if self.resident:
            images, index = self.pixels, rows.flatten()
        else:
            images = rows.flatten(0, -4)
            index = torch.arange(len(images), device=self.device)
        params = params.flatten(0, -2)
        if lam is not None:
            index, params, lam = index.reshape(-1, 2), params.reshape(-1, 2, 7), lam.flatten()
        mean, std = self.backbone.mean, self.backbone.std
        dtype = torch.bfloat16 if self.bf16 else torch.float32
        return augment_images(images, index, params, mean, std, lam=lam, reflect=self.reflect, dtype=dtype)

    def features(self, x: Tensor, run: Function | None = None) -> Tensor:
        """Outside the steps, pass the backbone's own `features` as `run`, so that nothing is compiled."""
        # A CUDA graph must redo the casts of the weights at each replay, so they may not be cached.
        with torch.autocast(self.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            return (run or self._features)(x).float()


def draw_params(count: int, padding: int, jitter: float, flips: bool | None, generator: Generator) -> Tensor:
    """`draw_augmentation`, with no image flipped if `flips` is False."""
    params = draw_augmentation(count, padding, jitter, generator)
    if flips is False:
        params[:, 2] = 0
    return params


def crop_padding(image_size: int) -> int:
    """The usual padding for random crops: 4 at 32 px and 8 at 84 px, and linear in the size."""
    return round(4 + (image_size - 32) / 13)
