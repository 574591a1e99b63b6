"""A report's details, its record of what ran, its files, and the comparison of two."""

import csv
import json

import numpy as np
import pytest
import torch
from scipy.stats import sem
from sklearn.metrics import average_precision_score, confusion_matrix, recall_score, roc_curve
from typer.testing import CliRunner

import hypermix_fast as hm
from hypermix_fast.cli import app
from tests import tiny
from tests.evaluation.test_evaluator import DATA, clusters


def oscr_by_its_curve(known, unknown, correct):
    thresholds = [np.inf, *np.unique([*known, *unknown])[::-1]]
    rates = [(np.mean(correct & (known >= value)), np.mean(unknown >= value)) for value in thresholds]
    return np.trapezoid(*zip(*rates, strict=True))


@pytest.mark.parametrize("seed", range(12))
def test_aupr_and_oscr_with_ties(seed):
    rng = np.random.default_rng(seed)
    known, unknown = (rng.integers(1 + seed**2, size=(3, rng.integers(1, 30))) for _ in range(2))
    correct, truth = rng.random(known.shape) < 0.7, [1] * known.shape[1] + [0] * unknown.shape[1]
    expected = [average_precision_score(truth, row) for row in np.hstack([known, unknown])]
    assert hm.aupr(known, unknown) == pytest.approx(expected)
    assert hm.aupr(known[0], unknown[0]) == pytest.approx(expected[0])
    assert hm.oscr(known, unknown, correct) == pytest.approx(
        list(map(oscr_by_its_curve, known, unknown, correct))
    )


@pytest.mark.parametrize(
    "options", [{}, {"noise": 0.4, "detector": lambda batch: batch.logits.max(-1).round()}]
)
def test_details_match_scikit_learn(options):
    features, labels = clusters()
    labels = 3 * labels + 1
    report = hm.evaluate_features(features, labels, episodes=40, n_unknown=13, details=True, **options)
    plain, queries = (
        hm.evaluate_features(features, labels, episodes=40, n_unknown=13, **options),
        report.queries,
    )
    assert (plain.accuracy, plain.auroc, plain.fpr90) == (report.accuracy, report.auroc, report.fpr90)
    assert (plain.queries, plain.oscr, plain.per_class) == (None, None, None)
    np.testing.assert_array_equal(labels[queries.image], queries.label)
    right = (queries.label == queries.prediction)[:, :10]
    np.testing.assert_array_equal(right.mean(1), report.per_episode["accuracy"])
    for row, (known, scores) in enumerate(zip(queries.known, queries.score, strict=True)):
        assert [report.per_episode[name][row] for name in ("aupr", "aupr_out", "oscr")] == pytest.approx(
            [
                average_precision_score(known, scores),
                average_precision_score(~known, -scores),
                oscr_by_its_curve(scores[:10], scores[10:], right[row]),
            ]
        )
    fpr, tpr, _ = roc_curve(queries.known.ravel(), queries.score.ravel(), drop_intermediate=False)
    assert report.fpr95.mean == pytest.approx(100 * fpr[np.argmax(tpr >= 0.95)])
    pair, classes = (queries.label[queries.known], queries.prediction[queries.known]), np.unique(labels)
    assert report.per_class == pytest.approx(
        dict(zip(classes, 100 * recall_score(*pair, average=None), strict=True))
    )
    counts = [[report.confusions.get((label, other), 0) for other in classes] for label in classes]
    assert counts == confusion_matrix(*pair).tolist()


def test_each_query_is_what_the_model_gives_for_the_named_images(tmp_path):
    model, images, path = tiny.model(), DATA["test"], tmp_path / "episodes.jsonl"
    queries = hm.evaluate(
        model, DATA, episodes=2, outliers="ine-ooe", details=True, save_episodes=path
    ).queries
    pixels = dict(zip(images.names(range(len(images))), images.load_all(tiny.SIZE).astype("f4"), strict=True))
    support = np.ravel(json.loads(path.read_text().splitlines()[1])["support"])
    pairs = zip(queries.image[1], queries.mixed_with[1], strict=True)
    asked = [(pixels[name] + pixels[other or name]) / 2 for name, other in pairs]
    inputs = [pixels[name] for name in support], np.arange(25) // 5, asked
    logits = model(*(torch.tensor(np.array(part))[None] for part in inputs))[0].detach().numpy()
    np.testing.assert_allclose(queries.score[1], logits.max(1), atol=1e-4)
    assert queries.prediction[1].tolist() == [support[5 * best].split("/")[0] for best in logits.argmax(1)]


def test_names_stay_text_in_the_csv(tmp_path):
    features, labels = clusters(classes=6)
    names = np.array(["=1+1", "007", 'a,"b"', "\x1b[2J", "猫", "-x"])
    report = hm.evaluate_features(features, names[labels], episodes=9, details=True)
    report.queries.save(path := tmp_path / "queries.csv")
    with path.open(encoding="utf-8", newline="") as file:
        header = file.readline().strip().split(",")
        rows = list(csv.DictReader(file, header, quoting=csv.QUOTE_NONNUMERIC))
    assert {row["label"] for row in rows} == {"'=1+1", "007", 'a,"b"', r"\x1b[2J", "猫", "'-x"}
    assert [row["score"] for row in rows] == report.queries.score.ravel().tolist()
    assert "\x1b" not in str(report)
    with pytest.raises(hm.InputError, match="exists already"):
        report.save(path)


