import json
import shutil

import numpy as np
import pytest

from hypermix_fast import FewShotClassifier
from hypermix_fast.common.outputs import claim
from tests.prediction.pages import run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "classifier"


@pytest.fixture
def fit(model, support, out):
    return lambda *options: run("fit", support, "--out", out, "--model", model, *options)


def test_fit_saves_what_python_fits(fit, out, classifier, pictures):
    review = json.loads(fit("--keep", 0.999, "--json").stdout)
    queries = np.concatenate([pictures("red", 2, seed=1), pictures("other", 2)])
    assert FewShotClassifier.load(out).predict(queries) == classifier.predict(queries)
    assert {name: entry["photos"] for name, entry in review["classes"].items()} == {
        "blue": 5,
        "green": 4,
        "red": 6,
    }
    assert (review["accuracy"]["hits"], review["confused"]) == (15, [])


def test_a_mislabelled_photo_is_found_and_can_be_removed(fit, out, support, write):
    (stray,) = write(support / "red", "blue", 1, seed=4)
    text = fit().stdout
    for line in (
        "(15 of 16;",
        "red taken for blue: 1 of 7",
        "blue0.png: looks like blue, not red",
        "Check the label",
    ):
        assert line in text
    assert "(15 of 15;" in run("fit", "--out", out, "--update", "--remove", stray).stdout
    assert stray.exists()


def test_the_advice_follows_the_figures(fit, support, write, tmp_path):
    def advice(*options):
        review = json.loads(fit("--overwrite", "--json", *options).stdout)
        assert review["advice"][0].startswith("Check the labels") == bool(review["suspects"])
        return review["advice"][bool(review["suspects"]) :]

    assert [line.split(":")[0] for line in advice()] == [
        "Run measure on further photos",
        "Give --unknown some photos that should be rejected",
    ]
    write(tmp_path / "others", "other", 3)
    assert len(advice("--unknown", tmp_path / "others")) == 1
    assert "it rejects 100%" in advice("--threshold", 1e6)[0]
    write(support / "crimson", "red", 6, seed=1)
    write(support / "_unknown", "other", 2)
    first, *rest = advice()
    assert "how crimson differs from red" in first
    assert "Add photos of _unknown: fewer than 3" in str(rest)
    assert "Move _unknown out" in str(rest)


def test_an_update_equals_a_new_fit(fit, model, out, support, write, tmp_path):
    fit()
    write(tmp_path / "more" / "yellow", "other", 4)
    write(tmp_path / "more" / "red", "red", 2, seed=1)
    assert run("fit", tmp_path / "more", "--out", out, "--update", "--remove", "green").exit_code == 0
    shutil.rmtree(support / "green")
    shutil.copytree(tmp_path / "more" / "yellow", support / "yellow")
    for path in (tmp_path / "more" / "red").iterdir():
        shutil.copy(path, support / "red" / f"z{path.name}")
    updated, fresh = FewShotClassifier.load(out), FewShotClassifier(model).fit(support)
    assert updated.classes == fresh.classes == ["blue", "red", "yellow"]
    assert updated.threshold == pytest.approx(fresh.threshold, abs=1e-3)


@pytest.mark.parametrize(("threshold", "score"), [(5, "top_logit"), (70, "adapted")])
def test_an_update_saves_a_threshold_with_its_score(fit, out, threshold, score):
    fit()
    run("fit", "--out", out, "--update", "--threshold", threshold)
    saved = FewShotClassifier.load(out)
    assert (saved.score, saved.threshold) == (score, threshold)


def test_a_failed_update_changes_nothing(fit, out, write, tmp_path):
    fit()
    before = {path: path.read_bytes() for path in out.iterdir()}
    write(tmp_path / "more" / "Red", "red", 2, seed=1)
    update = "fit", "--out", out, "--update", "--remove", "green"
    assert "differ only by case" in str(run(*update, tmp_path / "more").exception)
    assert "no class named 'pink'" in str(run(*update, "--remove", "pink").exception)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_one_class_has_no_accuracy(model, support, out):
    result = run("fit", support / "red", "--out", out, "--model", model)
    assert result.exit_code == 0
    assert "accuracy" not in result.stdout


def test_the_folder_is_checked_and_claimed_before_the_model_loads(fit, support, out):
    def error(*options):
        return str(run("fit", support, "--out", out, "--model", "no-model", *options).exception)

    with claim(out):
        assert "another command is writing" in error()
    assert "no-model" in error()
    assert not out.exists()
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    assert "is not empty (notes.txt)" in error()
    assert fit("--overwrite").exit_code == 0
    assert (out / "notes.txt").read_text() == "mine"
    assert "pass --update" in error()
    assert "cannot go with --model" in error("--update")
    assert "pass --update too" in error("--remove", "red")
    assert "is inside" in error("--out", support / "classifier")
