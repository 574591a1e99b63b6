"""The photo benchmark, on generated pictures and a tiny vision transformer."""

import contextlib
import io
import json
import runpy
import shutil
import sys

import numpy as np
import pytest
import timm
from PIL import Image
from safetensors.torch import save_file

from bench import timing
from bench.photos import answers, speed
from bench.photos.__main__ import main
from bench.photos.figures import over_tasks
from bench.photos.page import render
from bench.photos.sets import SAMPLES, Photos
from bench.results import ROOT
from hypermix_fast.common.files import read_json
from tests import tiny

SIZE = 32


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photo-sets")
    rng, labels = np.random.default_rng(0), np.arange(24).repeat(24)
    colours = rng.integers(0, 128, (24, 1, 1, 3), np.uint8)
    for row, label in enumerate(labels):
        pixels = colours[label] + rng.integers(0, 128, (SIZE, SIZE, 3), np.uint8)
        path = folder / "grocery" / f"{label:02}" / f"{'train' if row % 3 else 'test'}_{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    for name in SAMPLES.keys() - {"grocery"}:
        shutil.copytree(folder / "grocery", folder / name)
    return folder


@pytest.fixture
def run(data, tmp_path):
    """Runs a command of the benchmark, and returns its part of the results."""
    arguments = {"depth": 4, "embed_dim": 16, "num_heads": 2, "patch_size": 8, "img_size": SIZE}
    network = tiny.seeded(lambda: timm.create_model("vit_tiny_patch16_224", num_classes=0, **arguments))
    timm.models._hub.save_config_for_hf(network, tmp_path / "config.json", model_args=arguments)
    config = read_json(tmp_path / "config.json")
    config["pretrained_cfg"] |= {"input_size": [3, SIZE, SIZE], "custom_load": False}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), tmp_path / "model.safetensors")
    shutil.copy(ROOT / "docs" / "photos.md", tmp_path)
    options = "--data", data, "--work", tmp_path, "--docs", tmp_path, "--model", f"timm:local-dir:{tmp_path}"

    def run(command, *more):
        main(list(map(str, [command, *options, *more])))
        return read_json(tmp_path / "results" / "photos.json")[command]

    return run


def test_a_task_never_asks_about_a_photo_that_it_gave(data):
    photos, validation = (Photos.open(data, "grocery", half) for half in ("report", "validation"))
    assert not {file.parent for file in photos.files} & {file.parent for file in validation.files}
    for task in photos.tasks(4, 3, 5):
        assert all(photos.files[row].name.startswith("train_") for row in [*task.support, *task.negatives])
        assert all(photos.files[row].name.startswith("test_") for row in task.queries)
        numbers = dict(zip(photos.labels[task.support], task.labels, strict=True))
        assert task.truth.tolist() == [numbers.get(label, -1) for label in photos.labels[task.queries]]
        assert not numbers.keys() & set(photos.labels[task.negatives])


def test_an_interval_is_that_of_a_mean(data):
    values = np.random.default_rng(0).normal(50, 10, 220)
    each = iter(values)
    figures = over_tasks([Photos.open(data, "grocery", "report")], 3, 200, lambda *_: {"value": next(each)})
    few, many = values[:200], values[200:]  # The tasks of 5 ways, and those of 8.
    mean, half_width = figures["mean"]["value"]
    assert mean == pytest.approx((few.mean() + many.mean()) / 2, abs=1e-3)
    assert half_width == pytest.approx(1.96 * np.sqrt(few.var() / 200 + many.var() / 20) / 2, rel=0.1)


def test_answers(run, monkeypatch, tmp_path):
    monkeypatch.setattr(answers, "SHOTS", (5, 20))
    monkeypatch.setattr(answers.peers, "GRID", answers.peers.GRID[:2])
    figures = run("answers", "--draws", 2)["figures"]["5"]["mean"]
    assert figures["ours error"][0] < 50  # Guessing is wrong at least 80% of the time.
    assert f"{figures['ours error'][0]:.2f} / " in (tmp_path / "photos.md").read_text(encoding="utf-8")


def test_training(run, monkeypatch):
    train = answers.hm.train
    monkeypatch.setattr(answers.hm, "train", lambda *arguments, **more: train(*arguments, steps=2, **more))
    assert run("training", "--draws", 2)["figures"]["5"]["mean"]["hypermix error"][0] < 50


def test_speed(run, monkeypatch):
    def python(_, module, *arguments):
        """In this process, which saves importing torch for every run."""
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
            runpy.run_module(module, run_name="__main__")
        return output.getvalue()

    for module in speed, timing:
        monkeypatch.setattr(module, "python", python)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("hypermix_fast.cli.keep_freed_memory", lambda: None)
    monkeypatch.setattr(speed, "FAST_SETTING", ("--image-size", "16"))
    rows = run("speed", "--photos", 18, "--only", "predict", "again", "one")
    embedded = [rows[name]["ours"]["embedded"] for name in ("default", "support", "labels", "threshold")]
    assert embedded == [28, 2, 0, 0]


def test_the_page_shows_the_saved_results(tmp_path):
    page = ROOT / "docs" / "photos.md"
    render(
        copy := shutil.copy(page, tmp_path / page.name), read_json(page.parent / "results" / "photos.json")
    )
    assert copy.read_text(encoding="utf-8") == page.read_text(encoding="utf-8")
