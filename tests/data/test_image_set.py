import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet, open_classes, open_split, synthetic_images, write_class_folders
from hypermix_fast.data.sets.stores import Files


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr("hypermix_fast.data.sets.cache.memory_budget", lambda: 0)


def test_importing_loads_nothing_heavy():
    code = "import sys, hypermix_fast.data; print({'torch', 'tarfile', 'urllib.request'} & set(sys.modules))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).strip()
        == b"set()"
    )


def test_arrays_are_ordered_by_class_and_keep_their_rows(noise):
    pixels = noise(5, 8, 8, 3)
    images = ImageSet.from_arrays(pixels, [2, 0, 2, 0, 3], ["z", "unused", "y", "x"])
    assert (images.classes, images.labels.tolist()) == (["z", "y", "x"], [0, 0, 1, 1, 2])
    assert images.names(range(5)) == ["z/1", "z/3", "y/0", "y/2", "x/4"]
    assert np.array_equal(images.load([4, 0, 0], 8), pixels[[4, 1, 1]])
    assert (images.labels.dtype, images.native_size, images.load([], 8).shape) == (np.int64, 8, (0, 8, 8, 3))
    chosen = images.select([4, 1, 0])
    assert (chosen.classes, chosen.labels.tolist()) == (["z", "x"], [0, 0, 1])
    assert chosen.names(range(3)) == ["z/3", "z/1", "x/4"]


@pytest.mark.parametrize(
    "labels",
    [
        ["10", "2"],
        np.array(["10", "2"], object),
        [10.0, 2.0],
        torch.tensor([[10], [2]]),
        list(torch.tensor([10, 2])),
    ],
)
def test_labels_of_any_kind(noise, labels):
    assert ImageSet.from_arrays(noise(2, 8, 8), labels).names([0, 1]) == ["2/1", "10/0"]


@pytest.mark.parametrize(
    ("shape", "labels", "classes", "message"),
    [
        ((2, 8, 8, 3), [0], None, "2 images but 1 labels"),
        ((0, 8, 8, 3), [], None, "no images"),
        ((2, 640), [0, 1], None, "evaluate_features"),
        ((2, 8, 8, 3), [0.5, np.nan], None, "whole number or text"),
        ((2, 8, 8, 3), np.eye(2), None, "whole number or text"),
        ((2, 8, 8, 3), [0, -1], ["a", "b"], "label -1 has no name"),
        ((2, 8, 8, 3), [0, 1], ["a", "a"], "two classes are named 'a'"),
    ],
)
def test_bad_arrays_are_refused(noise, shape, labels, classes, message):
    with pytest.raises(InputError, match=message):
        ImageSet.from_arrays(noise(*shape), labels, classes)


def test_a_bad_row_is_named():
    pixels = np.zeros((100, 8, 8))
    pixels[90, 0, 0] = np.nan
    with pytest.raises(InputError, match="a/90: the pixels hold NaN"):
        ImageSet.from_arrays(pixels, ["a"] * 100).load_all(8)


@pytest.mark.parametrize("indices", [[2], [-1], [0.5], [[0]], [True, False]])
def test_bad_indices_are_refused(noise, indices):
    with pytest.raises(InputError, match=r"out of range|whole numbers"):
        ImageSet.from_arrays(noise(2, 8, 8), [0, 1]).load(indices, 8)


class Pairs(torch.utils.data.Dataset):
    classes = ("cat", "dog")

    def __init__(self, pixels, labels, targets):
        self.items, self.targets, self.reads = list(zip(pixels, labels, strict=True)), targets, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        self.reads += 1
        return self.items[row]


def test_torch_datasets(noise):
    pixels, labels = noise(100, 8, 8, 3), [1, 0] * 50
    expected = np.concatenate([pixels[1::2], pixels[::2]])
    listed, misleading = Pairs(pixels, labels, labels), Pairs(pixels, labels, sorted(labels))
    # 16 reads check the listed labels, and 16 look for random transforms.
    assert open_split(listed).classes == ["cat", "dog"] and listed.reads <= 32
    assert open_split(torch.utils.data.Subset(listed, [0, 2])).classes == ["dog"]
    tensors = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, torch.tensor(labels)
    for data in (listed, misleading, listed.items, tensors, torch.utils.data.TensorDataset(*tensors)):
        assert np.array_equal(open_split(data).load_all(8), expected)
    assert len(open_split(listed.items[:2])) == 2


@pytest.mark.parametrize(
    ("data", "message"), [(7, "not int"), ([], "empty"), ([1, 2, 3], "pairs"), ((1, 2), "sequence")]
)
def test_other_objects_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        open_split(data)


