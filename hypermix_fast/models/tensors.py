"""Safetensors files that carry a config and a checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.models.config import check_header
from hypermix_fast.models.heads import ResidualHead


def write_tensors(path: Path, tensors: Mapping[str, Tensor], config: dict[str, Any]) -> None:
    # Fresh copies, because safetensors refuses channels-last and shared memory.
    copies = {
        key: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, t in tensors.items()
    }
    path.touch()
    mode = path.stat().st_mode
    try:
        # One entry, because several would be written in random order, and our header must come first.
        save_file(copies, path, {"config": json.dumps(config | {"checksum": _checksum(copies)})})
    except SafetensorError as error:
        raise OSError(f"could not write {path.name}: {error}") from error
    path.chmod(mode)  # safetensors makes its files private, whatever the umask.


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors and the config of a file of this `kind`: "model" or "checkpoint"."""
    try:
        with safe_open(path, "pt") as file:
            config = check_header(json.loads((file.metadata() or {}).get("config", "null")), path, kind)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, FileNotFoundError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is missing, truncated or damaged: {error}") from error
    if config["format"] > 1 and config.pop("checksum", None) != _checksum(tensors):
        raise InputError(f"{path} is damaged: its weights do not match the checksum that was saved with them")
    return tensors, config


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(raw_bytes(tensors[key]), checksum)
    return checksum


def load_state(module: nn.Module, tensors: Mapping[str, Tensor], path: StrPath) -> None:
    """Load all of a module's tensors, or none of them."""
    for name, part in module.named_modules():
        if isinstance(part, ResidualHead):
            part.make_room(tensors, f"{name}.")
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
