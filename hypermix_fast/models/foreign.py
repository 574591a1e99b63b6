"""ResNet-12 checkpoints from RFS, SKD and FEAT."""

import argparse
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hypermix_fast.common.errors import InputError
from hypermix_fast.models.backbone import CIFAR, MINI_IMAGENET, Backbone
from hypermix_fast.models.resnet12 import ResNet12
from hypermix_fast.models.tensors import check_fit

_BLOCK = re.compile(r"blocks\.(\d)\.")
_CLASSIFIERS = ("classifier.", "rot_classifier.", "fc.")
_CONVENTIONS = {"cifar": (32, CIFAR), "mini-imagenet": (84, MINI_IMAGENET)}

# Training scripts save their arguments and their accuracies beside the weights. numpy 1 spelled `scalar` so.
_SCALAR = np.float64(0).__reduce__()[0]
_ALLOWED: list[Any] = [argparse.Namespace, _SCALAR, (_SCALAR, "numpy.core.multiarray.scalar"), np.dtype]
_ALLOWED += [np.dtypes.Float32DType, np.dtypes.Float64DType, np.dtypes.Int64DType]


def open_named(source: str, image_size: int | None = None) -> Backbone:
    """Open "cifar:FILE" or "mini-imagenet:FILE", which says what a checkpoint was trained on."""
    data_set, _, path = source.partition(":")
    return read_resnet12(Path(path).expanduser(), image_size, data_set)


def read_resnet12(path: Path, image_size: int | None, data_set: str | None = None) -> Backbone:
    """Load a checkpoint with max pooling and its data set's normalisation. The weights reveal neither."""
    tensors, recorded = _unpack(_read(path))
    if not isinstance(tensors, dict) or not all(
        isinstance(k, str) and isinstance(v, Tensor) for k, v in tensors.items()
    ):
        raise InputError(
            f"{path} is not an RFS, SKD or FEAT checkpoint: it has no weights "
            "under 'model', 'params' or 'state_dict'"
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
    if not (chosen := data_set or recorded):
        raise InputError(
            f"{path} does not record its training data, which decides how images must be normalised. "
            f"Name it in front of the path: cifar:{path} for CIFAR-FS and FC100, "
            f"or mini-imagenet:{path} for miniImageNet and tieredImageNet"
        )
    size, colours = _CONVENTIONS[chosen]
    return Backbone(network.eval(), size if image_size is None else image_size, **colours)


def _unpack(saved: dict[str, Any]) -> tuple[Any, str | None]:
    """The network's weights, and the data set whose normalisation they expect, if the file tells."""
    feat = saved.get("params", saved.get("state_dict"))
    if isinstance(feat, dict):
        tensors = {str(key).removeprefix("module."): value for key, value in feat.items()}
        encoder = {k.removeprefix("encoder."): v for k, v in tensors.items() if k.startswith("encoder.")}
        # FEAT normalises every data set with miniImageNet's statistics.
        return (encoder, "mini-imagenet") if encoder else (tensors, None)
    name = str(getattr(saved.get("opt"), "dataset", "")).lower()
    recorded = "cifar" if name.startswith(("cifar", "fc100")) else "mini-imagenet"
    return saved.get("model", saved), recorded if name else None


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"no such checkpoint file: {path}")
    try:
        with torch.serialization.safe_globals(_ALLOWED):
            saved = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError) as error:
        raise InputError(
            f"{path} is truncated, is no torch checkpoint, or holds objects other than weights and settings"
        ) from error
    if not isinstance(saved, dict):
        raise InputError(f"{path} holds a {type(saved).__name__}, not a checkpoint")
    return saved
