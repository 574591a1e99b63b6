"""Every call that takes a model takes every kind of model, and likewise for data, or refuses clearly."""

import shutil

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

import hypermix_fast as hm
from hypermix_fast.data import synthetic_images, write_class_folders
from tests import tiny

IMAGES = synthetic_images(12, 26, tiny.SIZE)
PIXELS = IMAGES.load_all(tiny.SIZE)
SIZE = {"image_size": tiny.SIZE}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """One cosine model and one data set, saved in each way."""
    folder = tmp_path_factory.mktemp("pairs")
    write_class_folders(IMAGES, folder / "data", tiny.SIZE)
    shutil.make_archive(folder / "data", "zip", folder / "data")
    rows = [
        f"data/{path.parent.name}/{path.name},{path.parent.name}" for path in sorted(folder.glob("data/*/*"))
    ]
    (folder / "list.csv").write_text("\n".join(["filename,label", *rows]))
    tiny.model("cosine").save(folder / "model")
    hm.FewShotClassifier(folder / "model").fit(IMAGES).save(folder / "classifier")
    hm.export_onnx(folder / "model", folder / "export")
    return folder


MODELS = {
    "saved": lambda home: home / "model",
    "saved classifier": lambda home: str(home / "classifier"),
    "HyperMix": lambda home: tiny.model("cosine"),
    "Backbone": lambda home: tiny.backbone(),
    "module": lambda home: torch.nn.Sequential(tiny.backbone().network),
    "FewShotClassifier": lambda home: hm.FewShotClassifier(home / "model"),
    "export": lambda home: home / "export",
    "EpisodeScorer": lambda home: hm.EpisodeScorer(home / "export"),
}
DATA = {
    "folder": lambda home: home / "data",
    "archive": lambda home: str(home / "data.zip"),
    "list": lambda home: pytest.importorskip("chardet") and home / "list.csv",
    "ImageSet": lambda home: IMAGES,
    "arrays": lambda home: (PIXELS, IMAGES.labels),
    "Dataset": lambda home: Subset(
        TensorDataset(torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255, torch.tensor(IMAGES.labels)),
        range(len(PIXELS)),
    ),
}


def features_of(model):
    return hm.FewShotClassifier(model).fit(PIXELS[::26], range(12), keep=1).features


def exported(model, out, **options):
    hm.export_onnx(model, out, **SIZE, **options)
    return out


# Each call gives numbers that depend on both its model and its data.
CALLS = {
    "evaluate": lambda model, data, out: hm.evaluate(model, data, episodes=4, **SIZE).per_episode["auroc"],
    "fit": lambda model, data, out: hm.FewShotClassifier(model, **SIZE).fit(data, keep=1).features,
    "train": lambda model, data, out: (
        hm.train(data, model, steps=0, stages=1, precision="fp32", **SIZE).head.mean.cpu().numpy()
    ),
    "pretrain": lambda model, data, out: features_of(
        hm.pretrain(data, backbone=model, epochs=0.1, optimizer="sgd", precision="fp32", **SIZE)
    ),
    "export": lambda model, data, out: features_of(exported(model, out)),
}
NEED_TORCH = {"train", "pretrain", "export"}


@pytest.fixture(scope="module")
def expected(home):
    return {name: call(tiny.model("cosine"), IMAGES, home / "reference") for name, call in CALLS.items()}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERMIX_FAST_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("call", "model", "data"),
    [(call, model, "ImageSet") for call in CALLS for model in MODELS]
    + [(call, "HyperMix", data) for call in CALLS if call != "export" for data in DATA if data != "ImageSet"],
)
def test_a_pair_gives_the_same_numbers_or_a_clear_refusal(call, model, data, home, expected, tmp_path):
    arguments = MODELS[model](home), DATA[data](home), tmp_path / "out"
    if call in NEED_TORCH and model in ("export", "EpisodeScorer"):
        with pytest.raises(hm.InputError, match="export"):
            CALLS[call](*arguments)
    else:
        np.testing.assert_allclose(CALLS[call](*arguments), expected[call], atol=2e-3)


@pytest.mark.parametrize("data", DATA)
def test_any_data_can_be_labelled(data, home):
    classifier = hm.FewShotClassifier(home / "export").fit(synthetic_images(3, 4, tiny.SIZE, seed=1), keep=1)
    found, wanted = ([each.score for each in classifier.predict(x)] for x in (DATA[data](home), PIXELS))
    np.testing.assert_allclose(found, wanted, atol=1e-3)


def test_an_export_takes_a_dataset_as_its_support_and_for_calibration(home, tmp_path):
    data = DATA["Dataset"](home)
    report = hm.export_onnx(tiny.model("cosine"), tmp_path, precision="int8", support=data, calibrate=data)
    assert (len(report.classes), report.calibration_images) == (12, 128)
