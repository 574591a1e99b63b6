"""An exported model in ONNX Runtime. Nothing here imports torch or onnx."""

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats, check_finite
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath
from hypermix_fast.common.outputs import CONFIG
from hypermix_fast.data import ImageSource
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.resizing import Resize
from hypermix_fast.engines.onnx import folder as files
from hypermix_fast.engines.onnx.entropy import log_entropy
from hypermix_fast.engines.onnx.runtime import Graph, choose_runtime
from hypermix_fast.engines.onnx.serving import SupportSet, check_soft_labels, choose_score, score_images
from hypermix_fast.models.config import read_config

# How much goes through at once: what fits a CPU's cache, or what fills a GPU.
_BATCH_PIXELS = {"cpu": 2**16, "cuda": 2**21}
_BATCH_FLOATS = {"cpu": 2**20, "cuda": 2**27}
_SMALL_BATCH = 8
_BATCHES_A_THREAD = 4
# Fewer images than this do not repay reading Winograd's filters, which are four times the size.
_WINOGRAD_IMAGES = 16


class Table(NamedTuple):
    """The hypernetwork's outputs for `rows` images, on the device."""

    codes: Any
    vectors: Any
    rows: int


class EpisodeScorer:
    """Runs an exported folder on "cpu", "cuda" or "cuda:N". Threads may share one scorer.

    `score` and `with_support` take images. `embed`, `encode` and `score_episodes` are the steps
    behind them, as `evaluation.engine.Engine` describes. `name` says which provider really runs.
    """

    def __init__(self, folder: StrPath, *, device: str = "auto", threads: int | None = None) -> None:
        self.config = config = read_config(folder, "export")
        self.folder = Path(folder).absolute()
        try:
            self.resize = Resize(config["preprocessing"]["image_size"], config["preprocessing"]["resize"])
            self.image_size = self.resize.size
            self.fits_classes_apart: bool = config.get(
                "fits_classes_apart", config["head"] in files.APART_IN_FORMAT_1
            )
            self.default_score: str = config["score"]
            self.history: dict[str, Any] = config["history"]
            self.precision: str = config["precision"]
            self.dim: int = config["features"]
            for name in (files.BACKBONE, files.HYPERNETWORK, files.HEAD, files.QUERIES):
                files.check_size(self.folder / name, config["files"][name])
        except (KeyError, TypeError) as error:
            raise InputError(f"{self.folder / CONFIG} is damaged: {error!r}") from error
        if not (self.folder / files.WINOGRAD).exists():  # It is only faster, so it may be left behind.
            config["files"].pop(files.WINOGRAD, None)
        self._runtime = choose_runtime(device, self.precision, threads)
        self._graphs: dict[tuple[str, int | None], Graph] = {}
        self._lock = threading.Lock()
        self.graph(files.HYPERNETWORK)
        self.provider = self._runtime.provider
        self.name = f"onnxruntime {self.provider}"

    def score(
        self, support_images: Any, support_labels: Any, query_images: Any, output: str | None = None
    ) -> tuple[Any, Any]:
        """Score E episodes, which may differ in every size -> (scores, predicted labels).

        Each argument has one entry an episode: S images, their labels, and Q images. Images are paths, Pillow
        images or arrays, of any size. Labels are numbers or text [S], or soft labels [S, N]. The results are
        arrays [E, Q] if `query_images` is an array, and otherwise lists of E arrays [Q].
        """
        return score_images(self, support_images, support_labels, query_images, output)

    def with_support(self, images: Iterable[ImageSource], labels: Any) -> SupportSet:
        """Fit one support set, to score any number of queries against it."""
        return SupportSet(self, images, labels)

    def embed(self, images: NDArray[Any]) -> Floats:
        """Images [n, H, W, 3] of the model's size in 0..255 -> features [n, D]. Floats are rounded."""
        images = _pixels(images, self.image_size)
        cuda = self._runtime.kind == "cuda"
        size = _BATCH_PIXELS[self._runtime.kind] // self.image_size**2
        size = min(256, 1 << max(size, _SMALL_BATCH).bit_length() - 1)
        fast = not cuda and len(images) >= _WINOGRAD_IMAGES and files.WINOGRAD in self.config["files"]
        features = np.empty((len(images), self.dim), np.float32)
        starts, threads = range(0, len(images), size), self._runtime.threads
        # A batch to each thread beats sharing out each op, as no thread waits for another.
        apart = not cuda and threads > 1 and len(starts) >= _BATCHES_A_THREAD * threads
        backbone = self.graph(files.WINOGRAD if fast else files.BACKBONE, 1 if apart else None)

        def run(start: int) -> None:
            batch = images[start : start + size]
            count = len(batch)
            if cuda:  # cuDNN plans afresh for each new shape.
                missing = (_SMALL_BATCH if count <= _SMALL_BATCH else size) - count
                batch = np.pad(batch, [(0, missing), (0, 0), (0, 0), (0, 0)])
            features[start : start + count] = backbone.run({"images": batch}, ["features"])[0][:count]

        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if apart else map)(run, starts))
        return features

    def encode(self, features: Floats) -> Table:
        """Features [n, D] -> a table for `score_episodes`."""
        features = np.asarray(features, np.float32)
        if features.shape[1:] != (self.dim,) or not len(features):
            raise InputError(
                f"features must be [n, {self.dim}] with n at least 1, not {list(features.shape)}"
            )
        check_finite(features)
        graph = self.graph(files.HYPERNETWORK)
        codes, vectors = graph.run({"features": features}, ["codes", "vectors"], keep=True)
        return Table(codes, vectors, len(features))

    def score_episodes(
        self, table: Table, support: Indices, queries: Indices, score: str, labels: Floats | None = None
    ) -> tuple[Floats, Indices]:
        """Score queries [E, Q] against support [E, N, K], or support [E, S] with soft labels [E, S, N]."""
        score = choose_score(self, score)
        support = _indices("support", support, "E, N, K" if labels is None else "E, S", table.rows)
        queries = _indices("queries", queries, "E, Q", table.rows)
        if len(support) != len(queries):
            raise InputError(f"support has {len(support):,} episodes, and queries has {len(queries):,}")
        if 0 in support.shape[1:]:
            raise InputError(f"an episode needs a support image, and support has shape {list(support.shape)}")
        labels = _hard_labels(*support.shape) if labels is None else _soft_labels(labels, support.shape)
        (episodes, shots, ways), asked = labels.shape, queries.shape[1]
        support = support.reshape(episodes, shots)
        values = np.empty((episodes, asked, ways) if score == "logits" else (episodes, asked), np.float32)
        best = np.empty((episodes, asked), np.int64)
        rows = max(1, _BATCH_FLOATS[self._runtime.kind] // (self.dim + ways))
        # One episode's queries are split too, but never so finely that fitting its weights again would rule.
        step, width = max(1, rows // (shots + asked)), max(rows, 4 * shots)
        head, tables = self.graph(files.HEAD), {"codes": table.codes, "vectors": table.vectors}
        for start in range(0, episodes, step):
            for first in range(0, asked, width):
                part = slice(start, start + step), slice(first, first + width)
                inputs = {"support": support[part[0]], "labels": labels[part[0]], "queries": queries[part]}
                values[part], best[part] = _score(head, tables | inputs, score)
        return values, best

    def class_weights(self, table: Table, support: Indices, labels: Floats) -> Floats:
        inputs = {"codes": table.codes, "support": support[None], "labels": labels[None]}
        inputs |= {"vectors": table.vectors, "queries": support[None, :1]}
        weights: Floats = self.graph(files.HEAD).run(inputs, ["weights"])[0][0]
        return weights

    def to_device(self, weights: Floats) -> Any:
        return self._runtime.upload(weights[None])

    def score_queries(
        self, weights: Any, table: Table, queries: Indices, score: str
    ) -> tuple[Floats, Indices]:
        inputs = {"weights": weights, "vectors": table.vectors, "queries": queries[None]}
        values, best = _score(self.graph(files.QUERIES), inputs, choose_score(self, score))
        return values[0], best[0]

    def graph(self, name: str, threads: int | None = None) -> Graph:
        """One of the folder's graphs, loaded on first use. By default a run has all the scorer's threads."""
        with self._lock:
            if (name, threads) not in self._graphs:
                files.check_content(self.folder / name, self.config["files"][name])
                self._graphs[name, threads] = self._runtime.open(self.folder / name, threads)
            return self._graphs[name, threads]


def _score(graph: Graph, inputs: dict[str, Any], score: str) -> tuple[Floats, Indices]:
    from_logits = score == "log_entropy" and score not in graph.outputs
    values, best = graph.run(inputs, ["logits" if from_logits else score, "prediction"])
    return log_entropy(values) if from_logits else values, best


def _pixels(images: NDArray[Any], size: int) -> NDArray[np.uint8]:
    images = np.asarray(images)
    if images.shape[1:] != (size, size, 3):
        raise InputError(f"images must have shape [n, {size}, {size}, 3], not {list(images.shape)}")
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "fiu" or not ((images > -0.5) & (images < 255.5)).all():
        raise InputError("images must hold numbers in 0..255, with no NaN")
    return np.asarray(np.rint(images), np.uint8)


def _indices(name: str, indices: Indices, axes: str, rows: int) -> Indices:
    """ONNX would count a negative index from the end, and its CUDA provider reads zeros past it."""
    indices = np.asarray(indices)
    if indices.ndim != len(axes.split()) or indices.dtype.kind not in "iu":
        raise InputError(f"{name} must be whole numbers [{axes}], not {indices.dtype} {list(indices.shape)}")
    if indices.size and not 0 <= (low := indices.min()) <= indices.max() < rows:
        raise InputError(f"{name} holds index {low if low < 0 else indices.max()}, but there are {rows} rows")
    return indices.astype(np.int64, copy=False)


def _hard_labels(episodes: int, ways: int, shots: int) -> Floats:
    one_hot = np.eye(ways, dtype=np.float32).repeat(shots, 0)
    return np.broadcast_to(one_hot, (episodes, *one_hot.shape))


def _soft_labels(labels: Floats, shape: tuple[int, ...]) -> Floats:
    labels = np.asarray(labels, np.float32)
    if labels.ndim != 3 or labels.shape[:2] != shape:
        raise InputError(f"labels must have shape [{shape[0]}, {shape[1]}, N], not {list(labels.shape)}")
    check_soft_labels(labels)
    return labels
