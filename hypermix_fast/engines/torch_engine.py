"""The torch engine."""

import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError, check_choice
from hypermix_fast.data.episodes import Indices
from hypermix_fast.data.images.resizing import Resize
from hypermix_fast.models.backbone import Backbone, evaluating
from hypermix_fast.models.devices import DeviceName, pick_device
from hypermix_fast.models.heads import HEADS, Head
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.saving import load
from hypermix_fast.models.sources import open_backbone
from hypermix_fast.ops import class_logits, score_episodes, score_logits
from hypermix_fast.ops.logits import SCORES

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
UNTRAINED_HEADS = ("cosine", "protonet", "finetune")

# How much goes through at once: what fits a CPU's cache, or what fills a GPU.
_BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**21}
_BATCH_FLOATS = {"cpu": 2**20, "cuda": 2**27}
_ENCODE_ROWS = 2048


class TorchEngine:
    """Runs a head, and a backbone if there is one, on their device. See `Engine` for the methods.

    `precision` applies to the backbone; the head always runs in float32.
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
        check_choice("precision", precision, PRECISIONS)
        self.head, self.backbone, self.device, self.precision = head, backbone, device, precision
        self.name = f"torch {device.type}" + ("" if precision == "fp32" else f" {precision}")
        self.resize = Resize(backbone.image_size if backbone else 1)
        self.image_size, self.dim = self.resize.size, head.dim
        self.fits_classes_apart = head.averages_codes or head.kind == "protonet"
        self.default_score = score or head.default_score
        self.history = history or {}
        self._hardware = "cuda" if device.type == "cuda" else "cpu"

    @property
    def batch_size(self) -> int:
        size = max(8, _BATCH_PIXELS[self._hardware] // self.image_size**2)
        # On a GPU, a power of two: only the last batch of a run is then padded.
        return 1 << size.bit_length() - 1 if self._hardware == "cuda" else size

    @torch.no_grad()
    def embed(self, images: NDArray[Any]) -> Floats:
        assert self.backbone
        dtype, parts = PRECISIONS[self.precision], []
        with evaluating(self.backbone), torch.autocast(self.device.type, dtype, self.precision != "fp32"):
            for batch in self.tensor(images).split(self.batch_size):
                count = len(batch)
                if self._hardware == "cuda" and (missing := (1 << max(count - 1, 7).bit_length()) - count):
                    # cuDNN plans afresh for each new shape.
                    batch = torch.cat([batch, batch.new_zeros(missing, *batch.shape[1:])])
                parts.append(self._features(self.backbone, batch)[:count].float())
        return torch.cat(parts).cpu().numpy()

    def _features(self, backbone: Backbone, images: Tensor) -> Tensor:
        features: Tensor = backbone(images)
        return features

    @torch.no_grad()
    def encode(self, features: Floats) -> tuple[Tensor, Tensor]:
        with evaluating(self.head), torch.autocast(self.device.type, enabled=False):
            parts = [self.head(rows.float()) for rows in self.tensor(features).split(_ENCODE_ROWS)]
        codes, vectors = zip(*parts, strict=True)
        return self._table(codes), self._table(vectors)

    def _table(self, parts: tuple[Tensor, ...]) -> Tensor:
        """On a GPU, rows lie a multiple of 16 values apart, so that the kernel reads them as vectors."""
        table = torch.cat(parts)
        width = table.shape[1]
        if self._hardware == "cuda" and width % 16:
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
        size, results = max(1, _BATCH_FLOATS[self._hardware] // each), []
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
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self.device)


def on_device(module: nn.Module, name: DeviceName) -> tuple[Any, torch.device]:
    """With "auto" a caller's module runs where it is. For another device it is copied, not moved."""
    own = next(iter([*module.parameters(), *module.buffers()]), None)
    if name == "auto" and own is not None:
        return module, own.device
    device = pick_device(name)
    return (module if own is None or own.device == device else copy.deepcopy(module).to(device)), device


def feature_engine(head: Head | str, dim: int, device: DeviceName) -> TorchEngine:
    """An engine with no backbone, for features of `dim` values."""
    if isinstance(head, str):
        check_choice("head", head, UNTRAINED_HEADS)
        head = HEADS[head](dim)
    if not isinstance(head, Head):
        raise InputError(f"head must be a name or a model's head, not a {type(head).__name__}")
    if head.dim != dim:
        raise InputError(f"the head takes {head.dim} features, and these have {dim}")
    placed, target = on_device(head, device)
    return TorchEngine(placed, None, target)


def open_torch_engine(
    source: Any, device: DeviceName, image_size: int | None, head: str | None, precision: str
) -> TorchEngine:
    if not isinstance(source, nn.Module):
        target = pick_device(device)
        model = load(source, image_size=image_size).to(target)
    elif isinstance(source, HyperMix):
        model, target = on_device(source, device)
    elif image_size or isinstance(source, Backbone):
        model, target = on_device(HyperMix(open_backbone(source, image_size), "cosine"), device)
    else:
        raise InputError(f"give the image_size that your {type(source).__name__} takes")
    backbone = model.backbone
    if image_size not in (None, backbone.image_size):
        backbone = backbone.with_options(image_size=image_size)
    if backbone.mean.dtype != torch.float32:
        raise InputError(f"the model is in {backbone.mean.dtype}: keep it in float32, and choose a precision")
    history = model.history
    if head:
        check_choice("head", head, UNTRAINED_HEADS)
        # Its thresholds belong to the other head.
        history = {"training_classes": history.get("training_classes", ())}
        model = HyperMix(backbone, head)
    return TorchEngine(model.head, backbone, target, score=model.score, precision=precision, history=history)
