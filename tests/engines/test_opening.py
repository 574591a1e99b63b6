"""`open_engine` takes every kind of model, and uses or refuses each option."""

from pathlib import Path

import numpy as np
import pytest
import torch

import hypermix_fast as hm
from hypermix_fast.data.sets.hashing import hash_images
from hypermix_fast.engines import embedding
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.models.heads import ProtoNetHead
from tests import tiny

OLD = Path(__file__).parents[1] / "formats" / "1"
PIXELS = np.load(OLD / "answers.npz")["images"][:6]

KINDS = {
    "folder": lambda: OLD / "model",
    "export": lambda: str(OLD / "export"),
    "saved classifier": lambda: OLD / "classifier",
    "HyperMix": lambda: hm.load(OLD / "model").train(),
    "Backbone": lambda: hm.load(OLD / "model").backbone,
    "EpisodeScorer": lambda: hm.EpisodeScorer(OLD / "export"),
    "classifier": lambda: hm.FewShotClassifier.load(OLD / "classifier"),
    "classifier on an export": lambda: hm.FewShotClassifier(OLD / "export"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_the_models_features_for_pixels_on_either_scale(kind):
    model, engine = hm.load(OLD / "model"), open_engine(KINDS[kind](), device="cpu")
    wanted = model.embed(torch.from_numpy(PIXELS)).detach()
    assert engine.resize == model.backbone.resize and engine.hardware == "cpu"
    mixed = (PIXELS / np.reshape([1, 255] * 3, (6, 1, 1, 1))).astype(np.float32)
    for images in (PIXELS, mixed):
        np.testing.assert_allclose(engine.embed(images), wanted, atol=1e-4)
    assert engine.embed(PIXELS[:0]).shape == (0, model.head.dim)


def test_an_open_engine_is_reused_unless_an_option_changes():
    classifier = hm.FewShotClassifier(OLD / "model")
    engine = classifier.engine
    assert open_engine(classifier) is open_engine(engine, image_size=engine.image_size) is engine
    other = open_engine(classifier, image_size=24, head=ProtoNetHead(engine.dim), precision="bf16")
    assert (other.image_size, type(other.head), other.precision) == (24, ProtoNetHead, "bf16")
    assert other.history["training_classes"] and "thresholds" not in other.history
    assert engine.image_size != 24 and "thresholds" in engine.history


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (OLD / "export", {"head": "cosine"}, r"head \(residual\) is fixed"),
        (OLD / "export", {"precision": "fp16"}, r"precision \(fp32\) is fixed"),
        (OLD / "export", {"image_size": 99}, "image size .* is fixed"),
        (OLD / "export" / "head.onnx", {}, "give its folder"),
        (OLD / "model", {"precision": "int8"}, "precision must be one of"),
        (OLD / "missing", {}, "no such model"),
        (tiny.Conv2(), {}, "image_size"),
        (7, {}, "not a model"),
    ],
)
def test_what_makes_no_sense_is_refused(model, options, message):
    with pytest.raises(hm.InputError, match=message):
        open_engine(model, **options)


@pytest.mark.parametrize("count", [1, 8, 9, 11, 26])
def test_chunks_give_the_features_and_hashes_of_the_whole(monkeypatch, count):
    monkeypatch.setattr(embedding, "chunk_size", lambda *_: 8)
    engine, images = open_engine(tiny.model(), device="cpu"), tiny.splits()["val"]
    engine.hardware = "cuda"
    rows = np.random.default_rng(0).permutation(len(images))[:count]
    features, hashes = embedding.embed_and_hash(engine, images, rows)
    np.testing.assert_allclose(features, engine.embed(images.load(rows, tiny.SIZE)), atol=1e-5)
    np.testing.assert_array_equal(hashes, hash_images(images, rows))


@pytest.mark.parametrize("kind", ["model", "export"])
def test_both_engines_name_their_head_and_give_its_query_vectors(kind):
    model, engine = hm.load(OLD / "model"), open_engine(OLD / kind, device="cpu")
    features = engine.embed(PIXELS, early=True)
    assert (engine.head_name, engine.early_dim, features.shape[1]) == ("residual", 0, engine.dim)
    wanted = model.head.queries(torch.from_numpy(features)).detach()
    np.testing.assert_allclose(engine.query_vectors(features), wanted, atol=1e-3)
