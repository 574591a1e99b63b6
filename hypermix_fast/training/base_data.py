"""A run's training and validation images, with what is computed from them once."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from hypermix_fast.common.arrays import Floats
from hypermix_fast.data import ImageSet
from hypermix_fast.data.images.identity import Hashes, hashes_from_text, hashes_to_text
from hypermix_fast.data.images.pixels import Pixels
from hypermix_fast.engines.embedding import embed_and_hash, embed_images
from hypermix_fast.engines.torch_engine import TorchEngine
from hypermix_fast.models.backbone import Backbone, is_published
from hypermix_fast.models.devices import use_bf16
from hypermix_fast.models.heads import CosineHead
from hypermix_fast.training.decoded import Decoded, all_pixels
from hypermix_fast.training.holdout import unseen_rows


class BaseData:
    """The images that a backbone trains and validates on. Runs that leave it frozen can share one of these.

    `precision` is for the training features. Validation's are float32, as a user's will be. Under "auto", a
    published backbone embeds both as `predict` does, so that the two commands share the feature cache.
    `spare` holds other images of the training classes.
    """

    def __init__(
        self,
        backbone: Backbone,
        train: ImageSet,
        val: ImageSet | None,
        progress: bool = False,
        precision: str = "auto",
        spare: ImageSet | None = None,
    ) -> None:
        self.backbone, self.train, self.val, self.spare = backbone, train, val, spare
        self.precision = "bf16" if use_bf16(precision, backbone.mean.device) else "fp32"
        self.progress, self._as_predict = progress, precision == "auto" and is_published(backbone)

    @cached_property
    def pixels(self) -> Pixels:
        return all_pixels(self.train, self.backbone.resize, self.progress)

    @cached_property
    def train_features(self) -> Floats:
        return self.embed(self.train, self.precision)

    @cached_property
    def val_features(self) -> Floats:
        assert self.val
        return self.embed(self.val)

    def embed(self, images: ImageSet, precision: str = "fp32", early: bool = False) -> Floats:
        engine = self._engine(precision)
        features = embed_images(engine, images, progress=self.progress, early=early or self._as_predict)
        return features if early else np.ascontiguousarray(features[:, : engine.dim])

    def embed_and_hash(
        self, images: ImageSet, precision: str = "fp32", early: bool = False
    ) -> tuple[Floats, Hashes]:
        engine = self._engine(precision)
        features, hashes = embed_and_hash(
            engine, images, progress=self.progress, early=early or self._as_predict
        )
        return features if early else np.ascontiguousarray(features[:, : engine.dim]), hashes

    def _engine(self, precision: str) -> TorchEngine:
        head, device = CosineHead(self.backbone.widths), self.backbone.mean.device
        engine = TorchEngine(head, self.backbone, device, precision="auto" if self._as_predict else precision)
        if self._as_predict:
            engine.use_cache()
        return engine

    def learned_hashes(self, learns: bool) -> Hashes:
        """The images that the backbone has trained on, and the training images if this run `learns`."""
        earlier = hashes_from_text(self.backbone.history.get("training_images", ""))
        if not learns:
            return earlier
        features, hashes = self._hash(self.train, self.precision)
        if features is not None:
            self.train_features = features
        return np.concatenate([earlier, hashes])

    def screen_validation(self, learned: Hashes, min_images: int) -> bool:
        """Drop copies and `learned` images from the validation set. Returns whether enough are left."""
        assert self.val
        features, hashes = self._hash(self.val, "fp32")
        if (rows := unseen_rows(self.val, hashes, learned, min_images)) is None:
            return False
        self.val = self.val.select(rows)
        if features is not None:
            self.val_features = features[rows]
        return True

    def _hash(self, images: ImageSet, precision: str) -> tuple[Floats | None, Hashes]:
        """Images whose pixels are not kept are needed only as features, so one decoding gives both."""
        if isinstance(images.store, Decoded):
            return None, images.store.hashes[images.store.places(images.rows)]
        return self.embed_and_hash(images, precision)


def first_honest(choices: Iterable[BaseData], min_images: int, *, learns: bool, screen: bool) -> BaseData:
    """The first choice whose validation images are new, by their content. The last choice has none.

    The backbone's history then includes the chosen training images. `screen=False` takes the first as it is.
    """
    for data in choices:
        learned = data.learned_hashes(learns)
        if not screen or data.val is None or data.screen_validation(learned, min_images):
            break
    data.backbone.history = data.backbone.history | {"training_images": hashes_to_text(learned)}
    return data
