"""The engine that runs a model in torch."""

import hashlib
import pickle
import sys
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hypermix_fast.common.arrays import Floats, as_array
from hypermix_fast.common.errors import HyperMixError, InputError, check_choice
from hypermix_fast.data import Resize
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.batches import Reader
from hypermix_fast.data.sets.cache import digest
from hypermix_fast.engines.batching import CHUNK_FLOATS, gpu_batch_size
from hypermix_fast.engines.cache import FeatureCache, cache_limit
from hypermix_fast.engines.forking import survive_fork
from hypermix_fast.engines.protocol import FORKED_CUDA
from hypermix_fast.engines.speedups.compiling import CompiledWhenLong, Run
from hypermix_fast.engines.speedups.cpu_bf16 import CpuKernels
from hypermix_fast.engines.speedups.half import DTYPES, auto_precision, half_copy, network_kind
from hypermix_fast.engines.speedups.jpeg import JpegReader
from hypermix_fast.engines.speedups.uploads import new_stream, upload_batches
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.models.copies import eval_view
from hypermix_fast.models.devices import DeviceName, pick_device
from hypermix_fast.models.heads import UNTRAINED_HEADS, Head, HeadSource, make_head
from hypermix_fast.models.hypermix import HyperMix, write_model
from hypermix_fast.models.sources import open_model
from hypermix_fast.ops import class_logits, score_episodes, score_logits
from hypermix_fast.ops.logits import SCORES

_BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**21}
_ENCODE_ROWS = 2048
_LIBRARIES = ("hypermix_fast", "torch", "timm", "transformers")


class _Modules(NamedTuple):
    head: Head
    backbone: Backbone | None
    half: Backbone | None


