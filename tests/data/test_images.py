import os
import re
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, JpegImagePlugin

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import Resize, read_image
from hypermix_fast.data.images.resizing import CROP_RULE


def smooth(height, width):
    y, x = np.ogrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    planes = np.broadcast_arrays(x, y, 0.5 + 0.5 * np.sin(9 * x + 5 * y))
    return np.stack([(255 * plane).astype(np.uint8) for plane in planes], axis=-1)


def gap(first, second):
    return np.abs(first.astype(int) - second).max()


def rgb(grey):
    return np.repeat(grey[..., None], 3, axis=2)


def test_the_resize_rule_crops_photos_and_squashes_long_images(noise):
    for height, width, size in np.random.default_rng(1).integers(5, 90, (150, 3)).tolist():
        pixels = noise(height, width, 3) // 2 + 64  # Clipping would depend on the order of the two passes.
        wide, high = (size * side // min(height, width) for side in (width, height))
        resized = np.asarray(Image.fromarray(pixels).resize((wide, high), Image.Resampling.BICUBIC))
        top, left = round((high - size) / 2), round((wide - size) / 2)
        # Pillow holds a box as float32, so a pixel can round the other way in each of its two passes.
        cropped = read_image(pixels, Resize(size, CROP_RULE))
        assert gap(cropped, resized[top : top + size, left : left + size]) <= 2
        squashed = Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC)
        is_long = max(height, width) / min(height, width) > 1.8
        assert np.array_equal(read_image(pixels, size), squashed if is_long else cropped)


def test_the_filter_is_antialiased_bicubic(noise):
    pixels = noise(50, 50, 3) // 2 + 64
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)[None].double()
    expected = torch.nn.functional.interpolate(tensor, 12, mode="bicubic", antialias=True)
    assert gap(read_image(pixels, 12), expected[0].permute(1, 2, 0).numpy()) < 1.2


def test_a_crop_with_no_scaling_keeps_the_pixels(noise):
    pixels = noise(8, 13, 3)
    assert np.array_equal(read_image(pixels, 8), pixels[:, 2:10])


@pytest.mark.parametrize("size", [7, 20, 33])
def test_the_same_pixels_give_the_same_result_in_every_form(noise, save, size):
    pixels = noise(20, 31, 3)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    sources = [
        *(save(f"a.{suffix}", pixels) for suffix in ("png", "PNG", "bmp", "tif", "tiff", "ppm")),
        str(save("a.webp", pixels, lossless=True)),
        save("really-png.jpg", pixels, format="PNG"),
        save("opaque.png", Image.fromarray(pixels).convert("RGBA")),
        Image.fromarray(pixels),
        pixels.transpose(2, 0, 1),
        np.asfortranarray(pixels),
        pixels / 255,
        pixels.astype(np.uint16) * 257,
        tensor,
        (tensor / 255).half(),
        (tensor / 255).requires_grad_(),
    ]
    expected = read_image(pixels, size)
    assert expected.shape == (size, size, 3) and expected.dtype == np.uint8 and expected.flags.writeable
    for source in sources:
        assert np.array_equal(read_image(source, size), expected)
    assert gap(read_image((tensor / 255).bfloat16(), size), expected) <= 2


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.JPG", "RGB", {}),
        ("a.jpeg", "RGB", {"progressive": True}),
        ("a.jpg", "CMYK", {}),
        ("a.tif", "CMYK", {}),
    ],
)
def test_jpeg_and_cmyk(save, name, mode, options):
    pixels = smooth(48, 64)
    quality = {} if name.endswith("tif") else {"quality": 98, "subsampling": 0}
    path = save(name, Image.fromarray(pixels).convert(mode), **quality, **options)
    assert gap(read_image(path, 16), read_image(pixels, 16)) <= 3


def test_grey_one_bit_and_palette_images_are_the_same_picture_in_rgb(noise, save):
    grey, colours = noise(20, 24), noise(256, 3)
    palette = Image.fromarray(grey)
    palette.putpalette(colours.tobytes())
    cases = [
        (rgb(grey), [grey, grey[None], grey[..., None], save("l.png", grey)]),
        (rgb(grey), [save("la.png", Image.fromarray(grey).convert("LA"))]),
        (
            rgb((grey > 127) * np.uint8(255)),
            [grey > 127, save("1.png", grey > 127), save("1.tif", grey > 127)],
        ),
        (colours[grey], [palette, *(save(f"p.{suffix}", palette) for suffix in ("png", "gif", "bmp"))]),
    ]
    for expected, sources in cases:
        for source in sources:
            assert np.array_equal(read_image(source, 9), read_image(expected, 9))


def test_transparent_pixels_lie_on_white_and_hide_their_colour(noise, save):
    pixels = noise(16, 16, 4)
    pixels[:8, :, 3] = 0
    alpha = pixels[..., 3:] / 255
    assert gap(read_image(save("a.png", pixels), 16), pixels[..., :3] * alpha + 255 * (1 - alpha)) <= 0.5
    other = pixels.copy()
    other[:8, :, :3] = noise(8, 16, 3)
    for source in (other, save("b.png", other), save("b.webp", other, lossless=True, exact=True)):
        assert np.array_equal(read_image(source, 5), read_image(pixels, 5))


