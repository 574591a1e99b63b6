"""Saved folders: model.safetensors and config.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath, write_json
from hypermix_fast.common.outputs import CONFIG, WEIGHTS, claim
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.config import TIMM, check_header, header, read_config
from hypermix_fast.models.heads import HEADS
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.networks import build_network, describe_network, timm_backbone


def save(model: HyperMix, folder: StrPath, *, overwrite: bool = False) -> None:
    with claim(folder) as output:
        output.check((CONFIG, WEIGHTS), overwrite=overwrite)
        with output.replace(last=CONFIG) as scratch:
            write_model(model, scratch)


def write_model(model: HyperMix, folder: Path) -> None:
    """Write the model's two files into a scratch folder."""
    if HEADS.get(getattr(model.head, "kind", "")) is not type(model.head):
        raise InputError(
            f"load() could not rebuild your own {type(model.head).__name__}: save its state_dict()"
        )
    config = header("model") | describe(model)
    write_tensors(folder / WEIGHTS, model.state_dict(), config)
    write_json(folder / CONFIG, config)


def describe(model: HyperMix) -> dict[str, Any]:
    backbone = model.backbone
    return {
        "network": describe_network(backbone),
        "preprocessing": backbone.preprocessing(),
        "stages": backbone.stages,
        "mirror": backbone.mirror,
        "head": getattr(model.head, "kind", type(model.head).__name__),
        "score": model.score,
        "history": model.history,
    }


def load(source: StrPath, *, image_size: int | None = None, network: nn.Module | None = None) -> HyperMix:
    """Open a saved folder, or "timm:NAME" (that backbone with cosine prototypes), on the CPU in eval mode.

    A model trained on your own module needs a fresh instance of it as `network`.
    """
    # Building a network draws random weights, which must not move the caller's random state.
    with torch.random.fork_rng(devices=[]):
        if str(source).startswith(TIMM):
            return HyperMix(timm_backbone(str(source).removeprefix(TIMM), image_size), "cosine").eval()
        folder = Path(source)
        config = read_config(folder, "model")
        tensors, saved = read_tensors(folder / WEIGHTS, "model")
        if changed := [key for key, value in saved.items() if config.get(key) != value]:
            raise InputError(
                f"the {CONFIG} in {folder} is damaged, or it and {WEIGHTS} come from different models: "
                f"they differ in {', '.join(changed)}"
            )
        model = _build(config, network)
        load_state(model, tensors, folder / WEIGHTS)
        return model.resize(image_size).eval()


def _build(config: dict[str, Any], network: nn.Module | None) -> HyperMix:
    description, pre = config["network"], config["preprocessing"]
    backbone = Backbone(
        build_network(description, pre["image_size"]) if network is None else network,
        pre["image_size"],
        mean=pre["mean"],
        std=pre["std"],
        stages=config["stages"],
        mirror=config["mirror"],
        timm_name=description["name"] if description["kind"] == "timm" else None,
    )
    model = HyperMix(backbone, config["head"], config["score"])
    model.history = config["history"]
    return model


def load_state(module: nn.Module, tensors: Mapping[str, Tensor], path: StrPath) -> None:
    """Load all of a module's tensors, or none of them."""
    check_fit(module.state_dict(), tensors, path)
    module.load_state_dict(tensors)


def check_fit(own: Mapping[str, Tensor], tensors: Mapping[str, Tensor], path: StrPath) -> None:
    problems = {
        "lacks": own.keys() - tensors.keys(),
        "has an unexpected": tensors.keys() - own.keys(),
        "has another shape for": {
            key for key in own.keys() & tensors.keys() if own[key].shape != tensors[key].shape
        },
        "has NaN or infinity in": {key for key, tensor in tensors.items() if not tensor.isfinite().all()},
    }
    for problem, keys in problems.items():
        if keys:
            more = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise InputError(f"{path} does not fit the network: it {problem} {min(keys)}{more}")


def write_tensors(path: Path, tensors: Mapping[str, Tensor], config: dict[str, Any]) -> None:
    # Fresh copies, because safetensors refuses channels-last and shared memory.
    copies = {
        key: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, t in tensors.items()
    }
    path.touch()
    mode = path.stat().st_mode
    try:
        save_file(copies, path, {"config": json.dumps(config)})
    except SafetensorError as error:
        raise OSError(f"could not write {path.name}: {error}") from error
    path.chmod(mode)  # safetensors makes its files private, whatever the umask.


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        with safe_open(path, "pt") as file:
            config = json.loads((file.metadata() or {}).get("config", "null"))
            check_header(config, path, kind)
            return {key: file.get_tensor(key) for key in file.keys()}, config  # noqa: SIM118
    except (SafetensorError, FileNotFoundError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is missing, truncated or damaged: {error}") from error
