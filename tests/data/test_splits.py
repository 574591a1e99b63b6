import numpy as np
import pytest

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import open_classes, open_split, open_training, synthetic_images
from hypermix_fast.data.episodes import EpisodeSampler


@pytest.fixture
def folders(tmp_path, save):
    def write(*names):
        for name in names:
            save(f"{name}/1.png")
        return tmp_path

    return write


@pytest.mark.parametrize("name", ["val", "valid", "Validation", "VAL"])
def test_the_validation_split_under_any_of_its_names(folders, name):
    root = folders("Train/a", f"{name}/b", "TEST/c", "figures")
    train, val = open_training(root)
    assert (train.classes, val.classes, open_split(root).classes) == (["a"], ["b"], ["c"])
    assert open_split(root, "validation").names([0]) == [f"{name}/b/1.png"]
    assert val.novel and open_split(root).novel and not open_split(root, "train").novel


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("set/train", "set/test"), ("train/train", "test/test")]
)
def test_classes_shared_with_training_are_not_novel(folders, train, test):
    images = open_split(folders(f"{train}/a", f"{train}/b", f"{test}/b", f"{test}/c"))
    assert (images.classes, images.novel, images.select([0]).novel) == (["b", "c"], False, False)


def test_a_class_named_train_is_not_a_split(folders):
    assert open_split(folders("bus", "train", "test")).classes == ["bus", "test", "train"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("train/a", "val/b"), "has no test split, only train and val"),
        (("train/a", "val/b", "valid/c"), "are the val split"),
        (("train/a", "other/b"), "both the split 'train' and the folder 'other'"),
    ],
)
def test_doubtful_split_folders_are_refused(folders, names, message):
    with pytest.raises(InputError, match=message):
        open_split(folders(*names))


@pytest.mark.parametrize(("count", "least", "held"), [(12, 6, 6), (50, 6, 10), (5, 2, 2)])
def test_validation_classes_are_held_out_by_seed(count, least, held):
    images = synthetic_images(count, 2, 8)
    train, val = open_training(images, 3, least)
    assert len(val.classes) == held and val.novel
    assert sorted(train.classes + val.classes) == images.classes
    rows = [images.classes.index(name) for name in val.classes]
    assert np.array_equal(val.load_all(8), images.load(np.flatnonzero(np.isin(images.labels, rows)), 8))
    assert open_training(images, 3, least)[1].classes == val.classes
    assert len({tuple(open_training(images, seed, least)[1].classes) for seed in range(5)}) > 1


def test_test_classes_are_never_held_out(folders):
    train, val = open_training(folders("train/a", "train/b", "test/c"), min_classes=1)
    assert sorted(train.classes + val.classes) == ["a", "b"]


def test_too_few_classes_to_hold_out(folders):
    root = folders("a", "b", "c")
    with pytest.raises(InputError, match=r"has 3 classes.*needs 12: 6 to train on and 6 to hold out"):
        open_training(root)
    train, val = open_training(root, min_classes=0)
    assert (train.classes, val) == (["a", "b", "c"], None)


def test_too_few_images_or_classes_are_named_before_any_decoding(tmp_path):
    for name, count in {"bus": 7, "cat": 3, "dog": 7}.items():
        (tmp_path / name).mkdir()
        for number in range(count):
            (tmp_path / name / f"{number}.png").touch()
    images = open_split(tmp_path)
    with pytest.raises(InputError, match=r"'cat' has 3 images.*need 7"):
        EpisodeSampler(images.labels, n_way=2, class_names=images.classes)
    with pytest.raises(InputError, match=r"too few classes.*3.*need 6"):
        EpisodeSampler(images.labels, class_names=images.classes)


def test_a_mapping_of_splits(folders, noise):
    root = folders("train/a", "test/c")
    data = {"train": root, "Valid": (noise(2, 8, 8), ["a", "b"]), "test": root / "test"}
    train, val = open_training(data)
    assert (train.classes, val.classes, val.novel) == (["a"], ["a", "b"], False)
    assert open_split(data).classes == ["c"]
    with pytest.raises(InputError, match="split must be one of train, val, test, not 'dev'"):
        open_split({"dev": root})


def test_numbered_classes_are_shared_only_when_the_numbering_is_the_same(noise):
    train = noise(3, 8, 8), [0, 1, 2]
    assert open_split({"train": train, "test": (noise(2, 8, 8), [0, 1])}).novel
    assert not open_split({"train": train, "test": (noise(3, 8, 8), [0, 1, 2])}).novel


@pytest.mark.parametrize(
    "names",
    [
        ("meta-train", "meta-val", "meta-test"),
        ("Meta_Training", "metaval", "MetaTest"),
        ("base", "val", "novel"),
        ("train_set", "validation set", "testset"),
        ("train", "eval", "test"),
        ("train_images", "val_images", "eval"),
        ("images_background", "valid", "images_evaluation"),
    ],
)
def test_other_spellings_of_the_splits(folders, names):
    root = folders(*(f"{name}/{label}" for name, label in zip(names, "abc", strict=True)))
    for data in (root, {name: root / name for name in names}):
        assert [images.classes for images in (*open_training(data), open_split(data))] == [
            ["a"],
            ["b"],
            ["c"],
        ]


def test_a_plain_name_wins_over_another_spelling(folders):
    assert open_split(folders("train/a", "test/b", "novel/c")).classes == ["b"]


@pytest.mark.parametrize(
    "names",
    [
        ("seg_train/a", "seg_test/b"),
        ("Train2017/a", "Val2017/b"),
        ("set/fold1/a", "set/fold2/b"),
        ("seen/a", "unseen/b"),
        ("support/a", "query/b"),
        ("trn/a", "tst/b"),
        ("cat/train", "cat/test", "dog/train"),
        ("one/train/a", "one/test/b", "two/c"),
        ("monday/cat", "monday/dog", "friday/cat", "friday/dog"),
        ("a/n01532829", "a/n01558993", "b/n01532829", "b/n01558993"),
    ],
)
def test_folders_that_look_like_splits_are_pooled_only_when_asked(folders, names):
    root = folders(*names)
    with pytest.raises(InputError, match=r"look like splits.*open_classes"):
        open_training(root, min_classes=0)
    assert open_classes(root).classes == sorted(names)


@pytest.mark.parametrize(
    "names",
    [
        ("Greek/character01", "Greek/character02", "Latin/character01", "Latin/character02"),
        ("bolt/bent", "bolt/good", "nut/bent", "nut/good", "pin/bent", "pin/good"),
        ("base/round", "lid/flat"),
        ("lab/test_tube", "lab/flask", "vehicle/bus", "vehicle/train"),
        ("contest/a", "restraint/b"),
    ],
)
def test_nested_classes_are_not_taken_for_splits(folders, names):
    assert open_split(folders(*names)).classes == sorted(names)
