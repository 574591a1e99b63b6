"""A network together with the preprocessing that it expects."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import RESIZE_RULE
from hypermix_fast.data.images.reading import check_size
from hypermix_fast.models.resnet12 import ResNet12

Colour = Sequence[float]
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class Backbone(nn.Module):
    """Images [B, H, W, 3] in 0..255, uint8 or float -> features [B, D].

    `network` takes normalised images [B, 3, H, W] and returns [B, D], or a map [B, D, h, w] to average.
    `stages` joins the spatial means of that many last stages, and `mirror` averages the features of an
    image and of its mirror image, at twice the cost.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        image_size: int,
        *,
        mean: Colour = IMAGENET["mean"],
        std: Colour = IMAGENET["std"],
        stages: int = 1,
        mirror: bool = False,
        timm_name: str | None = None,
    ) -> None:
        super().__init__()
        check_size(image_size)
        if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
            raise InputError(f"mean and std must be three numbers each, std positive, not {mean} and {std}")
        self.network, self.image_size, self.mirror, self.timm_name = network, image_size, mirror, timm_name
        self.normalisation = {"mean": list(mean), "std": list(std)}
        self.has_stages = timm_name is not None or isinstance(network, ResNet12)
        if self.has_stages:
            # Other people's modules may call view(), which channels-last tensors refuse.
            network.to(memory_format=torch.channels_last)
        device = next(network.parameters(), torch.empty(0)).device
        for name, colour in self.normalisation.items():
            self.register_buffer(name, 255 * torch.tensor(colour, device=device).float(), persistent=False)
        self.stages = stages
        self.widths = self.stage_widths(stages)

    def forward(self, images: Tensor) -> Tensor:
        return self.features(self.normalize(images))

    def normalize(self, images: Tensor) -> Tensor:
        """[B, H, W, 3] in 0..255 -> [B, 3, H, W], as the network takes them."""
        if images.ndim != 4 or images.shape[-1] != 3:
            raise InputError(f"images must have shape [B, H, W, 3], not {list(images.shape)}")
        return ((images.to(self.mean.dtype) - self.mean) / self.std).permute(0, 3, 1, 2)

    def features(self, x: Tensor) -> Tensor:
        """Normalised images [B, 3, H, W] -> [B, D]."""
        return torch.cat(self.stage_means(x, self.stages), -1)

    def stage_means(self, x: Tensor, count: int | None = None) -> list[Tensor]:
        """The spatial means of the last `count` stages, or of all. The last is the network's own output."""
        means = self._stage_means(x, count)
        if self.mirror:
            means = [(a + b) / 2 for a, b in zip(means, self._stage_means(x.flip(3), count), strict=True)]
        return means

    def _stage_means(self, x: Tensor, count: int | None) -> list[Tensor]:
        network: Any = self.network
        if count == 1 or not self.has_stages:
            return [_pooled(network(x if self.has_stages else x.contiguous()))]
        if isinstance(network, ResNet12):
            return network.stages(x)[-(count or 0) :]
        if not hasattr(network, "forward_intermediates"):
            return [_pooled(network(x))]
        last, maps = network.forward_intermediates(x, indices=count)
        return [*map(_pooled, maps[:-1]), network.forward_head(last, pre_logits=True)]

    def stage_widths(self, count: int | None) -> list[int]:
        blank = self.mean.new_zeros(2, self.image_size, self.image_size, 3)
        try:
            with torch.no_grad(), evaluating(self):
                return [part.shape[1] for part in self._stage_means(self.normalize(blank), count)]
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"the backbone cannot take images of {self.image_size} px: {error}") from error

    def with_options(self, **changes: Any) -> "Backbone":
        """The same network, shared, with another `image_size`, `stages` or `mirror`."""
        own = {"image_size": self.image_size, "stages": self.stages, "mirror": self.mirror}
        options: dict[str, Any] = {**own, **self.normalisation, **changes}
        return Backbone(self.network, timm_name=self.timm_name, **options)

    def preprocessing(self) -> dict[str, Any]:
        return {"image_size": self.image_size, "resize": RESIZE_RULE, **self.normalisation}


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode, and afterwards give each of its parts its own mode back."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for part, training in modes:
            part.training = training


@contextmanager
def frozen(module: nn.Module) -> Iterator[None]:
    """Compute no gradients for a module's parameters, for a while."""
    trained = [
        parameter.requires_grad_(False) for parameter in module.parameters() if parameter.requires_grad
    ]
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


def _pooled(output: Any) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"a backbone must return features [B, D] or a map [B, D, h, w], not {found}")
    return output.mean((2, 3)) if output.ndim == 4 else output
