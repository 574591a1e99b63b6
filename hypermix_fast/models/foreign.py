"""ResNet-12 checkpoints from RFS, SKD and FEAT."""

import argparse
import pickle
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hypermix_fast.common.errors import InputError
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.networks import CIFAR, MINI_IMAGENET
from hypermix_fast.models.resnet12 import ResNet12
from hypermix_fast.models.saving import check_fit

_BLOCK = re.compile(r"blocks\.(\d)\.")
_CLASSIFIERS = ("classifier.", "rot_classifier.", "fc.")


def read_resnet12(path: Path, image_size: int | None, data_size: int) -> Backbone:
    """Load a checkpoint with its own max pooling and normalisation, which its weights do not reveal.

    RFS and SKD record their data set. Without that record, images of `data_size` decide; FEAT is always
    taken as miniImageNet.
    """
    saved = _read(path)
    if isinstance(saved.get("params"), dict):
        tensors = {str(key).removeprefix("module."): value for key, value in saved["params"].items()}
        tensors = {
            key.removeprefix("encoder."): v for key, v in tensors.items() if key.startswith("encoder.")
        }
        cifar = False
    else:
        tensors = saved.get("model", saved)
        dataset = str(getattr(saved.get("opt"), "dataset", "")).lower()
        cifar = dataset.startswith(("cifar", "fc100")) if dataset else (image_size or data_size) <= 48
    if not isinstance(tensors, dict) or not all(
        isinstance(k, str) and isinstance(v, Tensor) for k, v in tensors.items()
    ):
        raise InputError(
            f"{path} is not an RFS, SKD or FEAT checkpoint: it has no weights under 'model' or 'params'"
        )
    tensors = {key.removeprefix("module."): value for key, value in tensors.items()}
    if "conv1.weight" in tensors:
        raise InputError(
            f"{path} is another network: it has a top-level conv1.weight, as easyfsl's plain resnet12 and "
            "torchvision's ResNets do. RFS, SKD and FEAT ResNet-12 files are supported"
        )
    network = ResNet12(pooling="max")
    own = network.state_dict()
    names = {_BLOCK.sub(lambda match: f"layer{int(match[1]) + 1}.0.", key): key for key in own}
    # Old files have no BatchNorm step counters, which only training uses.
    counters = {name: own[key] for name, key in names.items() if key.endswith("num_batches_tracked")}
    tensors = counters | {key: value for key, value in tensors.items() if not key.startswith(_CLASSIFIERS)}
    check_fit({name: own[key] for name, key in names.items()}, tensors, path)
    network.load_state_dict({names[name]: value for name, value in tensors.items()})
    return Backbone(network, image_size or (32 if cifar else 84), **(CIFAR if cifar else MINI_IMAGENET))


def _read(path: Path) -> dict[str, Any]:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(
            f"{path} is truncated, is no torch checkpoint, or holds objects other than weights and settings"
        ) from error
    if not isinstance(saved, dict):
        raise InputError(f"{path} holds a {type(saved).__name__}, not a checkpoint")
    return saved
