"""Generated images with classes, for trying things out with no download."""

from pathlib import Path

import numpy as np
from PIL import Image

from hypermix_fast.common.errors import InputError, check_range
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.outputs import claim
from hypermix_fast.data.images.resizing import Resize
from hypermix_fast.data.sets.image_set import ImageSet

_CHUNK_PIXELS = 2**18


def synthetic_images(classes: int, per_class: int, size: int = 32, seed: int = 0) -> ImageSet:
    """Generate labelled images, each of a striped shape on a noisy background.

    A class has its own colour, outline, and direction and width of stripes.
    The position, scale, background and lighting vary from image to image.

    Args:
        classes: The number of classes.
        per_class: The number of images in each class.
        size: The side of each image, in pixels.
        seed: The same seed gives the same images.
    """
    check_range("classes", classes, 1)
    check_range("per_class", per_class, 1)
    Resize(size)  # Refuses a size that could not be read back.
    random = np.random.default_rng(seed)
    traits = random.random((classes, 7), np.float32)
    labels = np.repeat(np.arange(classes), per_class)
    images = np.empty((len(labels), size, size, 3), np.uint8)
    step = max(1, _CHUNK_PIXELS // size**2)
    for start in range(0, len(labels), step):
        images[start : start + step] = _draw(traits[labels[start : start + step]], size, random)
    digits = max(3, len(str(classes - 1)))
    return ImageSet.from_arrays(images, labels, [f"synthetic_{label:0{digits}}" for label in range(classes)])


def write_class_folders(image_set: ImageSet, folder: StrPath, size: int) -> None:
    """Write a set of images as `folder/<class>/<number>.png`.

    Args:
        image_set: The images to write.
        folder: A new or empty folder.
        size: The side of each file, in pixels.
    """
    for name in image_set.classes:
        if not name or Path(name).is_absolute() or any(part.startswith(".") for part in name.split("/")):
            raise InputError(f"the class {name!r} cannot be the name of a folder")
    with claim(folder) as output:
        output.check()
        for label, name in enumerate(image_set.classes):
            (output.folder / name).mkdir(parents=True, exist_ok=True)
            for number, pixels in enumerate(image_set.load(np.flatnonzero(image_set.labels == label), size)):
                Image.fromarray(pixels).save(output.folder / name / f"{number:04}.png", compress_level=1)


def _draw(traits: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """Draw images [n, size, size, 3] in 0..255, from their classes' traits [n, 7] in 0..1."""
    count = len(traits)

    def vary(width: float, channels: int = 1) -> np.ndarray:
        return width * (2 * random.random((count, 1, 1, channels), np.float32) - 1)

    colour = traits[:, None, None, :3]
    corners, rotation, direction, density = traits[:, 3:].T[..., None, None, None]
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    across, down = axis[None, None, :, None], axis[None, :, None, None]
    x, y = across + vary(0.25), down + vary(0.25)

    wave = np.cos((2 + np.floor(4 * corners)) * (np.arctan2(y, x) + 2 * np.pi * rotation + vary(0.15)))
    radius = (0.68 + vary(0.12)) * (1 + 0.25 * wave)
    inside = np.clip((radius - np.hypot(x, y)) * (size / 2), 0, 1)
    angle = np.pi * direction + vary(0.12)
    stripes = np.sin((7 + 16 * density) * (x * np.cos(angle) + y * np.sin(angle)) + vary(np.pi))

    shape = 0.25 + 0.5 * colour + vary(0.07, 3) + 0.2 * stripes
    background = 0.5 + vary(0.25, 3) + vary(0.12, 3) * np.sin(vary(6) * across + vary(6) * down + vary(np.pi))
    image = (background + inside * (shape - background)) * (1 + vary(0.15) - 0.2 * down)
    image += 0.16 * (random.random(image.shape, np.float32) - 0.5)
    pixels: np.ndarray = np.rint(255 * np.clip(image, 0, 1))
    return pixels
