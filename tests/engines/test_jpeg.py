"""The GPU's JPEG reader, run on CPU tensors against Pillow's path."""

import sys
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from hypermix_fast import FewShotClassifier, InputError, evaluate
from hypermix_fast.data import Resize, synthetic_images
from hypermix_fast.data.images.batches import read_batch
from hypermix_fast.data.images.resizing import CROP_RULE, RESIZE_RULE
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.engines.speedups import jpeg
from hypermix_fast.engines.speedups.jpeg import JpegReader
from tests import tiny

pytest.importorskip("torchvision")

RESIZE = Resize(48)
PICTURES = synthetic_images(6, 16, 40).load_all(40)


def save(path, number=0, size=(210, 150), mode="RGB", orientation=1, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(PICTURES[number]).resize(size).convert(mode).save(path, exif=exif, **options)
    return path


@pytest.fixture
def through_pillow(monkeypatch):
    """The sources of the reader's last call of Pillow's path."""
    spy = mock.Mock(wraps=read_batch)
    monkeypatch.setattr(jpeg, "read_batch", spy)
    return lambda: spy.call_args.args[0]


def differences(got, wanted):
    return np.abs(got.astype(int) - wanted).mean((1, 2, 3))


@pytest.mark.parametrize("rule", [RESIZE_RULE, CROP_RULE])
def test_every_orientation_and_shape_gives_pillows_pixels(tmp_path, device, through_pillow, rule):
    # At 211 x 150 the crop cannot be centred, so cropping before a flip would be one pixel off.
    sizes = [(211, 150), (150, 211), (130, 130), (520, 130), (130, 520)]
    cases = [{"size": size, "orientation": tag} for size in sizes for tag in range(1, 9)]
    cases += [
        {"mode": "L"},
        {"progressive": True},
        {"subsampling": 0},
        {"size": (1300, 901), "orientation": 6},
    ]
    paths = [save(tmp_path / f"{number}.jpg", number, **case) for number, case in enumerate(cases)]
    got, failures = JpegReader(device)(paths, Resize(48, rule))
    assert (failures, through_pillow()) == ([], [])
    errors = differences(got, read_batch(paths, Resize(48, rule))[0])
    # Pillow decodes the large file at reduced size, and resizes columns first in the very tall ones.
    assert errors.max() < 1
    assert np.median(errors) < 0.01 or device.type == "cuda"  # nvJPEG rounds in its own way.


def test_all_else_goes_through_pillow_in_its_place(tmp_path, device, through_pillow):
    plain = save(tmp_path / "plain.jpg")
    (tmp_path / "cut.jpg").write_bytes(plain.read_bytes()[:-900])
    others = [
        save(tmp_path / "cmyk.jpg", mode="CMYK"),
        tmp_path / "cut.jpg",
        save(tmp_path / "small.jpg", size=(60, 60)),
        save(tmp_path / "png.jpg", format="PNG"),
        save(tmp_path / "rgb.jpg", keep_rgb=True),
        tmp_path / "missing.jpg",
        PICTURES[0].tobytes(),
    ]
    sources = [plain, *others, plain]
    got, failures = JpegReader(device)(sources, RESIZE)
    wanted, expected = read_batch(sources, RESIZE)
    assert through_pillow() == others
    assert failures == expected and [failure.position for failure in failures] == [2, 6, 7]
    np.testing.assert_array_equal(got[[1, 3, 4, 5]], wanted[[1, 3, 4, 5]])


def test_neighbours_change_no_pixel(tmp_path, device, through_pillow, monkeypatch):
    paths = [save(tmp_path / f"{number}.jpg", number) for number in range(5)]
    content = paths[0].read_bytes()
    tables = content.index(b"\xff\xc4") + 5  # Pillow accepts this header, and the decoder does not.
    (tmp_path / "bad.jpg").write_bytes(content[:tables] + b"\xff" * 16 + content[tables + 16 :])
    reader = JpegReader(device)
    wanted = np.concatenate([reader([path], RESIZE)[0] for path in paths])
    monkeypatch.setattr(jpeg, "_GROUP_PIXELS", 100_000)
    got, (failure,) = reader([tmp_path / "bad.jpg", *paths], RESIZE)
    assert (failure.position, through_pillow()) == (0, [tmp_path / "bad.jpg"])
    np.testing.assert_array_equal(got[1:], wanted)


@pytest.mark.parametrize("fault", ["other pixels", "no torchvision"])
def test_it_steps_aside(tmp_path, device, monkeypatch, fault):
    paths, to_square = [save(tmp_path / f"{number}.jpg", number) for number in range(3)], jpeg._to_square
    if fault == "other pixels":
        monkeypatch.setattr(jpeg, "_to_square", lambda *arguments: to_square(*arguments).flip(-1))
    else:
        monkeypatch.setitem(sys.modules, "torchvision.io", None)
    reader = JpegReader(device)
    for _ in range(2):
        np.testing.assert_array_equal(reader(paths, RESIZE)[0], read_batch(paths, RESIZE)[0])
    assert reader.trusted is False


def test_it_serves_predict_and_evaluate(tmp_path):
    paths = [save(tmp_path / str(number // 16) / f"{number}.jpg", number) for number in range(96)]
    plain, engine = (open_engine(tiny.model("cosine"), device="cpu") for _ in range(2))
    assert plain.jpeg_reader is None
    engine.jpeg_reader = reader = mock.Mock(wraps=JpegReader(engine.device))
    options = {"n_way": 2, "n_shot": 2, "episodes": 20}
    got, wanted = (
        evaluate(model, tmp_path, **options).to_dict()["accuracy"]["mean"] for model in (engine, plain)
    )
    assert reader.called and got == pytest.approx(wanted, abs=2)

    ours, theirs = (FewShotClassifier(model).fit(tmp_path, threshold=0) for model in (engine, plain))
    reader.reset_mock()
    scores = ([item.score for item in classifier.predict(paths)] for classifier in (ours, theirs))
    np.testing.assert_allclose(*scores, atol=0.05)
    assert reader.called
    paths[0].write_bytes(b"")
    with pytest.raises(InputError, match=r"0\.jpg: the file is empty"):
        ours.fit(tmp_path)
