"""The whole pipeline on generated images."""

import tempfile

import numpy as np

import hypermix_fast as hm
from hypermix_fast.common.progress import note
from hypermix_fast.data import synthetic_images


def run_demo(device: str = "auto") -> hm.Report:
    note("1/5 Generating synthetic images: 32 classes to train on, 8 to validate on and 10 to test on", True)
    images = synthetic_images(classes=50, per_class=40)
    splits = np.digitize(images.labels, [32, 40])
    data = {
        name: images.select(np.flatnonzero(splits == i)) for i, name in enumerate(["train", "val", "test"])
    }

    note("2/5 Pretraining a small ResNet-12, with rotations", True)
    small = {
        "widths": (16, 32, 64, 128),
        "epochs": 8,
        "batch_size": 64,
        "turned_share": 0.25,
        "small_share": 0,
    }
    pretrained = hm.pretrain(data, device=device, progress=True, **small)  # type: ignore[arg-type]
    note("3/5 Meta-training the hypernetwork with HyperMix", True)
    model = hm.train(data, pretrained, steps=200, device=device, progress=True)
    with tempfile.TemporaryDirectory() as folder:
        note("4/5 Exporting to ONNX", True)
        hm.export_onnx(model, folder, device=device, progress=True)
        note("5/5 Meta-testing in ONNX Runtime", True)
        return hm.evaluate(folder, data, device=device, progress=True)
