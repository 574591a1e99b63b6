"""Each detector, through the evaluator's own path, against float64 formulas and pytorch-ood."""

import copy

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import multivariate_normal
from torch import nn

import hypermix_fast as hm
from hypermix_fast.engines.embedding import embed_images
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.evaluation.detectors import pnml, prepare
from hypermix_fast.evaluation.embedded import Embedded, EpisodeBatch
from hypermix_fast.evaluation.scoring import score_blocks
from tests import tiny

IMAGES = tiny.splits()["test"]
EPISODES = hm.EpisodeSampler(IMAGES.labels, n_way=3, n_shot=3, n_unknown=4).sample(
    2, np.random.default_rng(0)
)


def scores_of(model, detector):
    detector, engine = prepare(detector, open_engine(model), n_shot=3)
    embedded = Embedded.of(engine, embed_images(engine, IMAGES), IMAGES, np.arange(len(IMAGES)))
    return np.concatenate([np.hstack(part[1:]) for part in score_blocks(embedded, [EPISODES], detector)])


def pixels(indices):
    return torch.from_numpy(IMAGES.load(indices.ravel(), tiny.SIZE))


class Classifier(nn.Module):
    """One episode's model in float64, on pixels in 0..1."""

    def __init__(self, model, episode):
        super().__init__()
        self.model, self.support = copy.deepcopy(model).double(), pixels(EPISODES.support[episode])[None]
        self.labels = torch.eye(3).double().repeat_interleave(3, 0)[None]

    def forward(self, x):
        return self.model(self.support, self.labels, 255 * x[None])[0]


def classifiers(model):
    return [(Classifier(model, e), pixels(EPISODES.queries[e]).double() / 255) for e in range(len(EPISODES))]


@pytest.fixture(scope="module")
def model():
    model = tiny.model()
    features = model.embed(pixels(np.arange(len(IMAGES)))).detach()
    model.head.whiten(features, torch.from_numpy(IMAGES.labels))
    model.head.log_scale.data.fill_(1.5)
    return model


@pytest.fixture(scope="module")
def peer():
    return pytest.importorskip("pytorch_ood.detector")


