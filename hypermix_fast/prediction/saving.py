"""A saved classifier: a model folder, with classifier.npz beside the model's own files."""

import json
import zipfile
from contextlib import nullcontext
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.outputs import CONFIG, EXAMPLES, Output, claim
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.engines.engine import is_export
from hypermix_fast.engines.onnx import folder as files
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.models.config import check_header, header
from hypermix_fast.prediction.adaptation import Adaptation
from hypermix_fast.prediction.examples import UNKNOWN, Examples, hashes_of_features
from hypermix_fast.prediction.state import Lesson, State
from hypermix_fast.prediction.support import AdaptedSupport
from hypermix_fast.prediction.threshold import ORIGINS, Threshold

_ARRAYS = ("features", "labels", "probe_features", "probe_logits")
_PROBES = 4
_TOLERANCE = 5e-3  # wide enough for another device's rounding, and too narrow for other weights


def is_saved_classifier(model: object) -> bool:
    """Whether `model` is the folder of a saved classifier."""
    return is_path(model) and Path(str(model), EXAMPLES).is_file()


def write_classifier(folder: StrPath | Output, state: State, overwrite: bool) -> None:
    """On an export this also writes classifier.onnx. Without onnx it cannot, so it refuses to drop one."""
    engine = state.support.engine
    single_file = is_export(engine) and find_spec("onnx") is not None
    with nullcontext(folder) if isinstance(folder, Output) else claim(folder) as output:
        output.check((CONFIG, EXAMPLES), overwrite=overwrite)
        if is_export(engine) and not single_file and (output.folder / files.CLASSIFIER).exists():
            raise InputError(f"rewriting {output.folder / files.CLASSIFIER} needs onnx: pip install onnx")
        with output.replace(last=EXAMPLES) as scratch:
            # The model is copied, as a path or a timm name could mean other weights later, or none.
            engine.copy_model(scratch)
            write_state(scratch, state, single_file)


def write_state(folder: Path, state: State, single_file: bool) -> None:
    """Write classifier.npz, and perhaps classifier.onnx, beside the files of the state's model."""
    engine, lesson, (value, source, origin) = state.support.engine, state.lesson, state.threshold
    names, arrays = _pack(lesson.examples, "")
    config = header("classifier") | {"classes": lesson.examples.classes, "names": names}
    config |= {"image_size": engine.image_size, "score": state.support.score, "keep": lesson.keep}
    config |= {"threshold": value, "threshold_source": source, "threshold_origin": origin}
    config |= {"adapt": lesson.adapt, "temperature": state.support.temperature}
    config["backbone"] = _backbone_file(engine)
    if lesson.negatives:
        config["negative_names"], more = _pack(lesson.negatives, "negative_")
        arrays |= more
    if isinstance(state.support, AdaptedSupport):
        # The fitted arrays are saved, so that no later change to the fitting can change this file's answers.
        arrays |= {f"adapted_{name}": array for name, array in vars(state.support.adaptation).items()}
    probes = _probe_features(engine)
    np.savez(
        folder / EXAMPLES,
        config=np.frombuffer(json.dumps(config | {"arrays": list(arrays)}).encode(), np.uint8),
        counted=state.counted,
        calibrated_on=lesson.calibrated_on,
        probe_features=probes,
        probe_logits=_probe_logits(engine, probes, lesson.examples.features),
        **arrays,
    )
    if single_file:
        from hypermix_fast.prediction.baking import write_single_file

        write_single_file(folder, state)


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
                names = {
                    *_ARRAYS,
                    *(["counted", "calibrated_on", *config["arrays"]] if config["format"] > 1 else ()),
                }
                return config, {name: file[name] for name in names}
        except (InputError, MemoryError):
            raise
        except Exception as error:  # A damaged zip file can raise nearly anything.
            raise InputError(f"{path} is truncated or damaged: {error}") from error


