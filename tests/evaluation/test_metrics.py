import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

import hypermix_fast as hm
from hypermix_fast.evaluation.metrics import Estimate

scores = st.lists(st.integers(-3, 3) | st.floats(-3, 3, width=32), min_size=1, max_size=40)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(scores, scores, st.sampled_from([0.07, 0.3, 0.55, 0.9, 0.95, 1.0]))
def test_metrics_match_scikit_learn_with_ties(known, unknown, tpr):
    truth, everything = [1] * len(known) + [0] * len(unknown), known + unknown
    assert hm.auroc(known, unknown) == pytest.approx(roc_auc_score(truth, everything))
    false, true, _ = roc_curve(truth, everything, drop_intermediate=False)
    assert hm.fpr_at_tpr(known, unknown, tpr) == pytest.approx(false[true >= tpr][0])


@pytest.mark.parametrize("metric", [hm.auroc, hm.fpr_at_tpr])
def test_leading_axes_are_batched_and_tensors_accepted(metric):
    known, unknown = torch.randn(2, 3, 7).bfloat16().requires_grad_(), torch.randn(2, 3, 5)
    rows = zip(known.flatten(0, 1).tolist(), unknown.flatten(0, 1).tolist(), strict=True)
    np.testing.assert_allclose(metric(known, unknown), np.reshape([metric(*row) for row in rows], (2, 3)))


@pytest.mark.parametrize("metric", [hm.auroc, hm.fpr_at_tpr])
@pytest.mark.parametrize(
    ("known", "unknown", "message"),
    [
        ([1, np.nan], [0], "NaN"),
        ([1], [np.inf], "infinit"),
        ([], [0], "no known"),
        ([[1], [2]], [[0]], "last axis"),
    ],
)
def test_bad_scores_are_refused(metric, known, unknown, message):
    with pytest.raises(hm.InputError, match=message):
        metric(known, unknown)


def test_the_interval_is_the_normal_one():
    values = np.random.default_rng(0).random(400)
    low, high = stats.norm.interval(0.95, values.mean(), stats.sem(values))
    estimate = Estimate.of(values)
    assert (estimate.mean, estimate.ci95) == pytest.approx((50 * (low + high), 50 * (high - low)), rel=1e-4)
    assert Estimate.of(values[:1]).ci95 is None
