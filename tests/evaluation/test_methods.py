import numpy as np
import pytest
import torch

import hypermix_fast as hm
from tests import tiny

LABELS = np.arange(8).repeat(20)
FEATURES = np.eye(8)[LABELS] + 0.5 * np.random.default_rng(0).normal(size=(160, 8))


def nearest_mean(support, labels, queries):
    means = np.stack([support[labels == label].mean(0) for label in range(labels.max() + 1)])
    return -torch.cdist(torch.tensor(queries), torch.tensor(means)).square()


@pytest.mark.parametrize("detector", [None, "entropy", "pnml"])
def test_a_users_protonet_gives_the_figures_of_ours(detector):
    options = {"episodes": 40, "detector": detector}
    theirs = hm.evaluate_features(FEATURES, LABELS, method=nearest_mean, **options)
    ours = hm.evaluate_features(FEATURES, LABELS, head="protonet", **options)
    for metric, values in ours.per_episode.items():
        np.testing.assert_allclose(theirs.per_episode[metric], values)
    assert "user's own method, nearest_mean" in str(theirs) and "transductive" not in str(ours)
    assert theirs.to_dict()["user_method"] == "nearest_mean"


def test_a_method_gets_a_models_features():
    theirs = hm.evaluate(tiny.model(), tiny.splits(), method=nearest_mean, episodes=20)
    assert theirs.accuracy == hm.evaluate(tiny.model(), tiny.splits(), head="protonet", episodes=20).accuracy


def test_a_querys_position_tells_nothing():
    def by_position(support, labels, queries):
        return np.concatenate([np.eye(5).repeat(2, 0), np.zeros((10, 5))])

    def first_half(batch):
        return np.broadcast_to(np.arange(20) < 10, batch.logits.shape[:2])

    report = hm.evaluate_features(FEATURES, LABELS, method=by_position)
    assert (report.accuracy.mean, report.auroc.mean) == pytest.approx((20, 50), abs=2.5)
    assert hm.evaluate_features(FEATURES, LABELS, detector=first_half).auroc.mean == pytest.approx(
        50, abs=2.5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "hypermix"}, "must be a function"),
        ({"method": nearest_mean, "head": "cosine"}, "only one of the two"),
        ({"method": nearest_mean, "detector": "odin"}, "cannot go with your method"),
        ({"method": lambda s, y, q: q[:, 0]}, r"logits of shape \(20, 5\)"),
        ({"method": lambda s, y, q: None}, "logits of shape"),
        ({"method": lambda s, y, q: q[:, :5] * np.nan}, "NaN"),
    ],
)
def test_a_bad_method_is_named(options, message):
    with pytest.raises(hm.InputError, match=message):
        hm.evaluate_features(FEATURES, LABELS, episodes=2, **options)