@pytest.mark.parametrize(("mode", "key"), [("P", 0), ("L", 0), ("RGB", (0, 0, 0)), ("I;16", 0)])
def test_a_transparent_colour_key_gives_white(save, mode, key):
    assert (read_image(save("a.png", Image.new(mode, (8, 8)), transparency=key), 8) == 255).all()


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2"), ("a.pgm", "<u2")]
)
def test_sixteen_bits_are_scaled_and_not_clipped(save, name, dtype):
    values = np.linspace(0, 65535, 256).reshape(16, 16).astype(dtype)
    assert np.array_equal(read_image(save(name, values), 16), rgb(np.rint(values / 257)))


# How a camera stores an upright picture under each orientation of the EXIF standard.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize("orientation", STORED)
def test_exif_rotation_gives_the_upright_picture(save, orientation):
    upright = smooth(32, 49)
    formats = {"png": {}, "tif": {}, "webp": {"lossless": True}, "jpg": {"quality": 98, "subsampling": 0}}
    for suffix, options in formats.items():
        path = save(f"a.{suffix}", STORED[orientation](upright), exif=exif(orientation), **options)
        with Image.open(path) as opened:
            for source in (path, opened, opened):
                assert gap(read_image(source, 16), read_image(upright, 16)) <= 3 * (suffix == "jpg"), suffix


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("junk", [b"Exif\0\0junkjunk", b"Exif\0\0II*\0\x01", b"Exif\0\0II*\0\xff\0\0\0"])
def test_broken_exif_does_not_spoil_the_picture(save, suffix, junk):
    clean, broken = save(f"a.{suffix}", smooth(9, 9)), save(f"b.{suffix}", smooth(9, 9), exif=junk)
    assert np.array_equal(read_image(broken, 9), read_image(clean, 9))


def test_a_big_jpeg_decodes_at_reduced_size(save, monkeypatch):
    path = save("a.jpg", STORED[6](smooth(1303, 901)), exif=exif(6), quality=95)
    with Image.open(path) as whole:
        expected = read_image(whole, 64)
    decoded, load = [], JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(
        JpegImagePlugin.JpegImageFile, "load", lambda self: decoded.append(self.size) or load(self)
    )
    assert gap(read_image(path, 64), expected) <= 4
    assert set(decoded) == {(163, 113)}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.full((8, 8, 3), -1.5), r"0\.\.1, not -1.5.*normalised"),
        (np.full((8, 8, 3), 200.0), "0..255 as uint8"),
        (np.full((8, 8, 3), np.nan), "NaN"),
        (np.ones((8, 8, 3), np.int64), "int64 pixels is ambiguous"),
        (np.ones((3, 8, 3), np.uint8), "channel axis.*ambiguous"),
        (np.ones((8, 8, 5), np.uint8), r"not \(8, 8, 5\)"),
        (np.ones((1, 3, 8, 8), np.uint8), r"not \(1, 3, 8, 8\)"),
        (np.ones((0, 8, 3), np.uint8), "empty"),
        (Image.new("RGB", (0, 0)), "empty"),
        (None, "not NoneType"),
    ],
)
def test_doubtful_arrays_are_refused(source, message):
    with pytest.raises(InputError, match=message):
        read_image(source, 8)


@pytest.mark.parametrize("size", [0, -1, 100_000])
def test_a_wrong_size_is_refused(noise, size):
    with pytest.raises(InputError, match="image size must be between 1 and 4,096"):
        read_image(noise(8, 8, 3), size)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp", "tif"])
def test_a_truncated_file_is_named(noise, save, suffix):
    path = save(f"cut.{suffix}", noise(64, 64, 3))
    data = path.read_bytes()
    for length in (1, 20, len(data) // 2, len(data) * 9 // 10):
        path.write_bytes(data[:length])
        with pytest.raises(InputError, match=f"cut.{suffix}: it is damaged"):
            read_image(path, 8)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "the file is empty"),
        (b"<html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "not an image"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC needs a Pillow plug-in"),
        (None, "No such file"),
    ],
)
def test_an_unreadable_file_is_named_with_its_reason(tmp_path, content, message):
    if content is not None:
        (tmp_path / "photo.heic").write_bytes(content)
    with pytest.raises(InputError, match=f"photo.heic: .*{message}"):
        read_image(tmp_path / "photo.heic", 8)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(InputError, match="not a file"):
        read_image(tmp_path / "a.png", 8)


def test_the_pixel_limit_is_a_quick_refusal(save, under_memory_cap):
    png, jpeg, bmp = (save(f"huge.{suffix}") for suffix in ("png", "jpg", "bmp"))
    data = png.read_bytes()
    header = b"IHDR" + struct.pack(">II", 10_000, 9_000) + data[24:29]
    png.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    frame = b"\xff\xc0\0\x11\x08"
    jpeg.write_bytes(jpeg.read_bytes().replace(frame + b"\0\x08\0\x08", frame + b"\xc3\x50\xc3\x50"))
    data = bmp.read_bytes()
    bmp.write_bytes(data[:18] + struct.pack("<ii", 30_000, 30_000) + data[26:])
    lines = under_memory_cap("image", png, jpeg, bmp)
    assert lines[0] == f"cannot read {png}: at 10,000 x 9,000 it is past the limit of 80,000,000 pixels"
    assert re.search(r"huge\.jpg: .*past the limit of .*175,000,000", lines[1])
    assert re.search(r"huge\.bmp: .*past the limit of 80,000,000", lines[2])


def test_a_108_megapixel_photo_is_read_in_little_memory(save, under_memory_cap):
    assert under_memory_cap("image", save("phone.jpg", Image.new("L", (12_000, 9_000)))) == ["accepted"]
