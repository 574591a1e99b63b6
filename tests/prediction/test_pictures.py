"""No threshold comes from a picture that the classifier or its model learned from."""

import io

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits, load_sample_images

import hypermix_fast as hm
from hypermix_fast import FewShotClassifier, InputError
from hypermix_fast.data.images.identity import group_copies, hash_pictures, hashes_to_text

SIDE = 96
PHOTOS = load_sample_images().images


def shot(photo, number, shift=0):
    """One of 15 parts of a real photo. A `shift` of a few pixels gives another shot of a burst."""
    top, left = 40 + 120 * (number // 5), 20 + 120 * (number % 5)
    return PHOTOS[photo][top + shift :, left + shift :][:SIDE, :SIDE]


def shots(photo, numbers):
    return [shot(photo, number) for number in numbers]


def reencoded(pixels, side=SIDE):
    Image.fromarray(pixels).resize((side, side), Image.LANCZOS).save(file := io.BytesIO(), "JPEG", quality=85)
    return np.asarray(Image.open(file))


SUPPORT, LABELS = shots(0, range(5, 10)) + shots(1, range(6, 10)), ["temple"] * 5 + ["flower"] * 4
KNOWN, UNKNOWN = (
    shots(0, range(10, 15)),
    list(np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), "u1")),
)


@pytest.fixture
def fitted(model):
    return FewShotClassifier(model).fit(SUPPORT, LABELS)


def answers(classifier):
    return [classifier.threshold, *(prediction.score for prediction in classifier.predict(KNOWN))]


@pytest.mark.parametrize(
    "copies",
    [
        SUPPORT[:3],
        [reencoded(image) for image in SUPPORT[:3]],
        [reencoded(image, 64) for image in SUPPORT[:3]],
        [shot(0, 5, 1), shot(0, 5, 2), shot(0, 6, 1)],
    ],
    ids=["same", "jpeg", "resized", "burst"],
)
def test_copies_change_neither_the_threshold_nor_the_scores(fitted, model, copies, tmp_path):
    expected = answers(fitted)
    doubled = FewShotClassifier(model).fit(SUPPORT + copies, LABELS + ["temple"] * 3)
    np.testing.assert_allclose(answers(doubled), expected, rtol=1e-4)
    doubled.save(tmp_path)
    loaded = FewShotClassifier.load(tmp_path).add(copies, "temple")
    assert len(loaded.names) == 15
    np.testing.assert_allclose(answers(loaded), expected, rtol=1e-4)


def test_similar_but_different_pictures_all_count(model):
    digits = load_digits()
    classifier = FewShotClassifier(model).fit(digits.images[:100] / 16, digits.target[:100])
    assert len(classifier.support.labels) == 100


def test_a_fixed_camera_does_not_make_every_picture_one(model):
    images = np.stack([shot(0, 7)] * 8)
    for row, image in enumerate(images):
        image[8 * row : 8 * row + 3, 40:43] = 255 * (row % 2)
    assert not group_copies(hash_pictures(images, bursts=True)).any()
    assert len(FewShotClassifier(model).fit(images, ["dent", "spot"] * 4).support.labels) == 8
    added = FewShotClassifier(model).fit(images[::2], "dent", keep=1).add(images[1::2], "spot")
    assert added.support.sizes.tolist() == [4, 4]


def test_the_best_copy_stands_for_its_picture(fitted, model, tmp_path):
    for number, (image, label) in enumerate(zip(SUPPORT, LABELS, strict=True)):
        (tmp_path / label).mkdir(exist_ok=True)
        for suffix in ("jpg", "png"):
            Image.fromarray(image).save(tmp_path / label / f"{number}.{suffix}")
    np.testing.assert_allclose(answers(FewShotClassifier(model).fit(tmp_path)), answers(fitted), rtol=1e-4)


def test_under_a_fixed_camera_add_and_calibrate_take_no_image_for_another(model):
    images = np.stack([shot(0, 7)] * 12)
    for row, image in enumerate(images):
        image[8 * (row % 4) + 8 :][:5, 20 + 10 * (row % 2) :][:, :5] ^= 96 + row
    classifier = FewShotClassifier(model).fit(images[:4], ["dent", "spot"] * 2, keep=1)
    assert len(classifier.add(images[4:6], "scratch").labels) == 6
    assert classifier.calibrate(np.concatenate([images[8:], SUPPORT[4:8]])).kept > 0.5