def restore_state(engine: Engine, config: dict[str, Any], arrays: dict[str, Any], folder: StrPath) -> State:
    """Rebuild what was saved, once `engine` has computed what the saved model did. An fp32 export passes."""
    features, probes = arrays["features"], arrays["probe_features"]
    # In int8 or fp16, one graph can round quite differently on another machine, so its checksum comes first.
    same_file = config.get("backbone") and config["backbone"] == _backbone_file(engine)
    if not (
        (same_file or _close(_probe_features(engine), probes))
        and features.shape[1] in (engine.dim, engine.dim + engine.early_dim)
        and _close(_probe_logits(engine, probes, features), arrays["probe_logits"])
    ):
        raise InputError(f"the classifier in {folder} was fitted with a different model: fit it again")
    if config["format"] == 1:  # Nothing adapted, and every image counted, copies too.
        examples = Examples(
            features, arrays["labels"], config["classes"], config["names"], hashes_of_features(features)
        )
        lesson, counted = Lesson(examples, None, config["keep"], False), np.arange(len(features))
    else:
        examples, counted = _unpack(config, arrays, "", config["classes"]), arrays["counted"]
        negatives = _unpack(config, arrays, "negative_", [UNKNOWN]) if "negative_names" in config else None
        lesson = Lesson(examples, negatives, config["keep"], config["adapt"], arrays["calibrated_on"])
    support, source = (
        lesson.support(engine, counted, config["score"] == "adapted"),
        config["threshold_source"],
    )
    if support.score != config["score"]:
        raise InputError(
            f"the classifier in {folder} scores by {config['score']}, and this model by {support.score}, so "
            "its threshold would not hold: fit it again"
        )
    # These fill cached properties, so that loading fits nothing.
    if "temperature" in config:
        vars(support)["temperature"] = config["temperature"]
    if isinstance(support, AdaptedSupport):
        fitted = {field.name: arrays[f"adapted_{field.name}"] for field in fields(Adaptation)}
        vars(support)["adaptation"] = Adaptation(tuple(fitted.pop("widths").tolist()), **fitted)
    threshold = Threshold(config["threshold"], source, config.get("threshold_origin", ORIGINS[source]))
    return State(lesson, counted, support, threshold)


def _pack(examples: Examples, prefix: str) -> tuple[list[str], dict[str, Any]]:
    """Names and arrays. A classifier gets shared, so it does not give away its author's home folder."""
    paths, home = list(map(Path, examples.names)), Path.home()
    in_home = [path.is_relative_to(home) for path in paths]
    names = [
        path.relative_to(home).as_posix() if inside else name
        for name, path, inside in zip(examples.names, paths, in_home, strict=True)
    ]
    arrays = {"features": examples.features, "labels": examples.labels, "hashes": examples.hashes}
    return names, {prefix + name: array for name, array in (arrays | {"in_home": in_home}).items()}


def _unpack(config: dict[str, Any], arrays: dict[str, Any], prefix: str, classes: list[str]) -> Examples:
    features, labels, hashes, in_home = (
        arrays[prefix + name] for name in ("features", "labels", "hashes", "in_home")
    )
    pairs = zip(config[prefix + "names"], in_home, strict=True)
    return Examples(
        features,
        labels,
        classes,
        [str(Path.home() / name) if inside else name for name, inside in pairs],
        hashes,
    )


def _backbone_file(engine: Any) -> Any:
    """The size and checksum of an export's backbone, or None for any other engine."""
    return engine.config["files"][files.BACKBONE] if is_export(engine) else None


def _probe_features(engine: Engine) -> Floats:
    """The features of a few fixed patterns of coloured stripes."""
    image, y, x, channel = np.indices((_PROBES, engine.image_size, engine.image_size, 3), sparse=True)
    return engine.embed_exactly(
        ((x * (3 + image) + y * (5 * channel + image**2) + 80 * channel) % 256).astype(np.uint8)
    )


def _probe_logits(engine: Engine, probes: Floats, features: Floats) -> Floats:
    """The patterns and a few support images, each as a class and as a query."""
    both = np.concatenate([probes, features[:_PROBES, : engine.dim]])
    rows: Indices = np.arange(len(both))[None]
    return engine.score_episodes(engine.encode(both), rows[..., None], rows, "logits")[0]


def _close(new: Floats, old: Floats) -> bool:
    return new.shape == old.shape and bool(np.linalg.norm(new - old) <= _TOLERANCE * np.linalg.norm(old))
