"""The config.json of a saved or exported model."""

from pathlib import Path
from typing import Any

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath, read_json
from hypermix_fast.common.outputs import CHECKPOINT, CONFIG

FORMAT = 2
TIMM = "timm:"  # a model name that starts so is a pretrained backbone, not a folder


def header(kind: str) -> dict[str, Any]:
    """The fields that open everything we save."""
    return {"library": "hypermix-fast", "format": FORMAT, "kind": kind}


def check_header(config: Any, path: StrPath, *kinds: str) -> dict[str, Any]:
    """Refuse another program's file, a newer format, and a kind that is not among `kinds`."""
    if not isinstance(config, dict) or config.get("library") != "hypermix-fast":
        raise InputError(f"{path} was not written by hypermix-fast")
    if config.get("format") not in range(1, FORMAT + 1):
        raise InputError(
            f"{path} has format {config.get('format')}, and this version reads up to {FORMAT}: "
            "upgrade hypermix-fast"
        )
    if config.get("kind") not in kinds:
        raise InputError(f"{path} is of kind {config.get('kind')!r}, and this needs {' or '.join(kinds)}")
    return config


def read_config(folder: StrPath, *kinds: str) -> dict[str, Any]:
    """Read the config of a folder of one of `kinds`: "model" (saved) or "export"."""
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"no such model folder: {folder}")
    if not (folder / CONFIG).is_file():
        if (folder / CHECKPOINT).is_file():
            raise InputError(f"{folder} holds an unfinished run: run its command again with --resume")
        raise InputError(f"{folder} is not a model folder: it has no {CONFIG}")
    return check_header(read_json(folder / CONFIG), folder, *kinds)
