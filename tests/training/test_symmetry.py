import numpy as np
import pytest

import hypermix_fast as hm
from hypermix_fast.data import Resize
from hypermix_fast.training.meta import MetaObjective
from hypermix_fast.training.symmetry import merging_transforms
from tests import tiny

SHAPES = np.random.default_rng(0).random((12, 3, 3, 3)).repeat(4, 1).repeat(4, 2)


def pictures(shapes, count=32):
    """Each shape a little off centre, in noise."""
    rng = np.random.default_rng(1)
    pixels = rng.normal(0, 0.05, (len(shapes), count, tiny.SIZE, tiny.SIZE, 3))
    for label, number in np.ndindex(pixels.shape[:2]):
        top, left = rng.integers(1, 4, 2)
        pixels[label, number, top : top + 12, left : left + 12] += shapes[label] * rng.uniform(0.7, 1)
        pixels[label, number] += rng.normal(0, 0.04, (4, 4, 1)).repeat(4, 0).repeat(4, 1)
    images = (255 * pixels.clip(0, 1)).astype(np.uint8).reshape(-1, tiny.SIZE, tiny.SIZE, 3)
    return hm.ImageSet.from_arrays(images, np.arange(len(shapes)).repeat(count))


def paired(move, count):
    return pictures([version for shape in SHAPES[:count] for version in (shape, move(shape))])


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        (SHAPES, []),
        ([*SHAPES, np.fliplr(SHAPES[3])], ["mirror"]),
        ([*SHAPES[:6], np.rot90(SHAPES[3])], ["rotation"]),
        ([*SHAPES[:6], np.rot90(SHAPES[3], 2)], ["rotation"]),
        ([SHAPES[0], SHAPES[0], SHAPES[1]], []),  # These were never apart.
    ],
)
def test_only_a_transform_that_merges_classes_is_found(shapes, expected):
    assert merging_transforms([pictures(shapes)], Resize(tiny.SIZE)) == expected


def test_pretraining_keeps_mirrored_classes_apart():
    data = {"train": paired(np.fliplr, 4), "val": pictures(SHAPES[4:10])}
    test = pictures([SHAPES[11], np.fliplr(SHAPES[11])])

    def accuracy(**settings):
        model = hm.pretrain(data, widths=(8, 16, 16), epochs=4, batch_size=32, **settings)
        classifier = hm.FewShotClassifier(model).fit(test.select(np.arange(0, 64, 2)), threshold=-100)
        found = [p.label for p in classifier.predict(test.load(np.arange(1, 64, 2), tiny.SIZE))]
        return np.mean(np.array(found, int) == test.labels[1::2])

    assert accuracy() > 0.9 and accuracy(mirror=True) < 0.8


@pytest.mark.parametrize(("move", "kept"), [(np.fliplr, False), (lambda shape: shape[..., ::-1], True)])
def test_meta_training_flips_only_where_that_is_safe(move, kept, monkeypatch):
    flipped, forward = [], MetaObjective.forward

    def spy(self, batch, phase):
        flipped.append(bool(batch["params"][..., 2].any()))
        return forward(self, batch, phase)

    monkeypatch.setattr(MetaObjective, "forward", spy)
    model = hm.train(paired(move, 7), tiny.backbone(mirror=True), steps=1, mix_space="input", device="cpu")
    assert model.backbone.mirror == kept and flipped == [kept]


def test_the_papers_rotations_are_off_where_they_merge_classes():
    def rotates(data, **settings):
        model = hm.pretrain(data, preset="paper", backbone=tiny.backbone(), epochs=0.1, **settings)
        return model.history["settings"]["all_turns"]

    rotated = paired(np.rot90, 6)
    assert not rotates(rotated) and rotates(rotated, all_turns=True) and rotates(pictures(SHAPES))
