import argparse
import os

import numpy as np
import pytest
import torch
from torch.nn import functional as f

import hypermix_fast as hm
from hypermix_fast.models.sources import open_backbone
from tests import tiny

CIFAR = (0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)
MINI = (0.4721, 0.4533, 0.4100), (0.2772, 0.2678, 0.2845)


@pytest.fixture(scope="module")
def weights():
    def build():
        state = {}
        for block, (a, b) in enumerate([(3, 64), (64, 160), (160, 320), (320, 640)], 1):
            layers = [("conv1", "bn1", a, 3), ("conv2", "bn2", b, 3), ("conv3", "bn3", b, 3)]
            for conv, norm, inputs, side in [*layers, ("downsample.0", "downsample.1", a, 1)]:
                state[f"layer{block}.0.{conv}.weight"] = (
                    torch.randn(b, inputs, side, side) / side / inputs**0.5
                )
                for name, low in {
                    "weight": 0.5,
                    "bias": -0.5,
                    "running_mean": -0.5,
                    "running_var": 0.5,
                }.items():
                    state[f"layer{block}.0.{norm}.{name}"] = torch.rand(b) + low
        return state

    return tiny.seeded(build)


def field_resnet12(state, images, mean, std):
    def layer(x, conv, norm):
        x = f.conv2d(x, state[f"{conv}.weight"], padding="same")
        return f.batch_norm(
            x, *(state[f"{norm}.{n}"] for n in ("running_mean", "running_var", "weight", "bias"))
        )

    x = ((images / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
    for at in ("layer1.0.", "layer2.0.", "layer3.0.", "layer4.0."):
        y = f.leaky_relu(layer(x, at + "conv1", at + "bn1"), 0.1)
        y = layer(f.leaky_relu(layer(y, at + "conv2", at + "bn2"), 0.1), at + "conv3", at + "bn3")
        x = f.max_pool2d(f.leaky_relu(y + layer(x, at + "downsample.0", at + "downsample.1"), 0.1), 2)
    return x.mean((2, 3))


def prefixed(prefix, state, *extras):
    return {prefix + key: value for key, value in (state | dict.fromkeys(extras, torch.zeros(1))).items()}


KINDS = {
    "RFS": (
        lambda w: {
            "model": prefixed("", w, "classifier.weight"),
            "opt": argparse.Namespace(dataset="miniImageNet"),
        },
        MINI,
        84,
    ),
    "SKD": (lambda w: {"model": prefixed("module.", w, "classifier.bias", "rot_classifier.bias")}, CIFAR, 32),
    "FEAT": (lambda w: {"params": prefixed("encoder.", w) | prefixed("", {}, "fc.weight")}, MINI, 84),
    "FEAT's model_best.pth.tar": (
        lambda w: {
            "args": argparse.Namespace(dataset="MiniImageNet"),
            "state_dict": prefixed("encoder.", w) | prefixed("", {}, "fc.weight"),
            "trlog": {"val_acc_dist": [np.float64(0.6)]},
            "optimizer": {"state": {}, "param_groups": [{"lr": 0.1}]},
        },
        MINI,
        84,
    ),
    "FEAT on several GPUs": (
        lambda w: {"params": prefixed("encoder.module.", w) | prefixed("", {}, "slf_attn.w")},
        MINI,
        84,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_give_their_own_networks_features(tmp_path, weights, kind):
    wrap, normalisation, size = KINDS[kind]
    torch.save(wrap(weights), tmp_path / "net.pth")
    backbone = hm.load(("cifar:" if kind == "SKD" else "") + str(tmp_path / "net.pth")).backbone
    images = tiny.seeded(lambda: torch.randint(256, (2, 20, 20, 3)))
    assert backbone.image_size == size
    torch.testing.assert_close(
        backbone(images), field_resnet12(weights, images, *normalisation), atol=1e-3, rtol=1e-3
    )


def test_a_file_that_does_not_name_its_data_set_needs_the_user_to(tmp_path, weights):
    torch.save({"model": weights, "epoch": 10}, path := tmp_path / "ckpt_epoch_10.pth")
    with pytest.raises(hm.InputError, match=r"does not record.*cifar:.*mini-imagenet:"):
        open_backbone(path, image_size=32)
    assert open_backbone(f"mini-imagenet:{path}", image_size=32).normalisation["mean"] == list(MINI[0])


class Command:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        ({"model": {"conv1.weight": torch.zeros(1)}}, "another network.*easyfsl"),
        (
            {"model": {"layer1.0.conv1.weight": torch.zeros(64, 3, 3, 3)}},
            "lacks layer1.0.bn1.bias and 78 more",
        ),
        ({"epoch": 3}, "no weights"),
        ([1, 2], "holds a list"),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, saved, message):
    torch.save(saved, tmp_path / "net.pth")
    with pytest.raises(hm.InputError, match=message):
        open_backbone(tmp_path / "net.pth")


def test_a_checkpoint_runs_no_code(tmp_path):
    torch.save({"model": Command(tmp_path / "ran")}, tmp_path / "net.pth")
    with pytest.raises(hm.InputError, match="objects other than weights"):
        open_backbone(tmp_path / "net.pth")
    assert not (tmp_path / "ran").exists()
