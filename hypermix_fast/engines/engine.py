"""Opening any kind of model as an engine."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.models.config import is_source_name, read_config

if TYPE_CHECKING:
    from torch import nn

    from hypermix_fast.models.heads import HeadSource


class HasEngine(Protocol):
    """Such as a `FewShotClassifier`."""

    @property
    def engine(self) -> Engine: ...


ModelSource: TypeAlias = "StrPath | nn.Module | Engine | HasEngine"


def open_engine(
    model: ModelSource,
    *,
    device: str = "auto",
    image_size: int | None = None,
    head: "HeadSource | None" = None,
    precision: str | None = None,
) -> Engine:
    """Open any kind of model. A module is copied, so the engine and its owner cannot affect each other.

    Args:
        model: A saved or exported folder, a saved classifier, a name such as "timm:NAME", a `HyperMix`, a
            `Backbone`, another module, an `EpisodeScorer` or a `FewShotClassifier`.
        device: Where to run. With "auto", an open engine stays where it is, and others use a GPU if they can.
        image_size: The side of the images, if not the model's own. A bare module needs it.
        head: A head to use in place of the model's: the name of one that needs no training, or a `Head`.
        precision: The backbone's: "auto" (the default), "fp32", "fp16" or "bf16". An export has its own, and
            naming "fp32" for an fp32 export keeps it from using TF32.
    """
    source: Any = engine_of(model) or model
    if isinstance(source, Engine):
        unchanged = device == "auto" and head is None and precision is None
        if unchanged and image_size in (None, source.image_size):
            return source
    if is_export(source):
        return _open_export(source, device, image_size, head, precision)
    from hypermix_fast.engines.torch_engine import open_torch_engine

    return open_torch_engine(source, device, image_size, head, precision)


def engine_of(model: object) -> Engine | None:
    """The engine that `model` is, or that it holds."""
    return next((part for part in (model, getattr(model, "engine", None)) if isinstance(part, Engine)), None)


def is_export(model: Any) -> bool:
    """Whether this is an exported folder, or an object that runs one. It does not import torch."""
    if not is_path(model):
        return hasattr(engine_of(model), "provider")
    if Path(model).suffix == ".onnx" and Path(model).is_file():
        raise InputError(f"{model} is one graph of an export: give its folder, {Path(model).parent}")
    if is_source_name(model) or Path(model).is_file():
        return False
    return bool(read_config(model, "model", "export")["kind"] == "export")


def _open_export(
    source: Any, device: str, image_size: int | None, head: Any, precision: str | None
) -> Engine:
    from hypermix_fast.engines.onnx.scorer import EpisodeScorer

    options: dict[str, Any] = {"device": device, "exact": None}
    if isinstance(source, EpisodeScorer):
        runtime = source.runtime
        options = {"device": runtime.device if device == "auto" else device, "exact": source.exact}
        source, options["threads"] = source.folder, runtime.threads
    config = read_config(source, "export")
    if precision == "fp32" == config.get("precision"):
        options["exact"] = True
    scorer = EpisodeScorer(source, **options)
    fixed = {
        "head": (head is not None, config["head"]),
        "precision": (precision not in (None, "auto", scorer.precision), scorer.precision),
        "image size": (image_size not in (None, scorer.image_size), f"{scorer.image_size} px"),
    }
    for name, (changed, value) in fixed.items():
        if changed:
            raise InputError(
                f"an exported model's {name} ({value}) is fixed: use the saved model, or export it again"
            )
    return scorer
