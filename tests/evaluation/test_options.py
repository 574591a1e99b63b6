"""Numbers of queries, closed-set tests, unknowns from other data, and small classes."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import hypermix_fast as hm
from hypermix_fast.data.images.identity import hashes_to_text
from hypermix_fast.data.sets.hashing import hash_images
from tests import tiny
from tests.evaluation.test_evaluator import DATA, clusters


def pixels(split):
    return DATA[split].load_all(tiny.SIZE), np.array(DATA[split].classes, object)[DATA[split].labels]


@pytest.mark.parametrize(
    ("options", "known", "unknown", "shares"),
    [
        ({"n_query": 7}, 35, 35, None),
        ({"n_query": 1, "n_unknown": 101}, 5, 101, None),
        ({"n_query": 4, "unknown_classes": 2}, 20, 8, [4, 4]),
        ({"protocol": "open-set", "n_query": 3, "n_way": 2}, 6, 15, [3] * 5),
        ({"protocol": "open-set", "n_unknown": 12}, 75, 12, [2, 2, 2, 3, 3]),
        ({"protocol": "open-set", "n_unknown": 3}, 75, 3, [1, 1, 1]),
    ],
)
def test_any_number_of_queries(options, known, unknown, shares):
    queries = hm.evaluate_features(*clusters(), episodes=20, details=True, **options).queries
    assert queries.known.tolist() == [[True] * known + [False] * unknown] * 20
    for rows, labels in zip(queries.image, queries.label, strict=True):
        assert len(set(rows)) == len(rows) and set(labels[:known]).isdisjoint(labels[known:])
        assert shares in (None, sorted(np.unique(labels[known:], return_counts=True)[1]))


@pytest.mark.parametrize("options", [{"protocol": "closed-set"}, {"n_unknown": 0}])
def test_a_closed_set_test_uses_every_class_and_reports_only_accuracy(options, tmp_path):
    model, five, path = tiny.model(), DATA["test"].select(range(5 * 24)), tmp_path / "episodes.jsonl"
    with pytest.raises(hm.InputError, match="--protocol closed-set"):
        hm.evaluate(model, five)
    report = hm.evaluate(model, five, episodes=9, details=True, save_episodes=path, **options)
    assert report.accuracy.mean == pytest.approx(
        100 * np.mean(report.queries.label == report.queries.prediction)
    )
    assert [report.auroc, report.fpr90, report.aupr, report.oscr, report.fpr95] == [None] * 5
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["auroc"] is None
    assert not any(word in str(report) for word in ("AUROC", "FPR", "nan", "None"))
    np.testing.assert_equal(hm.evaluate(model, five, replay=path).per_episode, report.per_episode)


def test_unknown_features_are_the_only_unknowns():
    features, labels = clusters(classes=5)
    other = np.random.default_rng(1).normal(size=(40, 16))
    report = hm.evaluate_features(
        features,
        labels,
        unknown_features=other,
        episodes=30,
        details=True,
        detector=lambda batch: batch.query_features[..., 0],
    )
    rows = report.queries.image
    scores = np.hstack([features[rows[:, :10], 0], other[rows[:, 10:], 0]])
    np.testing.assert_allclose(report.queries.score, scores, rtol=1e-6)
    assert report.per_episode["auroc"] == pytest.approx(
        [roc_auc_score(np.arange(20) < 10, row) for row in scores]
    )
    assert set(rows[:, 10:].ravel()) == set(range(40))


def test_what_both_data_sets_have_is_never_unknown(tmp_path):
    (images, labels), (others, names) = pixels("test"), pixels("val")
    names[:24] = labels[0].upper()  # the same class, spelled otherwise
    others[24:30] = images[24:30]  # the same class under another name
    others[48] = images[50]  # one stray picture
    others[73] = others[72]  # a copy within the unknown data
    data, options = (images, labels), {"unknown_data": (others, names), "details": True}
    path = tmp_path / "episodes.jsonl"
    report = hm.evaluate(tiny.model(), data, episodes=200, save_episodes=path, **options)
    assert {int(name.split("/")[-1]) for name in report.queries.image[:, 10:].ravel()} == set(
        range(49, 168)
    ) - {73}
    assert set(report.settings["shared_classes"]) == {names[0], names[24]} and names[24] in str(report)
    assert report.settings["shared_images"] == 7
    again = hm.evaluate(tiny.model(), data, replay=path, **options)
    np.testing.assert_equal(again.per_episode, report.per_episode)
    with pytest.raises(hm.InputError, match="nothing unknown"):
        hm.evaluate(tiny.model(), data, unknown_data=images)


def test_class_numbers_are_not_shared_names_and_unknown_classes_can_be_chosen():
    data, other = ((pixels(split)[0], DATA[split].labels) for split in ("test", "val"))
    report = hm.evaluate(tiny.model(), data, unknown_data=other, unknown_classes=3, episodes=20, details=True)
    assert report.settings["shared_classes"] == []
    for labels in report.queries.label[:, 10:]:
        assert (
            len(labels) == 6 and len(set(labels)) == 3 and all(name.startswith("unknown:") for name in labels)
        )


def test_unknowns_that_the_model_trained_on_are_reported():
    model = tiny.model()
    model.history = {"training_images": hashes_to_text(hash_images(DATA["train"]))}
    report = hm.evaluate(model, DATA, unknown_data=list(pixels("train")[0]), episodes=10, details=True)
    assert report.settings["novel_classes"] and report.settings["training_images"] == 0
    assert report.settings["unknown_training_images"] == len(set(report.queries.image[:, 10:].ravel()))
    assert "unknown data is not novel" in str(report)


def test_small_classes_are_left_out_by_request():
    features, labels = clusters()
    labels[:3], labels[3:5] = 40, -1
    with pytest.raises(hm.InputError, match=r"'-1' has 2 images, '40' has 3 .*skip_small_classes"):
        hm.evaluate_features(features, labels)
    report = hm.evaluate_features(features, labels, skip_small_classes=True, details=True)
    assert report.settings["skipped_classes"] == [-1, 40] and "too small: -1, 40." in str(report)
    assert report.auroc == hm.evaluate_features(features[5:], labels[5:]).auroc
    np.testing.assert_array_equal(labels[report.queries.image], report.queries.label)


def test_a_class_of_copies_is_small():
    images, labels = pixels("test")
    images[3:24] = images[0]
    with pytest.raises(hm.InputError, match="--skip-small-classes"):
        hm.evaluate(tiny.model(), (images, labels), episodes=20)
    report = hm.evaluate(tiny.model(), (images, labels), episodes=20, skip_small_classes=True)
    assert report.settings["skipped_classes"] == [labels[0]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_query": 0}, "queries a class must be at least 1"),
        ({"n_unknown": -1}, "unknown queries must be at least 0"),
        ({"n_way": 0, "skip_small_classes": True}, "ways must be between"),
        ({"n_unknown": 2, "unknown_classes": 3}, "unknown classes must be between 0 and 2"),
        ({"n_query": 100, "skip_small_classes": True}, "every class is too small"),
        ({"protocol": "closed-set", "n_unknown": 5}, "no unknown queries"),
        ({"n_unknown": 0, "outliers": "ine-ooe"}, "no unknown queries"),
        ({"n_unknown": 0, "detector": lambda batch: batch.logits[..., 0] * np.nan}, "NaN"),
        ({"unknown_data": DATA["val"], "protocol": "closed-set"}, "no unknown queries"),
        ({"unknown_data": DATA["val"], "outliers": "ine-ine"}, "cannot use unknown data"),
        ({"unknown_data": DATA["val"].select(range(4))}, "has 4 usable images"),
    ],
)
def test_options_that_cannot_work_are_named(options, message):
    with pytest.raises(hm.InputError, match=message):
        hm.evaluate(tiny.model(), DATA, episodes=2, **options)
