"""Every kind of torch model that a call can be given, opened as a copy that the library may change."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.models.backbone import USUAL_SIZE, Backbone, in_fast_layout, resnet12_backbone
from hypermix_fast.models.config import is_source_name, read_config
from hypermix_fast.models.copies import own_copy
from hypermix_fast.models.heads import UNTRAINED_HEADS, Head, HeadSource, make_head
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.resnet12 import ResNet12
from hypermix_fast.models.saving import load

BackboneSource = StrPath | nn.Module

_RESNET12_SIZE = 84
_PATHS_AND_NAMES = "a model folder, timm:NAME, hf:NAME or a checkpoint file"


def open_model(
    source: BackboneSource,
    image_size: int | None = None,
    head: HeadSource | None = None,
    data_size: int | None = None,
) -> HyperMix:
    """Open a model in eval mode. It shares nothing with `source`, and a module stays on its device.

    Args:
        source: A saved folder, a name such as "timm:NAME", an RFS, SKD or FEAT file, a `HyperMix`, a
            `Backbone` or any other module. Those that have no head get cosine prototypes.
        image_size: The side of the images, if not the model's own.
        head: A head to use in place of the model's: the name of one that needs no training, or a `Head`.
        data_size: The side of the data's images, for a module that has no size of its own.
    """
    with torch.random.fork_rng(devices=[]):
        model = _open(source, image_size, data_size)
        if isinstance(head, str) and head not in UNTRAINED_HEADS:
            raise InputError(f"head must be one of {', '.join(UNTRAINED_HEADS)} or a Head, not {head!r}")
        if head is not None:
            # The new model keeps the record of the training data. Thresholds belonged to the old head.
            model = HyperMix(model.backbone, make_head(head, model.backbone.widths).to(model.backbone.mean))
    return model.eval()


def _open(source: Any, image_size: int | None, data_size: int | None) -> HyperMix:
    if isinstance(source, HyperMix):
        model = own_copy(source).resize(image_size)
        in_fast_layout(model.backbone)
        return model
    if isinstance(source, nn.Module) and not isinstance(source, Head):
        return HyperMix(_wrap(own_copy(source).eval(), image_size, data_size), "cosine")
    if not is_path(source):
        raise InputError(
            f"a {type(source).__name__} is not a model: give a model folder, timm:NAME, hf:NAME or a network"
        )
    if is_source_name(source) or Path(source).exists():
        return load(source, image_size=image_size)
    raise InputError(f"no such model: {source}. Give {_PATHS_AND_NAMES}")


def _wrap(module: nn.Module, image_size: int | None, data_size: int | None) -> Backbone:
    if isinstance(module, Backbone):
        return in_fast_layout(module.with_options(image_size=image_size))
    if image_size is None:
        if data_size is None:
            raise InputError(f"give the image_size that your {type(module).__name__} takes")
        image_size = min(data_size, _RESNET12_SIZE if isinstance(module, ResNet12) else USUAL_SIZE)
    if isinstance(module, ResNet12):
        return resnet12_backbone(module, image_size)
    return Backbone(module, image_size)


def open_start(source: BackboneSource, image_size: int | None, data_size: int) -> HyperMix:
    """What training starts from: as `open_model`, but also a classifier, an engine or a new "resnet12"."""
    source = _inner_model(source)
    if isinstance(source, HyperMix) and image_size not in (None, source.backbone.image_size):
        source = source.backbone  # Its head may not fit at another image size.
    elif isinstance(source, str) and source == "resnet12":
        source = ResNet12()
    elif is_path(source) and not is_source_name(source) and not Path(source).exists():
        raise InputError(f"no such backbone: {source}. Give resnet12, {_PATHS_AND_NAMES}")
    return open_model(source, image_size, data_size=data_size)


def open_backbone(
    source: BackboneSource, image_size: int | None = None, data_size: int = _RESNET12_SIZE
) -> Backbone:
    return open_start(source, image_size, data_size).backbone


def trained_classes(source: BackboneSource | None) -> list[str]:
    """The classes that a backbone is known to have trained on."""
    return list(history_of(source).get("training_classes", ()))


def history_of(source: BackboneSource | None) -> dict[str, Any]:
    """How a backbone was trained, if this library trained it."""
    model = _inner_model(source)
    if isinstance(model, HyperMix | Backbone):
        return model.history
    if not is_path(model) or model == "resnet12" or not Path(model).is_dir():
        return {}
    return dict(read_config(model, "model").get("history", {}))


def _inner_model(source: Any) -> Any:
    """The model inside a classifier or an engine, which live in the layers above. Else `source` itself."""
    engine = getattr(source, "engine", source)
    if isinstance(source, nn.Module) or not hasattr(engine, "embed"):
        return source
    if not isinstance(getattr(engine, "backbone", None), Backbone):
        raise InputError(
            f"this {type(source).__name__} runs an ONNX export or has no backbone, so it cannot be trained: "
            "give the saved model that it came from"
        )
    return engine.model()
