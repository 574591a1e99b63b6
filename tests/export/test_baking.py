"""classifier.onnx, run as someone would who has only ONNX Runtime, Pillow and the file's metadata."""

import json
import re
import shutil
import subprocess
import sys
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
from hypermix_fast.prediction import saving
from hypermix_fast.prediction.classifier import FewShotClassifier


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


def run(model, paths, outputs=("label", "score", "best")):
    session = ort.InferenceSession(model, None, ["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    images = [documented_prepare()(path, int(metadata["image_size"]), metadata["resize"]) for path in paths]
    return metadata, *session.run(list(outputs), {"images": np.stack(images)})


def assert_same_answers(folder, classifier, paths):
    onnx.checker.check_model(folder / "classifier.onnx", full_check=True)
    outputs = "label", "score", "best", "probabilities"
    metadata, labels, scores, best, shares = run((folder / "classifier.onnx").read_bytes(), paths, outputs)
    wanted, classes = classifier.predict(paths), json.loads(metadata["classes"])
    assert (classes, metadata["score"]) == (classifier.classes, classifier.score)
    assert float(metadata["threshold"]) == pytest.approx(classifier.threshold, abs=1e-3)
    # Adapted scores are on a scale of 100.
    tolerance = 0.02 if classifier.score == "adapted" else 2e-3
    np.testing.assert_allclose(scores, [item.score for item in wanted], atol=tolerance, rtol=1e-3)
    np.testing.assert_allclose(shares, classifier.predict_proba(paths), atol=5e-3)
    assert [classes[row] for row in best] == [item.best for item in wanted]
    assert [None if row == -1 else classes[row] for row in labels] == [item.label for item in wanted]
    return labels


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
    ("name", "precision", "adapt", "score"),
    [
        ("average", "fp32", None, "adapted"),
        ("average", "int8", False, "top_logit"),
        ("vit", "fp16", None, "adapted"),
        ("vit", "int8", None, "adapted"),
        ("max", "fp32", None, "log_odds"),
    ],
)
def test_the_single_file_answers_as_the_classifier_does(
    exports, photos, tmp_path, name, precision, adapt, score
):
    support, paths = photos
    options = {"keep": 0.7, "adapt": adapt, "unknown": paths[:2] if score == "adapted" else None}
    report = exports.export(name, tmp_path, precision=precision, support=support, device="cpu", **options)
    classifier = FewShotClassifier(tmp_path, device="cpu").fit(support, **options)
    labels = assert_same_answers(tmp_path, classifier, paths)
    assert_same_answers(tmp_path, FewShotClassifier.load(tmp_path, device="cpu"), paths)
    assert report.classes == classifier.classes and 'écrou "M6"' in report.classes
    assert (classifier.score, report.threshold) == (score, pytest.approx(classifier.threshold, abs=1e-3))
    assert -1 in labels and labels.max() >= 0
    assert support.parent.name.encode() not in (tmp_path / "classifier.npz").read_bytes()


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


@pytest.mark.parametrize(("name", "adapt", "saved"), [("vit", True, False), ("average", False, True)])
def test_a_fitted_classifier_is_baked_as_it_is(exports, photos, tmp_path, name, adapt, saved):
    support, paths = photos
    classifier = FewShotClassifier(exports.model(name), device="cpu", precision="fp32")
    classifier.fit(support, adapt=adapt, unknown=paths[-2:] if adapt else None)
    source = classifier.add(paths[:3], "added").set_threshold(30 if adapt else 1.5)
    if saved:
        classifier.save(source := tmp_path / "saved")
    with pytest.raises(InputError, match="fit it again"):
        export_onnx(source, tmp_path / "onnx", image_size=32)
    exports.export(name, tmp_path / "onnx", source)
    assert_same_answers(tmp_path / "onnx", classifier, paths)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_classifier_whose_photos_have_moved(exports, photos, tmp_path, precision):
    support, paths = shutil.copytree(photos[0], tmp_path / "support"), photos[1]
    classifier = FewShotClassifier(exports.model("vit"), device="cpu", precision="fp32").fit(support)
    exact = np.array([item.score for item in classifier.predict(paths)])
    exports.export("vit", tmp_path / "before", classifier, precision=precision)
    moved = support.rename(tmp_path / "moved")
    if precision == "int8":
        with pytest.raises(InputError, match="0 of this classifier's 15 are files that still exist"):
            export_onnx(classifier, tmp_path / "after", precision=precision)
    calibrate = moved if precision == "int8" else None
    exports.export("vit", tmp_path / "after", classifier, precision=precision, calibrate=calibrate)
    for folder in ("before", "after"):
        metadata, _, scores, _ = run(tmp_path / folder / "classifier.onnx", paths)
        assert (metadata["precision"], float(metadata["threshold"])) == (precision, classifier.threshold)
        assert np.abs(scores - exact).mean() < 0.1 * exact.std()


def test_classes_are_added_to_an_export_without_torch(exports, photos, tmp_path, monkeypatch):
    support, paths = photos
    exports.export("vit", tmp_path, precision="int8", support=support, unknown=paths[-2:])
    script = (
        "import sys; sys.modules['torch'] = None; from hypermix_fast import FewShotClassifier; "
        "FewShotClassifier.load(sys.argv[1]).add(sys.argv[2:], 'added').save(sys.argv[1], overwrite=True)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path, *paths[:3]], check=True)
    wanted = FewShotClassifier(tmp_path).fit(support, unknown=paths[-2:]).add(paths[:3], "added")
    assert_same_answers(tmp_path, wanted, paths)

    monkeypatch.setattr(saving, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install onnx"):
        wanted.save(tmp_path, overwrite=True)
    wanted.save(tmp_path / "elsewhere")
    assert FewShotClassifier.load(tmp_path / "elsewhere").classes == wanted.classes
