"""An exported model in ONNX Runtime. Nothing here imports torch or onnx."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from hypermix_fast.common.arrays import Floats, as_array, check_finite
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import StrPath, write_json
from hypermix_fast.common.outputs import CONFIG
from hypermix_fast.data import Resize
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.data.sets.cache import digest
from hypermix_fast.engines.batching import CHUNK_FLOATS
from hypermix_fast.engines.cache import FeatureCache, cache_limit
from hypermix_fast.engines.onnx import folder as files
from hypermix_fast.engines.onnx.entropy import log_entropy
from hypermix_fast.engines.onnx.fixed_batch import batch_size_for, open_fixed_batch
from hypermix_fast.engines.onnx.runtime import Graph, choose_runtime
from hypermix_fast.engines.onnx.serving import SupportSet, check_soft_labels, choose_score, score_images
from hypermix_fast.engines.onnx.sessions import Sessions
from hypermix_fast.models.config import UNIT_RANGE_LIMIT, read_config

_CPU_PIXELS = 2**16  # A batch of this size stays in the cache.
_SMALL_BATCH = 8
_BATCHES_A_THREAD = 4
# With fewer images, reading the Winograd graph's four times larger filters costs more than it saves.
_WINOGRAD_IMAGES = 16


class Table(NamedTuple):
    """The hypernetwork's outputs for `rows` images, on the device."""

    codes: Any
    vectors: Any
    rows: int


