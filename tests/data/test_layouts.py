"""One small data set, written in every layout, must open as the same images in the same order."""

import collections
import pickle
import shutil

import numpy as np
import pytest

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import open_split, open_training

CLASSES = {"train": ["n01", "n04", "n05"], "val": ["n02", "n07"], "test": ["n03", "n06"]}
SHOTS = 3


def pixels_of(name):
    return np.random.default_rng(int(name[1:])).integers(0, 256, (SHOTS, 10, 10, 3), np.uint8)


def shuffled(split):
    """(class, number, pixels), with the classes interleaved and in reverse."""
    return [(name, n, pixels_of(name)[n]) for n in range(SHOTS) for name in reversed(CLASSES[split])]


def check(data, named=True):
    for split, classes in CLASSES.items():
        images = open_split(data, split)
        expected = np.concatenate([pixels_of(name) for name in classes])
        assert images.labels.tolist() == [label for label in range(len(classes)) for _ in range(SHOTS)]
        assert np.array_equal(images.load_all(10), expected)
        assert np.array_equal(images.load_all(6), open_split((expected, images.labels)).load_all(6))
        assert (images.novel, images.native_size) == (split != "train", 10)
        assert images.classes == classes or not named
    assert [len(images.classes) for images in open_training(data)] == [3, 2]


def write_images(save, pattern):
    for split in CLASSES:
        for name, n, pixels in shuffled(split):
            save(pattern.format(split=split, name=name, n=n), pixels, format="PNG")


def test_class_folders(tmp_path, save):
    write_images(save, "{split}/{name}/{n}.png")
    check(tmp_path)


@pytest.mark.parametrize("archive", [None, "zip", "gztar", "tar"])
def test_bertinetto(tmp_path, save, archive):
    write_images(save, "set/cifar100/data/{name}/{n}.png")
    (lists := tmp_path / "set/cifar100/splits/bertinetto").mkdir(parents=True)
    for split, classes in CLASSES.items():
        (lists / f"{split}.txt").write_text(
            "\ufeff" + " \r\n".join(reversed(classes)) + "\n\n", encoding="utf-8"
        )
    check(
        shutil.make_archive(tmp_path / "set", archive, tmp_path / "set")
        if archive
        else tmp_path / "set/cifar100"
    )
    (lists / "test.txt").write_text("unicorn")
    with pytest.raises(InputError, match="lists 'unicorn', but there are no images"):
        open_split(tmp_path / "set")


@pytest.mark.parametrize(
    ("place", "header", "row"),
    [
        ("images/{name}{n}.jpg", "filename,label", "{name}{n}.jpg,{name}"),
        ("images/{name}{n}.jpg", '\ufeff"Label";"Filename";', '"{name}"; {name}{n}.jpg;\r\n;;'),
        ("images/{name}{n}.jpg", ",filename,label", "{n},{name}{n}.jpg,{name}"),
        ("{name}/{name}_{n}.JPEG", "class_name,image_name", "{name},{name}_{n}.JPEG"),
        ("images/{name}/{name}_{n}.JPEG", "class_name,image_name", "{name},{name}_{n}"),
    ],
)
def test_csv(tmp_path, save, place, header, row):
    write_images(save, place)
    for split in CLASSES:
        lines = [header, *(row.format(name=name, n=n) for name, n, _ in shuffled(split))]
        (tmp_path / f"{split}.csv").write_text("\n".join(lines), encoding="utf-8")
    check(tmp_path)
    assert open_split(tmp_path / "val.csv").classes == CLASSES["val"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,kind\na.png,x", "must start with filename,label"),
        (b"", "must start with filename,label"),
        (b"filename,label", "lists no images"),
        (b"filename,label\na.png,x\ngone.png,x", "line 3 .*gone.png, which does not exist"),
        (b"filename,label\na.png", "line 2 .*needs both"),
        (b"filename,label\na.png,x\na.png,y", "both 'x' and 'y'"),
        (b"filename,label\n../images/a.png,x", "outside the data set"),
    ],
)
def test_a_bad_csv_is_refused(tmp_path, save, content, message):
    save("images/a.png")
    (tmp_path / "test.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        open_split(tmp_path)


def test_both_encodings_of_an_accent_are_one_class(tmp_path, save):
    save("images/a.png"), save("images/b.png")
    (tmp_path / "test.csv").write_text("filename,label\na.png,caf\xe9\nb.png,cafe\u0301", encoding="utf-8")
    assert open_split(tmp_path).classes == ["caf\xe9"]


def test_an_unrelated_csv_does_not_hide_class_folders(tmp_path, save):
    save("cat/a.png")
    (tmp_path / "train.csv").write_text("epoch,loss\n")
    assert open_split(tmp_path).classes == ["cat"]


def labelled(split, named):
    # With names, the labels' own order must not matter. Without, they have offsets and gaps.
    label_of = {name: 90 - int(name[1:]) if named else 64 + int(name[1:]) for name in CLASSES[split]}
    names, _, pixels = zip(*shuffled(split), strict=True)
    content = {"data": np.stack(pixels), "labels": [label_of[name] for name in names]}
    return {**content, "catname2label": label_of} if named else content


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("prefix", ["CIFAR_FS_", "", "miniImageNet_category_split_"])
def test_metaoptnet_and_rfs(tmp_path, prefix, named):
    files = {split: split for split in CLASSES}
    if prefix.startswith("mini"):
        del files["train"]
        files |= {f"train_phase_{split}": "train" for split in CLASSES}
    for stem, split in files.items():
        (tmp_path / f"{prefix}{stem}.pickle").write_bytes(pickle.dumps(labelled(split, named)))
    check(tmp_path, named)
    assert len(open_split(tmp_path / f"{prefix}val.pickle")) == 2 * SHOTS


@pytest.mark.parametrize(("val", "key"), [("validation", str), ("val", lambda name: int(name[1:]))])
def test_learn2learn(tmp_path, val, key):
    for split in CLASSES:
        names, _, pixels = zip(*shuffled(split), strict=True)
        rows = collections.defaultdict(list)
        for row, name in enumerate(names):
            rows[key(name)].append(np.int64(row))
        path = tmp_path / f"mini-imagenet-cache-{val if split == 'val' else split}.pkl"
        path.write_bytes(pickle.dumps({"image_data": np.stack(pixels), "class_dict": rows}))
    check(tmp_path, key is str)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([1], "holds a list"),
        ({"weights": 1}, "holds weights, and not data"),
        ({"data": ["a.png"], "labels": [0]}, "not arrays"),
        ({"data": np.zeros((2, 8, 8, 3), np.uint8), "labels": [0]}, "2 images but 1 labels"),
        ({"image_data": np.zeros((2, 8, 8, 3), np.uint8), "class_dict": {"a": [2]}}, "rows outside"),
    ],
)
def test_a_pickle_of_something_else_is_refused(tmp_path, content, message):
    (tmp_path / "test.pkl").write_bytes(pickle.dumps(content))
    with pytest.raises(InputError, match=f"test.pkl.*{message}"):
        open_split(tmp_path)


@pytest.mark.parametrize("name", ["mini-imagenet-cache-test.pkl", "cifar-100-python.tar.gz", "set.zip"])
def test_a_download_page_is_not_the_data_set(tmp_path, name):
    (tmp_path / name).write_text("\n<!DOCTYPE html><title>Too large to scan</title>")
    with pytest.raises(InputError, match=f"{name} is a web page, not the data set"):
        open_split(tmp_path / name)
