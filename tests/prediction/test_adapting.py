"""The adapted score, negatives and probabilities, against formulas and against fresh draws."""

import numpy as np
import pytest
import torch
from scipy.linalg import fractional_matrix_power
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from hypermix_fast import FewShotClassifier, InputError
from hypermix_fast.engines.torch_engine import feature_engine
from hypermix_fast.models.heads import ResidualHead
from hypermix_fast.prediction.adaptation import Adaptation

DIM = 96


def fresh(head="cosine"):
    return FewShotClassifier(feature_engine(head, DIM, "cpu"))


def photos(seed, classes, count):
    """[classes, count, DIM]. All classes vary most along the same few directions, as with lighting."""
    rng = np.random.default_rng(seed)
    lighting = rng.normal(size=(classes, count, 12)) @ rng.normal(size=(12, DIM)) / 2
    noise = rng.normal(size=(classes, count, DIM))
    return (0.6 * rng.normal(size=(classes, 1, DIM)) + lighting + noise).astype(np.float32)


def labelled(features):
    return features.reshape(-1, DIM), np.arange(len(features)).repeat(features.shape[1])


@pytest.mark.parametrize("shots", [3, 20], ids=["fewer photos than features", "more"])
def test_the_score_follows_its_formula(shots):
    data = photos(0, 8, 25)
    (features, labels), negatives, queries = labelled(data[:7, :shots]), data[7, :4], data[:, -1]
    rows = normalize(features.astype(np.float64))
    means = rows.reshape(7, shots, DIM).mean(1)
    noise = rows - means[labels] + 0.25 * (means[labels] - rows.mean(0))
    variance = np.square(noise).sum() / (len(rows) - 7 + 6 / 16)
    whitening = fractional_matrix_power(np.eye(DIM) + noise.T @ noise / (0.5 * variance), -0.5)
    asked, prototypes, others = (normalize(part @ whitening) for part in (queries, means, negatives))
    top = np.sort(asked @ prototypes.T)[:, ::-1]
    doubt = ((asked @ others.T).max(1) - top[:, 0] + 0.2).clip(0)
    scores, best, _ = fresh().fit_features(features, labels, unknown=negatives).classify_features(queries)
    np.testing.assert_allclose(scores, 50 * (1 + top[:, 0] - top[:, 1:5].mean(1) / 4 - doubt), rtol=1e-4)
    np.testing.assert_array_equal(best, (asked @ prototypes.T).argmax(1))


def test_adapting_makes_fewer_errors_with_the_share_kept_and_probabilities_right():
    errors, kept, confidence = [], [], []
    for seed in range(25):
        data = photos(seed, 10, 38)
        queries, answers = labelled(data[:, 8:])
        plain = fresh().fit_features(*labelled(data[:, :8]), adapt=False)
        adapted = fresh().fit_features(*labelled(data[:, :8]))
        scores, best, probabilities = adapted.classify_features(queries)
        errors.append([np.mean(plain.classify_features(queries)[1] != answers), np.mean(best != answers)])
        kept.append(np.mean(scores >= adapted.threshold))
        confidence.append(probabilities.max(1).mean())
        np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    before, after = np.mean(errors, 0)
    assert after < 0.6 * before
    assert 0.87 <= np.mean(kept) <= 0.93
    assert np.mean(confidence) == pytest.approx(1 - after, abs=0.04)


def test_shots_of_one_sitting_are_not_scored_against_each_other():
    rng, kept = np.random.default_rng(0), []
    for _ in range(10):
        scenes = rng.normal(size=(8, 1, DIM)) + rng.normal(size=(8, 45, DIM))
        shots = scenes.repeat(3, 1) + 0.4 * rng.normal(size=(8, 135, DIM))
        fitted = fresh().fit_features(*labelled(shots[:, :15]))
        kept.append(np.mean(fitted.classify_features(labelled(shots[:, 15:])[0])[0] >= fitted.threshold))
    assert 0.86 <= np.mean(kept) <= 0.96


def test_early_features_count_only_if_they_tell_the_classes_apart():
    rng, (features, labels) = np.random.default_rng(0), labelled(photos(0, 6, 20))
    noise = rng.normal(size=(len(labels), 16)).astype(np.float32)
    useless, useful = (
        Adaptation.fit(np.hstack([features, early]), labels, (DIM, 16), np.zeros((0, DIM + 16))).scale[-1]
        for early in (noise, noise + np.eye(16)[labels] * 4)
    )
    assert useless < 0.1 < 0.5 < useful


def test_a_trained_heads_bias_is_kept():
    head = ResidualHead(DIM)
    with torch.no_grad():
        head.hypernetwork[-1].weight[-1] = torch.linspace(-1, 1, 256)
    fitted = fresh(head).fit_features(*labelled(photos(0, 4, 5)))
    with torch.no_grad():
        bias = head.codes(torch.tensor(photos(0, 4, 5)))[..., -1].mean(1).numpy() / 25
    np.testing.assert_allclose(fitted.adaptation.bias, bias - bias.mean(), atol=1e-5)
    assert np.ptp(bias) > 1e-3


