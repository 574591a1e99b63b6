"""The share kept is counted on fresh draws from the distribution that made the support set."""

import tracemalloc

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
from hypermix_fast.prediction.cross_validation import cross_validate
from hypermix_fast.prediction.fallback import HISTORY_KEY, measure_fallback
from hypermix_fast.prediction.scores import Scores
from hypermix_fast.prediction.support import Support
from hypermix_fast.prediction.suspects import find_suspects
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
    every = synthetic_images(10, 12, size=16)
    data = {"train": every.select(range(72)), "val": every.select(range(72, 120))}
    hm.train(
        data, make_model().backbone, tmp_path, steps=1, n_way=2, n_shot=2, n_query=2, mix_space="feature"
    )
    images = data["val"].select([0, 12])
    assert hm.FewShotClassifier(tmp_path).fit(images).threshold_source == "model"
    for classifier in (hm.FewShotClassifier(tmp_path, image_size=24), hm.FewShotClassifier(make_model())):
        with pytest.raises(hm.InputError, match=r"too small to set a threshold.*--threshold"):
            classifier.fit(images)
        assert classifier.fit(images, keep=1).threshold == -np.inf


def memorised(rng, ways, shots, new):
    """(features, labels) of training images, which the model has pulled together, and of new images."""
    features, labels = clouds(rng, [shots + new] * ways)
    seen = np.arange(len(labels)) % (shots + new) < shots
    centres = features.reshape(ways, -1, DIM).mean(1)[labels]
    features[seen] = (0.6 * centres + 0.4 * features)[seen]
    return (features[seen], labels[seen]), (features[~seen], labels[~seen])


@pytest.mark.parametrize("way", ["unseen support", "held out", "validation", "new classes", "format 1"])
def test_nine_in_ten_are_kept_when_the_model_trained_on_the_support(way):
    rng, scorer, classes = np.random.default_rng(0), engine(), [f"class {n}" for n in range(30)]
    trained, (features, labels) = memorised(rng, 30, 10, 200)
    place = np.arange(len(labels)) % 200
    held_out = (features[place < 20], labels[place < 20]) if way == "held out" else None
    stored = measure_fallback(scorer, *clouds(rng, [25] * 30), trained, held_out)
    scorer.history = {"training_classes": classes} | (
        {} if way == "unseen support" else {HISTORY_KEY: stored}
    )
    kept = trained[1] < (15 if way == "new classes" else 30)
    added = {"unseen support": place < 8, "new classes": (place < 10) & (labels >= 15)}.get(way, place < 0)
    both = [
        np.concatenate([old[kept], new[added]]) for old, new in zip(trained, (features, labels), strict=True)
    ]
    support, seen = Support(scorer, *both, classes), np.arange(len(both[1])) < kept.sum()

    scores = support.score_features(features[place >= 20], support.score)[0]
    assert np.mean(scores >= cross_validate(support).threshold(0.9)) < 0.85
    threshold = estimate_threshold(support, 0.9, None if way == "format 1" else seen)
    assert 0.86 <= np.mean(scores >= threshold.value) <= 0.95
    assert threshold.source == ("support" if way == "unseen support" else "model")


def test_a_format_1_model_keeps_the_estimate_from_new_images_of_its_classes():
    rng, scorer, classes = np.random.default_rng(0), engine(), list("abcdefghij")
    support = Support(scorer, *clouds(rng, [10] * 10), classes)
    scorer.history = {
        "training_classes": classes,
        HISTORY_KEY: measure_fallback(scorer, *clouds(rng, [25] * 16)),
    }
    assert estimate_threshold(support, 0.9).value == cross_validate(support).threshold(0.9)


@pytest.mark.parametrize("has_mean", [True, False], ids=["format 2", "format 1"])
def test_a_stored_threshold_is_refused_where_it_does_not_hold(has_mean):
    rng, scorer = np.random.default_rng(0), engine()
    stored = measure_fallback(scorer, *clouds(rng, [20] * 16))
    scorer.history = {HISTORY_KEY: {key: stored[key] for key in stored if has_mean or key != "mean"}}
    noise = rng.normal(0.3, 1, (10, DIM)).astype(np.float32), np.arange(5).repeat(2)
    for images, message in (
        (clouds(rng, [1] * 17), "at most 16 classes, not 17"),
        (digits(rng, [1] * 5), "another kind of image"),
        (digits(rng, [2] * 3), "another kind of image"),
        (noise, "another kind of image"),
    ):
        with pytest.raises(hm.InputError, match=message):
            estimate_threshold(Support(scorer, *images), 0.9)
    like = Support(scorer, *clouds(rng, [1] * 16), ["new"])
    assert estimate_threshold(like, 0.9).source == "model"
    scorer.history |= {"training_classes": ["old"], "validation_classes": ["old"]}
    with pytest.raises(hm.InputError, match="classes that it trained on"):
        estimate_threshold(like, 0.9)


def test_memory_grows_with_the_features_and_not_with_images_times_classes():
    support = Support(engine(), *clouds(np.random.default_rng(0), [3] * 4000))
    tracemalloc.start()
    try:
        assert np.isfinite(estimate_threshold(support, 0.9).value)
        find_suspects(support)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 12_000 * 4000  # a quarter of one float32 for each image and class


def test_training_records_what_a_support_of_its_own_images_needs(make_model):
    images = synthetic_images(4, 48, size=32)
    data = {"train": images.select(range(0, 192, 2)), "val": images.select(range(1, 192, 2))}
    model = hm.train(
        data,
        make_model().backbone,
        head="residual",
        steps=1,
        n_way=2,
        n_shot=2,
        n_query=2,
        mix_space="feature",
    )
    trained = np.isin(np.array(images.classes)[data["train"].labels], model.history["training_classes"])
    classifier = hm.FewShotClassifier(model).fit(data["train"].select(np.flatnonzero(trained)))
    assert classifier.threshold_source == "model"
    assert "held-out images of its classes" in classifier.threshold_origin
