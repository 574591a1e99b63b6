"""From stored uint8 images to a training batch."""

import torch
from torch import Generator, Tensor

from hypermix_fast.common.errors import InputError, check_choice
from hypermix_fast.ops.backend import Backend, use_triton
from hypermix_fast.ops.checks import FLOATS, check_indices, has_values, signature
from hypermix_fast.ops.derivatives import without_derivatives
from hypermix_fast.ops.fused import launcher
from hypermix_fast.ops.precision import widen

_IMAGES = "n H>0 H 3: uint8"
_check = signature(images=_IMAGES, index="B: index", params="B 7", mean="3", std="3")
_check_pairs = signature(images=_IMAGES, index="B 2: index", params="B 2 7", mean="3", std="3", lam="B")
_forward = launcher(
    "augment_images.forward",
    "Tensor images, Tensor index, Tensor params, Tensor mean, Tensor std, Tensor? lam, bool reflect, "
    "Tensor(a!) out",
)
_PARAMS = "offset down", "offset right", "flip", "number of rotations", "brightness", "contrast", "saturation"
_LUMA = 0.2989, 0.587, 0.114


def draw_augmentation(count: int, padding: int, jitter: float, generator: Generator | None = None) -> Tensor:
    """Draw `params` for `augment_images`: a random padded crop, flip and colour jitter, with no rotation.

    Args:
        count: The number of images.
        padding: The largest offset of the crop, in pixels, in each direction.
        jitter: Brightness, contrast and saturation are each scaled by 1 - jitter to 1 + jitter.
        generator: The source of random numbers; torch's global one by default.

    Rerotations:
        [count, 7], in float32.
    """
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
    lam: Tensor | None = None,
    reflect: bool = False,
    dtype: torch.dtype = torch.float32,
    backend: Backend = "auto",
) -> Tensor:
    """Gather, crop, flip, jitter, rotate, mix and normalise images. The result has no gradient.

    Args:
        images: [n, H, H, 3] in uint8, the stored images.
        index: [B], which image each output is made from; [B, 2] with `lam`.
        params: [B, 7], or [B, 2, 7] with `lam`. A row is the crop's offset down and right, a horizontal
            flip (0 or 1), the number of anticlockwise 90-degree rotations, and factors for brightness,
            contrast and saturation. `draw_augmentation` makes random ones.
        mean: [3], subtracted from each channel, on the scale 0..255.
        std: [3], which then divides each channel.
        lam: [B], to mix pairs of augmented images; the first of a pair has this weight. It is for mixup in
            your own loop. `train` also needs the unmixed images, so it augments each one once and mixes
            them with `episode_mixup`.
        reflect: Whether the crop's padding mirrors the image. Otherwise it is black.
        dtype: The result's dtype.
        backend: "triton" for the kernel, "torch" for the formula, or "auto" for the faster of the two.

    Rerotations:
        [B, 3, H, H], in channels-last memory format.
    """
    if lam is None:
        _check(images, index, params, mean, std)
        index, params = index.unsqueeze(1), params.unsqueeze(1)
    else:
        _check_pairs(images, index, params, mean, std, lam)
    check_choice("dtype", dtype, FLOATS)
    inputs = images, index, params, mean, std, lam
    return without_derivatives("augment_images", _augment, *inputs, reflect, dtype, backend).permute(
        0, 3, 1, 2
    )


def _augment(
    images: Tensor,
    index: Tensor,
    params: Tensor,
    mean: Tensor,
    std: Tensor,
    lam: Tensor | None,
    reflect: bool,
    dtype: torch.dtype,
    backend: Backend,
) -> Tensor:
    check_indices("index", index, images.shape[0])
    if has_values(params):
        _check_values(params, std, images.shape[1])
    out = images.new_empty(index.shape[0], *images.shape[1:], dtype=dtype)
    with torch.no_grad():
        if use_triton(backend, params, mean, std, out, *([] if lam is None else [lam])):
            _forward(images, index, params, mean, std, lam, reflect, out)
        else:
            _formula(images, index, widen(params), mean, std, lam, reflect, out)
    return out


def _check_values(params: Tensor, std: Tensor, size: int) -> None:
    params = widen(params).flatten(0, 1)
    low = params.new_tensor([1 - size, 1 - size, 0, 0, 0, 0, 0])
    high = params.new_tensor([size - 1, size - 1, 1, 3, torch.inf, torch.inf, torch.inf])
    good = (params >= low) & (params <= high) & params.isfinite()
    good[:, :4] &= params[:, :4].frac() == 0
    if not good.all():
        row, column = good.logical_not().nonzero()[0].tolist()
        rule = f"whole, from {low[column]:g} to {high[column]:g}" if column < 4 else "finite and not negative"
        raise InputError(f"the {_PARAMS[column]} in params must be {rule}, not {params[row, column]:g}")
    if not std.min() > 0:
        raise InputError(f"std must be positive, not {std.tolist()}")


def _formula(
    images: Tensor,
    index: Tensor,
    params: Tensor,
    mean: Tensor,
    std: Tensor,
    lam: Tensor | None,
    reflect: bool,
    out: Tensor,
) -> None:
    """Works on planes [B, 3, H * H]: along an axis of three channels no step would use the vector units."""
    params = params.flatten(0, 1)
    places, inside = _sources(params, images.shape[1])
    planes = images.index_select(0, index.flatten()).flatten(1, 2).mT
    planes = planes.gather(2, places.expand(-1, 3, -1)).to(params.dtype)
    if not reflect:
        planes *= inside
    factors = params[:, 4:]
    if not has_values(factors) or (factors != 1).any():
        planes = _jitter(planes, *factors.T[..., None, None])
    if lam is not None:
        planes = planes[1::2].lerp(planes[::2], lam.to(planes.dtype)[:, None, None])
    planes = planes.sub_(mean[:, None]).div_(std[:, None])
    for channel in range(3):
        out.flatten(1, 2)[..., channel] = planes[:, channel]


def _sources(params: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """For each output pixel [B, 1, H * H]: its place in the source image, and whether that is no padding.

    An output row follows one axis of the source and a column the other, so each is worked out alone.
    """
    down, right, flip, rotations = params[:, :4].long().T[..., None]
    steps, sideways = torch.arange(size, device=params.device), rotations % 2 == 1
    y = torch.where(rotations >= 2, size - 1 - steps, steps) + down
    x = torch.where((rotations >= 2) ^ (flip == 1) ^ sideways, size - 1 - steps, steps) + right
    rows, columns = (size - 1 - (size - 1 - place.abs()).abs() for place in (y, x))

    def crossed(of_y: Tensor, of_x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(sideways, of_x, of_y)[:, :, None], torch.where(sideways, of_y, of_x)[:, None]

    places = torch.add(*crossed(rows * size, columns))
    inside = torch.mul(*crossed((rows == y).to(params.dtype), (columns == x).to(params.dtype)))
    return places.flatten(1)[:, None], inside.flatten(1)[:, None]


def _jitter(planes: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
    planes = planes.mul_(brightness).clamp_(0, 255)
    planes = _grey(planes).mean(2, keepdim=True).lerp(planes, contrast).clamp_(0, 255)
    return _grey(planes).lerp(planes, saturation).clamp_(0, 255)


def _grey(planes: Tensor) -> Tensor:
    red, green, blue = planes.chunk(3, 1)
    return (red * _LUMA[0]).add_(green * _LUMA[1]).add_(blue * _LUMA[2])
