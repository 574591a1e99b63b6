"""What evaluation and prediction need from whatever runs a model."""

from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.resizing import Resize

FORKED_CUDA = (
    "CUDA cannot run in a process that was forked after its parent used it: "
    'start workers with multiprocessing.get_context("spawn"), or pass device="cpu"'
)


@runtime_checkable
class Engine(Protocol):
    """Embeds images, and scores episodes whose images are given as row numbers of those embeddings.

    Threads may share an engine, and it can be pickled. A `score` is the name of a score of the logits, which
    gives one number a query, or "logits", which gives N. The nearest classes are returned beside it.
    """

    name: str  # What really runs, such as "torch cuda fp16".
    resize: Resize
    image_size: int  # The same as `resize.size`.
    dim: int  # The number of features.
    hardware: str  # "cuda" or "cpu": whose batch sizes suit it.
    early_dim: int  # The number of a ViT's features from an early block, or 0.
    head_name: str  # A built-in head's name, or the class name of any other.
    default_score: str
    history: dict[str, Any]
    fits_classes_apart: bool  # Whether a class's weights depend on its own images alone.

    def expect(self, count: int) -> None:
        """Announce how many images are about to be embedded. A long job can repay more preparation."""

    def use_cache(self) -> None:
        """From now on, keep features on disk and reuse them. A GPU is too fast to gain, so it does not."""

    def embed(self, images: NDArray[Any], early: bool = False) -> Floats:
        """Any number of images [n, H, W, 3] -> features [n, D], followed by `early_dim` more if `early`."""

    def embed_exactly(self, images: NDArray[Any], early: bool = False) -> Floats:
        """The same, in the widest precision that the model has, whatever `embed` uses for speed."""

    def encode(self, features: Floats) -> Any:
        """Run the head's per-image part on features [n, D]. The resulting table stays on the device."""

    def query_vectors(self, features: Floats) -> Floats:
        """The head's vectors [n, C] for queries with these features [n, D]."""

    def score_episodes(
        self, table: Any, support: Indices, queries: Indices, score: str, labels: Floats | None = None
    ) -> tuple[Floats, Indices]:
        """Score queries [E, Q] against support [E, N, K], or support [E, S] with soft labels [E, S, N].

        Memory stays bounded for any E.
        """

    def class_weights(self, table: Any, support: Indices, labels: Floats) -> Floats:
        """One episode's support [S] and soft labels [S, N] -> weights [N, C+1], with the bias last."""

    def to_device(self, weights: Floats) -> Any:
        """Put weights [N, C+1] where `score_queries` reads them."""

    def score_queries(self, weights: Any, table: Any, queries: Indices, score: str) -> tuple[Floats, Indices]:
        """Score queries [Q] against the result of `to_device`."""

    def describe(self) -> dict[str, Any]:
        """What a report records: the `network`, a digest of the `weights`, `mirror` and `precision`."""

    def copy_model(self, folder: Path) -> None:
        """Write the model's files into an empty folder, which `open_engine` can then open."""
