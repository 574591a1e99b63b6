"""Decoding and resizing plain JPEG files on a GPU, with torchvision. Everything else goes through Pillow."""

import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from hypermix_fast.data import Failure, ImageSource, Resize
from hypermix_fast.data.images.batches import read_batch
from hypermix_fast.data.images.formats import open_image
from hypermix_fast.data.images.orientation import pending_rotation
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.data.images.resizing import square_geometry
from hypermix_fast.engines.speedups.uploads import new_stream

# Pillow is quick with small files, and without shrinking, the decoders' different rounding would show.
_MIN_SIDE = 128
_GROUP_PIXELS = 2**26  # As floats, a group takes 0.8 GB.
_MAX_FILE_BYTES = 2**25
_COMPARED_IMAGES = 16
_TOLERANCE = 2.0  # An image's mean difference from Pillow's pixels, in levels of 255.

# For each orientation: whether to swap the axes of [..., H, W], and which of them to flip after that.
_UPRIGHT: dict[Image.Transpose | None, tuple[bool, tuple[int, ...]]] = {
    None: (False, ()),
    Image.Transpose.FLIP_LEFT_RIGHT: (False, (-1,)),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, (-2,)),
    Image.Transpose.ROTATE_180: (False, (-2, -1)),
    Image.Transpose.TRANSPOSE: (True, ()),
    Image.Transpose.ROTATE_270: (True, (-1,)),
    Image.Transpose.ROTATE_90: (True, (-2,)),
    Image.Transpose.TRANSVERSE: (True, (-2, -1)),
}


class _Jpeg(NamedTuple):
    row: int
    content: Tensor
    size: tuple[int, int]
    rotation: Image.Transpose | None


class JpegReader:
    """Stands in for `read_batch`. If its first files fail or differ from Pillow's, it steps aside."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._stream = device, new_stream(device)
        self.trusted: bool | None = None

    def __call__(self, sources: Sequence[ImageSource], resize: Resize) -> tuple[Pixels, list[Failure]]:
        if self.trusted is False:
            return read_batch(sources, resize)
        pixels = np.empty((len(sources), resize.size, resize.size, 3), np.uint8)
        done = np.zeros(len(sources), bool)
        for group in _groups(sources, resize):
            if self.trusted is None:
                self.trusted = self._matches_pillow(group[:_COMPARED_IMAGES], sources, resize)
            if not self.trusted:
                return read_batch(sources, resize)
            rows, squares = self._decode_what_works(group, resize)
            pixels[rows], done[rows] = squares, True
        rest = np.flatnonzero(~done).tolist()
        pixels[rest], failures = read_batch([sources[row] for row in rest], resize)
        return pixels, [failure._replace(position=rest[failure.position]) for failure in failures]

    def _matches_pillow(self, files: list[_Jpeg], sources: Sequence[ImageSource], resize: Resize) -> bool:
        rows, got = self._decode_what_works(files, resize)
        wanted, _ = read_batch([sources[row] for row in rows], resize)
        return bool(rows) and bool(np.abs(got.astype(np.int16) - wanted).mean((1, 2, 3)).max() <= _TOLERANCE)

    def _decode_what_works(self, files: list[_Jpeg], resize: Resize) -> tuple[list[int], Pixels]:
        """One bad file fails a whole call. The others are tried alone, so that their pixels stay the same."""
        with suppress(Exception):  # torchvision may also be missing, or built without its decoder.
            return self._decode(files, resize)
        if len(files) == 1:
            return [], np.empty((0, resize.size, resize.size, 3), np.uint8)
        rows, squares = zip(*(self._decode_what_works([file], resize) for file in files), strict=True)
        return [row for part in rows for row in part], np.concatenate(squares)

    def _decode(self, files: list[_Jpeg], resize: Resize) -> tuple[list[int], Pixels]:
        from torchvision.io import ImageReadMode, decode_jpeg  # type: ignore[import-untyped]

        alike: dict[Any, list[int]] = {}
        for number, file in enumerate(files):
            alike.setdefault((file.size, file.rotation), []).append(number)
        with torch.get_device_module(self.device).stream(self._stream):
            decoded = decode_jpeg([file.content for file in files], ImageReadMode.RGB, self.device)
            squares = [
                _to_square(torch.stack([decoded[number] for number in numbers]), rotation, resize)
                for (_, rotation), numbers in alike.items()
            ]
            rows = [files[number].row for numbers in alike.values() for number in numbers]
            return rows, torch.cat(squares).contiguous().cpu().numpy()


def _to_square(images: Tensor, rotation: Image.Transpose | None, resize: Resize) -> Tensor:
    """uint8 [n, 3, H, W] as stored -> upright [n, size, size, 3], by the same rule as Pillow's path."""
    size, (height, width) = resize.size, images.shape[2:]
    resized, offset = square_geometry(resize, (width, height))
    final = (size, resized) if width > height else (resized, size)
    swap, flips = _UPRIGHT[rotation]
    # Pillow resizes the upright image's rows first, and rounds them to bytes before it resizes the columns.
    images = images.float()
    for shape in ((final[0], width) if swap else (height, final[1]), final):
        images = interpolate(images, shape, mode="bicubic", antialias=True).round_().clamp_(0, 255)
    images = (images.mT if swap else images).byte().flip(flips)
    return images.narrow(-1 if images.shape[-1] > size else -2, offset, size).permute(0, 2, 3, 1)


def _groups(sources: Sequence[ImageSource], resize: Resize) -> Iterator[list[_Jpeg]]:
    """The plain JPEG files among the sources, in groups that fit on a GPU."""
    group: list[_Jpeg] = []
    pixels = 0
    for row, source in enumerate(sources):
        if file := _plain_jpeg(row, source, max(resize.size, _MIN_SIDE)):
            pixels += (area := file.size[0] * file.size[1])
            if pixels > _GROUP_PIXELS:
                yield group
                group, pixels = [], area
            group.append(file)
    if group:
        yield group


def _plain_jpeg(row: int, source: ImageSource, min_side: int) -> _Jpeg | None:
    """A whole file of 8-bit grey or YCbCr, which every decoder reads in the same way."""
    if not is_path(source) or (path := Path(source)).suffix.lower() not in (".jpg", ".jpeg"):
        return None
    with suppress(Exception):  # Pillow's path reports what is wrong with the file.
        if not path.is_file() or path.stat().st_size > _MAX_FILE_BYTES:
            return None
        content = path.read_bytes()
        image: Any = open_image(io.BytesIO(content))
        colours = [layer[0] for layer in image.layer]
        plain = image.mode == "L" or (colours == [1, 2, 3] and image.info.get("adobe_transform", 1) == 1)
        fits = min(image.size) >= min_side and image.width * image.height <= _GROUP_PIXELS
        if plain and fits and content.endswith(b"\xff\xd9"):
            encoded = torch.frombuffer(bytearray(content), dtype=torch.uint8)
            return _Jpeg(row, encoded, image.size, pending_rotation(image))
    return None
