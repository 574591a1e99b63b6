import pytest
import torch

from hypermix_fast.ops import score_queries
from tests.ops.cases import BACKENDS, OPS, SCORES

OP = OPS["score_queries"]
pytestmark = [
    pytest.mark.parametrize("backend", BACKENDS),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]
every_score = pytest.mark.parametrize("score", SCORES)


@every_score
def test_more_than_one_block(score, backend, device):
    OP.check(OP.inputs(device, episodes=1, queries=9, ways=11, width=128), backend, score=score)


def test_the_papers_sizes(backend, device):
    OP.check(OP.inputs(device, episodes=1, queries=20, ways=5, width=640), backend)


def test_1000_ways(backend, device):
    OP.check(OP.inputs(device, episodes=1, ways=1000), backend, wanted=None if device.type == "cuda" else ())


@every_score
def test_padding_classes_change_nothing(score, backend, device):
    features, weights = OP.inputs(device, episodes=1, ways=11)
    weights[:, :9, -1] = -torch.inf
    (scores, predictions), (grad_features, grad_weights) = OP.run([features, weights], backend, score=score)
    (alone, best), grads = OP.run([features, weights[:, 9:]], backend, score=score)
    torch.testing.assert_close(
        [scores, predictions, grad_features, grad_weights[:, 9:]], [alone, best + 9, *grads]
    )
    assert not grad_weights[:, :9].any()


@every_score
def test_a_class_with_only_padding_beside_it_stays_finite(score, backend, device):
    features, weights = OP.inputs(device, episodes=1)
    weights[:, [0, 2], -1] = -torch.inf
    (scores, predictions), (grad_features, grad_weights) = OP.run([features, weights], backend, score=score)
    (alone, _), grads = OP.expect([features, weights[:, 1:2]], score=score)
    torch.testing.assert_close(
        [scores, grad_features, grad_weights[:, 1:2]],
        [alone, *grads],
        check_dtype=False,
        rtol=1e-5,
        atol=1e-5,
    )
    assert (predictions == 1).all()
    assert not grad_weights[:, [0, 2]].any()


@every_score
def test_ties_go_to_the_first_class(score, backend, device):
    features, weights = OP.inputs(device, episodes=1, ways=11)
    features, weights = (features * 4).round(), weights.round()  # exact in any order of summing
    weights[:, 2, -1] = 100
    weights[:, [4, 9]] = weights[:, 2:3].clone()
    (_, predictions), _ = OP.check([features, weights], backend, score=score)
    assert (predictions == 2).all()


def test_log_odds_rank_queries_whose_softmax_is_one(backend, device):
    features = torch.tensor([[[20.0], [200.0], [2000.0]]], device=device)
    weights = torch.tensor([[[1.0, 0.0], [0.0, 0.0]]], device=device)
    assert score_queries(features, weights, backend=backend)[0].tolist() == [[1.0, 1.0, 1.0]]
    (scores, _), _ = OP.check([features, weights], backend, score="log_odds")
    assert scores.tolist() == [[20.0, 200.0, 2000.0]]


@every_score
def test_nan_reaches_the_scores_that_depend_on_it(score, backend, device):
    features, weights = OP.inputs(device, queries=2, ways=10)
    features[0, 1, 3] = weights[1, 1, 0] = torch.nan
    scores, _ = score_queries(features, weights, score, backend=backend)
    assert scores.isnan().tolist() == [[False, True], [True, True]]
