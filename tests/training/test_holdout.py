"""Validation never uses an image or a class that the model has learned from."""

import io

import numpy as np
import pytest
from PIL import Image

import hypermix_fast as hm
from hypermix_fast.data import synthetic_images
from hypermix_fast.data.images.identity import find_among, hash_pictures, hashes_from_text
from hypermix_fast.training.validation import Validation
from tests import tiny

IMAGES = synthetic_images(20, 24, size=32)
PIXELS, LABELS = IMAGES.load_all(32), IMAGES.labels
NAMES = np.array(IMAGES.classes)[LABELS]
FIRST_HALF = np.arange(len(IMAGES)) % 24 < 12
COMMANDS = {
    "train": lambda data, **more: hm.train(
        data, **{"backbone": tiny.backbone(), "image_size": 32} | more, steps=1
    ),
    "pretrain": lambda data: hm.pretrain(data, backbone=tiny.backbone(), image_size=32, epochs=1),
}
either_command = pytest.mark.parametrize("run", COMMANDS.values(), ids=COMMANDS)


def part(mask, prefix="", pixels=PIXELS):
    return pixels[mask], [prefix + name for name in NAMES[mask]]


def as_jpeg(image):
    Image.fromarray(image).save(stream := io.BytesIO(), "JPEG", quality=95, subsampling=0)
    return np.asarray(Image.open(stream))


def learned(model):
    return find_among(hash_pictures(PIXELS), hashes_from_text(model.history["training_images"]))


@pytest.fixture
def validated(monkeypatch):
    """For each validation, the row of PIXELS that each of its images shows."""
    calls, original = [], Validation.__call__

    def spy(self, *arguments):
        shown = self.images.load_all(32).reshape(len(self.images), -1).astype(np.float32)
        known = PIXELS.reshape(len(PIXELS), -1).astype(np.float32)
        calls.append(((known**2).sum(1) - 2 * shown @ known.T).argmin(1))
        return original(self, *arguments)

    monkeypatch.setattr(Validation, "__call__", spy)
    return calls


SAME_CLASSES = {
    "other images": lambda: {
        "train": part(FIRST_HALF & (LABELS < 13)),
        "val": part(~FIRST_HALF & (LABELS < 13)),
    },
    "numbered": lambda: {
        name: (PIXELS[mask & (LABELS < 13)], LABELS[mask & (LABELS < 13)])
        for name, mask in (("train", FIRST_HALF), ("val", ~FIRST_HALF))
    },
    "the same set": lambda: dict.fromkeys(("train", "val"), part(LABELS < 13)),
    "renamed copies": lambda: {
        "train": part(LABELS < 13),
        "val": part(LABELS < 13, "other ", np.stack([as_jpeg(image) for image in PIXELS])),
    },
}


@either_command
@pytest.mark.parametrize("case", SAME_CLASSES)
def test_classes_are_held_out_when_validation_repeats_them(run, case, validated):
    model = run(SAME_CLASSES[case]())
    trained, shown = set(LABELS[learned(model)]), set(LABELS[validated[-1]])
    assert (len(trained), len(shown)) == (7, 6) and trained.isdisjoint(shown)
    assert set(model.history["training_classes"]).isdisjoint(model.history["validation_classes"])


@either_command
def test_strays_copies_and_shared_classes_leave_the_validation_split(run, validated):
    fresh = np.flatnonzero(LABELS >= 13)
    rows = [*fresh, *fresh[::3], *np.flatnonzero(~FIRST_HALF & (LABELS == 0))]
    val = PIXELS[[*rows, 30]], [*NAMES[rows], NAMES[-1]]
    model = run({"train": part(FIRST_HALF & (LABELS < 13)), "val": val})
    assert sorted(validated[-1]) == fresh.tolist()
    assert len(model.history["training_classes"]) == 13


def test_with_too_few_new_classes_there_are_no_figures(validated, tmp_path, capsys):
    data = dict.fromkeys(("train", "val"), part(LABELS < 8))
    model = COMMANDS["train"](data, out=tmp_path, head="residual", progress=True)
    assert not validated and model.history["validation"] == {"start": None, "best": None}
    assert len(model.history["training_classes"]) == 8
    assert model.head.offset != 0.3 and "without validation" in capsys.readouterr().err


def test_classes_stay_in_training_if_the_rest_could_not_fill_an_episode(validated):
    model = COMMANDS["train"](
        dict.fromkeys(("train", "val"), part(FIRST_HALF & (LABELS < 12))), head="residual"
    )
    assert not validated and len(model.history["training_classes"]) == 12


@pytest.mark.parametrize("take", [lambda m: m, lambda m: m.backbone, hm.FewShotClassifier])
def test_a_backbones_images_are_carried_over_and_never_validated_on(take, validated):
    first = COMMANDS["pretrain"]({"train": part(LABELS < 7), "val": part(LABELS >= 14)})
    assert learned(first).tolist() == (LABELS < 7).tolist()
    data = {"train": part((LABELS >= 7) & (LABELS < 14)), "val": part((LABELS < 7) | (LABELS >= 14), "new ")}
    second = COMMANDS["train"](data, backbone=take(first))
    assert learned(second)[LABELS < 7].all() and set(LABELS[learned(second)]) == set(range(14))
    assert set(LABELS[validated[-1]]) == set(range(14, 20))
    assert learned(first).tolist() == (LABELS < 7).tolist()


def test_only_images_that_were_used_are_recorded():
    data = {"train": part(LABELS < 13), "val": part(LABELS >= 13)}
    assert learned(COMMANDS["train"](data, images_per_class=18)).sum() == 13 * 18
    # With no images left over, a few of each class are kept aside to set thresholds on.
    assert learned(COMMANDS["train"](data)).sum() == 13 * (24 - 4)
    assert hm.train(data, tiny.backbone(), head="cosine").history["training_images"] == ""
