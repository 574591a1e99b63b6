"""By default, `train` returns the backbone as it is unless validation shows that training helps."""

import numpy as np
import pytest
import torch

import hypermix_fast as hm
from hypermix_fast.data import synthetic_images
from hypermix_fast.models.timm_models import open_named
from hypermix_fast.training.comparison import objection
from hypermix_fast.training.meta import MetaObjective
from tests import tiny

PIXELS = torch.from_numpy(tiny.splits()["test"].load([0, 24, 48, 49], tiny.SIZE))


def answers(model):
    return model.cpu()(PIXELS[None, :3], torch.arange(3)[None], PIXELS[None, 3:])


@pytest.mark.parametrize(("classes", "photos"), [(2, 1), (2, 5), (8, 24), (30, 2)])
def test_too_little_data_gives_the_untrained_backbone(classes, photos, tmp_path):
    data = synthetic_images(classes, photos, size=tiny.SIZE)
    for resume in False, True:
        model = hm.train(data, tiny.backbone(), tmp_path, resume=resume)
        assert answers(model).equal(answers(tiny.model("cosine")))
    history = hm.load(tmp_path).history
    assert "too few" in history["validation"]["untrained"]
    assert history["training_images"] == "" and history["training_classes"] == []


def test_a_trained_model_keeps_its_head_when_there_is_too_little_data():
    given = hm.train(tiny.splits(), tiny.backbone(), steps=2)
    model = hm.train(synthetic_images(3, 5, size=tiny.SIZE, seed=1), given)
    assert answers(model).equal(answers(given))
    assert model.history["training_images"] == given.history["training_images"] != ""


def test_two_classes_are_enough_to_start_from_scratch(tmp_path):
    data, first = synthetic_images(2, 8, size=tiny.SIZE), {"widths": (4, 8), "epochs": 2}
    model, again = (hm.train(data, out=tmp_path, pretraining=first, resume=True) for _ in range(2))
    assert answers(again).equal(answers(model)) and model.history["training_classes"] == data.classes


def test_episodes_shrink_to_fit_small_classes():
    images = synthetic_images(16, 5, size=tiny.SIZE)
    history = hm.train(images.select(np.arange(4, 80)), tiny.backbone(), steps=2).history
    assert (history["settings"]["n_shot"], history["settings"]["n_query"]) == (3, 2)
    assert len(history["training_classes"] + history["validation_classes"]) == 15  # One class had one image.


@pytest.fixture
def published():
    pytest.importorskip("timm")
    return tiny.seeded(lambda: open_named("timm:test_resnet", tiny.SIZE, pretrained=False))


def test_a_head_that_hurts_is_dropped(published, monkeypatch):
    def spoil(objective):
        objective.head.whitening[:, 2:] = 0
        return {"accuracy": 0.0, "auroc": 0.0}

    monkeypatch.setattr(MetaObjective, "validate", spoil)
    model = hm.train(tiny.splits(), published, steps=0)
    assert answers(model).equal(answers(hm.HyperMix(published, "cosine")))
    assert all(gain["accuracy"] < -5 for gain in model.history["validation"]["gain"].values())
    assert model.history["training_images"] == model.backbone.history["training_images"] == ""
    assert hm.train(tiny.splits(), published, steps=0, head="residual").head.kind == "residual"


def test_a_head_that_helps_is_kept(published):
    # With random weights the last stage says little, and the head also reads earlier ones.
    model = hm.train(tiny.splits(), published, steps=0)
    assert model.head.kind == "residual"
    assert model.history["validation"]["gain"].keys() == {"new classes", "own classes"}


def test_a_validation_split_of_other_classes_means_that_only_new_classes_count(published, monkeypatch):
    found = {"new classes": {"accuracy": 1.0, "auroc": 1.0}, "own classes": {"accuracy": -1.0, "auroc": -1.0}}
    monkeypatch.setattr("hypermix_fast.training.train.gains", lambda *_: found)
    one_folder = synthetic_images(14, 24, size=tiny.SIZE)
    heads = [hm.train(data, published, steps=0).head.kind for data in (tiny.splits(), one_folder)]
    assert heads == ["residual", "cosine"]


def test_a_gain_on_new_classes_does_not_excuse_a_loss_on_ones_own():
    gain, loss = {"accuracy": 2.0, "auroc": 6.0}, {"accuracy": 0.5, "auroc": -0.4}
    assert objection({"new classes": gain, "own classes": gain}) is None
    assert "+0.5 and -0.4 on own classes" in objection({"new classes": gain, "own classes": loss})
    assert objection({"new classes": gain, "own classes": loss}, for_new_classes=True) is None
    assert "too small" in objection({"new classes": gain})
