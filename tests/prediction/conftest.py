import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import hypermix_fast as hm

SIZE = 16
COLOURS = {"red": (220, 40, 40), "green": (40, 220, 40), "blue": (40, 40, 220), "other": (220, 220, 40)}


def _pictures(colour, count, seed=0):
    """Noisy squares of one colour, which any random network tells from the others."""
    rng = np.random.default_rng([seed, *COLOURS[colour]])
    pixels = COLOURS[colour] + rng.normal(0, 8, (count, 1, 1, 3)) + rng.normal(0, 24, (count, SIZE, SIZE, 3))
    return pixels.clip(0, 255).astype(np.uint8)


def _write(folder, colour, count, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{colour}{i}.png" for i in range(count)]
    for path, pixels in zip(paths, _pictures(colour, count, seed), strict=True):
        Image.fromarray(pixels).save(path)
    return paths


def _model(head="cosine", seed=0, score=None):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = hm.ResNet12([8, 8, 16, 16])
        for module in network.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)
        return hm.HyperMix(hm.Backbone(network, SIZE), head, score).eval()


@pytest.fixture(scope="session")
def pictures():
    return _pictures


@pytest.fixture(scope="session")
def write():
    return _write


@pytest.fixture(scope="session")
def make_model():
    return _model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    _model().save(folder)
    return folder


@pytest.fixture
def support(tmp_path):
    for colour, count in {"red": 6, "green": 4, "blue": 5}.items():
        _write(tmp_path / "support" / colour, colour, count)
    return tmp_path / "support"


@pytest.fixture
def classifier(model, support):
    return hm.FewShotClassifier(model).fit(support, keep=0.999)