class EpisodeScorer:
    """Runs an exported folder in ONNX Runtime. Threads may share a scorer, and it can be pickled.

    `score` and `with_support` take images. `embed`, `encode` and `score_episodes` are the steps behind
    them. The attribute `name` says which provider really runs.

    Args:
        folder: A folder that `export_onnx` wrote.
        device: "cpu", "cuda", "cuda:N", or "auto" for CUDA where it works.
        threads: The number of CPU threads. The default is OMP_NUM_THREADS, or else the process's cores.
        exact: Whether an fp32 backbone on a GPU avoids TF32, which is several times faster and moves features
            by about 0.02% of their length. The default is False, and True for exports in format 1.
    """

    def __init__(
        self, folder: StrPath, *, device: str = "auto", threads: int | None = None, exact: bool | None = None
    ) -> None:
        self.config = config = read_config(folder, "export")
        self.folder = Path(folder).absolute()
        try:
            self.resize = Resize(config["preprocessing"]["image_size"], config["preprocessing"]["resize"])
            self.default_score: str = config["score"]
            self.history: dict[str, Any] = config["history"]
            self.precision: str = config["precision"]
            self.dim: int = config["features"]
            self.early_dim: int = config.get("early_features", 0)
            self.head_name: str = config["head"]
            self.fits_classes_apart: bool = config.get(
                "fits_classes_apart", config["head"] in files.APART_IN_FORMAT_1
            )
            for name in (files.BACKBONE, files.HYPERNETWORK, files.HEAD, files.QUERIES):
                files.check_size(self.folder / name, config["files"][name])
        except (KeyError, TypeError) as error:
            raise InputError(f"{self.folder / CONFIG} is damaged: {error!r}") from error
        for name in (files.WINOGRAD, files.FUSED):
            if not (self.folder / name).exists():  # These are only faster, so they may be left behind.
                config["files"].pop(name, None)
        if exact and self.precision != "fp32":
            raise InputError(f"an {self.precision} export cannot be exact: export the model in fp32")
        self.exact = self.precision == "fp32" and (config["format"] == 1 if exact is None else exact)
        self.runtime = choose_runtime(device, self.precision, threads)
        self.image_size = self.resize.size
        self.hardware, self.provider = self.runtime.kind, self.runtime.provider
        self.name = f"onnxruntime {self.provider}"
        self._widths = {"features": self.dim} | ({"early": self.early_dim} if self.early_dim else {})
        self._sessions = Sessions()
        self._cache: FeatureCache | None = None
        self.graph(files.HYPERNETWORK)

    def score(
        self, support_images: Any, support_labels: Any, query_images: Any, output: str | None = None
    ) -> tuple[Any, Any]:
        """Score E episodes, which may differ in every size.

        Images are paths, Pillow images or arrays, of any size.

        Args:
            support_images: For each episode, its S support images.
            support_labels: For each episode, numbers or text [S], or soft labels [S, N].
            query_images: For each episode, its Q query images.
            output: The name of a score, or "logits". The default is the model's own score.

        Returns:
            The scores and the predicted labels. They are arrays [E, Q] if `query_images` is an array, and
            otherwise lists of E arrays [Q].
        """
        return score_images(self, support_images, support_labels, query_images, output)

    def with_support(self, images: Any, labels: Any = None) -> SupportSet:
        """Fit one support set, to score any number of queries against it.

        Args:
            images: The S support images: paths, Pillow images or arrays, of any size. Without `labels`,
                class folders or any other kind of labelled data.
            labels: Numbers or text [S], or soft labels [S, N].
        """
        return SupportSet(self, images, labels)

    def expect(self, count: int) -> None:
        """Do nothing: unlike the torch engine, a scorer prepares in the same way for a job of any length.

        Args:
            count: How many images are about to be embedded.
        """

    def use_cache(self) -> None:
        """From now on, keep features on disk and reuse them. A GPU is too fast to gain, so it does not."""
        if self.hardware == "cpu" and cache_limit():
            self._cache = FeatureCache(self.config["files"][files.BACKBONE], ort.__version__)

    def embed(self, images: NDArray[Any], early: bool = False) -> Floats:
        """Run the backbone, and return features [n, D].

        Args:
            images: [n, H, W, 3] at the model's size: uint8, or floats in 0..1 or 0..255, which are rounded.
            early: Append a ViT's `early_dim` features from an early block. Other exports have none.
        """
        pixels, widths = _pixels(images, self.image_size), self._widths
        if not len(pixels):
            features = np.empty((0, sum(widths.values())), np.float32)
        elif self._cache:
            features = self._cache.through(self._embed_on_cpu, pixels, sum(widths.values()))
        else:
            features = self._embed_on_gpu(pixels) if self.hardware == "cuda" else self._embed_on_cpu(pixels)
        return features if early else np.ascontiguousarray(features[:, : self.dim])

    def embed_exactly(self, images: NDArray[Any], early: bool = False) -> Floats:
        """`embed` without TF32, for a few images.

        Args:
            images: As for `embed`.
            early: As for `embed`.
        """
        if self.hardware == "cpu" or self.exact or self.precision != "fp32":
            return self.embed(images, early)
        inputs = {"images": _pixels(images, self.image_size)}
        return np.hstack(
            self.graph(files.BACKBONE).run(inputs, list(self._widths) if early else ["features"])
        )

    def _embed_on_gpu(self, images: Pixels) -> Floats:
        size = batch_size_for(len(images), self.image_size)
        name = files.FUSED if files.FUSED in self.config["files"] else files.BACKBONE
        open_graph = partial(self._open, name, tf32=not self.exact)
        with self.runtime.lock():
            embed = self._sessions.get(
                size, partial(open_fixed_batch, open_graph, size, self._widths, images)
            )
            return embed(images)

    def _embed_on_cpu(self, images: Pixels) -> Floats:
        size = min(256, 1 << max(_CPU_PIXELS // self.image_size**2, _SMALL_BATCH).bit_length() - 1)
        fast = len(images) >= _WINOGRAD_IMAGES and files.WINOGRAD in self.config["files"]
        features = np.empty((len(images), sum(self._widths.values())), np.float32)
        starts, threads = range(0, len(images), size), self.runtime.threads
        # Giving each thread whole batches is faster than splitting each op, as no thread waits for another.
        apart = threads > 1 and len(starts) >= _BATCHES_A_THREAD * threads
        backbone = self.graph(files.WINOGRAD if fast else files.BACKBONE, 1 if apart else None)

        def run(start: int) -> None:
            rows = slice(start, start + size)
            features[rows] = np.hstack(backbone.run({"images": images[rows]}, list(self._widths)))

        with ThreadPoolExecutor(threads) as pool:
            list((pool.map if apart else map)(run, starts))
        return features

    def query_vectors(self, features: Floats) -> Floats:
        """The head's vectors [n, C] for queries.

        Args:
            features: [n, D], as `embed` returns them.
        """
        inputs = {"features": np.asarray(features, np.float32)}
        vectors: Floats = self.graph(files.HYPERNETWORK).run(inputs, ["vectors"])[0]
        return vectors

    def encode(self, features: Floats) -> Table:
        """Run the head's per-image part, and return a table for `score_episodes`.

        Args:
            features: [n, D], as `embed` returns them.
        """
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
        """Score E episodes whose images are rows of a table. Returns scores and predicted classes [E, Q].

        Args:
            table: The result of `encode`.
            support: Row numbers [E, N, K] for N classes of K images, or [E, S] if `labels` are given.
            queries: Row numbers [E, Q].
            score: The name of a score, or "logits" for [E, Q, N].
            labels: Soft labels [E, S, N].
        """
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
        rows = max(1, CHUNK_FLOATS[self.hardware] // (self.dim + ways))
        # An episode's queries are split too. Each part fits the weights again, so the parts are kept large.
        step, width = max(1, rows // (shots + asked)), max(rows, 4 * shots)
        head, tables = self.graph(files.HEAD), {"codes": table.codes, "vectors": table.vectors}
        for start in range(0, episodes, step):
            for first in range(0, asked, width):
                part = slice(start, start + step), slice(first, first + width)
                inputs = {"support": support[part[0]], "labels": labels[part[0]], "queries": queries[part]}
                values[part], best[part] = _score(head, tables | inputs, score)
        return values, best

    def class_weights(self, table: Table, support: Indices, labels: Floats) -> Floats:
        """Fit one episode, and return its weights [N, C+1] with the bias last.

        Args:
            table: The result of `encode`.
            support: Row numbers [S].
            labels: Soft labels [S, N] in float32.
        """
        inputs = {"codes": table.codes, "support": support[None], "labels": labels[None]}
        inputs |= {"vectors": table.vectors, "queries": support[None, :1]}
        weights: Floats = self.graph(files.HEAD).run(inputs, ["weights"])[0][0]
        return weights

    def to_device(self, weights: Floats) -> Any:
        """Put weights where `score_queries` reads them.

        Args:
            weights: [N, C+1], as `class_weights` returns them.
        """
        return self.runtime.upload(weights[None])

    def score_queries(
        self, weights: Any, table: Table, queries: Indices, score: str
    ) -> tuple[Floats, Indices]:
        """Score queries against fitted weights. Returns scores and predicted classes [Q].

        Args:
            weights: The result of `to_device`.
            table: The result of `encode`.
            queries: Row numbers [Q].
            score: The name of a score, or "logits" for [Q, N].
        """
        inputs = {"weights": weights, "vectors": table.vectors, "queries": queries[None]}
        values, best = _score(self.graph(files.QUERIES), inputs, choose_score(self, score))
        return values[0], best[0]

    def describe(self) -> dict[str, Any]:
        """What a report records: the `network`, a digest of the `weights`, `mirror` and `precision`."""
        config, graphs = self.config, (files.BACKBONE, files.HYPERNETWORK, files.HEAD)
        return {
            "network": config["network"].get("name", config["network"]["kind"]),
            "weights": digest(config["files"][name]["sha256"] for name in graphs),
            "mirror": config["mirror"],
            "precision": self.precision,
        }

    def copy_model(self, folder: Path) -> None:
        """Copy the export, without a classifier that is baked into it.

        Args:
            folder: An empty folder.
        """
        records = {name: file for name, file in self.config["files"].items() if name != files.CLASSIFIER}
        for name, record in records.items():
            files.check_content(self.folder / name, record)
            shutil.copyfile(self.folder / name, folder / name)
        write_json(folder / CONFIG, self.config | {"files": records})

    def graph(self, name: str, threads: int | None = None) -> Graph:
        """One of the folder's graphs, loaded at its first use. It never uses TF32.

        Args:
            name: Its file name, such as "head.onnx".
            threads: The CPU threads of a run. The default is all of the scorer's.
        """
        with (
            self.runtime.lock()
        ):  # Always taken before the sessions' own lock, or two threads could deadlock.
            return self._sessions.get((name, threads), partial(self._open, name, threads=threads))

    def _open(self, name: str, **options: Any) -> Graph:
        files.check_content(self.folder / name, self.config["files"][name])
        return self.runtime.open(self.folder / name, **options)


def _score(graph: Graph, inputs: dict[str, Any], score: str) -> tuple[Floats, Indices]:
    from_logits = score == "log_entropy" and score not in graph.outputs
    values, best = graph.run(inputs, ["logits" if from_logits else score, "prediction"])
    return log_entropy(values) if from_logits else values, best


def _pixels(images: NDArray[Any], size: int) -> Pixels:
    images = as_array(images)
    if images.shape[1:] != (size, size, 3):
        raise InputError(f"images must have shape [n, {size}, {size}, 3], not {list(images.shape)}")
    if images.dtype == np.uint8:
        return images
    if images.dtype.kind not in "fiub" or not ((images > -0.5) & (images < 255.5)).all():
        raise InputError("images must hold numbers in 0..255 or floats in 0..1, with no NaN")
    if images.dtype.kind in "fb":
        images = np.where(images.max((1, 2, 3), keepdims=True) <= UNIT_RANGE_LIMIT, images * 255, images)
    return np.asarray(np.rint(images).clip(0, 255), np.uint8)


def _indices(name: str, indices: Indices, axes: str, rows: int) -> Indices:
    """Check the range here: ONNX wraps a negative index, and its CUDA provider reads zeros past the end."""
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
