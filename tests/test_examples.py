import json
import runpy
import sys
from pathlib import Path

import pytest
import torch

import hypermix_fast as hm
from tests import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.write_splits(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def model(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("model")
    hm.pretrain(data, folder, widths=(8, 16, 24, 32), batch_size=24, epochs=6, mirror=False)
    return folder


@pytest.fixture
def example(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with torch.random.fork_rng(devices=[]):
            return runpy.run_path(str(EXAMPLES / name))

    return run


def test_ops_in_a_loop(example):
    assert example("ops_in_a_loop.py")["accuracy"] > 90


def test_mix_your_own_model(example, data):
    assert example("mix_your_own_model.py", data)["accuracy"] > 45


def test_own_detector(example, model, data):
    report = example("own_detector.py", model, data)["report"]
    assert report.settings["detector"] == "nearest_neighbour" and report.auroc.mean > 60


def test_own_method(example, model, data):
    report = example("own_method.py", model, data)["report"]
    assert report.settings["user_method"] == "ridge_regression" and report.accuracy.mean > 60


def test_easyfsl_measures_our_accuracy(example, model, data, tmp_path):
    pytest.importorskip("easyfsl.methods")
    images = hm.open_split(data)
    specs = {
        "class_names": images.classes,
        "class_roots": [str(data / "test" / name) for name in images.classes],
    }
    (tmp_path / "specs.json").write_text(json.dumps(specs))
    theirs = example("with_easyfsl.py", model, tmp_path / "specs.json")
    tasks = torch.tensor(list(hm.EpisodeSampler(theirs["dataset"].get_labels(), n_unknown=0, episodes=20)))
    pixels, labels = torch.from_numpy(hm.read_images(theirs["dataset"].images, tiny.SIZE)), torch.arange(5)
    _, guesses = hm.load(model).predict(
        pixels[tasks[:, :25]], labels.repeat_interleave(5).expand(20, 25), pixels[tasks[:, 25:]]
    )
    assert theirs["accuracy"] == pytest.approx(
        100 * (guesses == labels.repeat_interleave(2)).float().mean().item()
    )
