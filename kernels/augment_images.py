"""From uint8 images to a normalised batch in one kernel: gather, crop, flip, jitter, rotate, mix.

An image is 3 bytes a pixel in and three floats out. A program owns one output image, because contrast needs
the image's mean grey: a first walk sums that, and the second finds its bytes in the cache. A thread holds
all three channels of its pixels, and they are interleaved on the way out, so that the stores are vectors.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from hypermix_fast.kernels.launch import WITH_ASSERTS, Launch, is_large, launch
from hypermix_fast.kernels.plans import planned
from hypermix_fast.kernels.tiles import check_index, load, read, span, store

TILE = {"PIXELS": 512, "num_warps": 8}
LARGE_TILE = {"PIXELS": 256, "num_warps": 2}


@triton.jit
def _grey(red, green, blue):
    return 0.2989 * red + 0.587 * green + 0.114 * blue


@triton.jit
def _blend(start, end, factor):
    return tl.minimum(tl.maximum(factor * end + (1 - factor) * start, 0.0), 255.0)


@triton.jit
def _along(steps, backwards, offset, size, REFLECT: tl.constexpr):
    """The source's coordinates on one axis. Padding becomes `size`, which `read` masks."""
    places = tl.where(backwards, size - 1 - steps, steps) + offset
    if REFLECT:
        places = size - 1 - tl.abs(size - 1 - tl.abs(places))
    return tl.where((places >= 0) & (places < size), places, size)


@triton.jit
def _brightened(images, source, pixels, REFLECT: tl.constexpr):
    """Red, green and blue of some output pixels, after the first step of the jitter. Zeros past the last."""
    image, valid, down, right, flip, rotations, brightness = source
    size, sideways = images.rows, rotations % 2 == 1
    row, column = pixels // size, pixels % size
    y = _along(tl.where(sideways, column, row), rotations >= 2, down, size, REFLECT)
    x = _along(
        tl.where(sideways, row, column), (rotations >= 2) ^ (flip == 1) ^ sideways, right, size, REFLECT
    )
    y = tl.where(valid & (row < size), y, size)
    red = _blend(0.0, load(images, image, y, 3 * x), brightness)
    green = _blend(0.0, load(images, image, y, 3 * x + 1), brightness)
    return red, green, _blend(0.0, load(images, image, y, 3 * x + 2), brightness)


@triton.jit
def _prepare(images, count, index, recipes, row, part, REFLECT: tl.constexpr, PIXELS: tl.constexpr):
    """(source, mean grey, contrast, saturation) of one image of an output row."""
    image = read(index, row, part, 0)
    down, right = load(recipes, row, part, 0).to(tl.int32), load(recipes, row, part, 1).to(tl.int32)
    flip, rotations = load(recipes, row, part, 2).to(tl.int32), load(recipes, row, part, 3).to(tl.int32)
    check_index(image, count)
    check_index(tl.maximum(tl.abs(down), tl.abs(right)), images.rows)
    check_index(flip, 2)
    check_index(rotations, 4)
    source = image, (image >= 0) & (image < count), down, right, flip, rotations, load(recipes, row, part, 4)
    contrast, area = load(recipes, row, part, 5), images.rows * images.rows
    sums = tl.zeros((PIXELS,), tl.float32)
    step = 0
    while (step * PIXELS < area) & (contrast != 1):
        red, green, blue = _brightened(images, source, span(step, PIXELS), REFLECT)
        sums += _grey(red, green, blue)
        step += 1
    return source, tl.sum(sums, 0) / area, contrast, load(recipes, row, part, 6)


@triton.jit
def _jittered(images, prepared, pixels, REFLECT: tl.constexpr):
    """[pixels, 4]: red, green, blue and a filler, as a tile's sides are powers of two."""
    source, mean, contrast, saturation = prepared
    red, green, blue = _brightened(images, source, pixels, REFLECT)
    red, green, blue = (
        _blend(mean, red, contrast),
        _blend(mean, green, contrast),
        _blend(mean, blue, contrast),
    )
    colours = tl.reshape(tl.join(tl.join(red, blue), tl.join(green, green)), (pixels.shape[0], 4))
    return _blend(_grey(red, green, blue)[:, None], colours, saturation)


@triton.jit(do_not_specialize=["count"])
def augment_images_forward(
    images, count, index, recipes, mean, std, lam, out, REFLECT: tl.constexpr, PIXELS: tl.constexpr
):
    row = tl.program_id(0)
    first = _prepare(images, count, index, recipes, row, 0, REFLECT, PIXELS)
    if lam is not None:
        second = _prepare(images, count, index, recipes, row, 1, REFLECT, PIXELS)
        share = load(lam, row, 0, 0)
    channels = tl.minimum(tl.arange(0, 4), 2)[None, :]
    centre, scale = load(mean, 0, channels, 0), 1 / load(std, 0, channels, 0)
    elements = tl.arange(0, 4 * PIXELS)
    without_filler = tl.minimum(elements + elements // 3, 4 * PIXELS - 1)
    step = 0
    while step * PIXELS * 3 < out.columns:
        colours = _jittered(images, first, span(step, PIXELS), REFLECT)
        if lam is not None:
            colours = share * colours + (1 - share) * _jittered(images, second, span(step, PIXELS), REFLECT)
        values = tl.gather(tl.reshape((colours - centre) * scale, (4 * PIXELS,)), without_filler, 0)
        # The last quarter of the tile is left over, and goes to a row that does not exist.
        store(out, row, (elements >= 3 * PIXELS).to(tl.int32), step * PIXELS * 3 + elements, values)
        step += 1


@planned
def forward(
    images: Tensor,
    index: Tensor,
    recipes: Tensor,
    mean: Tensor,
    std: Tensor,
    lam: Tensor | None,
    reflect: bool,
    out: Tensor,
) -> Iterator[Launch]:
    """index [B, 1 or 2], recipes [B, 1 or 2, 7], out [B, H, H, 3].

    The recipes are the op's `params`, a name that Triton's launcher keeps for itself.
    """
    shares = None if lam is None else lam[:, None]
    args = images, len(images), index, recipes, mean[None], std[None], shares, out[:, None]
    settings = (LARGE_TILE if is_large(len(out)) else TILE) | WITH_ASSERTS
    yield launch(augment_images_forward, len(out), *args, REFLECT=reflect, **settings)
