"""`EpisodeScorer`, from uint8 on the host to results on the host. An item is an image."""

from functools import cache

import numpy as np
import pytest
import torch

import hypermix_fast as hm
from bench.baselines.session import DefaultSession
from hypermix_fast.data import synthetic_images

# For each model: its asset, its precision, and a number of images that fills batches and episodes.
MODELS = {
    "ResNet-12 fp16": ("paper", "fp16", 46_080),
    "DINOv2-S fp16": ("dinov2", "fp16", 4_608),
    "ResNet-12 fp32": ("paper", "fp32", 46_080),
}
_WAYS, _SUPPORT, _EPISODE = 5, 25, 45
_DISTINCT = 3 * _EPISODE
# The largest error of a result, as a share of how far results lie from their mean.
_TOLERANCE = 0.05


@cache
def images_and_features(assets, name, device):
    """A few images, and their features from torch in fp32. A long job repeats them."""
    model = assets.model(name).to(device)
    pixels = synthetic_images(_DISTINCT, 1, model.backbone.image_size).load_all(model.backbone.image_size)
    with torch.no_grad():
        return model, pixels, model.backbone(torch.tensor(pixels, device=device)).cpu().numpy()


def assert_close(found, expected, others):
    """Random networks give similar features to all images, so the error is held against their spread."""
    spread = np.linalg.norm(others - others.mean(0), axis=-1).mean()
    assert np.linalg.norm(found - expected, axis=-1).max() <= _TOLERANCE * spread


@pytest.mark.on("gpu")
@pytest.mark.parametrize("side", ["embed", "default session"])
@pytest.mark.parametrize("one", [False, True], ids=["many", "one"])
@pytest.mark.parametrize("model", MODELS)
def test_embed(timer, machine, assets, onnx_device, model, one, side):
    name, precision, count = MODELS[model]
    _, pixels, features = images_and_features(assets, name, machine.device)
    rows = np.arange(1 if one else machine.size(count, 8)) % _DISTINCT
    images, folder = pixels[rows], assets.exported(name, precision)
    if side == "embed":
        embed = hm.EpisodeScorer(folder, device=onnx_device).embed
    else:
        shape = images[: machine.size(256, 4)].shape
        embed = DefaultSession(folder / "backbone.onnx", onnx_device, shape, features.shape[1]).embed
    assert_close(embed(images), features[rows], features)
    timer(f"scorer {model}" + ", one image" * one, side, lambda: embed(images), items=len(images), images=1)


@pytest.mark.on("gpu")
@pytest.mark.parametrize("model", MODELS)
def test_score(timer, machine, assets, onnx_device, model):
    """5-way 5-shot episodes with 20 queries, in which every image is embedded."""
    name, precision, count = MODELS[model]
    reference, pixels, _ = images_and_features(assets, name, machine.device)
    distinct = pixels.reshape(-1, _EPISODE, *pixels.shape[1:])
    rows = np.arange(machine.size(count // _EPISODE, 2)) % len(distinct)
    support, queries = distinct[rows, :_SUPPORT], distinct[rows, _SUPPORT:]
    labels = np.tile(np.arange(_SUPPORT) % _WAYS, (len(rows), 1))
    scorer = hm.EpisodeScorer(assets.exported(name, precision), device=onnx_device)

    inputs = distinct[:, :_SUPPORT], np.eye(_WAYS, dtype=np.float32)[labels[[0] * len(distinct)]]
    with torch.no_grad():
        tensors = (torch.tensor(x, device=machine.device) for x in (*inputs, distinct[:, _SUPPORT:]))
        logits = reference(*tensors).cpu().numpy()
    assert_close(scorer.score(support, labels, queries, "logits")[0], logits[rows], logits.reshape(-1, _WAYS))
    run = lambda: scorer.score(support, labels, queries)  # noqa: E731
    timer(f"scorer {model}", "score", run, items=len(rows) * _EPISODE, images=1)