def test_three_copies_are_too_few_for_a_threshold(model):
    with pytest.raises(InputError, match="count once"):
        FewShotClassifier(model).fit([SUPPORT[0], reencoded(SUPPORT[0]), shot(0, 5, 2)], "temple")


@pytest.mark.parametrize("copy", [np.copy, reencoded])
def test_adding_a_picture_under_another_label_moves_it(fitted, model, copy):
    fitted.add([reencoded(SUPPORT[0], 64)], "temple").add([copy(SUPPORT[0])], "flower")
    fresh = FewShotClassifier(model).fit([*SUPPORT[1:], copy(SUPPORT[0])], [*LABELS[1:], "flower"])
    assert np.bincount(fitted.labels).tolist() == [5, 4]
    np.testing.assert_allclose(answers(fitted), answers(fresh), rtol=1e-4)


def test_one_picture_under_two_labels(model):
    with pytest.raises(InputError, match=r"class flower.*class temple.* are the same picture"):
        FewShotClassifier(model).fit([*SUPPORT, SUPPORT[0]], [*LABELS, "flower"])
    first = FewShotClassifier(model).fit([*SUPPORT, reencoded(SUPPORT[0])], [*LABELS, "flower"]).suspects()[0]
    assert (first.name, first.label, first.resembles) == ("temple/0", "temple", "flower")


@pytest.mark.parametrize("copy", [np.copy, reencoded])
def test_calibration_refuses_the_support_and_a_picture_of_both_kinds(fitted, copy):
    for known, unknown, message in (
        ([*KNOWN, copy(SUPPORT[2])], None, "known/5 is in the support set"),
        (KNOWN, [*UNKNOWN, copy(SUPPORT[2])], "unknown/4 is in the support set"),
        (KNOWN, [*UNKNOWN, copy(KNOWN[1])], "known/1 is among both"),
    ):
        with pytest.raises(InputError, match=message):
            fitted.calibrate(known, unknown)


def test_calibration_counts_a_picture_once_and_leaves_out_training_images(make_model):
    model, trained = make_model(), shots(1, (11, 12))
    model.history["training_images"] = hashes_to_text(hash_pictures(np.stack(trained)))
    classifier = FewShotClassifier(model).fit(SUPPORT, LABELS)
    expected = classifier.calibrate(KNOWN)
    result = classifier.calibrate([*KNOWN, *trained, reencoded(KNOWN[0]), shot(0, 6, 1)])
    assert result[:2] == pytest.approx(expected[:2], rel=1e-4)
    assert "2 that the model trained on and 2 that repeat" in classifier.threshold_origin
    with pytest.raises(InputError, match="no known example is left"):
        classifier.calibrate(trained)


def test_a_support_of_training_images_needs_others_for_its_threshold(make_model):
    model = make_model()
    model.history["training_images"] = hashes_to_text(hash_pictures(np.stack(SUPPORT)))
    with pytest.raises(InputError, match=r"trained on 9 of the 9 support images.*--known"):
        FewShotClassifier(model).fit([reencoded(image) for image in SUPPORT], LABELS)
    classifier = FewShotClassifier(model).fit(SUPPORT + KNOWN, LABELS + ["temple"] * 5)
    assert "trained on 9 of the 14" in classifier.describe_threshold()


def test_a_format_1_classifier_knows_its_own_images_without_hashes(pytestconfig):
    saved = pytestconfig.rootpath / "tests/formats/1"
    classifier, images = (
        hm.FewShotClassifier.load(saved / "classifier"),
        np.load(saved / "answers.npz")["images"],
    )
    row = np.linalg.norm(classifier.engine.embed(images) - classifier.features[0], axis=1).argmin()
    with pytest.raises(InputError, match="is in the support set"):
        classifier.calibrate(images[[row]])
    count = len(classifier.names)
    assert len(classifier.add(images[row], "moved").names) == count
