"""Every kind of data as a support set and as queries."""

import io
import pickle
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import ImageSet, each_image, open_split, open_support, read_images, stream_images

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
LABELS = [0, 0, 1, 1]


class Refilled(Dataset):
    """It hands out one buffer, and never raises IndexError."""

    def __init__(self, item=lambda image, label: (image, label)):
        self.buffer, self.item = np.empty_like(PIXELS[0]), item

    def __len__(self):
        return 4

    def __getitem__(self, row):
        self.buffer[:] = PIXELS[row % 4]
        return self.item(self.buffer, LABELS[row % 4])


class Streamed(IterableDataset):
    def __iter__(self):
        return zip(PIXELS, LABELS, strict=True)


@pytest.fixture
def paths(save):
    return [save(f"photos/{label}/{row}.png", PIXELS[row]) for row, label in enumerate(LABELS)]


@pytest.fixture
def labelled(tmp_path, paths):
    (tmp_path / "list.csv").write_text("".join(f"{path},{path.parent.name}\n" for path in paths))
    (tmp_path / "listed/images").mkdir(parents=True)
    for path in paths:
        shutil.copy(path, tmp_path / "listed/images")
    rows = (f"{path.name},{path.parent.name}\n" for path in paths)
    (tmp_path / "listed/labels.csv").write_text("".join(rows))
    (tmp_path / "pickles").mkdir()
    (tmp_path / "pickles/train.pkl").write_bytes(pickle.dumps({"data": PIXELS, "labels": LABELS}))
    tensors = TensorDataset(torch.from_numpy(PIXELS).permute(0, 3, 1, 2) / 255, torch.tensor(LABELS))
    return [
        *(tmp_path / name for name in ("photos", "listed", "list.csv", "pickles", "pickles/train.pkl")),
        shutil.make_archive(tmp_path / "photos", "zip", tmp_path, "photos"),
        ImageSet.from_arrays(PIXELS, LABELS),
        (PIXELS, LABELS),
        (paths, ["0", "0", "1", "1"]),
        [(path, path.parent.name) for path in paths],
        {"train": (PIXELS, LABELS)},
        tensors,
        DataLoader(tensors, batch_size=3),
        Refilled(),
        Refilled(lambda image, label: {"image": image, "label": label}),
        Streamed(),
    ]


@pytest.mark.filterwarnings("error")
def test_labelled_data_as_support(labelled):
    for data in labelled:
        images = open_support(data)
        assert (images.classes, images.labels.tolist()) == (["0", "1"], LABELS), data
        assert np.array_equal(images.load_all(8), PIXELS), data


def test_any_data_as_queries(labelled, paths):
    unlabelled = [
        PIXELS,
        torch.from_numpy(PIXELS),
        np.array(paths),
        (path.read_bytes() for path in paths),
        [paths[0].parent, paths[2], Image.fromarray(PIXELS[3])],
        Refilled(lambda image, label: image),
        TensorDataset(torch.from_numpy(PIXELS)),
        DataLoader(PIXELS, batch_size=3),
    ]
    for data in labelled + unlabelled:
        batches = list(stream_images(each_image(data), 8, 3))
        assert np.array_equal(np.concatenate([batch.pixels for batch in batches]), PIXELS), data
        assert [batch.positions for batch in batches] == [[0, 1, 2], [3]]


def test_one_image_of_any_kind(paths):
    data = paths[0].read_bytes()
    for image in (paths[0], data, io.BytesIO(data), PIXELS[0], Image.fromarray(PIXELS[0])):
        assert np.array_equal(read_images(each_image(image), 8), PIXELS[:1])
        assert np.array_equal(open_support(image, "cat").load_all(8), PIXELS[:1])


@pytest.mark.parametrize("label", [7, "7", np.int64(7), torch.tensor(7)])
def test_one_label_for_all(label):
    images = open_support(PIXELS, label)
    assert (images.classes, len(images)) == (["7"], 4)


def test_a_bad_item_among_queries_keeps_its_place(paths):
    for bad in (None, 3, "gone", b"junk"):
        (batch,) = stream_images(each_image([paths[0], bad, paths[1]]), 8)
        assert (batch.positions, [failure.position for failure in batch.failures]) == ([0, 2], [1])


@pytest.mark.parametrize("shape", [(5, 384), (1, 512), (700, 640), (384,)])
def test_features_are_not_a_grey_image(shape):
    features = np.random.default_rng(0).random(shape, np.float32)
    for images in (features, torch.from_numpy(features), features - 0.5, list(np.atleast_2d(features))):
        with pytest.raises(InputError, match="features"):
            each_image(images)


def test_a_grey_image_with_the_shape_of_features_is_an_image():
    random = np.random.default_rng(0)
    strip = 0.5 + 0.3 * np.sin(np.arange(384) / 9) + 0.1 * random.random((5, 384))
    for image in (strip, np.zeros((5, 384)), random.random((5, 384, 1))):
        assert len(read_images(each_image(image), 8)) == 1


def test_a_support_set_needs_labels_and_one_split(tmp_path, save):
    paths = [save("train/cat/a.png"), save("test/cat/a.png")]
    for images in (PIXELS, list(PIXELS), paths):
        with pytest.raises(InputError, match="give the images' labels"):
            open_support(images)
    with pytest.raises(InputError, match="look like splits"):
        open_support(tmp_path)
    with pytest.raises(InputError, match="has the splits train and test"):
        open_support({"train": tmp_path, "test": tmp_path})


def test_random_transforms_are_pointed_out():
    random = np.random.default_rng(0)
    with pytest.warns(UserWarning, match="Leave random transforms out"):
        open_split(Refilled(lambda image, label: (random.permutation(image), label)))


def test_labels_in_memory_may_spell_what_a_file_means_as_missing():
    assert open_support(np.zeros((3, 8, 8, 3), np.uint8), ["NA", "EU", "null"]).classes == [
        "EU",
        "NA",
        "null",
    ]
