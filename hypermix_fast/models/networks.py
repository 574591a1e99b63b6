"""The networks that we can build from a name or from a saved description."""

from typing import Any

from torch import nn

from hypermix_fast.common.errors import InputError
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.resnet12 import ResNet12

CIFAR: dict[str, Any] = {"mean": (0.5071, 0.4867, 0.4408), "std": (0.2675, 0.2565, 0.2761)}
MINI_IMAGENET: dict[str, Any] = {"mean": (0.4721, 0.4533, 0.4100), "std": (0.2772, 0.2678, 0.2845)}


def resnet12_backbone(network: ResNet12, image_size: int) -> Backbone:
    """Normalise as the field does: CIFAR's statistics for small images, miniImageNet's for the rest."""
    return Backbone(network, image_size, **(CIFAR if image_size <= 48 else MINI_IMAGENET))


def timm_backbone(name: str, image_size: int | None = None, *, pretrained: bool = True) -> Backbone:
    """A timm model with its own normalisation, at its own size (224 px at most) unless one is given."""
    timm = _import_timm()
    if not timm.is_model(name):
        raise InputError(f"timm has no model named {name!r}")
    try:
        config = timm.get_pretrained_cfg(name)
        image_size = image_size or min(config.input_size[-1], 224)
        network = _timm_network(name, image_size, pretrained)
    except Exception as error:  # timm and the hub client raise many kinds.
        raise InputError(f"could not load timm:{name}: {error}") from error
    return Backbone(network, image_size, mean=config.mean, std=config.std, timm_name=name)


def transfer_stages(backbone: Backbone) -> int:
    """How many stages to join. In a pretrained CNN earlier ones keep what its own classes did not need."""
    if isinstance(backbone.network, ResNet12):
        return min(2, len(backbone.network.widths))
    if backbone.timm_name is None or not hasattr(backbone.network, "forward_intermediates"):
        return 1
    stages: Any = getattr(backbone.network, "feature_info", [])
    return 3 if len({stage["reduction"] for stage in stages}) >= 4 else 1


def describe_network(backbone: Backbone) -> dict[str, Any]:
    network = backbone.network
    if backbone.timm_name:
        return {"kind": "timm", "name": backbone.timm_name}
    if type(network) is ResNet12:
        return {"kind": "resnet12", "widths": network.widths, "pooling": network.pooling}
    return {"kind": "custom", "name": type(network).__name__}


def build_network(description: dict[str, Any], image_size: int) -> nn.Module:
    """The network that `describe_network` described, with random weights."""
    if description["kind"] == "timm":
        return _timm_network(description["name"], image_size, pretrained=False)
    if description["kind"] == "resnet12":
        return ResNet12(description["widths"], description["pooling"])
    raise InputError(
        f"this model's backbone is your own {description['name']}: "
        f"open it in Python with load(folder, network={description['name']}(...))"
    )


def _timm_network(name: str, image_size: int, pretrained: bool) -> nn.Module:
    timm = _import_timm()
    size = {"img_size": image_size} if timm.get_pretrained_cfg(name).fixed_input_size else {}
    network: nn.Module = timm.create_model(name, pretrained=pretrained, num_classes=0, **size)
    return network


def _import_timm() -> Any:
    try:
        import timm
    except ModuleNotFoundError as error:
        raise InputError("a timm backbone needs the timm package: pip install timm") from error
    return timm