class TorchEngine:
    """Runs a head, and a backbone if there is one, which are on `device`. See `Engine` for the methods.

    Its `head` and `backbone` are eval-mode views that share the given modules' weights, so it is cheap to
    make one for a model in training. `precision` is the backbone's, and the head always runs in float32.
    A half precision means half weights on a GPU or under "auto", and otherwise autocast.
    """

    def __init__(
        self,
        head: Head,
        backbone: Backbone | None,
        device: torch.device,
        *,
        score: str | None = None,
        precision: str = "fp32",
        history: dict[str, Any] | None = None,
    ) -> None:
        check_choice("precision", precision, ("auto", *DTYPES))
        self.device, self.asked_precision = device, precision
        self.hardware = "cuda" if device.type == "cuda" else "cpu"
        self.precision = auto_precision(device, backbone) if precision == "auto" else precision
        backbone, half = None if backbone is None else eval_view(backbone), None
        half_weights = self.precision != "fp32" and (precision == "auto" or device.type == "cuda")
        if backbone is not None and half_weights:
            half = half_copy(backbone, self.precision)
        if half is None and precision == "auto":
            self.precision = "fp32"
        self._modules = _Modules(eval_view(head), backbone, half)
        self.name = f"torch {device.type}" + ("" if self.precision == "fp32" else f" {self.precision}")
        self.resize = Resize(1) if backbone is None else backbone.resize
        self.image_size, self.dim = self.resize.size, head.dim
        self.early_dim, self.head_name = 0 if backbone is None else backbone.early_dim, head.kind
        self._cache: FeatureCache | None = None
        self.fits_classes_apart = head.separate_classes
        self.default_score = score or head.default_score
        self.history = history or {}

    @property
    def head(self) -> Head:
        return self._modules.head

    @property
    def backbone(self) -> Backbone | None:
        """The backbone in float32, whatever the precision."""
        return self._modules.backbone

    @property
    def batch_size(self) -> int:
        """A batch that stays in a CPU's cache, or whose gradients fit on a GPU."""
        size = max(8, _BATCH_PIXELS[self.hardware] // self.image_size**2)
        return 1 << size.bit_length() - 1 if self.hardware == "cuda" else size

    def model(self) -> HyperMix:
        """The head and the backbone as one model, which shares their weights."""
        assert self.backbone
        model = HyperMix(self.backbone, self.head, self.default_score)  # type: ignore[arg-type]
        model.history = self.history
        return model

    def describe(self) -> dict[str, Any]:
        head, backbone, _ = self._modules
        return {
            "network": backbone and type(backbone.network).__name__,
            "weights": digest(_row_sums([head] if backbone is None else [backbone, head])),
            "mirror": backbone and backbone.mirror,
            "precision": self.precision,
        }

    def copy_model(self, folder: Path) -> None:
        self._check_process()
        write_model(self.model(), folder)

    def expect(self, count: int) -> None:
        for run in self._runs.values():
            if isinstance(run, CompiledWhenLong):
                run.expect(count)

    def use_cache(self) -> None:
        backbone = self.backbone
        assert backbone
        # A user's own code can change, and no key would show it.
        known = network_kind(backbone) != "custom" and all(
            _library(part) in _LIBRARIES for part in backbone.modules()
        )
        if self.device.type == "cpu" and cache_limit() and known:
            self._cache = FeatureCache(*_identity(backbone), self.precision, self._modules.half is None)

    def embed(self, images: NDArray[Any], early: bool = False) -> Floats:
        images, early = as_array(images), early and self.early_dim > 0
        width = self.dim + early * self.early_dim
        if not len(images):
            return np.empty((0, width), np.float32)
        self._check_process()

        def embed(images: NDArray[Any]) -> Floats:
            features = self._embed(images, self._runs[early])
            if self.precision != "fp32" and (overflowed := ~np.isfinite(features).all(1)).any():
                features[overflowed] = self.embed_exactly(images[overflowed], early)
            return features

        return self._cache.through(embed, images, width) if self._cache else embed(images)

    def embed_exactly(self, images: NDArray[Any], early: bool = False) -> Floats:
        self._check_process()
        assert self.backbone
        return self._embed(images, self._plain_run(self.backbone, early and self.early_dim > 0))

    @torch.no_grad()
    def _embed(self, images: NDArray[Any], run: Run) -> Floats:
        batches: Iterable[Tensor]
        if self.hardware == "cuda":
            batches = upload_batches(
                _on_host(images), gpu_batch_size(self.image_size), self.device, self._upload_stream
            )
        else:
            batches = self.tensor(images).split(self.batch_size)
        with torch.autocast(self.device.type, enabled=False):
            return torch.cat([run(batch).float() for batch in batches])[: len(images)].cpu().numpy()

    @cached_property
    def _runs(self) -> dict[bool, Run]:
        """The fastest way to a batch's features, without and with the early ones."""
        return {early: self._fast_run(early) for early in (False, True)}

    def _fast_run(self, early: bool) -> Run:
        _, backbone, half = self._modules
        assert backbone
        run = self._plain_run(half or backbone, early)
        if half is None and self.precision != "fp32":
            return partial(_within, partial(torch.autocast, self.device.type, DTYPES[self.precision]), run)
        if self.hardware == "cuda" and backbone.adapter.capturable:
            return CompiledWhenLong(run, self.image_size, gpu_batch_size(self.image_size))
        return partial(_within, lambda: self._cpu_kernels, run) if half and self.device.type == "cpu" else run

    @cached_property
    def _cpu_kernels(self) -> CpuKernels:
        assert self._modules.half
        return CpuKernels(self._modules.half)

    def _plain_run(self, backbone: Backbone, early: bool) -> Run:
        return partial(backbone, early=True) if early else partial(self._features, backbone)

    @cached_property
    def _upload_stream(self) -> Any:
        return new_stream(self.device)

    @cached_property
    def jpeg_reader(self) -> Reader | None:
        """A reader that decodes on the GPU, unless the exact precision was asked for."""
        self._check_process()
        return JpegReader(self.device) if self.hardware == "cuda" and self.asked_precision != "fp32" else None

    def _features(self, backbone: Backbone, images: Tensor) -> Tensor:
        features: Tensor = backbone(images)
        return features

    @torch.no_grad()
    def encode(self, features: Floats) -> tuple[Tensor, Tensor]:
        batches = self.tensor(features).split(_ENCODE_ROWS)
        with torch.autocast(self.device.type, enabled=False):
            parts = [self.head(rows.float()) for rows in batches]
        codes, vectors = zip(*parts, strict=True)
        return self._table(codes), self._table(vectors)

    def query_vectors(self, features: Floats) -> Floats:
        return self.encode(features)[1].cpu().numpy()

    def _table(self, parts: tuple[Tensor, ...]) -> Tensor:
        """On a GPU, rows lie a multiple of 16 values apart, so that the kernel reads them as vectors."""
        table = torch.cat(parts)
        width = table.shape[1]
        if self.hardware == "cuda" and width % 16:
            return nn.functional.pad(table, (0, -width % 16))[:, :width]
        return table

    @torch.no_grad()
    def score_episodes(
        self, table: Any, support: Indices, queries: Indices, score: Any, labels: Floats | None = None
    ) -> tuple[Floats, Indices]:
        shots, asked = self.tensor(support), self.tensor(queries)
        if labels is None and self.head.averages_codes and score in SCORES:
            codes, vectors = table
            values, best = score_episodes(
                codes, vectors, shots, asked, score, normalize=self.head.unit_weights
            )
        else:
            soft = self.hard_labels(*shots.shape) if labels is None else self.tensor(labels).float()
            values, best = self._score_in_chunks(table, shots.flatten(1), soft, asked, score)
        return values.cpu().numpy(), best.cpu().numpy()

    def _score_in_chunks(
        self, table: tuple[Tensor, Tensor], support: Tensor, labels: Tensor, queries: Tensor, score: Any
    ) -> tuple[Tensor, Tensor]:
        codes, vectors = table
        each = (support.shape[1] + queries.shape[1]) * (codes.shape[1] + labels.shape[2])
        size, results = max(1, CHUNK_FLOATS[self.hardware] // each), []
        for shots, soft, asked in zip(
            support.split(size), labels.split(size), queries.split(size), strict=True
        ):
            weights = self.head.weights(nn.functional.embedding(shots, codes), soft)
            logits = class_logits(nn.functional.embedding(asked, vectors), weights)
            results.append((logits, logits.argmax(-1)) if score == "logits" else score_logits(logits, score))
        values, best = zip(*results, strict=True)
        return torch.cat(values), torch.cat(best)

    @torch.no_grad()
    def class_weights(self, table: Any, support: Indices, labels: Floats) -> Floats:
        codes = nn.functional.embedding(self.tensor(support), table[0])
        return self.head.weights(codes[None], self.tensor(labels)[None])[0].cpu().numpy()

    def to_device(self, weights: Floats) -> Tensor:
        return self.tensor(weights)[None]

    @torch.no_grad()
    def score_queries(self, weights: Any, table: Any, queries: Indices, score: Any) -> tuple[Floats, Indices]:
        logits = class_logits(nn.functional.embedding(self.tensor(queries), table[1])[None], weights)[0]
        values, best = (logits, logits.argmax(-1)) if score == "logits" else score_logits(logits, score)
        return values.cpu().numpy(), best.cpu().numpy()

    def hard_labels(self, episodes: int, n_way: int, n_shot: int) -> Tensor:
        """One-hot labels [E, N * K, N] for a support set in order of class."""
        return torch.eye(n_way, device=self.device).repeat_interleave(n_shot, 0).expand(episodes, -1, -1)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        self._check_process()
        return _on_host(array).to(self.device)

    def _check_process(self) -> None:
        survive_fork()
        if self.device.type == "cuda" and torch.cuda._is_in_bad_fork():
            raise HyperMixError(FORKED_CUDA)

    def __getstate__(self) -> dict[str, Any]:
        """The modules are unpickled at their first use. An error in unpickling would hang a pool."""
        rebuilt = ("_modules", "_runs", "_cpu_kernels", "_upload_stream", "jpeg_reader")
        state = {name: value for name, value in vars(self).items() if name not in rebuilt}
        return state | {"_pickled": state.get("_pickled") or pickle.dumps(self._modules)}

    @cached_property
    def _modules(self) -> _Modules:
        self._check_process()
        modules: _Modules = pickle.loads(vars(self)["_pickled"])
        return modules

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Nothing about an engine changes.


def _library(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


def _identity(backbone: Backbone) -> tuple[object, ...]:
    """All that a backbone's features depend on. The libraries' versions stand for their code."""
    weights, network = hashlib.sha256(), backbone.network
    for tensor in backbone.state_dict().values():
        weights.update(tensor.contiguous().numpy())
    libraries = [torch, sys.modules[_library(network)]]
    settings = backbone.adapter.describe(network), backbone.normalisation, backbone.stages, backbone.mirror
    return weights.digest(), repr(network), settings, [library.__version__ for library in libraries]


def _row_sums(modules: list[nn.Module]) -> list[str]:
    """The bits of each row of the weights, summed as integers, which is exact on every device.

    Copying all weights from a GPU to hash them would take about as long as a whole evaluation.
    """
    tensors = [value for part in modules for value in part.state_dict().values() if torch.is_tensor(value)]
    bits = [torch.atleast_2d(tensor).float().view(torch.int32) for tensor in tensors]
    sums = [rows.sum(tuple(range(1, rows.ndim)), dtype=torch.int32) for rows in bits]
    return [torch.cat(sums).cpu().numpy().tobytes().hex()] if sums else []


def _on_host(array: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def _within(context: Callable[[], Any], run: Run, images: Tensor) -> Tensor:
    with context():
        return run(images)


def _device_for(module: nn.Module, name: DeviceName) -> torch.device:
    """With "auto", a module that is on a GPU stays on that one."""
    own = next(iter([*module.parameters(), *module.buffers()]), None)
    return own.device if name == "auto" and own is not None and not own.is_cpu else pick_device(name)


@torch.inference_mode(False)
def feature_engine(head: HeadSource, dim: int, device: DeviceName) -> TorchEngine:
    """An engine with no backbone, for features of `dim` values."""
    survive_fork()
    if isinstance(head, str):
        check_choice("head", head, UNTRAINED_HEADS)
    with torch.random.fork_rng(devices=[]):
        own = make_head(head, [dim])
    if own.dim != dim:
        raise InputError(f"the head takes {own.dim} features, and these have {dim}")
    target = _device_for(own, device)
    return TorchEngine(own.to(target), None, target)


@torch.inference_mode(False)  # ODIN needs gradients through the copy.
def open_torch_engine(
    source: Any, device: DeviceName, image_size: int | None, head: HeadSource | None, precision: str | None
) -> TorchEngine:
    """An engine with its own copy of the model. Another engine lends the options that are not given."""
    survive_fork()
    if isinstance(source, TorchEngine):
        device, precision = source.device if device == "auto" else device, precision or source.asked_precision
        source = source.model()
    model = open_model(source, image_size, head)
    if (dtype := model.backbone.mean.dtype) != torch.float32:
        raise InputError(f"the model is in {dtype}: keep it in float32, and choose a precision")
    target = _device_for(model, device)
    model.to(target)
    return TorchEngine(
        model.head,
        model.backbone,
        target,
        score=model.score,
        precision=precision or "auto",
        history=model.history,
    )
