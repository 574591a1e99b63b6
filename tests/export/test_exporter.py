"""What `export_onnx` writes, refuses and leaves alone."""

import copy
import json
import logging
import warnings

import numpy as np
import pytest
import torch
from torch import nn

from hypermix_fast import EpisodeScorer, FewShotClassifier
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.outputs import claim
from hypermix_fast.data import read_images, synthetic_images, write_class_folders
from hypermix_fast.evaluation.evaluator import evaluate
from hypermix_fast.export import int8, source
from hypermix_fast.export.checking import ExportError
from hypermix_fast.export.exporter import export_onnx
from hypermix_fast.export.samples import calibration_images
from hypermix_fast.models.backbone import Backbone, resnet12_backbone
from hypermix_fast.models.heads import CosineHead
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.resnet12 import ResNet12
from tests import tiny


def test_an_export_is_silent_and_changes_nothing(tmp_path, capfd):
    model = HyperMix(resnet12_backbone(ResNet12([4]), 8).with_options(mirror=True), "cosine").train()
    state, random, filters = copy.deepcopy(model.state_dict()), torch.get_rng_state(), list(warnings.filters)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = export_onnx(model, tmp_path / "out")
    assert (capfd.readouterr(), caught) == (("", ""), [])
    assert all(part.training for part in model.modules()) and model.backbone.mirror
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)
    assert (warnings.filters, logging.root.manager.disable) == (filters, 0)

    assert {path.name for path in (tmp_path / "out").iterdir()} == {*report.files, "config.json"}
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["kind"], config["precision"], config["mirror"]) == ("export", "fp32", True)
    assert json.loads(json.dumps(report.to_dict()))["feature_error"] == report.feature_error < 1e-5
    assert "backbone.onnx" in str(report)


