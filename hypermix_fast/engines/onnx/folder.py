"""The files of an exported folder, and the sizes and checksums that detect a damaged or swapped one."""

import hashlib
from pathlib import Path
from typing import Any

from hypermix_fast.common.errors import InputError

BACKBONE = "backbone.onnx"
WINOGRAD = "backbone-cpu.onnx"
FUSED = "backbone-cuda.onnx"
HYPERNETWORK = "hypernetwork.onnx"
HEAD = "head.onnx"
QUERIES = "queries.onnx"
CLASSIFIER = "classifier.onnx"

PRECISIONS = ("fp32", "fp16", "int8")
SCORE_OUTPUTS = ("msp", "log_odds", "top_logit", "entropy", "energy", "log_entropy")
# The heads that fit each class from its own images alone. Later formats record it in the config.
APART_IN_FORMAT_1 = ("residual", "mlp", "cosine", "protonet")


def fingerprint(path: Path) -> dict[str, Any]:
    with path.open("rb") as stream:
        return {"bytes": path.stat().st_size, "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}


def check_size(path: Path, record: dict[str, Any]) -> None:
    if not path.is_file():
        raise InputError(f"{path} is missing: copy the whole exported folder")
    if (size := path.stat().st_size) != record["bytes"]:
        raise InputError(
            f"{path} is truncated or from another export: it has {size:,} bytes, not {record['bytes']:,}"
        )


def check_content(path: Path, record: dict[str, Any]) -> None:
    check_size(path, record)
    if fingerprint(path) != record:
        raise InputError(
            f"{path} is damaged or from another export: its checksum is not the one in the config"
        )
