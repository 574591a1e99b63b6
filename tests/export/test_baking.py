"""classifier.onnx, run as someone would who has only ONNX Runtime, Pillow and the file's metadata."""

import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from PIL import Image

from hypermix_fast import export_onnx
from hypermix_fast.common.errors import InputError
from hypermix_fast.data import RESIZE_RULE, Resize, read_image, synthetic_images, write_class_folders
from hypermix_fast.data.images.resizing import CROP_RULE
from hypermix_fast.export import exporter
from hypermix_fast.prediction.classifier import FewShotClassifier
from tests import tiny


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A support folder of three classes, and wide and tall photos of those and of three others."""
    root, images = tmp_path_factory.mktemp("photos"), synthetic_images(6, 8)
    chosen = (images.labels < 3) & (np.arange(48) % 8 < 5)
    write_class_folders(images.select(np.flatnonzero(chosen)), root / "support", 32)
    min((root / "support").iterdir()).rename(root / "support" / 'écrou "M6"')
    for row, pixels in enumerate(images.load(np.flatnonzero(~chosen)[::2], 32)):
        Image.fromarray(pixels).resize([(60, 48), (48, 60)][row % 2]).save(root / f"{row}.png")
    return root / "support", sorted(root.glob("*.png"))


def documented_prepare():
    """The function that docs/export.md gives to people who do not have this library."""
    page = (Path(__file__).parents[2] / "docs" / "export.md").read_text(encoding="utf-8")
    (snippet,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.S) if "def prepare" in block)
    exec(snippet[: snippet.index("session =")], names := {})
    return names["prepare"]


def run(model, paths):
    session = ort.InferenceSession(model, None, ["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    images = [documented_prepare()(path, int(metadata["image_size"]), metadata["resize"]) for path in paths]
    return metadata, *session.run(["label", "score", "best"], {"images": np.stack(images)})


@pytest.mark.parametrize(
    ("suffix", "mode", "size", "orientation"),
    [
        ("png", "RGBA", (61, 48), 1),
        ("png", "LA", (48, 61), 1),
        ("png", "P", (48, 48), 1),
        ("png", "I;16", (61, 48), 1),
        ("png", "RGB", (32, 128), 1),
        ("jpg", "RGB", (181, 100), 8),
        ("jpg", "CMYK", (180, 100), 1),
        ("jpg", "RGB", (1301, 903), 6),
        ("jpg", "L", (2001, 603), 3),
    ],
)
def test_the_documented_snippet_gives_the_librarys_pixels(tmp_path, suffix, mode, size, orientation):
    noise = np.random.default_rng(0).integers(0, 2**16, (24, 24, 4), np.uint16)
    image = (
        Image.fromarray(noise[..., 0])
        if mode == "I;16"
        else Image.fromarray(noise.astype(np.uint8)).convert(mode)
    )
    exif = Image.Exif()
    exif[0x0112] = orientation
    image.resize(size, Image.Resampling.NEAREST).save(path := tmp_path / f"image.{suffix}", exif=exif)
    for rule in (RESIZE_RULE, CROP_RULE):
        np.testing.assert_array_equal(
            documented_prepare()(path, 32, rule), read_image(path, Resize(32, rule))
        )


@pytest.mark.parametrize(
    ("name", "precision"), [("average", "fp32"), ("average", "int8"), ("vit", "fp16"), ("max", "fp32")]
)
def test_the_single_file_answers_as_the_classifier_does(exports, photos, tmp_path, name, precision):
    support, paths = photos
    report = exports.export(name, tmp_path, precision=precision, support=support, keep=0.7, device="cpu")
    onnx.checker.check_model(tmp_path / "classifier.onnx", full_check=True)
    metadata, labels, scores, best = run((tmp_path / "classifier.onnx").read_bytes(), paths)
    classifier = FewShotClassifier(tmp_path, device="cpu").fit(support, adapt=False, keep=0.7)
    wanted, classes = classifier.predict(paths), json.loads(metadata["classes"])

    assert classes == report.classes == classifier.classes and 'écrou "M6"' in classes
    assert float(metadata["threshold"]) == report.threshold == pytest.approx(classifier.threshold, abs=1e-3)
    np.testing.assert_allclose(scores, [item.score for item in wanted], atol=2e-3, rtol=1e-3)
    assert [classes[row] for row in best] == [item.best for item in wanted]
    assert [None if row == -1 else classes[row] for row in labels] == [item.label for item in wanted]
    assert -1 in labels and labels.max() >= 0


def test_one_class_and_a_threshold_that_float32_cannot_hold(exports, photos, tmp_path):
    one, paths = min(photos[0].iterdir()), photos[1][:1]
    exports.export("average", tmp_path, support=one, threshold=0)
    metadata, _, (score,), _ = run(tmp_path / "classifier.onnx", paths)
    assert metadata["score"] == "top_logit"
    for threshold, label in ((float(score), 0), (float(score) + 1e-12, -1)):
        exports.export("average", tmp_path, support=one, threshold=threshold, overwrite=True)
        assert run(tmp_path / "classifier.onnx", paths)[1].tolist() == [label]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_features_that_are_not_finite_give_unknown(exports, photos, tmp_path, value):
    exports.export("own", tmp_path, support=photos[0], keep=1)
    model = onnx.load(tmp_path / "classifier.onnx")
    assert run(model.SerializeToString(), photos[1])[1].min() >= 0
    (bias,) = (tensor for tensor in model.graph.initializer if tensor.dims == [12])
    bias.raw_data = np.float32([0] * 11 + [value]).tobytes()
    _, labels, scores, _ = run(model.SerializeToString(), photos[1])
    assert (labels == -1).all() and np.isnan(scores).all()


def test_a_support_set_too_small_for_a_threshold_is_refused_before_tracing(exports, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "trace_model", mock.Mock(side_effect=AssertionError))
    write_class_folders(synthetic_images(2, 1), tmp_path / "support", 8)
    with pytest.raises(InputError, match="threshold"):
        export_onnx(exports.model("own"), tmp_path / "out", support=tmp_path / "support")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("saved", [True, False])
def test_a_fitted_classifier_is_baked_as_it_is(exports, photos, tmp_path, saved):
    support, paths = photos
    classifier = FewShotClassifier(exports.model("average"), device="cpu").fit(support)
    classifier.add(paths[:3], "added").set_threshold(1.5)
    classifier.save(tmp_path / "saved")
    source = tmp_path / "saved" if saved else classifier
    for options in ({"precision": "fp16"}, {"image_size": 24}):
        with pytest.raises(InputError, match="fit it again"):
            export_onnx(source, tmp_path / "onnx", **options)
    exports.export("average", tmp_path / "onnx", source)
    session = ort.InferenceSession(tmp_path / "onnx" / "classifier.onnx", None, ["CPUExecutionProvider"])
    metadata, images = (
        session.get_modelmeta().custom_metadata_map,
        tiny.splits()["val"].load(range(9), tiny.SIZE),
    )
    assert (json.loads(metadata["classes"]), metadata["threshold"]) == (classifier.classes, "1.5")
    (scores,) = session.run(["score"], {"images": images})
    np.testing.assert_allclose(scores, [item.score for item in classifier.predict(images)], atol=2e-3)

    FewShotClassifier(tmp_path / "onnx").fit(support).save(tmp_path / "onnx", overwrite=True)
    assert not (tmp_path / "onnx" / "classifier.onnx").exists()