def test_the_fingerprint_follows_the_data_and_not_its_place(tmp_path, save):
    for name in ("a/1.bmp", "a/2.bmp", "b/1.bmp"):
        save(f"one/{name}")
    shutil.copytree(tmp_path / "one", tmp_path / "two", copy_function=shutil.copyfile)
    seen = [open_classes(tmp_path / "one").fingerprint()]
    assert open_classes(tmp_path / "two").fingerprint() == seen[0]
    for change in (
        lambda: save("two/a/1.bmp"),
        lambda: save("two/b/3.bmp"),
        lambda: (tmp_path / "two/a/2.bmp").rename(tmp_path / "two/b/0.bmp"),
    ):
        change()
        seen.append(open_classes(tmp_path / "two").fingerprint())
    assert len(set(seen)) == 4


@pytest.mark.parametrize("form", [np.array, list])
def test_the_fingerprint_of_arrays(noise, form):
    pixels = noise(3, 8, 8, 3)
    first = ImageSet.from_arrays(form(pixels), [0, 1, 1]).fingerprint()
    assert ImageSet.from_arrays(form(pixels.copy()), [0, 1, 1]).fingerprint() == first
    assert ImageSet.from_arrays(form(pixels), [0, 0, 1]).fingerprint() != first
    pixels[2, 3, 3] ^= 128
    assert ImageSet.from_arrays(form(pixels), [0, 1, 1]).fingerprint() != first


@pytest.mark.filterwarnings("error")
def test_a_large_set_is_decoded_once_and_again_when_a_file_changes(
    tmp_path, noise, save, cache, little_memory, monkeypatch
):
    pixels = noise(4, 8, 8, 3)
    paths = [save(f"a/{number}.bmp", pixels[number]) for number in range(3)]
    first = open_classes(tmp_path).load_all(8)
    assert isinstance(first, np.memmap) and np.array_equal(first, pixels[:3])
    torch.from_numpy(first).zero_()
    with monkeypatch.context() as patch:
        patch.setattr(Files, "read", None)
        assert np.array_equal(open_classes(tmp_path).load_all(8), pixels[:3])
    save("a/1.bmp", pixels[3])
    os.utime(paths[1], (1, 1))
    assert np.array_equal(open_classes(tmp_path).load_all(8), pixels[[0, 3, 2]])
    assert len(list(cache.rglob("*.rgb"))) == 1


def test_no_cache_is_left_by_a_failure_or_by_a_dataset(tmp_path, noise, save, cache, little_memory):
    save("a/1.png").write_text("broken")
    with pytest.raises(InputError, match=r"1\.png"):
        open_classes(tmp_path).load_all(8)
    pixels = noise(3, 8, 8, 3)
    assert np.array_equal(open_split(Pairs(pixels, [0, 0, 1], None)).load_all(8), pixels)
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_a_cache_that_cannot_fit_is_refused_before_decoding():
    images = ImageSet.from_arrays(np.broadcast_to(np.uint8(0), (10_000, 2, 2)), np.zeros(10_000, int))
    with pytest.raises(InputError, match=r"needs .* GB .* HYPERMIX_FAST_CACHE"):
        images.select(np.tile(np.arange(10_000), 20)).load_all(4096)


def test_synthetic_classes_are_repeatable_and_neither_trivial_nor_hopeless():
    images = synthetic_images(10, 12, 16)
    assert images.fingerprint() == synthetic_images(10, 12, 16).fingerprint()
    assert images.fingerprint() != synthetic_images(10, 12, 16, seed=1).fingerprint()
    pixels = images.load_all(16).reshape(10, 12, -1).astype(float)
    distances = np.linalg.norm(pixels[:, 5:, None] - pixels[:, :5].mean(axis=1), axis=-1)
    assert 0.2 < (distances.argmin(axis=-1) == np.arange(10)[:, None]).mean() < 0.8


def test_class_folders_are_written_without_loss(tmp_path, noise):
    images = synthetic_images(3, 11, 8)
    write_class_folders(images, tmp_path / "out", 8)
    again = open_split(tmp_path / "out")
    assert again.classes == images.classes and np.array_equal(again.load_all(8), images.load_all(8))
    with pytest.raises(InputError, match="not empty"):
        write_class_folders(images, tmp_path / "out", 8)
    with pytest.raises(InputError, match="cannot be the name of a folder"):
        write_class_folders(ImageSet.from_arrays(noise(1, 8, 8), ["../up"]), tmp_path / "other", 8)
