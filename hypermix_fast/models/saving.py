"""Opening a saved model."""

from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.outputs import CONFIG, WEIGHTS
from hypermix_fast.data import Resize
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.models.adapter import Adapter
from hypermix_fast.models.backbone import Backbone, TooManyStages, in_fast_layout
from hypermix_fast.models.config import SOURCES, is_source_name, read_config
from hypermix_fast.models.copies import own_copy
from hypermix_fast.models.foreign import read_resnet12
from hypermix_fast.models.heads import HEADS, HeadSource, head_name, make_head
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.resnet12 import ResNet12Adapter, adapter_for
from hypermix_fast.models.tensors import load_state, read_tensors


def load(
    source: StrPath,
    *,
    image_size: int | None = None,
    network: nn.Module | None = None,
    adapter: Adapter | None = None,
    head: HeadSource | None = None,
) -> HyperMix:
    """Open a model on the CPU, in eval mode.

    A saved folder holds weights and no code, so the parts of a model that are your own must be passed in.
    They are copied, and the copies get the saved weights.

    Args:
        source: A saved folder. Or "timm:NAME", "hf:NAME", or an RFS, SKD or FEAT file, which give that
            pretrained backbone with cosine prototypes.
        image_size: The side of the images, if not the model's own.
        network: A new instance of your own network, if the model was trained on one.
        adapter: An instance of your own `Adapter`, if the model's backbone had one.
        head: Your own `Head` subclass, or a new instance of it, if the model has one.
    """
    if not isinstance(network, nn.Module | None) or not isinstance(adapter, Adapter | None):
        raise InputError("network must be an instance of a torch module, and adapter an instance of Adapter")
    if not is_path(source):
        raise InputError(f"load takes a folder or a name such as timm:NAME, not a {type(source).__name__}")
    # Building a network draws random weights, which must not move the caller's random state.
    with torch.random.fork_rng(devices=[]):
        if is_source_name(source) or Path(source).is_file():
            if any(part is not None for part in (network, adapter, head)):
                raise InputError(f"network, adapter and head are for saved folders, and {source} is not one")
            return HyperMix(in_fast_layout(_pretrained(str(source), image_size)), "cosine").eval()
        folder = Path(source)
        config = read_config(folder, "model")
        tensors, saved = read_tensors(folder / WEIGHTS, "model")
        if changed := [key for key, value in saved.items() if config.get(key) != value]:
            raise InputError(
                f"the {CONFIG} in {folder} is damaged, or it and {WEIGHTS} come from different models: "
                f"they differ in {', '.join(changed)}"
            )
        head = _saved_head(config["head"], head)
        backbone = in_fast_layout(_build_backbone(config, network, adapter))
        model = HyperMix(backbone, make_head(head, backbone.widths), config["score"])
        model.history = config["history"]
        load_state(model, tensors, folder / WEIGHTS)
        return model.resize(image_size).eval()


def _pretrained(source: str, image_size: int | None) -> Backbone:
    if not is_source_name(source):
        return read_resnet12(Path(source), image_size)
    backbone: Backbone = _source_module(source.partition(":")[0]).open_named(source, image_size)
    return backbone


def _source_module(prefix: str) -> Any:
    return import_module(f"{__package__}.{SOURCES[prefix]}")


def _saved_head(name: str, given: HeadSource | None) -> HeadSource:
    if given is None and name not in HEADS:
        raise InputError(
            f"this model's head is your own {name}, and a saved folder holds no code: "
            f"open it in Python with hm.load(folder, head={name}), and pass that as the model"
        )
    if given is not None and name in HEADS and head_name(given) != head_name(name):
        raise InputError(f"this model has the built-in {name} head: open it without head=")
    return name if given is None else given


def _build_backbone(config: dict[str, Any], network: nn.Module | None, adapter: Adapter | None) -> Backbone:
    description, pre, old = config["network"], config["preprocessing"], config["format"] == 1
    if adapter is None:
        # Format 1 took the stages of a ResNet12 subclass from its blocks, whatever its `forward` did.
        adapter = _saved_adapter(description, network, ignore_forward=old and config["stages"] > 1)
    network = adapter.build(description, pre["image_size"]) if network is None else own_copy(network)
    network.cpu().eval()
    resize = Resize(pre["image_size"], pre["resize"])
    options = {"mean": pre["mean"], "std": pre["std"], "mirror": config["mirror"], "adapter": adapter}
    try:
        return Backbone(network, resize, stages=config["stages"], **options)
    except TooManyStages as error:
        if not old:
            raise
        # Format 1 recorded the number that was asked for, and used as many as there were.
        return Backbone(network, resize, stages=error.available, **options)


def _saved_adapter(description: dict[str, Any], network: nn.Module | None, ignore_forward: bool) -> Adapter:
    kind = description["kind"]
    if name := description.get("adapter"):
        raise InputError(
            f"this model's backbone has your own {name}, and a saved folder holds no code: "
            f"open it in Python with hm.load(folder, adapter={name}(), network=...), and pass that on"
        )
    if kind in SOURCES:
        adapter: Adapter = _source_module(kind).ADAPTER(description)
        return adapter
    if network is not None:
        return adapter_for(network, ignore_forward)
    return ResNet12Adapter() if kind == "resnet12" else Adapter()
