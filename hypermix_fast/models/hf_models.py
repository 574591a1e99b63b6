"""The backbone source "hf:NAME": vision models of Hugging Face's transformers."""

import inspect
import json
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, nn

from hypermix_fast.common.errors import InputError
from hypermix_fast.models.adapter import Adapter
from hypermix_fast.models.backbone import Backbone, at_usual_size

# Transformers with a class token, and the name of the normalisation at the start of each of their layers.
_FIRST_NORMS = {"vit": "layernorm_before", "deit": "layernorm_before", "clip_vision_model": "layer_norm1"}


class HuggingFaceAdapter(Adapter):
    """Holds a description with the model's `name` and whole `config`, so that it can be rebuilt offline.

    `pooled` says whether the checkpoint had weights for the model's pooler. Without them the pooler is
    random, so the class token is used.
    """

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description

    def features(self, network: Any, x: Tensor) -> Tensor:
        if _is_dinov2(network) and not network.training:
            return _dinov2(network, x)[0]
        return self._final(_call(network, x))

    def early_dim(self, network: Any) -> int:
        config = network.config
        has_class_token = _is_dinov2(network) or config.model_type in _FIRST_NORMS
        return int(config.hidden_size) if has_class_token and config.num_hidden_layers >= 4 else 0

    def with_early(self, network: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        if _is_dinov2(network):
            return _dinov2(network, x)
        output, layers = _call(network, x, output_hidden_states=True), _layers(network)
        index = len(layers) // 4
        norm = getattr(layers[index], _FIRST_NORMS[network.config.model_type])
        return self._final(output), norm(output.hidden_states[index][:, 0])

    def stages(self, network: Any, x: Tensor) -> list[Tensor]:
        output = _call(network, x, output_hidden_states=True)
        # A CNN's states are maps [B, D, h, w], and a transformer's are tokens [B, T, D].
        earlier = [state.mean(1) if state.ndim == 3 else state for state in output.hidden_states[:-1]]
        return [*earlier, self._final(output)]

    def _final(self, output: Any) -> Tensor:
        pooled: Tensor | None = output.get("pooler_output")
        if self.description["pooled"] and pooled is not None:
            return pooled
        last: Tensor = output.last_hidden_state
        return last[:, 0] if last.ndim == 3 else last

    def transfer_stages(self, network: Any) -> int:
        return 3 if len(getattr(network.config, "hidden_sizes", ())) >= 4 else 1

    def describe(self, network: Any) -> dict[str, Any]:
        return self.description

    def build(self, description: dict[str, Any], image_size: int) -> nn.Module:
        transformers = _import_transformers()
        config = transformers.AutoConfig.for_model(**description["config"])
        network: nn.Module = transformers.AutoModel.from_config(config)
        return network.float()


ADAPTER = HuggingFaceAdapter


def open_named(source: str, image_size: int | None = None) -> Backbone:
    """Open "hf:NAME", a hub name or a local folder, with its image processor's normalisation."""
    transformers, name = _import_transformers(), source.partition(":")[2]
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        own_size, normalisation = _measure(processor)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = getattr(config, "vision_config", config)  # CLIP and its kin also hold a text model.
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0  # A masked autoencoder would hide random patches.
        network, report = transformers.AutoModel.from_pretrained(
            name, config=config, output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # transformers and the hub client raise many kinds.
        raise InputError(f"could not load {source}: {error}") from error
    missing = sorted(report["missing_keys"])
    if lost := [key for key in missing if "pooler." not in key and "num_batches_tracked" not in key]:
        raise InputError(f"could not load {source}: its checkpoint has no weights for {lost[0]}")
    settings = json.loads(network.config.to_json_string(use_diff=False))
    pooled = not any("pooler." in key for key in missing)
    adapter = HuggingFaceAdapter({"kind": "hf", "name": name, "config": settings, "pooled": pooled})
    network.float().eval()
    return at_usual_size(
        lambda size: Backbone(network, size, adapter=adapter, **normalisation), own_size, image_size
    )


def _measure(processor: Any) -> tuple[int, dict[str, Any]]:
    """A processor's image size, mean and std, from what it does to plain colours.

    Processors spell these settings in many ways, but all of them are linear in the pixels.
    """
    images = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    values = np.asarray(processor(images, return_tensors="pt")["pixel_values"], np.float64)
    size = values.shape[-1]
    black, white, red = values[..., size // 2, size // 2]
    if red[0] == black[0]:
        raise InputError("its image processor does not keep the channels in RGB order")
    std = 1 / (white - black)
    return size, {"mean": (-black * std).round(6).tolist(), "std": std.round(6).tolist()}


def _call(network: Any, x: Tensor, **options: bool) -> Any:
    resized = x.shape[-1] != getattr(network.config, "image_size", None)
    if resized and "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
        options["interpolate_pos_encoding"] = True
    return network(pixel_values=x, return_dict=True, **options)


def _is_dinov2(network: Any) -> bool:
    return network.config.model_type in ("dinov2", "dinov2_with_registers")


def _layers(network: nn.Module) -> Any:
    return next(part for part in network.modules() if isinstance(part, nn.ModuleList))


def _dinov2(network: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """The last and the early class token. After the last attention, the other tokens are not computed."""
    layers, tokens = _layers(network), network.embeddings(x)
    for index, layer in enumerate(layers):
        if index == len(layers) // 4:
            early = layer.norm1(tokens[:, 0])
        if index < len(layers) - 1:
            tokens = _first(layer(tokens))
    token = tokens[:, 0] + layer.layer_scale1(_first(layer.attention(layer.norm1(tokens)))[:, 0])
    return network.layernorm(token + layer.layer_scale2(layer.mlp(layer.norm2(token)))), early


def _first(output: Any) -> Any:
    """Layers return a tuple in some versions of transformers."""
    return output[0] if isinstance(output, tuple) else output


def _import_transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise InputError("an hf backbone needs the transformers package: pip install transformers") from error
    return transformers
