import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_curve

import hypermix_fast as hm
from hypermix_fast.evaluation import acceptance
from hypermix_fast.evaluation.acceptance import Acceptance


def pooled(known, unknown):
    truth = np.arange(known.size + unknown.size) < known.size
    false, true, thresholds = roc_curve(truth, [*known.flat, *unknown.flat], drop_intermediate=False)
    return 100 * false[true >= 0.9][0], thresholds[true >= 0.9][0]


def draw(rng, episodes):
    """Known scores lie 1.5 above the unknown ones, and each episode's have a level of their own."""
    return (
        rng.normal(size=(2, episodes, 10)) * 0.8 + rng.normal(size=(2, episodes, 1)) * 0.6 + [[[1.5]], [[0]]]
    )


def counted(known, unknown, block=100):
    counter = Acceptance(len(known))
    for start in range(0, len(known), block):
        counter.add(known[start : start + block], unknown[start : start + block])
    return counter


@pytest.mark.parametrize("episodes", [1, 7, 20_000])
@pytest.mark.parametrize("digits", [0, 8])
def test_one_threshold_serves_the_whole_test(episodes, digits, monkeypatch):
    monkeypatch.setattr(acceptance, "_HELD", 5000)
    known, unknown = draw(np.random.default_rng(episodes), episodes).round(digits)
    counter = counted(known, unknown)
    assert digits == 0 or counter.known.held <= 15_000
    shares, estimate = counter.result()
    expected, threshold = pooled(known, unknown)
    assert estimate.mean == pytest.approx(expected)
    np.testing.assert_allclose(shares, (unknown >= threshold).mean(1))


def test_the_interval_covers_the_true_rate():
    rng, truth = np.random.default_rng(0), 100 * norm.sf(1.5 + norm.ppf(0.1))
    estimates = [counted(*draw(rng, 400), 400).result()[1] for _ in range(400)]
    assert 0.92 < np.mean([abs(each.mean - truth) < each.ci95 for each in estimates]) < 0.98


@pytest.mark.parametrize("drift", [0, 50])
def test_evaluate_reports_it_even_if_the_scores_drift(drift, monkeypatch):
    monkeypatch.setattr(acceptance, "_HELD", 500)
    monkeypatch.setattr("hypermix_fast.evaluation.scoring._DETECTOR_FLOATS", 20_000)
    rng, labels, calls = np.random.default_rng(0), np.arange(8).repeat(20), {}
    features = np.column_stack([labels, np.eye(8)[labels] + 0.4 * rng.normal(size=(160, 8))])

    def detector(batch):
        key = batch.support.tobytes()
        level = calls[key][0] if key in calls else -drift * len(calls)
        known = (batch.query_features[..., :1] == batch.support_features[:, None, :, 0, 0]).any(-1)
        calls[key] = level, batch.logits.max(-1) + level, known
        return calls[key][1]

    report = hm.evaluate_features(features, labels, detector=detector, episodes=2000)
    scores, known = (np.concatenate(part) for part in list(zip(*calls.values(), strict=True))[1:])
    assert report.fpr90.mean == pytest.approx(pooled(scores[known], scores[~known])[0])
    assert report.fpr90.mean == pytest.approx(100 * report.per_episode["fpr90"].mean())
