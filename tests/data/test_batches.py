import itertools
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import read_image, read_images, stream_images
from hypermix_fast.data.images.png import read_plain_pngs


def png_of_lines(lines, size):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    stream = zlib.compress(lines)
    header = b"IHDR" + struct.pack(">II5B", size, size, 8, 2, 0, 0, 0)
    bodies = [header, b"sRGB\0", b"IDAT" + stream[:9], b"IDAT" + stream[9:], b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, bodies))


@pytest.mark.parametrize("size", [1, 5, 32])
def test_the_png_short_cut_matches_pillow_under_every_filter(tmp_path, noise, size):
    paths = [tmp_path / f"{number}.png" for number in range(40)]
    for number, path in enumerate(paths):
        lines = noise(size, 1 + 3 * size)
        lines[:, 0] %= 5
        lines[0, 0] = number % 5
        path.write_bytes(png_of_lines(lines.tobytes(), size))
    pixels = np.zeros((len(paths), size, size, 3), np.uint8)
    assert read_plain_pngs(paths, pixels) == []
    assert np.array_equal(pixels, [np.asarray(Image.open(path)) for path in paths])


def test_the_png_short_cut_leaves_alone_what_it_would_get_wrong(noise, save):
    turned = Image.Exif()
    turned[0x0112] = 3
    sources = [
        save("plain.png"),
        save("turned.png", exif=turned),
        save("keyed.png", np.zeros((8, 8, 3), np.uint8), transparency=(0, 0, 0)),
        save("alpha.png", noise(8, 8, 4)),
        save("grey.png", noise(8, 8)),
        save("wide.png", noise(4, 16, 3)),
        save("really-jpeg.png", format="JPEG"),
        noise(8, 8, 3),
        save("last.png"),
    ]
    assert np.array_equal(read_images(sources, 8), [read_image(source, 8) for source in sources])


def test_a_damaged_tiny_png_is_reported_or_unharmed_and_spoils_no_neighbour(tmp_path, save):
    good = save("good.png")
    data = good.read_bytes()
    versions = [data[:cut] for cut in range(0, len(data), 7)]
    versions += [data[:at] + bytes([data[at] ^ 16]) + data[at + 1 :] for at in range(len(data))]
    versions.append(png_of_lines(b"\x09" * 200, 8))
    paths = [tmp_path / f"{number}.png" for number in range(len(versions))]
    for path, version in zip(paths, versions, strict=True):
        path.write_bytes(version)
    (batch,) = stream_images([*paths, good], 8, 1000)
    assert batch.sources[-1] == good and len(batch.failures) > 0.9 * len(paths)
    assert (batch.pixels == read_image(good, 8)).all()


@pytest.mark.parametrize("size", [8, 100])
def test_order_is_kept_with_and_without_threads(noise, save, size):
    sources = [save(f"{number}.png") if number % 3 else noise(9, 12, 3) for number in range(70)]
    assert np.array_equal(read_images(sources, size), [read_image(source, size) for source in sources])


def test_batched_tensors_and_no_images(noise):
    pixels = noise(5, 8, 8, 3)
    assert np.array_equal(read_images(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, 8), pixels)
    assert read_images([], 8).shape == (0, 8, 8, 3)
    assert list(stream_images([], 8, 4)) == []


def test_one_image_is_not_taken_for_several(noise):
    for source in ("a.png", noise(8, 8, 3), Image.new("RGB", (8, 8))):
        with pytest.raises(InputError, match="put it in a list"):
            read_images(source, 8)


def test_the_error_names_each_bad_image(tmp_path, save):
    with pytest.raises(InputError, match=r"(?s)3 images.*gone.png: No such.*image 2: .*NaN.*lost.jpg"):
        read_images([save("a.png"), tmp_path / "gone.png", np.full((8, 8), np.nan), tmp_path / "lost.jpg"], 8)


def test_a_stream_answers_the_rest(tmp_path, noise, save):
    pixels = noise(7, 8, 8, 3)
    paths = [tmp_path / "gone.png" if n in (1, 4, 5) else save(f"{n}.png", pixels[n]) for n in range(7)]
    batches = list(stream_images(paths, 8, 2))
    assert [batch.positions for batch in batches] == [[0], [2, 3], [], [6]]
    assert [failure.position for batch in batches for failure in batch.failures] == [1, 4, 5]
    for batch in batches:
        assert batch.sources == [paths[position] for position in batch.positions]
        assert np.array_equal(batch.pixels, pixels[batch.positions])


def test_a_stream_reads_only_one_batch_ahead(noise):
    counter = itertools.count()
    stream = stream_images((noise(8, 8, 3) for _ in counter), 8, 4)
    next(stream), next(stream)
    stream.close()
    assert next(counter) == 12


def test_a_stream_of_frames_that_share_one_buffer():
    def frames(buffer):
        for value in (0, 0.2, np.nan, 0.4, 1):
            buffer[:] = value
            yield buffer

    first, second = stream_images(frames(np.empty((8, 8))), 8, 4)
    assert first.pixels[:, 0, 0, 0].tolist() == [0, 51, 102] and (second.pixels == 255).all()
    assert [(failure.position, failure.reason) for failure in first.failures] == [
        (2, "the pixels hold NaN or infinity")
    ]
