"""How a picture of any shape becomes a square of the model's size."""

from dataclasses import dataclass

from PIL import Image

from hypermix_fast.common.errors import check_choice, check_range

# Models saved in format 1 crop every image, however long it is.
CROP_RULE = "shorter side to size, antialiased bicubic, centre crop"
RESIZE_RULE = f"{CROP_RULE}; longer than 9:5, the whole image squashed to size"
MAX_SIZE = 4096


@dataclass(frozen=True)
class Resize:
    """A model's image size, with the resize rule that it was saved with. Readers take one in place of a size.

    Args:
        size: The side of the square, in pixels.
        rule: The rule's description, as a saved model holds it.
    """

    size: int
    rule: str = RESIZE_RULE

    def __post_init__(self) -> None:
        check_range("the image size", self.size, 1, MAX_SIZE)
        check_choice("the resize rule", self.rule, (RESIZE_RULE, CROP_RULE))


def as_resize(size: int | Resize) -> Resize:
    """A plain size means the current rule."""
    return size if isinstance(size, Resize) else Resize(size)


def square_geometry(resize: Resize, full_size: tuple[int, int]) -> tuple[int, int]:
    """The length that the longer side is resized to, and where on it the square starts."""
    short, long = sorted(full_size)
    # 9:5 is just past 16:9, so that sizes such as 1366 x 768 are cropped as other photos are.
    if resize.rule == RESIZE_RULE and 5 * long > 9 * short:
        return resize.size, 0
    # Whole pixels, rounded as torchvision's Resize and CenterCrop round them.
    resized = resize.size * long // short
    return resized, round((resized - resize.size) / 2)


def to_square(image: Image.Image, resize: Resize, full_size: tuple[int, int]) -> Image.Image:
    """Resize and crop in one step. `full_size` is the image's size before any reduced JPEG decoding."""
    size, (width, height) = resize.size, image.size
    if width == height == size:
        return image
    resized, offset = square_geometry(resize, full_size)
    start, stop = (edge * max(width, height) / resized for edge in (offset, offset + size))
    box = (start, 0, stop, height) if width > height else (0, start, width, stop)
    return image.resize((size, size), Image.Resampling.BICUBIC, box)
