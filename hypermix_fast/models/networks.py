"""Old names, until their callers have moved."""

from typing import Any

from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.backbone import resnet12_backbone as resnet12_backbone
from hypermix_fast.models.timm_models import open_named


def timm_backbone(name: str, image_size: int | None = None, *, pretrained: bool = True) -> Backbone:
    return open_named(f"timm:{name}", image_size, pretrained=pretrained)


def transfer_stages(backbone: Backbone) -> int:
    return backbone.adapter.transfer_stages(backbone.network)


def describe_network(backbone: Backbone) -> dict[str, Any]:
    return backbone.adapter.describe(backbone.network)
