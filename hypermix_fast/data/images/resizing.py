"""How a picture of any shape becomes a square of the model's size."""

from dataclasses import dataclass

from hypermix_fast.common.errors import check_choice, check_range

CROP_RULE = "shorter side to size, antialiased bicubic, centre crop"
RESIZE_RULE = CROP_RULE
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