FORMULAS = {
    "msp": (lambda z: z.softmax(-1).amax(-1).logit(), "MaxSoftmax"),
    "entropy": (lambda z: -(-z.softmax(-1) * z.log_softmax(-1)).sum(-1).log(), "Entropy"),
    "energy": (lambda z: z.exp().sum(-1).log(), "EnergyBased"),
    "top_logit": (lambda z: z.amax(-1), "MaxLogit"),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_logit_detectors_match_their_formulas(model, name):
    expected = [FORMULAS[name][0](net(x)).detach() for net, x in classifiers(model)]
    np.testing.assert_allclose(scores_of(model, name), expected, atol=2e-4)


@pytest.mark.parametrize("name", FORMULAS)
def test_logit_detectors_match_pytorch_ood(model, peer, name):
    theirs = [
        -getattr(peer, FORMULAS[name][1])(None).predict_logits(net(x).detach())
        for net, x in classifiers(model)
    ]
    ours = torch.from_numpy(scores_of(model, name))
    np.testing.assert_allclose(
        {"msp": ours.sigmoid(), "entropy": -(-ours).exp()}.get(name, ours), theirs, atol=2e-4
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_odin_matches_eq_14_in_any_grad_mode(model, mode):
    expected = []
    for net, x in classifiers(model):
        (gradient,) = torch.autograd.grad((net(x.requires_grad_()) / 2).log_softmax(-1).amax(-1).sum(), x)
        expected.append((net(x + 0.01 * gradient.sign()) / 2).softmax(-1).amax(-1).logit().detach())
    with mode():
        ours = scores_of(model, hm.Odin(temperature=2, epsilon=0.01))
    np.testing.assert_allclose(ours, expected, atol=2e-3)
    assert np.abs(ours - scores_of(model, hm.Odin(temperature=2, epsilon=0))).mean() > 0.05
    assert all(p.requires_grad and p.grad is None for p in model.parameters())


def test_odin_matches_pytorch_ood(model, peer):
    theirs = [-peer.ODIN(net, eps=0.01, temperature=1).predict(x).detach() for net, x in classifiers(model)]
    ours = torch.from_numpy(scores_of(model, hm.Odin(epsilon=0.01))).sigmoid()
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("shrinkage", [0, 0.3])
def test_dm_is_the_best_gaussian_density_over_stages(model, shrinkage):
    def stages(indices):
        return model.backbone.stage_means(model.backbone.normalize(pixels(indices)))

    expected = []
    for support, queries in zip(EPISODES.support, EPISODES.queries, strict=True):
        densities = []
        for shots, asked in zip(stages(support), stages(queries), strict=True):
            shots, asked = shots.detach().double().numpy().reshape(3, 3, -1), asked.detach().double().numpy()
            covariance = np.mean([np.cov(rows.T, bias=True) for rows in shots], axis=0)
            covariance += shrinkage * covariance.diagonal().mean() * np.eye(len(covariance))
            within = covariance @ np.linalg.pinv(covariance, 1e-10)
            gaussian = multivariate_normal(cov=covariance, allow_singular=True)
            densities += [gaussian.logpdf((asked - rows.mean(0)) @ within) for rows in shots]
        expected.append(np.max(densities, axis=0))
    np.testing.assert_allclose(scores_of(model, hm.Mahalanobis(shrinkage)), expected, rtol=1e-3, atol=1e-2)


def test_dm_ranks_as_pytorch_ood_does_at_full_rank(peer):
    rng = np.random.default_rng(0)
    support, queries = rng.normal(size=(3, 20, 4)) + rng.normal(size=(3, 1, 4)), rng.normal(size=(30, 4))
    fitted = peer.Mahalanobis(None).fit_features(
        torch.tensor(support).float().flatten(0, 1), torch.arange(60) // 20
    )
    theirs = fitted.predict_features(torch.tensor(queries).float())
    assert np.corrcoef(hm.Mahalanobis().log_density(support[None], queries[None])[0], -theirs)[0, 1] > 0.99999


def pnml_case(dim):
    rng = np.random.default_rng(dim)
    features, logits = rng.normal(size=(20, dim)), 3 * rng.normal(size=(1, 8, 3))
    features[1] = features[0]  # A repeated support image lowers the rank.
    batch = EpisodeBatch(
        logits, np.arange(12).reshape(1, 3, 4), np.arange(12, 20)[None], Embedded(None, features)
    )
    return pnml(batch)[0], features / np.linalg.norm(features, axis=1, keepdims=True), logits[0]


@pytest.mark.parametrize("dim", [5, 40])
def test_pnml_matches_eq_16(dim):
    ours, unit, logits = pnml_case(dim)
    # Directions that the support set does not span get the least energy of those that it does.
    energy, axes = np.linalg.eigh(unit[:12].T @ unit[:12])
    gram = axes * energy.clip(energy[energy > 1e-9].min()) @ axes.T
    a = np.einsum("qi,ij,qj->q", unit[12:], np.linalg.inv(gram), unit[12:])[:, None]
    p = softmax(logits, -1)
    np.testing.assert_allclose(ours, 1 - np.log((p / (p + p ** (a / (1 + a)) * (1 - p))).sum(-1)) / np.log(3))


def test_pnml_matches_pytorch_ood(peer):
    ours, unit, logits = pnml_case(5)
    fitted = peer.PNML(None, lambda _: torch.tensor(logits).float())
    fitted.fit_features(torch.tensor(unit[:12]), torch.arange(12) // 4)
    np.testing.assert_allclose(ours, 1 - fitted.predict_features(torch.tensor(unit[12:])), atol=1e-5)


@pytest.mark.parametrize("name", ["msp", "entropy", "pnml"])
def test_a_saturated_softmax_still_ranks(name):
    # Distances of a few hundred make every top probability 1 in float32.
    rng = np.random.default_rng(0)
    labels = np.arange(8).repeat(20)
    features = 6 * np.eye(8)[labels] + 0.3 * rng.normal(size=(160, 8))
    assert hm.evaluate_features(features, labels, head="protonet", detector=name, episodes=20).auroc.mean > 99


def test_entropy_ranks_where_every_probability_but_one_underflows():
    rng = np.random.default_rng(0)
    labels = np.arange(8).repeat(20)
    features = 30 * (rng.normal(size=(8, 64))[labels] + 0.3 * rng.normal(size=(160, 64)))
    assert hm.evaluate_features(features, labels, head="protonet", detector="entropy").auroc.mean > 99


@pytest.mark.parametrize("head", ["protonet", "cosine"])
@pytest.mark.parametrize("shots", [1, 5])
def test_pnml_finds_unknowns_among_unit_features_that_the_support_does_not_span(head, shots):
    rng = np.random.default_rng(0)
    labels = np.arange(12).repeat(20)
    features = rng.normal(size=(12, 128))[labels] + rng.normal(size=(240, 128))
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    report = hm.evaluate_features(features, labels, head=head, detector="pnml", n_shot=shots, episodes=50)
    assert report.auroc.mean > 95


def test_a_detector_declares_what_it_needs():
    def wrapped(batch):
        return hm.Mahalanobis()(batch)

    options = {"model": tiny.model(), "data": tiny.splits(), "episodes": 4}
    with pytest.raises(hm.InputError, match='needs = "stages"'):
        hm.evaluate(detector=wrapped, **options)
    wrapped.needs = "stages"
    assert hm.evaluate(detector=wrapped, **options).auroc == hm.evaluate(detector="dm", **options).auroc
    with pytest.raises(hm.InputError, match="gradient of the backbone"):
        hm.evaluate_features(np.eye(80), np.arange(8).repeat(10), detector=lambda batch: hm.Odin()(batch))


@pytest.mark.parametrize(("name", "reason"), [("odin", "gradient of the backbone"), ("dm", "every stage")])
def test_detectors_that_need_the_backbone_say_why(name, reason):
    with pytest.raises(hm.InputError, match=reason):
        hm.evaluate_features(np.eye(80), np.arange(8).repeat(10), detector=name)
