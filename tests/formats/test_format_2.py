"""Files of format 2 open with the same answers. Never write the files in 2/ again."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import hypermix_fast as hm

SAVED = Path(__file__).parent / "2"
KEPT = np.load(SAVED / "answers.npz")
IMAGES, LABELS = (np.load(SAVED.with_name("1") / "answers.npz")[name] for name in ("images", "labels"))
EPISODE = IMAGES[None, :24:2], LABELS[None, :24:2], IMAGES[None, 1:40:4]


def same(scores, classes, name):
    np.testing.assert_allclose(np.ravel(scores), KEPT[f"{name}_scores"], atol=5e-3)
    np.testing.assert_array_equal(np.ravel(classes), KEPT[f"{name}_classes"])


@torch.no_grad()
def predict(model):
    return model.predict(*map(torch.tensor, EPISODE))


def test_model():
    same(*predict(hm.load(SAVED / "model")), "model")


def test_export():
    same(*hm.EpisodeScorer(SAVED / "export", device="cpu").score(*EPISODE), "model")


@pytest.mark.parametrize("kind", ["classifier", "export"])
def test_classifier(kind):
    classifier = hm.FewShotClassifier.load(SAVED / kind, device="cpu")
    predictions = classifier.predict(EPISODE[2][0])
    same([p.score for p in predictions], [p.label or "" for p in predictions], "classifier")
    np.testing.assert_allclose(classifier.predict_proba(EPISODE[2][0]), KEPT["probabilities"], atol=1e-3)


def test_single_file():
    session = onnxruntime.InferenceSession(
        SAVED / "export" / "classifier.onnx", providers=["CPUExecutionProvider"]
    )
    (scores,) = session.run(["score"], {"images": EPISODE[2][0]})
    np.testing.assert_allclose(scores, KEPT["classifier_scores"], atol=5e-3)


def test_saved_hashes_still_recognise_their_pictures():
    with pytest.raises(hm.InputError, match="support set"):
        hm.FewShotClassifier.load(SAVED / "classifier", device="cpu").calibrate(
            IMAGES[:36:2].clip(1, 254) - 1
        )


def test_checkpoint(tmp_path):
    folder, records = shutil.copytree(SAVED / "checkpoint", tmp_path / "run"), []
    settings = {
        "epochs": 14,
        "batch_size": 32,
        "optimizer": "sgd",
        "learning_rate": 0.01,
        "precision": "fp32",
    }
    options = {"backbone": hm.load(SAVED / "model"), "device": "cpu", "resume": True}
    model = hm.pretrain((IMAGES, LABELS), folder, callback=records.append, **options, **settings)
    assert records[0]["step"] > 21  # A fresh start would report step 20 first.
    same(*predict(model), "checkpoint")
