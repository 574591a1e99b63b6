"""Makes the slow assets of a GPU report ahead of time, in several processes. They are run as pytest tests."""

import pytest

pytestmark = pytest.mark.on("gpu")


@pytest.mark.parametrize(("name", "precision"), [("dinov2", "fp16"), ("paper", "fp16"), ("paper", "fp32")])
def test_exports_for_scorer(onnx_device, assets, name, precision):
    assert assets.exported(name, precision).is_dir()


def test_images_for_meta_test(machine, assets):
    assert assets.data.exists()


def test_photos_for_predict(machine, assets):
    assert assets.photos.is_dir()


def test_images_for_quick_model(machine, assets):
    assert assets.splits.exists()