def test_a_result_records_what_ran(tmp_path):
    def record(model, data=DATA, **options):
        return hm.evaluate(model, data, episodes=1, **options).to_dict()

    model = tiny.model()
    model.save(tmp_path / "model")
    first, saved = record(model), record(tmp_path / "model", split="val")
    expected = {"model": "HyperMix", "head": "residual", "split": "test", "image_size": tiny.SIZE}
    assert first.items() >= (expected | {"version": hm.__version__}).items()
    assert (saved["model"], saved["split"], saved["weights"]) == (
        str(tmp_path / "model"),
        "val",
        first["weights"],
    )
    assert saved["data_fingerprint"] != first["data_fingerprint"]
    for tensor in model.backbone.network.blocks[0].conv1.weight, model.head.whitening:
        before = record(model)["weights"]
        tensor.data[(1,) * tensor.ndim] += 1e-6
        assert record(model)["weights"] != before
    images, labels = DATA["test"].load_all(tiny.SIZE), DATA["test"].labels
    whole = record(model, (images, labels))
    assert (whole["split"], whole["data_fingerprint"]) == (
        "all",
        record(model, (images.copy(), labels))["data_fingerprint"],
    )
    images[-1, 0, 0, 0] ^= 1
    assert record(model, (images, labels))["data_fingerprint"] != whole["data_fingerprint"]


def test_a_comparison_is_paired_and_survives_saving(tmp_path):
    features, labels = clusters()
    first = hm.evaluate_features(features, labels, details=True, seed=np.int64(2))
    second = hm.evaluate_features(features[:, :12], labels, seed=2)
    assert first.settings["weights"] != second.settings["weights"]
    first.save(path := tmp_path / "first.json")
    assert hm.Report.load(path).to_dict() == first.to_dict()
    comparison = hm.compare(path, second)
    assert list(comparison.differences) == ["accuracy", "auroc"] and "first is higher" in str(comparison)
    for name, found in comparison.differences.items():
        changes = 100 * (first.per_episode[name] - second.per_episode[name])
        assert (found.mean, found.ci95) == pytest.approx((changes.mean(), 1.96 * sem(changes)))
    with pytest.raises(hm.InputError, match="data_fingerprint"):
        hm.compare(first, hm.evaluate_features(features, labels[::-1], seed=2))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"seed": 1}, "seed: 0 against 1"),
        ({"episodes": 4}, "episodes: 3 against 4"),
        ({"n_shot": 1}, "n_shot: 5 against 1"),
        ({"protocol": "open-set"}, "protocol: paper against open-set"),
        ({"split": "val"}, "split: test against val"),
        ({"unknown_data": DATA["val"]}, "unknown_data: None against ImageSet"),
    ],
)
def test_different_episodes_are_not_compared(options, named):
    first, second = (hm.evaluate(tiny.model(), DATA, **{"episodes": 3} | given) for given in ({}, options))
    with pytest.raises(hm.InputError, match=named):
        hm.compare(first, second)


def test_a_replay_is_compared_by_its_file(tmp_path):
    model, paths = tiny.model(), [tmp_path / "0.jsonl", tmp_path / "1.jsonl"]
    drawn = [hm.evaluate(model, DATA, episodes=3, seed=seed, save_episodes=paths[seed]) for seed in (0, 1)]
    replayed = hm.evaluate(model, DATA, replay=paths[1])
    assert hm.compare(drawn[1], replayed).differences["auroc"].mean == 0
    with pytest.raises(hm.InputError, match="episodes_digest"):
        hm.compare(drawn[0], replayed)


def test_the_commands_compare_a_model_with_its_export(tmp_path, monkeypatch):
    def run(line):
        return CliRunner().invoke(app, line.split())

    monkeypatch.chdir(tmp_path)
    tiny.write_splits(tmp_path / "data")
    tiny.model().save("model")
    hm.export_onnx("model", "onnx")
    for name in "model", "onnx":
        test = f"evaluate {name} data --episodes 9 --queries 3 --unknown-queries 7 --unknown-data data/val"
        printed = run(f"{test} --save-report {name}.json --save-queries {name}.csv --json").stdout
        assert len((tmp_path / f"{name}.csv").read_text().splitlines()) == 1 + 9 * 22
    result = json.loads(run("compare model.json onnx.json --json").stdout)
    assert result["second"] == json.loads(printed) and result["second"]["head"] == "residual"
    assert [change["mean"] for change in result["differences"].values()] == pytest.approx([0] * 5, abs=0.2)
    (tmp_path / "printed.json").write_text(printed)
    assert "--save-report" in str(run("compare model.json printed.json").exception)
    assert "exists already" in str(run("evaluate missing data --save-report model.json").exception)
