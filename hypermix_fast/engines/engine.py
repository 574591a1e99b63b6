"""Opening any kind of model as an engine."""

from typing import TYPE_CHECKING, TypeAlias

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.engines.embedding import embed_images
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.models.config import TIMM, read_config

if TYPE_CHECKING:
    from torch import nn

__all__ = ["Engine", "ModelSource", "embed_images", "open_engine"]

ModelSource: TypeAlias = "StrPath | nn.Module | Engine"


def open_engine(
    model: ModelSource,
    *,
    device: str = "auto",
    image_size: int | None = None,
    head: str | None = None,
    precision: str | None = None,
) -> Engine:
    """Open a saved folder, an exported folder, "timm:NAME", a HyperMix model, or any backbone module."""
    if isinstance(model, Engine):
        engine = model
    elif _is_export(model):
        from hypermix_fast.engines.onnx.scorer import EpisodeScorer

        engine = EpisodeScorer(str(model), device=device)
    else:
        from hypermix_fast.engines.torch_engine import open_torch_engine

        return open_torch_engine(model, device, image_size, head, precision or "fp32")
    if head or precision or image_size not in (None, engine.image_size):
        raise InputError(
            f"an exported model's head, precision and image size ({engine.image_size} px) are fixed: "
            "use the saved model, or export it again"
        )
    return engine


def _is_export(model: object) -> bool:
    if not is_path(model) or str(model).startswith(TIMM):
        return False
    return bool(read_config(str(model), "model", "export")["kind"] == "export")
