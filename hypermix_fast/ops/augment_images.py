"""From stored uint8 images to a training batch."""

import torch
from torch import Generator, Tensor

from hypermix_fast.ops.backend import Backend
from hypermix_fast.ops.checks import check_indices, signature

_check = signature(images="n H W 3: uint8", index="B: index", params="B 7", mean="3", std="3")
_LUMA = (0.2989, 0.587, 0.114)


def draw_augmentation(count: int, padding: int, jitter: float, generator: Generator | None = None) -> Tensor:
    """Random `params` [count, 7] for `augment_images`: a padded crop, a flip and jitter, with no turn."""
    params = torch.rand(count, 7, generator=generator)
    params[:, :2] = (params[:, :2] * (2 * padding + 1)).floor() - padding
    params[:, 2] = params[:, 2] < 0.5
    params[:, 3] = 0
    params[:, 4:] = 1 + jitter * (2 * params[:, 4:] - 1)
    return params


def augment_images(
    images: Tensor,
    index: Tensor,
    params: Tensor,
    mean: Tensor,
    std: Tensor,
    *,
    reflect: bool = False,
    dtype: torch.dtype = torch.float32,
    backend: Backend = "auto",
) -> Tensor:
    """Gather, crop, flip, jitter, turn and normalise.

    images [n, H, W, 3], index [B], params [B, 7], mean and std [3] in 0..255 -> [B, 3, H, W], channels last.
    A row of `params` is the crop's offset down and right, a flip (0 or 1), anticlockwise quarter turns,
    and factors for brightness, contrast and saturation. Padding is black, or mirrored with `reflect`.
    """
    _check(images, index, params, mean, std)
    check_indices("index", index, len(images))
    size = images.shape[1]
    down, right, flip, turns = params[:, :4].long().T[..., None, None]
    steps = torch.arange(size, device=images.device)
    y, x = steps[:, None], steps[None, :]
    y, x = torch.where(turns % 2 == 1, x, y), torch.where(turns % 2 == 1, size - 1 - y, x)
    y, x = torch.where(turns >= 2, size - 1 - y, y), torch.where((turns >= 2) ^ (flip == 1), size - 1 - x, x)
    y, x = y + down, x + right
    rows, columns = (size - 1 - (size - 1 - place.abs()).abs() for place in (y, x))
    pixels = images[index[:, None, None], rows, columns].float()
    if not reflect:
        pixels = pixels * ((rows == y) & (columns == x))[..., None]
    brightness, contrast, saturation = params[:, 4:].T[..., None, None, None]
    luma = pixels.new_tensor(_LUMA)
    pixels = (pixels * brightness).clamp(0, 255)
    grey = (pixels * luma).sum(-1, keepdim=True).mean((1, 2), keepdim=True)
    pixels = grey.lerp(pixels, contrast).clamp(0, 255)
    pixels = (pixels * luma).sum(-1, keepdim=True).lerp(pixels, saturation).clamp(0, 255)
    return ((pixels - mean) / std).to(dtype).permute(0, 3, 1, 2)
