"""The rotation that a camera's EXIF data asks for."""

import math
import struct

from PIL import Image

_ORIENTATION, _CAMERA_TAGS, _WIDTH, _HEIGHT = 0x0112, 0x8769, 0xA002, 0xA003
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def pending_rotation(image: Image.Image) -> Image.Transpose | None:
    """What is left to do to make a loaded image upright. Loading rotates a TIFF, and drops its tag."""
    try:
        exif = image.getexif()
        orientation = exif.get(_ORIENTATION, 1)
        # Pillow's methods copy the tag to their results, which have no format, even when they rotate them.
        if orientation in (5, 6, 7, 8) and image.format is None and _sides_are_swapped(image, exif):
            return None
        return _UPRIGHT.get(orientation)
    except (SyntaxError, ValueError, TypeError, struct.error):  # Broken metadata does not spoil the picture.
        return None


def _sides_are_swapped(image: Image.Image, exif: Image.Exif) -> bool:
    """Whether the image has the shape that the camera recorded, rotated by 90 degrees."""
    width, height = (exif.get_ifd(_CAMERA_TAGS).get(tag, 0) for tag in (_WIDTH, _HEIGHT))
    return width != height and math.isclose(image.width * width, image.height * height, rel_tol=0.01)
