"""Images that a plain reader would darken, crop, rotate wrongly or refuse."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet, Resize, read_image, read_images
from hypermix_fast.data.images.resizing import CROP_RULE

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def grey(source):
    return read_image(source, 16)[..., 0]


def chunk(name, data):
    return len(data).to_bytes(4) + name + data + zlib.crc32(name + data).to_bytes(4)


def colour_png(values):
    """Pillow cannot write 16-bit colour."""
    lines = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">II5B", 16, 16, 16, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(lines)) + chunk(b"IEND", b"")


@pytest.mark.parametrize("tall", [False, True])
def test_a_strip_keeps_the_object_at_its_end(tall):
    strip = np.zeros((32, 128), np.uint8)
    strip[:, :32] = 255
    images = ImageSet.from_arrays([strip.T if tall else strip], [0])
    assert images.load_all(32).mean() == pytest.approx(255 / 4, abs=1)
    assert images.load_all(Resize(32, CROP_RULE)).max() == 0


@pytest.mark.parametrize("shape", [(768, 1366), (1920, 1080), (480, 854)])
def test_widescreen_photos_are_the_same_under_both_rules(noise, save, shape):
    path = save("a.jpg", noise(*shape, 3))
    assert np.array_equal(read_image(path, 32), read_image(path, Resize(32, CROP_RULE)))


@pytest.mark.parametrize("white", [255, 1023, 4080, 4095])
def test_fewer_bits_in_a_sixteen_bit_image_are_refused(save, white):
    values = np.rint(RAMP / 255 * white).astype(np.uint16)
    for source in (values, save("a.tif", values), save("a.png", values), colour_png(values)):
        with pytest.raises(InputError, match="nearly black or holds data of 8 to 12 bits"):
            grey(source)


@pytest.mark.parametrize("white", [1023, 4095, 16383])
def test_a_stated_white_level_gives_bright_and_dark_images_one_scale(save, white):
    for picture in (RAMP, RAMP // 20):
        values = np.rint(picture / 255 * white).astype(np.uint16)
        portable = f"P5 16 16 {white}\n".encode() + values.astype(">u2").tobytes()
        for source in (save("a.tif", values, tiffinfo={281: white}), portable):
            assert np.array_equal(grey(source), picture)


def test_a_tiff_packed_at_twelve_bits(save):
    values = np.rint(RAMP / 255 * 4095).astype(">u2")
    bits = np.unpackbits(values.view(np.uint8)).reshape(16, 16, 16)[..., 4:]
    # Pillow cannot write one, so its bytes are saved as 24 x 16 at 8 bits, and the tags are then corrected.
    data = save("a.tif", np.packbits(bits).reshape(16, 24)).read_bytes()
    for tag, kind, old, new in ((256, 4, 24, 16), (258, 3, 8, 12)):
        data = data.replace(*(struct.pack("<HHII", tag, kind, 1, value) for value in (old, new)))
    assert np.array_equal(grey(data), RAMP)


def test_true_sixteen_bits_are_read_however_dark(save):
    for values in (
        RAMP * np.uint16(20) + 1,
        RAMP // 20 * np.uint16(257),
        RAMP * np.uint16(0),
    ):
        assert np.array_equal(grey(save("a.png", values)), np.rint(values / 257))
    assert np.array_equal(grey(colour_png(RAMP * np.uint16(257))), RAMP)


@pytest.mark.parametrize("mode", ["I", "F"])
def test_an_eight_bit_image_that_pillow_converted(save, mode):
    for picture in (RAMP, RAMP // 20):
        image = Image.fromarray(picture).convert(mode)
        assert np.array_equal(grey(image), picture) and np.array_equal(grey(save("a.tif", image)), picture)


def test_values_with_no_known_range_are_refused():
    for values in (RAMP.astype(np.int32) - 100, RAMP / np.float32(7)):
        with pytest.raises(InputError, match=r"scale is unknown|must lie in 0\.\.1"):
            grey(Image.fromarray(values))


def test_a_sixteen_bit_tiff_in_which_zero_is_white(save):
    data = save("a.tif", RAMP * np.uint16(257)).read_bytes()
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    assert np.array_equal(grey(data.replace(black_is_zero, white_is_zero)), 255 - RAMP)


def test_a_stack_is_refused_but_a_thumbnail_is_not_a_page(save):
    path = save("a.tif", RAMP, save_all=True, append_images=[Image.fromarray(~RAMP)])
    with pytest.raises(InputError, match="several pages"):
        grey(path)
    with Image.open(path) as stack:
        stack.seek(1)
        assert np.array_equal(grey(stack), ~RAMP)
    assert np.array_equal(
        grey(save("b.tif", RAMP, save_all=True, append_images=[Image.new("L", (4, 4))])), RAMP
    )


def test_the_preview_in_a_raw_file_is_not_the_photo(save):
    dng = save("a.tif", RAMP, tiffinfo={50706: b"\1\4\0\0"}).read_bytes()
    for source in (dng, save("a.NEF", RAMP, format="TIFF")):
        with pytest.raises(InputError, match="camera raw"):
            grey(source)


@pytest.mark.parametrize(
    "header", [b"iTXtXML:com.adobe.xmp\0\1\0\0\0", b"zTXtComment\0\0", b"iCCPprinter\0\0"]
)
@pytest.mark.parametrize("place", [33, -12], ids=["before the pixels", "after the pixels"])
def test_a_png_with_megabytes_of_metadata(save, header, place):
    path, limit = save("a.png", RAMP), PngImagePlugin.MAX_TEXT_CHUNK
    metadata = chunk(header[:4], header[4:] + zlib.compress(b'<x tiff:Orientation="3"/>' + b" " * 3_000_000))
    path.write_bytes(path.read_bytes()[:place] + metadata + path.read_bytes()[place:])
    assert np.array_equal(grey(path), np.rot90(RAMP, 2) if b"xmp" in header else RAMP)
    assert ImageSet.from_arrays([path], [0]).native_size == 16
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


def test_a_photo_that_the_caller_has_rotated_is_not_rotated_again(noise, save):
    upright, exif = noise(30, 20, 3), Image.Exif()
    exif[0x0112], exif[0x8769] = 6, {0xA002: 30, 0xA003: 20}
    with Image.open(save("a.png", np.rot90(upright), exif=exif)) as photo:
        rotated = photo.transpose(Image.Transpose.ROTATE_270), photo.rotate(-90, expand=True)
        for source in (photo, photo.convert("RGB"), ImageOps.exif_transpose(photo), *rotated):
            assert np.array_equal(read_image(source, 16), read_image(upright, 16))


def test_bytes_and_open_files_are_read_as_their_file_is(noise, save):
    path = save("a.jpg", noise(1100, 1000, 3))
    data, written = path.read_bytes(), io.BytesIO()
    written.write(data)
    with path.open("rb") as file:
        sources = [data, bytearray(data), memoryview(data), written, written, file]
        assert (read_images(sources, 100) == read_image(path, 100)).all()
        images = ImageSet.from_arrays(sources, [0] * 6)
    assert (images.load_all(100) == read_image(path, 100)).all() and images.native_size == 1000
    with path.open() as text, pytest.raises(InputError, match=r'a\.jpg: .*mode "rb"'):
        read_image(text, 8)
    with pytest.raises(InputError, match="not one bytes: put it in a list"):
        read_images(data, 8)
