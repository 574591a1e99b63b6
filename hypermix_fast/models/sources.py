"""What `--backbone` can name."""

import copy
from pathlib import Path
from typing import Any

from torch import nn

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.config import TIMM, read_config
from hypermix_fast.models.foreign import read_resnet12
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.networks import resnet12_backbone
from hypermix_fast.models.resnet12 import ResNet12
from hypermix_fast.models.saving import load

BackboneSource = StrPath | nn.Module


def open_backbone(source: BackboneSource, image_size: int | None = None, data_size: int = 84) -> Backbone:
    """Open "resnet12" (random weights), "timm:NAME", a saved folder, a foreign checkpoint, or a module.

    A module is copied, so training leaves the caller's as it was. `data_size` is the side of the data's
    images, for backbones that have no size of their own.
    """
    if isinstance(source, HyperMix):
        source = source.backbone
    if isinstance(source, Backbone):
        return copy.deepcopy(source).with_options(image_size=image_size or source.image_size)
    if source == "resnet12":
        source = ResNet12()
    if isinstance(source, ResNet12):
        return resnet12_backbone(copy.deepcopy(source), image_size or min(data_size, 84))
    if isinstance(source, nn.Module):
        return Backbone(copy.deepcopy(source), image_size or min(data_size, 224))
    if str(source).startswith(TIMM) or Path(source).is_dir():
        return load(source, image_size=image_size).backbone
    if Path(source).is_file():
        return read_resnet12(Path(source), image_size, data_size)
    raise InputError(
        f"no such backbone: {source}. Give resnet12, timm:NAME, a model folder or a checkpoint file"
    )


def trained_classes(source: BackboneSource | None) -> list[str]:
    """The classes that a backbone is known to have trained on."""
    return list(history_of(source).get("training_classes", ()))


def history_of(source: BackboneSource | None) -> dict[str, Any]:
    """How a backbone was trained, if that was here."""
    if isinstance(source, HyperMix):
        return source.history
    if source is None or isinstance(source, nn.Module) or source == "resnet12" or not Path(source).is_dir():
        return {}
    return dict(read_config(source, "model").get("history", {}))
