"""`FittedSupport`, against cosine prototypes written out in numpy."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

from hypermix_fast import EpisodeScorer, InputError
from hypermix_fast.engines import support as support_module
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.engines.support import FittedSupport
from hypermix_fast.engines.torch_engine import feature_engine
from hypermix_fast.models.heads import CosineHead
from tests import tiny

OLD = Path(__file__).parents[1] / "formats" / "1"


def cosine_logits(features, labels, queries, ways):
    def unit(rows):
        return rows / np.linalg.norm(rows, axis=-1, keepdims=True)

    columns = [
        10 * unit(queries) @ unit(unit(features[labels == label]).mean(0))
        if label in labels
        else np.full(len(queries), -np.inf)
        for label in range(ways)
    ]
    return np.stack(columns, 1)


@pytest.mark.parametrize("seed", range(4))
def test_blocks_and_folds_give_the_plain_answer(monkeypatch, seed):
    monkeypatch.setattr(support_module, "_BLOCK_CLASSES", 3)
    monkeypatch.setattr(support_module, "_BLOCK_LOGITS", 40)
    random = np.random.default_rng(seed)
    labels = random.permutation(np.arange(40) % 11)
    features, queries = (random.normal(size=(count, 6)).astype(np.float32) for count in (40, 9))
    support = FittedSupport(feature_engine("cosine", 6, "auto"), features, labels)
    logits, best = support.score_features(queries, "logits")
    np.testing.assert_allclose(logits, wanted := cosine_logits(features, labels, queries, 11), atol=1e-4)
    np.testing.assert_array_equal(best, wanted.argmax(1))

    kept = np.stack([random.random(40) < 0.7, labels >= 4])  # The second loses a whole block of classes.
    parts = list(support.score_folds(kept, ~kept, "logits"))
    assert len(parts) > 2
    for fold, mask in enumerate(kept):
        own = [part for part in parts if part.fold == fold]
        assert np.concatenate([part.rows for part in own]).tolist() == np.flatnonzero(~mask).tolist()
        wanted = cosine_logits(features[mask], labels[mask], features[~mask], 11)
        np.testing.assert_allclose(np.concatenate([part.scores for part in own]), wanted, atol=1e-4)


class Centred(CosineHead):
    """Each class's weights depend on all of the classes."""

    def weights(self, codes, labels):
        weights = super().weights(codes, labels)
        return weights - weights.mean(1, keepdim=True)


def test_a_head_with_its_own_weights_sees_all_classes_at_once(monkeypatch):
    monkeypatch.setattr(support_module, "_BLOCK_CLASSES", 2)
    features, labels = np.random.default_rng(0).normal(size=(10, 6)).astype(np.float32), np.arange(10) // 2
    engine, plain = feature_engine(Centred(6), 6, "auto"), cosine_logits(features, labels, features, 5)
    wanted, rows = plain - plain.mean(1, keepdims=True), np.arange(10)
    got, _ = FittedSupport(engine, features, labels).score_features(features, "logits")
    np.testing.assert_allclose(got, wanted, atol=1e-4)
    top, _ = engine.score_episodes(engine.encode(features), rows.reshape(1, 5, 2), rows[None], "top_logit")
    np.testing.assert_allclose(top[0], wanted.max(1), atol=1e-4)
    monkeypatch.setattr(support_module, "MAX_JOINT_LABELS", 49)
    with pytest.raises(InputError, match="fits all classes together"):
        FittedSupport(engine, features, labels).score_features(features, "logits")


@pytest.mark.parametrize("kind", ["model", "export"])
def test_8000_classes_need_little_memory(kind):
    engine, labels = open_engine(OLD / kind, device="cpu"), np.arange(24_000) // 3
    features = np.random.default_rng(0).normal(size=(8000, engine.dim)).astype(np.float32)[labels]
    support, asked = FittedSupport(engine, features, labels), np.arange(24_000) % 24 == 0
    tracemalloc.start()
    try:
        best = np.concatenate([part.best for part in support.score_folds([~asked], [asked], "logits")])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**26  # The labels alone would take 768 MB as one matrix.
    np.testing.assert_array_equal(best, labels[asked])


def test_images_with_broken_features_are_failures_in_order():
    model, pixels = tiny.model("cosine"), tiny.splits()["val"].load(range(4), tiny.SIZE)
    model.backbone.register_forward_hook(lambda _, x, y: y / x[0].flatten(1).any(1, keepdim=True))
    engine = open_engine(model)
    support = FittedSupport(engine, engine.embed(pixels), np.arange(4))
    (batch,) = support.score_images([pixels[2], pixels[0] * 0, "missing.png", pixels[1]], "top_logit")
    assert [failure.position for failure in batch.images.failures] == [1, 2]
    assert (batch.images.positions, batch.best.tolist()) == ([0, 3], [2, 1])


@pytest.mark.parametrize("ways", [1, 2, 6])
def test_a_format_1_export_gives_log_entropy(ways):
    scorer, random = EpisodeScorer(OLD / "export"), np.random.default_rng(0)
    features = random.normal(size=(12, scorer.dim)).astype(np.float32)
    support = FittedSupport(scorer, features[:ways], np.arange(ways))
    logits, best = support.score_features(features[6:], "logits")
    got, predicted = support.score_features(features[6:], "log_entropy")
    entropy = torch.distributions.Categorical(logits=torch.tensor(logits).double()).entropy()
    np.testing.assert_allclose(got, -entropy.log().clamp_min(-1e30), rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(predicted, best)
