"""A saved classifier: a model folder, with classifier.npz beside the model's own files."""

import json
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath, write_json
from hypermix_fast.common.outputs import CONFIG, EXAMPLES, claim
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.engine import Engine
from hypermix_fast.engines.onnx import folder as exported
from hypermix_fast.models.config import check_header, header
from hypermix_fast.prediction.support import Support

_PROBES = 4
_TOLERANCE = 5e-3  # Another device's rounding passes, and other weights do not.


def write_classifier(folder: StrPath, support: Support, settings: dict[str, Any], overwrite: bool) -> None:
    text = json.dumps(header("classifier") | settings | {"image_size": support.engine.image_size})
    with claim(folder) as output:
        output.check((CONFIG, EXAMPLES), overwrite=overwrite)
        probes = _probe_features(support.engine)
        with output.replace(last=EXAMPLES) as scratch:
            _copy_model(support.engine, scratch)
            np.savez(
                scratch / EXAMPLES,
                config=np.frombuffer(text.encode(), np.uint8),
                features=support.features,
                labels=support.labels,
                probe_features=probes,
                probe_logits=_probe_logits(support.engine, probes, support.features),
            )


def read_classifier(folder: StrPath) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings and the arrays."""
    path = Path(folder) / EXAMPLES
    if not path.is_file():
        raise InputError(f"{folder} is not a saved classifier: it has no {EXAMPLES}")
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            config = json.loads(file["config"].tobytes())
            arrays = {name: file[name] for name in ("features", "labels", "probe_features", "probe_logits")}
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is truncated or damaged: {error}") from error
    return check_header(config, path, "classifier"), arrays


def check_same_model(engine: Engine, arrays: dict[str, Any], folder: StrPath) -> None:
    """Go by what the model computes, so that a copy or an fp32 export of it passes."""
    features, probes = arrays["features"], arrays["probe_features"]
    if not (
        _close(_probe_features(engine), probes)
        and _close(_probe_logits(engine, probes, features), arrays["probe_logits"])
    ):
        raise InputError(f"the classifier in {folder} was fitted with a different model: fit it again")


def _copy_model(engine: Any, folder: Path) -> None:
    """A path or a timm name could mean other weights later, or none. A caller's own engine has no files."""
    if hasattr(engine, "folder"):
        # Its baked classifier.onnx would answer for other classes.
        files = {name: file for name, file in engine.config["files"].items() if name != exported.CLASSIFIER}
        for name, record in files.items():
            exported.check_content(engine.folder / name, record)
            shutil.copyfile(engine.folder / name, folder / name)
        write_json(folder / CONFIG, engine.config | {"files": files})
    elif hasattr(engine, "backbone"):
        from hypermix_fast.models.hypermix import HyperMix
        from hypermix_fast.models.saving import write_model

        model = HyperMix(engine.backbone, engine.head, engine.default_score)
        model.history = engine.history
        write_model(model, folder)


def _probe_features(engine: Engine) -> Floats:
    """The features of a few fixed patterns of coloured stripes."""
    image, y, x, channel = np.indices((_PROBES, engine.image_size, engine.image_size, 3), sparse=True)
    return engine.embed(
        ((x * (3 + image) + y * (5 * channel + image**2) + 80 * channel) % 256).astype(np.uint8)
    )


def _probe_logits(engine: Engine, probes: Floats, features: Floats) -> Floats:
    """The patterns and a few support images, each as a class and as a query."""
    both = np.concatenate([probes, features[:_PROBES]])
    rows: Indices = np.arange(len(both))[None]
    return engine.score_episodes(engine.encode(both), rows[..., None], rows, "logits")[0]


def _close(new: Floats, old: Floats) -> bool:
    return new.shape == old.shape and bool(np.linalg.norm(new - old) <= _TOLERANCE * np.linalg.norm(old))
