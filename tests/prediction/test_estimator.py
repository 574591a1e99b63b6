import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline

from hypermix_fast.prediction.estimator import FewShotEstimator


@pytest.fixture(scope="module")
def digits():
    features, labels = load_digits(return_X_y=True)
    return features[:300], labels[:300]


def test_it_works_on_features_in_a_pipeline(digits):
    ours, plain = (make_pipeline(PCA(30), last) for last in (FewShotEstimator(), NearestCentroid()))
    assert cross_val_score(ours, *digits, cv=3).mean() >= cross_val_score(plain, *digits, cv=3).mean()
    assert cross_val_score(ours, *digits, cv=3, scoring="neg_log_loss").min() > -1


@pytest.mark.parametrize("form", ["array", "paths"])
def test_it_works_on_images(model, support, pictures, form):
    paths = sorted(support.glob("*/*"))
    labels = [path.parent.name for path in paths]
    images = (
        paths
        if form == "paths"
        else np.concatenate([pictures(c, labels.count(c)) for c in sorted({*labels})])
    )
    assert cross_val_score(
        clone(FewShotEstimator(model)), images, labels, cv=2, error_score="raise"
    ).tolist() == [1, 1]


@pytest.mark.parametrize("names", [np.arange(24, 0, -2), np.array(list("lkjihgfedcba")), np.arange(12.0)])
def test_labels_keep_their_type_and_order(names):
    rng = np.random.default_rng(0)
    numbers = rng.permutation(np.arange(48) % 12)
    features = np.eye(12)[numbers] + rng.normal(0, 0.05, (48, 12))
    estimator = FewShotEstimator().fit(features, names[numbers])
    assert estimator.predict(np.eye(12)).dtype == names.dtype
    assert estimator.predict(np.eye(12)).tolist() == names.tolist()
    probabilities = estimator.predict_proba(np.eye(12))
    assert estimator.classes_[probabilities.argmax(1)].tolist() == names.tolist()
    assert probabilities.sum(1) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("unknown", [-1, "unknown"])
def test_it_can_answer_unknown(model, pictures, unknown):
    images = np.concatenate([pictures("red", 5), pictures("blue", 5)])
    estimator = FewShotEstimator(model, unknown_label=unknown, keep=0.999).fit(images, [7] * 5 + [3] * 5)
    queries = np.concatenate([pictures("red", 1, seed=1), pictures("green", 1)])
    assert estimator.predict(queries).tolist() == [7, unknown]
    assert np.diff(estimator.score_samples(queries)) < 0


def test_nothing_else_imports_scikit_learn():
    code = (
        "import sys, hypermix_fast.cli, hypermix_fast.prediction.command; sys.exit('sklearn' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