def test_negatives_catch_their_kind():
    data = photos(0, 6, 60)
    data[5] = 0.7 * data[0] + 0.7 * data[5]
    queries, is_known = labelled(data[:, 20:])[0], np.arange(240) < 200
    without, with_them = (
        fresh().fit_features(*labelled(data[:5, :10]), unknown=unknown).classify_features(queries)[0]
        for unknown in (None, data[5, :20])
    )
    assert roc_auc_score(is_known, with_them) > roc_auc_score(is_known, without) + 0.03


def test_cross_validation_scores_each_image_by_a_fit_without_it():
    features, labels = labelled(photos(0, 3, 5))
    fitted = fresh().fit_features(features, labels)
    rows, scores, best = fitted.cross_validate()
    assert rows.tolist() == list(range(15))
    rest = fitted.support.folds != fitted.support.folds[4]
    alone = fresh().fit_features(features[rest], labels[rest], keep=1).classify_features(features[[4]])
    assert (scores[4], best[4]) == pytest.approx((alone[0][0], alone[1][0]), rel=1e-5)


@pytest.mark.parametrize("head", ["cosine", ResidualHead(DIM)])
def test_a_threshold_keeps_the_score_that_it_was_read_from(head):
    data = labelled(photos(0, 5, 5))
    plain, adapted = (fresh(head).fit_features(*data, adapt=adapt) for adapt in (False, None))
    assert (plain.score, adapted.score) == ("top_logit", "adapted")
    for source in (plain, adapted):
        given = fresh(head).fit_features(*data, threshold=source.threshold)
        changed = fresh(head).fit_features(*data).set_threshold(source.threshold)
        for other in (given, changed):
            np.testing.assert_array_equal(*(c.classify_features(data[0])[0] for c in (source, other)))


def test_what_cannot_be_done_is_refused():
    data = photos(0, 3, 4)
    features, labels = labelled(data[:2])
    assert fresh("protonet").fit_features(features, labels).adaptation is None
    for options, message in (
        ({"unknown": data[2], "adapt": False}, "adapt=True"),
        ({"unknown": data[2], "threshold": 5}, "adapt=True"),
        ({"unknown": data[0]}, "is in the support set"),
        ({"unknown": data[2, :, :5]}, r"\[n, 96\]"),
        ({"unknown": data[2] * np.nan}, "NaN"),
        ({"keep": 0.5, "threshold": 1}, "cannot go with"),
    ):
        with pytest.raises(InputError, match=message):
            fresh().fit_features(features, labels, **options)


def test_calibration_scores_each_negative_without_itself(model, support, pictures):
    known, unknown = pictures("red", 6, seed=2), pictures("other", 4)
    fitted = FewShotClassifier(model).fit(support, unknown=unknown)
    apart = [
        FewShotClassifier(model)
        .fit(support, unknown=np.delete(unknown, row, 0))
        .predict(unknown[row])[0]
        .score
        for row in range(4)
    ]
    lowest = min(prediction.score for prediction in fitted.predict(known))
    assert fitted.calibrate(known, unknown).threshold == pytest.approx((lowest + max(apart)) / 2, abs=2e-3)
    assert len(fitted.negatives.names) == 4
    assert len(fitted.add(unknown[0], "yellow").negatives.names) == 3


def test_everything_adapted_is_saved(model, support, pictures, tmp_path):
    fitted = FewShotClassifier(model).fit(support).add(unknown=pictures("other", 3))
    fitted.save(tmp_path / "saved")
    loaded, queries = FewShotClassifier.load(tmp_path / "saved"), pictures("other", 2, seed=1)
    assert list(loaded.stream(queries, top=2)) == list(fitted.stream(queries, top=2))
    changed = [one.remove_class("red").predict(queries) for one in (loaded, fitted)]
    assert changed[0] == changed[1]


def test_rankings_probabilities_and_features_agree(classifier, pictures):
    queries = np.concatenate([pictures(colour, 1, seed=3) for colour in ("red", "blue", "other")])
    scores, best, probabilities = classifier.classify_features(classifier.embed(queries))
    np.testing.assert_array_equal(classifier.predict_proba(queries), probabilities)
    for row, (prediction, top) in enumerate(classifier.stream(queries, top=2)):
        assert prediction[2:] == (classifier.classes[best[row]], scores[row])
        assert top[0][0] == prediction.best
        assert [share for _, share in top] == sorted(probabilities[row], reverse=True)[:2]
    with pytest.raises(InputError, match="one picture a class"):
        classifier.fit(queries, ["a", "b", "c"], keep=1).predict_proba(queries)
