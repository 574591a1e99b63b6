"""What a released version saved opens with the same answers. Never write the files in 1/ again."""

import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch

import hypermix_fast as hm
from hypermix_fast.models.saving import read_tensors
from hypermix_fast.training.rotation import PretrainSettings

SAVED = Path(__file__).parent / "1"
KEPT = np.load(SAVED / "answers.npz")
IMAGES, LABELS = KEPT["images"], KEPT["labels"]
SUPPORT, CLASSES, QUERIES = IMAGES[None, :24:2], LABELS[None, :24:2], IMAGES[None, 1:40:4]


def same(scores, classes, name):
    np.testing.assert_allclose(np.ravel(scores), KEPT[f"{name}_scores"], atol=2e-3)
    np.testing.assert_array_equal(np.ravel(classes), KEPT[f"{name}_classes"])


@torch.no_grad()
def predict(model):
    return model.predict(*map(torch.tensor, (SUPPORT, CLASSES, QUERIES)))


def test_model():
    same(*predict(hm.load(SAVED / "model")), "model")


def test_export():
    same(*hm.EpisodeScorer(SAVED / "export").score(SUPPORT, CLASSES, QUERIES), "model")


def test_classifier():
    predictions = hm.FewShotClassifier.load(SAVED / "classifier", device="cpu").predict(QUERIES[0])
    same([p.score for p in predictions], [p.label or "" for p in predictions], "classifier")


def test_checkpoint(tmp_path):
    folder = shutil.copytree(SAVED / "checkpoint", tmp_path / "run")
    identity = read_tensors(folder / "checkpoint.safetensors", "checkpoint")[1]["identity"]
    settings = {
        field.name: identity[field.name] for field in fields(PretrainSettings) if field.name in identity
    }
    options = {"backbone": hm.load(SAVED / "model"), "device": "cpu", "resume": True}
    records = []
    model = hm.pretrain((IMAGES, LABELS), folder, callback=records.append, **options, **settings)
    assert records[0]["step"] == 22  # A fresh start would report step 20 first.
    same(*predict(model), "checkpoint")


@pytest.mark.parametrize("kind", ["model", "export"])
def test_a_newer_format_is_refused(kind, tmp_path):
    config = shutil.copytree(SAVED / kind, tmp_path / kind) / "config.json"
    config.write_text(config.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(hm.InputError, match="format 99"):
        hm.evaluate(config.parent, (IMAGES, LABELS))
