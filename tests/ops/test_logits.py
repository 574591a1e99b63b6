import decimal
from decimal import Decimal

import pytest
import torch

from hypermix_fast.ops import class_logits, normalize_weights, score_logits
from tests.ops.cases import SCORES

ALL_SCORES = [*SCORES, "entropy", "energy", "log_entropy"]


def exact_scores(row):
    """Each score by its definition, with 1,000 digits."""
    with decimal.localcontext(prec=1000):
        odds = sorted(Decimal(logit).exp() for logit in row)
        total = sum(odds)
        entropy = -sum(odd / total * (odd / total).ln() for odd in odds)
        return {
            "msp": odds[-1] / total,
            "log_odds": (odds[-1] / sum(odds[:-1])).ln(),
            "top_logit": odds[-1].ln(),
            "entropy": -entropy,
            "log_entropy": -entropy.ln(),
            "energy": total.ln(),
        }


@pytest.mark.parametrize("score", ALL_SCORES)
def test_scores_are_accurate_from_flat_to_saturated(score):
    rows = [[0, 0, 0], [0.5, -1, 2], [3, 3, 1], [12, 0, 1], [0, 17, -2], [30, 0, 0], [-500, -570, -571]]
    scores, prediction = score_logits(torch.tensor(rows), score)
    assert scores.tolist() == pytest.approx(
        [float(exact_scores(row)[score]) for row in rows], rel=1e-5, abs=0
    )
    assert prediction.tolist() == [0, 2, 0, 0, 1, 0, 0]


def test_log_entropy_ranks_rows_whose_entropy_underflows():
    rows = [[lead, 0, -1, -3] for lead in (39, 41, 110, 111, 800, 2000)]
    logits = torch.tensor(rows, dtype=torch.float32, requires_grad=True)
    assert not score_logits(logits, "entropy")[0][2:].any()
    scores, _ = score_logits(logits, "log_entropy")
    assert scores.tolist() == pytest.approx([float(exact_scores(row)["log_entropy"]) for row in rows], 1e-6)
    wide = logits.detach().double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: score_logits(x, "log_entropy")[0], wide)
    (expected,) = torch.autograd.grad(score_logits(wide, "log_entropy")[0].sum(), wide)
    torch.testing.assert_close(torch.autograd.grad(scores.sum(), logits)[0], expected.float())


@pytest.mark.parametrize("score", ALL_SCORES)
def test_gradients(score):
    logits = torch.randn(3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert torch.autograd.gradcheck(lambda x: score_logits(x, score)[0], logits.requires_grad_())


@pytest.mark.parametrize("score", ALL_SCORES)
@pytest.mark.parametrize("real", [[1.0, -2.0], [4.0]], ids=["two classes", "one class"])
def test_absent_classes_change_neither_score_nor_gradient(score, real):
    results = []
    for padding in [], [-torch.inf] * 2:
        logits = torch.tensor(padding + real, requires_grad=True)
        value, _ = score_logits(logits, score)
        value.backward()
        assert value.isfinite()
        assert not logits.grad[: len(padding)].any()
        results.append((value, logits.grad[len(padding) :]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("score", ALL_SCORES)
@pytest.mark.parametrize("row", [[torch.nan], [1.0, torch.nan, 2.0]], ids=["alone", "among others"])
def test_nan_reaches_the_score(score, row):
    assert score_logits(torch.tensor(row), score)[0].isnan()


def test_the_bias_is_last():
    weights = torch.tensor([[[1.0, 2.0, 10.0], [0.0, -1.0, 20.0]]])
    assert class_logits(torch.tensor([[[3.0, 4.0]]]), weights).tolist() == [[[21.0, 16.0]]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_normalize_weights_keeps_the_bias_and_a_zero_row(dtype):
    weights = torch.tensor([[300.0, 400.0, 7.0], [0.0, 0.0, -torch.inf]], dtype=dtype)
    expected = torch.tensor([[0.6, 0.8, 7.0], [0.0, 0.0, -torch.inf]], dtype=dtype)
    torch.testing.assert_close(normalize_weights(weights), expected)


def test_a_zero_row_has_a_finite_gradient():
    weights = torch.zeros(1, 3, requires_grad=True)
    normalize_weights(weights).sum().backward()
    assert weights.grad.isfinite().all()
