import io

import numpy as np
import pytest
from PIL import Image, ImageEnhance
from sklearn.datasets import load_digits, load_sample_images

from hypermix_fast.data import ImageSet, read_images
from hypermix_fast.data.images import identity
from hypermix_fast.data.sets.hashing import hash_images


@pytest.fixture(scope="module")
def photos():
    """24 different parts of two real photos."""
    whole = map(Image.fromarray, load_sample_images().images)
    corners = [(x, y) for x in (0, 140, 280, 420) for y in (40, 150, 260)]
    return [image.crop((x, y, x + 213, y + 160)) for image in whole for x, y in corners]


def jpeg(image, quality):
    image.save(stream := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(stream)


def hashed(images, **options):
    return hash_images(ImageSet.from_arrays(images, [0] * len(images)), **options)


COPIES = {
    "jpeg": lambda image: jpeg(image, 60),
    "smaller": lambda image: jpeg(image.resize((133, 100)), 90),
    "larger": lambda image: image.resize((1024, 768), Image.Resampling.BILINEAR),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copy_is_grouped_with_its_original_alone(photos, copy):
    hashes = hashed(photos + [COPIES[copy](image) for image in photos])
    assert identity.group_copies(hashes).tolist() == 2 * list(range(24))


def test_the_shots_of_a_burst_are_one_picture(photos):
    shots = [
        ImageEnhance.Brightness(image.crop((x, y, x + 203, y + 152))).enhance(light)
        for x, y, light in ((0, 0, 1.0), (3, 2, 0.96), (6, 0, 1.03))
        for image in photos
    ]
    groups, scenes = identity.group_copies(hashed(shots, bursts=True)), np.arange(72) % 24
    assert (scenes[groups] == scenes).all()
    assert np.mean(groups[24:] < 24) > 0.9  # A shift that brings something new into the frame can be missed.


def test_handwritten_digits_are_different_pictures():
    digits = load_digits()
    groups = identity.group_copies(identity.hash_pictures(read_images(digits.images / 16, 32)))
    assert (digits.target[groups] == digits.target).all()
    assert len(set(groups)) >= 0.995 * len(groups)


def test_one_shape_in_other_colours_is_another_picture():
    pixels = np.full((6, 32, 32, 3), 255, np.uint8)
    pixels[:3, 8:24, 8:24] = np.array([[200, 0, 0], [0, 102, 0], [30, 30, 255]])[:, None, None]
    pixels[3], pixels[4] = 0, (0, 0, 200)
    assert identity.group_copies(identity.hash_pictures(pixels)).tolist() == list(range(6))


def test_plain_colours_that_look_alike_are_different_pictures():
    colours = np.array([200, 30, 40]) + 16 * np.indices((3, 3, 3)).reshape(3, -1).T
    swatches = [Image.new("RGB", (64, 64), tuple(colour)) for colour in colours.tolist()]
    groups = identity.group_copies(hashed(swatches + [jpeg(image, 85) for image in swatches]))
    assert groups.tolist() == 2 * list(range(27))


def test_a_fixed_camera_tightens_the_tolerance(photos):
    labels = np.arange(4).repeat(8)
    scenes = np.stack([read_images(photos[5:6], 128)[0]] * 32)
    for place, scene in enumerate(scenes):
        y, x = 16 + 16 * np.array(divmod(place, 6))
        scene[y : y + 5, x : x + 5] ^= 128
    hashes = hashed([*scenes, *scenes])
    assert len(set(identity.group_copies(hashes))) < 12
    groups = identity.group_copies(hashes, np.tile(labels, 2))
    assert (groups[:32] == groups[32:]).all() and len(set(groups)) >= 30


def test_a_small_models_pixels_are_not_what_is_hashed(photos):
    images = ImageSet.from_arrays(photos, [0] * 24)
    assert (hash_images(images, pixels=images.load_all(16)) == hash_images(images)).all()


@pytest.mark.parametrize("seed", range(3))
def test_the_search_agrees_with_comparing_all_pairs(seed):
    rng = np.random.default_rng(seed)
    originals = rng.integers(2, size=(300, 256), dtype=np.uint8)
    bits = originals[rng.integers(300, size=900)] ^ (rng.random((900, 256)) < 0.03)
    close = (bits[:, None] != bits).sum(-1) < 64
    hashes = np.packbits(bits, axis=-1)[:, None]
    assert (identity.group_copies(hashes) == close.argmax(1)).all()
    stored = identity.hashes_from_text(identity.hashes_to_text(hashes[:200]))
    assert (identity.find_among(hashes, stored) == close[:, :200].any(1)).all()
    assert not identity.find_among(hashes, identity.hashes_from_text("")).any()


def test_a_hash_tells_nothing_of_how_similar_a_different_picture_is():
    """So no search can climb from a guess towards the picture."""
    rng = np.random.default_rng(0)
    first, second = rng.integers(256, size=(2, 200, 16, 16, 3))
    hashes = identity.hash_pictures(first.astype(np.uint8))
    for share in 0.0, 0.5:
        guesses = identity.hash_pictures((share * first + (1 - share) * second).astype(np.uint8))
        assert np.unpackbits(hashes ^ guesses).mean() == pytest.approx(0.5, abs=0.01)