@pytest.mark.parametrize("options", [{}, {"detector": "pnml"}, {"outliers": "ine-ooe", "detector": "energy"}])
def test_the_meta_test_agrees_with_torch(exports, options):
    options = {"episodes": 3, "n_way": 2, "n_shot": 2} | options
    images = synthetic_images(8, 24, 16)
    ours, theirs = (
        evaluate(m, images, precision="fp32", **options)
        for m in (exports.folder("average"), exports.model("average"))
    )
    assert ours.engine.startswith("onnxruntime ")
    for metric in ("accuracy", "auroc"):
        # Mixed images are rounded to uint8, which may swap a close pair of scores.
        limit = 1 if "outliers" in options else 1e-6
        assert ours.to_dict()[metric]["mean"] == pytest.approx(theirs.to_dict()[metric]["mean"], abs=limit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "precision must be one of"),
        ({"precision": "int8"}, "--calibrate"),
        ({"precision": "int8", "device": "cuda"}, "no int8 convolutions"),
        ({"calibrate": "photos"}, "only int8"),
        ({"threshold": 0.5}, "--support"),
        ({"keep": 90, "support": "photos"}, "keep is a share"),
        ({"keep": 0.8, "threshold": 1, "support": "photos"}, "cannot go with"),
        ({"support": "no-such-folder"}, "does not exist"),
        ({"device": "tpu"}, "auto, cpu, cuda"),
        ({}, "no such model folder"),
    ],
)
def test_bad_arguments_are_refused_before_the_model_is_opened(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        export_onnx(tmp_path / "missing", tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_other_files_and_saved_models_are_not_overwritten(exports, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        export_onnx("missing", tmp_path)
    exports.model("average").save(tmp_path / "model")
    with pytest.raises(InputError, match="holds a saved model"):
        export_onnx(tmp_path / "model", tmp_path / "model", overwrite=True)


def test_overwriting_leaves_no_graph_of_the_old_model(exports, tmp_path):
    assert "backbone-cpu.onnx" in exports.export("average", tmp_path).files
    (tmp_path / "notes.txt").write_text("mine")
    report = exports.export("own", tmp_path, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {*report.files, "config.json", "notes.txt"}


def test_an_export_over_a_saved_classifier_leaves_one_answer_and_loses_no_weights(exports, tmp_path):
    model, out, old = tmp_path / "model", tmp_path / "out", exports.images.select(range(16))
    exports.model("average").save(model)
    options = {"support": exports.images.select(range(24, 48)), "overwrite": True}

    def files():
        return {path.name: path.read_bytes() for path in out.iterdir()}

    # Other weights; the folder that is being read; and a model that may exist only in memory.
    cases = [(exports.model("max"), model), (model, out), (model, exports.model("average"))]
    for saved, given in cases:
        FewShotClassifier(saved).fit(old).save(out, overwrite=True)
        before = files()
        with pytest.raises(InputError, match="only copy of its weights"):
            exports.export("average", out, given, **options)
        assert files() == before

    (out / "notes.txt").write_text("mine")
    for saved in (model, exports.folder("average")):
        FewShotClassifier(saved).fit(old).save(out, overwrite=True)
        report = exports.export("average", out, model, **options)
        assert files().keys() == {*report.files, "classifier.npz", "config.json", "notes.txt"}
        assert report.classes == options["support"].classes


def test_an_export_cannot_be_exported(exports, tmp_path):
    folder = exports.folder("own")
    for model in (folder, EpisodeScorer(folder), FewShotClassifier(folder)):
        with pytest.raises(InputError, match="export already"):
            export_onnx(model, tmp_path)


def test_a_second_export_into_one_folder_is_refused(tmp_path):
    with claim(tmp_path), pytest.raises(InputError, match="another command"):
        export_onnx("missing", tmp_path)


class Squared(ResNet12):
    def forward(self, x):
        return super().forward(x).square() + 1


class Shifted(CosineHead):
    def weights(self, codes, labels):
        weights = super().weights(codes, labels)
        return weights + codes.mean(1, keepdim=True)


def test_a_users_own_forward_and_weights_are_exported(exports, tmp_path):
    network = tiny.seeded(lambda: Squared([4])).eval()
    model, pixels = HyperMix(Backbone(network, 8), Shifted(4)), exports.images.load(range(0, 64, 8), 8)
    model.history = {"training_images": "hashes"}
    export_onnx(FewShotClassifier(model), tmp_path)
    scorer, labels = EpisodeScorer(tmp_path, device="cpu"), np.arange(8) // 2
    wanted = model(*(torch.tensor(part)[None] for part in (pixels, labels, pixels))).detach()[0]
    np.testing.assert_allclose(
        scorer.with_support(pixels, labels).score(pixels, "logits")[0], wanted, atol=1e-4
    )
    assert scorer.embed(pixels).min() >= 1 and not scorer.fits_classes_apart
    assert scorer.history == model.history and not (tmp_path / "classifier.onnx").exists()


def test_a_bare_module_exports_with_any_kind_of_data(exports, tmp_path):
    pixels = exports.images.load(range(24), 16)
    dataset = torch.utils.data.TensorDataset(torch.tensor(pixels), torch.arange(24) // 8)
    options = {"image_size": 16, "precision": "int8", "calibrate": iter(pixels), "support": dataset}
    report = export_onnx(tiny.seeded(tiny.Conv2), tmp_path, **options)
    assert (report.classes, report.calibration_images) == (["0", "1", "2"], 20)
    assert report.threshold_source == "support" and report.threshold_origin in str(report)


class DiffersWhenTraced(nn.Module):
    def forward(self, x):
        return x + torch.compiler.is_exporting()


class BranchesOnData(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("network", "error", "message"),
    [(DiffersWhenTraced, ExportError, "features are off by"), (BranchesOnData, InputError, "cannot export")],
)
def test_a_model_that_does_not_export_faithfully_is_refused(tmp_path, network, error, message):
    with pytest.raises(error, match=message):
        export_onnx(HyperMix(Backbone(network(), 4), "cosine"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_wrong_head_is_refused(exports, tmp_path, monkeypatch):
    exports.folder("own")
    monkeypatch.setattr(exports.model("own").head, "STEPS", 4)  # The graph was traced with fewer.
    with pytest.raises(ExportError, match="the head's outputs are off"):
        exports.export("own", tmp_path)


def test_a_wrong_winograd_graph_is_refused(exports, tmp_path, monkeypatch):
    exports.folder("average")
    monkeypatch.setattr("hypermix_fast.export.winograd.OUTPUT", np.ones((16, 36), np.float32))
    with pytest.raises(ExportError, match="features are off by"):
        exports.export("average", tmp_path)


def test_broken_int8_is_refused_and_the_old_export_stays(exports, tmp_path, monkeypatch):
    report = exports.export("average", tmp_path, precision="int8", calibrate=exports.images)
    assert 0 < report.drift < 0.2 and f"{report.drift:.1%}" in str(report)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(int8, "WEIGHT_LIMIT", 2)
    with pytest.raises(ExportError, match=r"int8 .*export it in fp16"):
        exports.export("average", tmp_path, precision="int8", calibrate=exports.images, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_model_too_large_for_onnx_is_refused(exports, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="past the limit"):
        export_onnx(exports.model("own"), tmp_path)


def test_calibration_uses_the_training_split_and_checks_on_other_images():
    train = np.arange(20, dtype=np.uint8)[:, None, None, None] * np.ones((8, 8, 3), np.uint8)
    data = {"train": (train, np.arange(20) % 2), "test": (train + 100, np.arange(20) % 2)}
    first, second = (set(part.ravel().tolist()) for part in calibration_images(data, 8))
    assert first | second == set(range(20)) and first.isdisjoint(second)
    with pytest.raises(InputError, match="at least 8 images"):
        calibration_images((train[:7], np.arange(7) % 2), 8)


def test_calibration_takes_a_plain_folder_of_photos(exports, tmp_path):
    write_class_folders(exports.images.select(np.arange(8)), tmp_path, 8)
    (folder,) = tmp_path.iterdir()
    found = np.concatenate(calibration_images(folder, 8))
    assert sorted(map(bytes, found)) == sorted(map(bytes, read_images(list(folder.iterdir()), 8)))
