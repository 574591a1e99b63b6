"""What is known about a model without torch: its config.json, and the names of backbone sources."""

from pathlib import Path
from typing import Any

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath, read_json
from hypermix_fast.common.outputs import CHECKPOINT, CONFIG

FORMAT = 2

# "PREFIX:NAME" is opened by `open_named(source, image_size)` in the module that is listed here. If that gives
# its network an adapter of its own, the module's `ADAPTER(description)` makes it again for a saved model.
SOURCES = {
    "timm": "timm_models",
    "hf": "hf_models",
    "cifar": "foreign",
    "mini-imagenet": "foreign",
}

# A float image with no value above this is in 0..1, not in 0..255. Bicubic resizing overshoots 1 a little.
UNIT_RANGE_LIMIT = 1.5

# With a base correction, a query's vector ends in this many times the amount that is added to its cosines.
QUERY_TERM_GAIN = 16.0

_KINDS = {
    "model": "a saved model",
    "export": "an ONNX export",
    "checkpoint": "a training checkpoint",
    "classifier": "a saved classifier",
    "reproduction": "the output of reproduce",
}


def is_source_name(model: object) -> bool:
    """Whether this is a name such as "timm:NAME", and not a folder."""
    prefix, colon, _ = str(model).partition(":") if isinstance(model, str | Path) else ("", "", "")
    return bool(colon) and prefix in SOURCES


def learned_from(history: dict[str, Any]) -> dict[str, Any]:
    """The part of a model's history that stays true when its head is replaced."""
    return {key: history[key] for key in ("training_classes", "training_images") if key in history}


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
    if (kind := str(config.get("kind"))) not in kinds:
        advice = ": give the model that it was exported from" if kind == "export" and "model" in kinds else ""
        needed = " or ".join(_KINDS[name] for name in kinds)
        raise InputError(f"{path} is {_KINDS.get(kind, repr(kind))}, but {needed} is needed here{advice}")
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
