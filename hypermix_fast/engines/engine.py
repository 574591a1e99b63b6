"""What runs a model for the evaluator: torch, or ONNX Runtime."""

from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats, check_finite
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.progress import track
from hypermix_fast.data import ImageSet
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.batches import one_ahead
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.models.config import TIMM, read_config

if TYPE_CHECKING:
    from torch import nn

_CHUNK_BYTES = 2**24


@runtime_checkable
class Engine(Protocol):
    """Embeds images, and scores batches of episodes given as indices into its embeddings."""

    name: str  # what really runs
    image_size: int
    default_score: str
    history: dict[str, Any]

    def embed(self, images: NDArray[Any]) -> Floats:
        """Any number of images [n, H, W, 3] in 0..255, uint8 or float -> features [n, D]."""

    def encode(self, features: Floats) -> Any:
        """Run the head's per-image part on features [n, D]. The result is a table for `score_episodes`."""

    def score_episodes(
        self, table: Any, support: Indices, queries: Indices, output: str, labels: Floats | None = None
    ) -> tuple[Floats, Indices]:
        """Score queries [E, Q] against support [E, N, K], or support [E, S] with soft labels [E, S, N].

        `output` is a score of the logits, giving [E, Q], or "logits", giving [E, Q, N]. The predictions
        [E, Q] come second. Memory stays bounded for any E.
        """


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


def embed_images(
    engine: Engine, images: ImageSet, indices: Indices | None = None, progress: bool = False
) -> Floats:
    """Decode and embed these images, or all, a chunk at a time: [len(indices), D]."""
    chosen = np.arange(len(images)) if indices is None else indices
    step = min(1024, max(1, _CHUNK_BYTES // (3 * engine.image_size**2 * 64)) * 64)
    parts = []
    loads = (
        partial(images.load, chosen[start : start + step], engine.image_size)
        for start in range(0, len(chosen), step)
    )
    with track("Embedding images", len(chosen), progress) as advance:
        for pixels in one_ahead(loads):
            parts.append(engine.embed(pixels))
            advance(len(parts[-1]))
    features = np.concatenate(parts)
    check_finite(features, lambda rows: images.names(chosen[rows]))
    return features


def _is_export(model: object) -> bool:
    if not is_path(model) or str(model).startswith(TIMM):
        return False
    return bool(read_config(str(model), "model", "export")["kind"] == "export")
