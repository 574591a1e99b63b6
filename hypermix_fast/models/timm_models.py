"""The backbone source "timm:NAME"."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from hypermix_fast.common.errors import InputError
from hypermix_fast.models.adapter import Adapter
from hypermix_fast.models.backbone import Backbone, at_usual_size

_REMOTE_CONFIGS = {"hf-hub": "load_model_config_from_hf", "local-dir": "load_model_config_from_path"}


class TimmAdapter(Adapter):
    """Holds a description with the model's `name`.

    For "hf-hub:" and "local-dir:" names it also holds the `architecture` and its `arguments`, so that a saved
    model can be rebuilt offline.
    """

    channels_last = capturable = True

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description

    def features(self, network: Any, x: Tensor) -> Tensor:
        return self.with_early(network, x)[0] if self.early_dim(network) else super().features(network, x)

    def early_dim(self, network: Any) -> int:
        plain = _is(network, "VisionTransformer") and not network.grad_checkpointing
        usual = plain and network.cls_token is not None and all(_is(b, "Block") for b in network.blocks)
        return int(network.embed_dim) if usual and len(network.blocks) >= 4 else 0

    def with_early(self, network: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens = network.norm_pre(network.patch_drop(network._pos_embed(network.patch_embed(x))))
        *blocks, last = network.blocks
        for index, block in enumerate(blocks):
            if index == len(network.blocks) // 4:
                early = block.norm1(tokens[:, 0])
            tokens = block(tokens)
        plain = _is(last.attn, "Attention") and getattr(last.attn, "gate", None) is None and not last.training
        only_class = plain and network.global_pool == "token" and network.attn_pool is None
        tokens = _class_token_after(last, tokens) if only_class else last(tokens)
        return network.forward_head(network.norm(tokens)), early

    def stages(self, network: Any, x: Tensor) -> list[Tensor]:
        if not hasattr(network, "forward_intermediates"):
            return super().stages(network, x)
        last, maps = network.forward_intermediates(x)
        return [*maps[:-1], network.forward_head(last, pre_logits=True)]

    def transfer_stages(self, network: Any) -> int:
        stages = getattr(network, "feature_info", []) if hasattr(network, "forward_intermediates") else []
        return 3 if len({stage["reduction"] for stage in stages}) >= 4 else 1

    def describe(self, network: Any) -> dict[str, Any]:
        return self.description

    def build(self, description: dict[str, Any], image_size: int) -> nn.Module:
        return _create(description, image_size, pretrained=False)


ADAPTER = TimmAdapter


def open_named(source: str, image_size: int | None = None, *, pretrained: bool = True) -> Backbone:
    """Open "timm:NAME" with its own normalisation."""
    name = source.partition(":")[2]
    try:
        description, config = _look_up(name)
    except (OSError, ValueError, RuntimeError, KeyError) as error:
        raise InputError(f"could not load {source}: {error}") from error

    def build(size: int) -> Backbone:
        try:
            network = _create(description, size, pretrained)
        except Exception as error:  # timm and the hub client raise many kinds.
            raise InputError(f"could not load {source}: {error}") from error
        adapter = TimmAdapter(description)
        return Backbone(network.eval(), size, mean=config.mean, std=config.std, adapter=adapter)

    return at_usual_size(build, config.input_size[-1], image_size)


def _is(module: nn.Module, name: str) -> bool:
    """Whether this is exactly that class of timm's. A subclass may compute something else."""
    return type(module).__name__ == name and type(module).__module__.startswith("timm.")


def _class_token_after(block: Any, tokens: Tensor) -> Tensor:
    """What a transformer block gives for the class token [B, 1, D], for a quarter of the whole cost."""
    attention = block.attn
    parts = attention.qkv(block.norm1(tokens)).unflatten(-1, (3, attention.num_heads, -1))
    query, key, value = parts.permute(2, 0, 3, 1, 4).unbind(0)
    mixed = scaled_dot_product_attention(attention.q_norm(query[:, :, :1]), attention.k_norm(key), value)
    mixed = mixed.transpose(1, 2).flatten(2)
    if hasattr(attention, "norm"):  # Older versions of timm have none.
        mixed = attention.norm(mixed)
    token: Tensor = tokens[:, :1] + block.ls1(attention.proj(mixed))
    return torch.add(token, block.ls2(block.mlp(block.norm2(token))))


def _look_up(name: str) -> tuple[dict[str, Any], Any]:
    """The description to save, and timm's configuration of the pretrained weights."""
    timm, description = _import_timm(), {"kind": "timm", "name": name}
    place, _, path = name.partition(":")
    if reader := _REMOTE_CONFIGS.get(place.replace("_", "-")):
        found, architecture, arguments = getattr(timm.models._hub, reader)(path)
        config = timm.models.PretrainedCfg(**found)
        more = {"architecture": architecture, "arguments": arguments, "fixed_size": config.fixed_input_size}
        return description | more, config
    if not timm.is_model(name):
        raise InputError(f"timm has no model named {name!r}")
    return description, timm.get_pretrained_cfg(name)


def _create(description: dict[str, Any], image_size: int, pretrained: bool) -> nn.Module:
    timm, architecture = _import_timm(), description.get("architecture", description["name"])
    arguments = description.get("arguments", {}) | {"num_classes": 0}
    if description.get("fixed_size") or timm.get_pretrained_cfg(architecture).fixed_input_size:
        arguments["img_size"] = image_size
    network: nn.Module = timm.create_model(
        description["name"] if pretrained else architecture, pretrained=pretrained, **arguments
    )
    return network


def _import_timm() -> Any:
    try:
        import timm
    except ModuleNotFoundError as error:
        raise InputError("a timm backbone needs the timm package: pip install timm") from error
    return timm
