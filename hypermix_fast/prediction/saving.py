"""A saved classifier: a model folder, with classifier.npz beside the model's own files."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.outputs import CONFIG, EXAMPLES, claim
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.models.config import check_header, header
from hypermix_fast.prediction.examples import Examples, hashes_of_features
from hypermix_fast.prediction.state import State
from hypermix_fast.prediction.threshold import ORIGINS, Threshold

_ARRAYS = ("features", "labels", "probe_features", "probe_logits")
_ARRAYS_SINCE_FORMAT_2 = ("hashes", "counted", "in_home")
_PROBES = 4
_TOLERANCE = 5e-3  # wide enough for another device's rounding, and too narrow for other weights


def is_saved_classifier(model: object) -> bool:
    """Whether `model` is the folder of a saved classifier."""
    return is_path(model) and Path(str(model), EXAMPLES).is_file()


def write_classifier(folder: StrPath, state: State, overwrite: bool) -> None:
    engine, examples = state.support.engine, state.examples
    # A classifier gets shared, so it does not give away the name of its author's home folder.
    paths, home = list(map(Path, examples.names)), Path.home()
    in_home = [path.is_relative_to(home) for path in paths]
    names = [
        path.relative_to(home).as_posix() if inside else name
        for name, path, inside in zip(examples.names, paths, in_home, strict=True)
    ]
    value, source, origin = state.threshold
    config = header("classifier") | {"classes": examples.classes, "names": names}
    config |= {"image_size": engine.image_size, "score": state.support.score, "keep": state.keep}
    config |= {"threshold": value, "threshold_source": source, "threshold_origin": origin}
    with claim(folder) as output:
        output.check((CONFIG, EXAMPLES), overwrite=overwrite)
        probes = _probe_features(engine)
        with output.replace(last=EXAMPLES) as scratch:
            # The model is copied, as a path or a timm name could mean other weights later, or none.
            engine.copy_model(scratch)
            np.savez(
                scratch / EXAMPLES,
                config=np.frombuffer(json.dumps(config).encode(), np.uint8),
                features=examples.features,
                labels=examples.labels,
                hashes=examples.hashes,
                counted=state.counted,
                in_home=in_home,
                probe_features=probes,
                probe_logits=_probe_logits(engine, probes, examples.features),
            )


def read_classifier(folder: StrPath) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings and the arrays."""
    path = Path(folder) / EXAMPLES
    if not is_saved_classifier(folder):
        raise InputError(f"{folder} is not a saved classifier: it has no {EXAMPLES}")
    with path.open("rb") as stream:
        try:
            if zipfile.ZipFile(stream).testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
            with np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
                config = check_header(json.loads(file["config"].tobytes()), path, "classifier")
                names = _ARRAYS + (_ARRAYS_SINCE_FORMAT_2 if config["format"] > 1 else ())
                return config, {name: file[name] for name in names}
        except (InputError, MemoryError):
            raise
        except Exception as error:  # A damaged zip file can raise nearly anything.
            raise InputError(f"{path} is truncated or damaged: {error}") from error


def restore_state(engine: Engine, config: dict[str, Any], arrays: dict[str, Any], folder: StrPath) -> State:
    """Rebuild what was saved, once `engine` has computed what the saved model did. An fp32 export passes."""
    features, probes, names = arrays["features"], arrays["probe_features"], config["names"]
    if not (
        _close(_probe_features(engine), probes)
        and _close(_probe_logits(engine, probes, features), arrays["probe_logits"])
    ):
        raise InputError(f"the classifier in {folder} was fitted with a different model: fit it again")
    if config["format"] == 1:  # Every image counted, copies too.
        hashes, counted = hashes_of_features(features), np.arange(len(features))
    else:
        hashes, counted = arrays["hashes"], arrays["counted"]
        for row in np.flatnonzero(arrays["in_home"]):
            names[row] = str(Path.home() / names[row])
    examples = Examples(features, arrays["labels"], config["classes"], names, hashes)
    support, source = examples.fitted(engine, counted), config["threshold_source"]
    if support.score != config["score"]:
        raise InputError(
            f"the classifier in {folder} scores by {config['score']}, and this model by {support.score}, so "
            "its threshold would not hold: fit it again"
        )
    threshold = Threshold(config["threshold"], source, config.get("threshold_origin", ORIGINS[source]))
    return State(examples, counted, support, config["keep"], threshold)


def _probe_features(engine: Engine) -> Floats:
    """The features of a few fixed patterns of coloured stripes."""
    image, y, x, channel = np.indices((_PROBES, engine.image_size, engine.image_size, 3), sparse=True)
    return engine.embed_exactly(
        ((x * (3 + image) + y * (5 * channel + image**2) + 80 * channel) % 256).astype(np.uint8)
    )


def _probe_logits(engine: Engine, probes: Floats, features: Floats) -> Floats:
    """The patterns and a few support images, each as a class and as a query."""
    both = np.concatenate([probes, features[:_PROBES]])
    rows: Indices = np.arange(len(both))[None]
    return engine.score_episodes(engine.encode(both), rows[..., None], rows, "logits")[0]


def _close(new: Floats, old: Floats) -> bool:
    return new.shape == old.shape and bool(np.linalg.norm(new - old) <= _TOLERANCE * np.linalg.norm(old))
