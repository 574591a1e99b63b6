"""The share kept is counted on fresh draws from the distribution that made the support set."""

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import roc_curve

import hypermix_fast as hm
from hypermix_fast.data import synthetic_images
from hypermix_fast.engines.torch_engine import TorchEngine
from hypermix_fast.models.heads import CosineHead
from hypermix_fast.prediction.calibration import calibrate_scores
from hypermix_fast.prediction.fallback import HISTORY_KEY, measure_fallback
from hypermix_fast.prediction.scores import Scores
from hypermix_fast.prediction.support import Support
from hypermix_fast.prediction.threshold import estimate_threshold

DIM = 64
DIGITS = load_digits()


def engine(score="top_logit"):
    return TorchEngine(CosineHead(DIM), None, torch.device("cpu"), score=score)


def clouds(rng, sizes):
    """Classes that differ in how tight they are, of images that differ in how typical they are."""
    labels = np.repeat(np.arange(len(sizes)), sizes)
    centres = 0.5 + rng.normal(size=(len(sizes), DIM)) * rng.uniform(0.8, 1.2, (len(sizes), 1))
    noise = rng.normal(size=(len(labels), DIM)) * rng.lognormal(0, 0.25, (len(labels), 1))
    return (centres[labels] + noise).astype(np.float32), labels


def digits(rng, sizes):
    classes = rng.permutation(10)[: len(sizes)]
    rows = [
        rng.permutation(np.flatnonzero(DIGITS.target == c))[:n] for c, n in zip(classes, sizes, strict=True)
    ]
    return DIGITS.data[np.concatenate(rows)].astype(np.float32), np.repeat(np.arange(len(sizes)), sizes)


def mean_kept(draw, sizes, scorer, keep=0.9):
    rng, shares, sizes = np.random.default_rng(0), [], np.array(sizes)
    for _ in range(np.clip(1200 // sizes.sum(), 12, 200)):
        features, labels = draw(rng, sizes + 30)
        shot = np.arange(len(labels)) - np.searchsorted(labels, labels) < sizes[labels]
        support = Support(scorer, features[shot], labels[shot])
        shares.append(
            np.mean(
                support.score_features(features[~shot], support.score)[0]
                >= estimate_threshold(support, keep).value
            )
        )
    return np.mean(shares)


@pytest.mark.parametrize(
    ("draw", "sizes", "score"),
    [
        (clouds, [3] * 2, "top_logit"),
        (clouds, [3] * 50, "top_logit"),
        (clouds, [5] * 5, "log_odds"),
        (clouds, [1, 2, 3, 8, 20] * 2, "top_logit"),
        (clouds, [50], "top_logit"),
        (digits, [3] * 10, "top_logit"),
        (digits, [20] * 2, "log_odds"),
        (digits, [3, 5, 10, 40], "top_logit"),
    ],
)
def test_keeps_nine_in_ten(draw, sizes, score):
    assert 0.87 <= mean_kept(draw, sizes, engine(score)) <= 0.93


@pytest.mark.parametrize(("keep", "within"), [(0.5, 0.05), (0.99, 0.01)])
def test_keeps_other_shares(keep, within):
    assert mean_kept(clouds, [5] * 10, engine(), keep) == pytest.approx(keep, abs=within)


def test_a_large_support_set_is_refitted_only_a_few_times(monkeypatch):
    fits, fit = [], Support._fit
    monkeypatch.setattr(Support, "_fit", lambda *args: fits.append(1) or fit(*args))
    for sizes in ([3] * 1000, [5000] * 2):
        support = Support(engine(), *clouds(np.random.default_rng(0), sizes))
        assert np.isfinite(estimate_threshold(support, 0.9).value)
    assert 0 < len(fits) <= 26


def test_the_quantile_is_for_a_further_score():
    scores = np.random.default_rng(0).normal(size=30)
    assert Scores.of(scores).threshold(0.8) == pytest.approx(np.quantile(scores, 0.2, method="weibull"))
    falling = [Scores.of(scores).threshold(keep) for keep in (1e-4, 0.01, 0.5, 0.99, 0.9999)]
    assert (np.diff(falling) < 0).all()


@pytest.mark.parametrize("seed", range(5))
def test_calibration_finds_the_best_point_of_the_roc_curve(seed):
    rng = np.random.default_rng(seed)
    known, unknown = rng.normal(1, 1, 40).round(1), rng.normal(0, 1, 25).round(1)
    false, true, _ = roc_curve([1] * 40 + [0] * 25, np.concatenate([known, unknown]))
    result = calibrate_scores(known, unknown, None)
    assert result.kept + result.rejected - 1 == pytest.approx((true - false).max())


@pytest.mark.parametrize("sizes", [[1] * 5, [2] * 10])
def test_a_stored_threshold_keeps_nine_in_ten_of_like_data(sizes):
    scorer = engine()
    scorer.history = {HISTORY_KEY: measure_fallback(scorer, *clouds(np.random.default_rng(1), [20] * 60))}
    assert 0.87 <= mean_kept(clouds, sizes, scorer) <= 0.93


def test_training_stores_the_threshold_that_a_tiny_support_set_uses(make_model, tmp_path):
    data = {"train": synthetic_images(6, 12, size=16), "val": synthetic_images(4, 12, size=16, seed=1)}
    hm.train(
        data, make_model().backbone, tmp_path, steps=1, n_way=2, n_shot=2, n_query=2, mix_space="feature"
    )
    images = data["val"].select([0, 12])
    assert hm.FewShotClassifier(tmp_path).fit(images).threshold_source == "model"
    for classifier in (hm.FewShotClassifier(tmp_path, image_size=24), hm.FewShotClassifier(make_model())):
        with pytest.raises(hm.InputError, match=r"too small to set a threshold.*--threshold"):
            classifier.fit(images)
        assert classifier.fit(images, keep=1).threshold == -np.inf
