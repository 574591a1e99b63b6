"""Sampling, scoring and metrics on CIFAR-FS's number of features. An item is an episode."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import hypermix_fast as hm
from bench.assets import clustered_features
from hypermix_fast.evaluation.protocols import MetaTest, Sampled

_CHECKED = 20


@pytest.mark.parametrize("episodes", [None, 10_000, 100_000], ids=["easyfsl", "10000", "100000"])
def test_evaluate_features(timer, machine, episodes):
    pytest.importorskip("easyfsl", reason="the baseline needs easyfsl")
    from bench.baselines.features import EasyFsl

    features, labels = clustered_features(20, machine.size(600, 20))
    peer, block = EasyFsl(features, labels), next(iter(Sampled(MetaTest(), _CHECKED, labels)))
    rows, classes = peer.features, torch.arange(5)
    shots, asked = classes.repeat_interleave(5), classes.repeat_interleave(2)
    expected = [
        peer.episode(rows[support.ravel()], shots, rows[known.ravel()], asked, rows[unknown])
        for support, known, unknown in zip(block.support, block.known, block.unknown, strict=True)
    ]
    found = hm.evaluate_features(features, labels, episodes=_CHECKED, device="cpu").per_episode
    np.testing.assert_allclose(np.stack([found["accuracy"], found["auroc"]], 1), expected, atol=1e-6)

    count = machine.size(episodes or 500, 5)
    if episodes is None:
        loader = peer.loader(count)
        timer.slow("features", "easyfsl", lambda: peer.evaluate(loader), rounds=3, items=count)
    else:
        run = lambda: hm.evaluate_features(features, labels, episodes=count, device="cpu")  # noqa: E731
        timer.slow("features", f"{episodes:,} episodes", run, rounds=5 if count < 10**5 else 3, items=count)


@pytest.mark.on("gpu")
def test_a_million_episodes(timer, machine):
    features, labels = clustered_features(20, machine.size(600, 20))
    count = machine.size(1_000_000, _CHECKED)

    def run():
        return hm.evaluate_features(features, labels, episodes=count, device=str(machine.device))

    block, found = next(iter(Sampled(MetaTest(), count, labels)))[:_CHECKED], run().per_episode
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    means = unit[block.support].mean(2)
    cosines = unit[block.queries] @ (means / np.linalg.norm(means, axis=2, keepdims=True)).mT
    known = np.arange(cosines.shape[1]) < len(block.targets)
    accuracy = (cosines[:, known].argmax(2) == block.targets).mean(1)
    np.testing.assert_allclose(found["accuracy"][:_CHECKED], accuracy, atol=1e-6)
    auroc = [roc_auc_score(known, scores) for scores in cosines.max(2)]
    np.testing.assert_allclose(found["auroc"][:_CHECKED], auroc, atol=1e-6)
    timer.slow("features", "ours", run, rounds=3, items=count)
