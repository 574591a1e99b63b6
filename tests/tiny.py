"""Data and networks small enough to train in a test."""

import copy
from functools import cache

import numpy as np
import torch
from torch import nn

import hypermix_fast as hm
from hypermix_fast.data import synthetic_images, write_class_folders

SIZE = 16


@cache
def splits(per_class=24, classes=(10, 7, 11)):
    images = synthetic_images(sum(classes), per_class, size=SIZE)
    parts = np.digitize(images.labels, np.cumsum(classes))
    return {
        name: images.select(np.flatnonzero(parts == i)) for i, name in enumerate(["train", "val", "test"])
    }


def write_splits(folder):
    for name, images in splits().items():
        write_class_folders(images, folder / name, SIZE)
    return folder


def seeded(build, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return build()


@cache
def _network():
    """Random weights with real BatchNorm statistics, without which all features are nearly the same."""
    network = seeded(lambda: hm.ResNet12((4, 8, 8, 12), "early"))
    images = torch.from_numpy(splits()["train"].load(range(0, 240, 4), SIZE))
    torch.optim.swa_utils.update_bn([images], hm.Backbone(network, SIZE))
    # Rounding makes the network the same in every process, whatever its number of threads.
    network.load_state_dict({key: value.half() for key, value in network.state_dict().items()})
    return network


def backbone(**options):
    return hm.Backbone(copy.deepcopy(_network()), SIZE, **options).eval()


def model(head="residual", **options):
    return seeded(lambda: hm.HyperMix(backbone(**options), head)).eval()


class Conv2(nn.Module):
    """A user's network: it has dropout, and calls view() as many do."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 6, 3, 2, 1), nn.ReLU(), nn.Dropout(0.2), nn.Conv2d(6, 3, 3, 4, 1)
        )

    def forward(self, x):
        return self.layers(x).view(len(x), -1)


def assert_same_weights(first, second, **tolerance):
    tolerance = tolerance or {"rtol": 0, "atol": 0}
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **tolerance)


def zero_a_page(path):
    """Damage a file as a failing disk does, in the middle, where its size and its header stay right."""
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))
