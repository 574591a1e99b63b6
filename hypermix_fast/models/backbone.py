"""A network together with the preprocessing that it expects."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor, nn

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import Resize
from hypermix_fast.models.adapter import Adapter
from hypermix_fast.models.config import SOURCES, UNIT_RANGE_LIMIT
from hypermix_fast.models.copies import eval_view
from hypermix_fast.models.resnet12 import ResNet12, adapter_for

Colour = Sequence[float]

IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
CIFAR: dict[str, Any] = {"mean": (0.5071, 0.4867, 0.4408), "std": (0.2675, 0.2565, 0.2761)}
MINI_IMAGENET: dict[str, Any] = {"mean": (0.4721, 0.4533, 0.4100), "std": (0.2772, 0.2678, 0.2845)}
USUAL_SIZE = 224


class TooManyStages(InputError):
    """More stages were asked for than the network has."""

    available = 1


class Backbone(nn.Module):
    """A network with its image size and normalisation: images [B, H, W, 3] -> features [B, D].

    The network is shared with the caller, and wrapping it changes nothing about it.

    Args:
        network: Takes normalised images [B, 3, H, W], and returns [B, D] or a map [B, D, h, w] to average.
        image_size: The side of the square images that it takes, in pixels.
        mean: The mean of each colour, for pixels in 0..1. The default is ImageNet's.
        std: The standard deviation of each colour, likewise.
        stages: Join the spatial means of this many of the network's last stages.
        mirror: Average the features of each image and of its mirror image, at twice the cost.
        adapter: An `Adapter` that knows how to call the network and where its stages are.
    """

    mean: Tensor
    std: Tensor
    stages: int
    widths: list[int]

    def __init__(
        self,
        network: nn.Module,
        image_size: int | Resize,
        *,
        mean: Colour = IMAGENET["mean"],
        std: Colour = IMAGENET["std"],
        stages: int = 1,
        mirror: bool = False,
        adapter: Adapter | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(network, nn.Module):
            raise InputError(f"network must be a torch module, not a {type(network).__name__}")
        if not isinstance(adapter, Adapter | None):
            raise InputError(f"adapter must be an instance of Adapter, not {adapter!r}")
        self.resize = image_size if isinstance(image_size, Resize) else _square(image_size)
        self.network, self.mirror, self.adapter = network, bool(mirror), adapter or adapter_for(network)
        self.normalisation = _checked_colours(mean, std)
        # The classes and images that the network is known to have trained on.
        self.history: dict[str, Any] = {}
        device = next(network.parameters(), torch.empty(0)).device
        for name, colour in self.normalisation.items():
            self.register_buffer(name, 255 * torch.tensor(colour, device=device).float(), persistent=False)
        self._join(stages)

    def _join(self, stages: int) -> None:
        if not isinstance(stages, Integral) or stages < 1:
            raise InputError(f"stages must be a whole number of at least 1, not {stages!r}")
        self.stages = int(stages)
        self.widths = self.stage_widths(self.stages)
        if len(self.widths) < self.stages:
            error = TooManyStages(
                f"stages is {stages}, but this {type(self.network).__name__} gives only {len(self.widths)}. "
                "An Adapter can tell where the stages of your own network are"
            )
            error.available = len(self.widths)
            raise error

    @property
    def image_size(self) -> int:
        """The side of the images, in pixels."""
        return self.resize.size

    @property
    def early_dim(self) -> int:
        """The number of early features that the backbone can add. It is 0 except for vision transformers."""
        return self.adapter.early_dim(self.network) if self.stages == 1 else 0

    def forward(self, images: Tensor, early: bool = False) -> Tensor:
        """The features [B, D] of images.

        Args:
            images: [B, H, W, 3], as `normalize` takes them.
            early: Append the `early_dim` early features, which the same pass computes.
        """
        x = self.normalize(images)
        if not (early and self.early_dim):
            return self.features(x)
        return torch.cat(self._mirror_averaged(self._with_early, x), -1)

    def _with_early(self, x: Tensor) -> list[Tensor]:
        return [*self.adapter.with_early(self.network, self._laid_out(x))]

    def _laid_out(self, x: Tensor) -> Tensor:
        return x if self.adapter.channels_last else x.contiguous()

    def _mirror_averaged(self, run: Callable[[Tensor], list[Tensor]], x: Tensor) -> list[Tensor]:
        if not self.mirror:
            return run(x)
        return [(a + b) / 2 for a, b in zip(run(x), run(x.flip(3)), strict=True)]

    def normalize(self, images: Tensor) -> Tensor:
        """Images as the network takes them: [B, 3, H, W], less the mean and over the standard deviation.

        Args:
            images: [B, H, W, 3], as uint8 or as floats. A float image is in 0..255, unless it has no value
                above about 1. It would be black on that scale, so it is read as 0..1.
        """
        if not isinstance(images, Tensor):
            raise InputError(f"images must be a tensor [B, H, W, 3], not a {type(images).__name__}")
        if images.ndim != 4 or images.shape[-1] != 3:
            raise InputError(f"images must have shape [B, H, W, 3], not {list(images.shape)}")
        pixels = images.to(self.mean.dtype)
        if images.is_floating_point() or images.dtype == torch.bool:
            _refuse_normalised(pixels)
            # Each image decides for itself, so that no answer depends on the rest of the batch.
            in_unit_range = pixels.detach().amax((1, 2, 3), keepdim=True) <= UNIT_RANGE_LIMIT
            pixels = pixels * torch.where(in_unit_range, 255, 1)
        return ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)

    def features(self, x: Tensor) -> Tensor:
        """The features [B, D] of images that are normalised already.

        Args:
            x: What `normalize` returns.
        """
        return torch.cat(self.stage_means(x, self.stages), -1)

    def stage_means(self, x: Tensor, count: int | None = None) -> list[Tensor]:
        """The spatial mean of each stage, earliest first. The last is the network's own output.

        Args:
            x: What `normalize` returns.
            count: How many of the last stages to return. The default is all.
        """
        return self._mirror_averaged(lambda view: self._stage_means(self.network, view, count), x)

    def _stage_means(self, network: nn.Module, x: Tensor, count: int | None) -> list[Tensor]:
        x = self._laid_out(x)
        if count == 1:
            return [_pooled(self.adapter.features(network, x))]
        return [_pooled(stage) for stage in self.adapter.stages(network, x)[-(count or 0) :]]

    def stage_widths(self, count: int | None) -> list[int]:
        """The number of features in each stage, found by running the network on blank images.

        Args:
            count: How many of the last stages to measure, or None for all.
        """
        blank = self.mean.new_zeros(2, self.image_size, self.image_size, 3)
        # Train mode would update BatchNorm's statistics, and the mode is not ours to switch.
        in_training = any(part.training for part in self.network.modules())
        network = eval_view(self.network) if in_training else self.network
        try:
            with torch.no_grad():
                means = self._stage_means(network, self.normalize(blank), count)
        except InputError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(f"the backbone cannot take images of {self.image_size} px: {error}") from error
        return [part.shape[1] for part in means]

    def with_options(
        self, *, image_size: int | Resize | None = None, stages: int | None = None, mirror: bool | None = None
    ) -> Self:
        """Another backbone around the same network. What is not given stays as it is.

        Args:
            image_size: The side of its images.
            stages: How many of the network's last stages it joins.
            mirror: Whether it averages in each mirror image's features.
        """
        other = copy.copy(self)
        other._modules, other._buffers = dict(self._modules), dict(self._buffers)
        # The network may have been moved to another device since it was wrapped.
        device = next(self.network.parameters(), self.mean).device
        other.mean, other.std = self.mean.to(device), self.std.to(device)
        other.mirror = self.mirror if mirror is None else bool(mirror)
        if isinstance(image_size, Resize):
            other.resize = image_size
        elif image_size is not None:
            other.resize = replace(_square(image_size), rule=self.resize.rule)
        if other.image_size != self.image_size or stages not in (None, self.stages):
            other._join(self.stages if stages is None else stages)
        return other

    def preprocessing(self) -> dict[str, Any]:
        """The image size, the resize rule and the normalisation, as config.json holds them."""
        return {"image_size": self.image_size, "resize": self.resize.rule, **self.normalisation}


def in_fast_layout(backbone: Backbone) -> Backbone:
    """Put the weights in channels-last order where that is safe. Only for a network that is our own copy."""
    if backbone.adapter.channels_last:
        backbone.network.to(memory_format=torch.channels_last)
    return backbone


def is_published(backbone: Backbone) -> bool:
    """Whether the network came from a source such as timm, and so was pretrained elsewhere."""
    return backbone.adapter.describe(backbone.network)["kind"] in SOURCES


def is_cifar_sized(image_size: int) -> bool:
    """The field has one set of conventions for CIFAR's 32 px, and another for miniImageNet's 84 px."""
    return image_size <= 48


def resnet12_backbone(network: ResNet12, image_size: int) -> Backbone:
    """Wrap a ResNet-12 that is our own copy, normalised as the field does at that image size."""
    colours = CIFAR if is_cifar_sized(_square(image_size).size) else MINI_IMAGENET
    return in_fast_layout(Backbone(network, image_size, **colours))


def at_usual_size(build: Callable[[int], Backbone], own_size: int, image_size: int | None) -> Backbone:
    """Build a pretrained backbone at `image_size`, or else at its own size, capped at 224 px if it allows."""
    if image_size is None and own_size > USUAL_SIZE:
        with suppress(InputError):
            return build(USUAL_SIZE)
    return build(own_size if image_size is None else _square(image_size).size)


def _refuse_normalised(pixels: Tensor) -> None:
    """Only where it is free: a GPU would have to be waited for, and a tracer cannot branch on values."""
    if not pixels.is_cpu or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return
    low, high = pixels.detach().flatten(1).aminmax(dim=1)
    # Added noise can take a pixel a little below 0.
    if ((low < -0.5) & (high < 10)).any():
        raise InputError(
            "these images have negative values, so they seem to be normalised already. Give pixels in 0..255 "
            "or 0..1, or pass normalised images [B, 3, H, W] to backbone.features"
        )


def _square(size: Any) -> Resize:
    if not isinstance(size, Integral) or isinstance(size, bool):
        raise InputError(f"image_size must be one whole number, the side of a square image, not {size!r}")
    return Resize(int(size))


def _checked_colours(mean: Any, std: Any) -> dict[str, list[float]]:
    with suppress(TypeError, ValueError):
        colours = {"mean": [*map(float, mean)], "std": [*map(float, std)]}
        if len(mean) == len(std) == 3 and min(colours["std"]) > 0:
            return colours
    raise InputError(f"mean and std must be three numbers each, with std above 0, not {mean} and {std}")


def _pooled(output: Any) -> Tensor:
    if not isinstance(output, Tensor) or output.ndim not in (2, 4):
        found = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"a backbone must return features [B, D] or a map [B, D, h, w], not {found}")
    return output.mean((2, 3)) if output.ndim == 4 else output
