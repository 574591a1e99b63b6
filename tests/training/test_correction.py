"""The base correction and the hypernetwork's strength, from their choice to exports and classifiers."""

import numpy as np
import onnxruntime
import pytest
import torch

import hypermix_fast as hm
from hypermix_fast.common.errors import InputError
from hypermix_fast.models.heads import ResidualHead
from hypermix_fast.training.holdout import at_most
from hypermix_fast.training.tuning import STRENGTHS, WEIGHTS, tune
from hypermix_fast.training.validation import Validation
from tests import tiny

PER_CLASS = 18


def trained(**settings):
    usual = {"head": "residual", "steps": 4, "precision": "fp32", "images_per_class": PER_CLASS}
    return hm.train(tiny.splits(), tiny.backbone(), **usual | settings)


@pytest.fixture(scope="module")
def pair():
    return trained(base_correction=0, strength=0.5), trained(base_correction=0.5, strength=0.5)


def pixels(split):
    return tiny.splits()[split].load_all(tiny.SIZE)


def task():
    images, labels = pixels("test"), tiny.splits()["test"].labels
    support = np.concatenate([np.flatnonzero(labels == label)[: 3 + label] for label in range(4)])
    return images[support], labels[support], images[labels > 0][10::7]


@torch.no_grad()
def nearness(model, images):
    """The definition, in numpy, from the query vectors of a model with no correction."""
    base = at_most(tiny.splits()["train"], PER_CLASS)
    vectors = {
        name: model.head.queries(model.embed(torch.from_numpy(rows))).numpy()
        for name, rows in {"train": base.load_all(tiny.SIZE), "val": pixels("val"), "asked": images}.items()
    }
    unit = {name: rows / np.linalg.norm(rows, axis=1, keepdims=True) for name, rows in vectors.items()}
    labels = base.labels
    means = np.stack([unit["train"][labels == label].mean(0) for label in np.unique(labels)])
    means /= np.linalg.norm(means, axis=1, keepdims=True)
    near = {name: np.sort(rows @ means.T)[:, -4:].mean(1) for name, rows in unit.items()}
    return near["asked"] - near["val"].mean()


@torch.no_grad()
def test_logits_follow_the_formula():
    plain, corrected = (trained(base_correction=each, steps=0) for each in (0, 0.5))
    support, labels, queries = task()
    unit, asked = (plain.head.whitened(plain.embed(torch.from_numpy(x))).numpy() for x in (support, queries))
    means = np.stack([unit[labels == label].mean(0) for label in range(4)])
    of_classes = np.array([nearness(plain, support)[labels == label].mean() for label in range(4)])
    products = asked @ means.T - 0.6 * 0.5 * nearness(plain, queries)[:, None]
    wanted = 25 * (products / np.sqrt((means**2).sum(1) + (0.6 / 16) ** 2) - 0.25 * of_classes - 0.3)
    episode = [torch.from_numpy(part)[None] for part in (support, labels, queries)]
    np.testing.assert_allclose(corrected(*episode)[0], wanted, atol=1e-3)
    assert np.abs(plain(*episode)[0].numpy() - wanted).max() > 0.6


@pytest.mark.parametrize(
    ("gains", "wanted"),
    [
        ({(0, 0.15): (0.1, 0.3), (0.5, 0.3): (0.0, 0.9), (1, 0): (0.6, 0.2)}, (0.5, 0.3)),
        ({(0.25, 0): (0.1, 0.3), (1, 0.3): (-0.5, 3.0)}, (0.25, 0)),
        ({(1, 0.15): (0.02, 0.03)}, (0, 0)),
        ({(1, 0): (0.5, 0.5), (1, 0.15): (0.5, 0.55)}, (1, 0)),
    ],
)
def test_validation_picks_the_largest_gain_that_costs_neither_figure(gains, wanted):
    def state():
        correction = model.head.correction
        return model.head.hypernetwork[-1].bias[0].item(), round(
            float(correction.weight), 2
        ) if correction else 0

    def validation(model, features):
        gain = (gains | {(0, 0): (0, 0)}).get(state(), (-1, -1))
        return {"accuracy": 80 + gain[0], "auroc": 85 + gain[1]}

    model = tiny.model()
    torch.nn.init.ones_(model.head.hypernetwork[-1].bias)
    features = np.random.default_rng(0).random((20, model.head.dim), np.float32)
    found = tune(model, (features, np.arange(20) % 5), validation, features, STRENGTHS, WEIGHTS)
    assert (found["strength"], found["base_correction"]) == state() == wanted


@torch.no_grad()
def test_strength_scales_the_trained_hypernetworks_output():
    unit = torch.nn.functional.normalize(tiny.seeded(lambda: torch.randn(5, 20)))
    fifth, half = (trained(strength=each, base_correction=0).head.hypernetwork(unit) for each in (0.2, 0.5))
    torch.testing.assert_close(2.5 * fifth, half)
    assert half.abs().max() > 1e-4


def test_the_recorded_figures_are_the_saved_models_and_no_worse_than_the_starts():
    model = trained()
    start, best = (model.history["validation"][name] for name in ("start", "best"))
    figures = Validation(tiny.splits()["val"], 5, 5)(model)
    assert figures == pytest.approx({name: best[name] for name in figures})
    assert sum(figures.values()) >= start["accuracy"] + start["auroc"]


def test_it_survives_saving_resuming_and_state_dicts(pair, tmp_path):
    plain, corrected = pair
    episode = [torch.from_numpy(part)[None] for part in task()]
    trained(base_correction=0.5, strength=0.5, out=tmp_path)
    fresh = hm.HyperMix(tiny.backbone(stages=2)).eval()
    fresh.load_state_dict(corrected.state_dict())
    for model in (
        hm.load(tmp_path),
        trained(base_correction=0.5, strength=0.5, out=tmp_path, resume=True),
        fresh,
    ):
        assert torch.equal(model(*episode), corrected(*episode))
    fresh.load_state_dict(plain.state_dict())
    assert torch.equal(fresh(*episode), plain(*episode))
    assert not torch.equal(plain(*episode), corrected(*episode))


def test_training_a_corrected_head_again_fits_a_new_correction_or_none(pair):
    assert trained(head=pair[1].head, base_correction=0).head.correction is None
    assert pair[1].head.correction is not None


def test_fine_tuning_takes_the_base_means_from_the_tuned_backbone():
    model = trained(base_correction=0.5, finetune=True, learning_rate=0.2)
    with torch.no_grad():
        vectors = model.head.queries(model.embed(torch.from_numpy(task()[2])))
    found = -vectors[:, -1] / (16 * 0.5 * vectors[:, :-1].norm(dim=1))
    model.head.correction = None
    np.testing.assert_allclose(found, nearness(model, task()[2]), atol=1e-4)


class Mine(ResidualHead):
    """A user's subclass, which may rely on the width of the vectors."""


@pytest.mark.parametrize("head", ["mlp", Mine])
def test_other_heads_have_none(head):
    assert "tuned" not in trained(head=head).history["validation"]
    with pytest.raises(InputError, match="only the built-in residual head"):
        trained(head=head, base_correction=0.5)


def test_the_adapted_score_falls_by_the_querys_nearness(pair):
    support, labels, queries = task()
    one = labels == 3  # With one class, the support's correction has nothing to shift against.
    plain, corrected = (
        np.array(
            [
                each.score
                for each in hm.FewShotClassifier(model).fit(support[one], labels[one]).predict(queries)
            ]
        )
        for model in pair
    )
    np.testing.assert_allclose(corrected - plain, -50 * 0.5 * nearness(pair[0], queries), atol=1e-2)
    assert np.abs(corrected - plain).max() > 1


@pytest.mark.parametrize("adapt", [True, False])
def test_exports_give_the_same_scores(pair, tmp_path, adapt):
    support, labels, queries = task()
    classifier = hm.FewShotClassifier(pair[1]).fit(support, labels, adapt=adapt)
    wanted = [each.score for each in classifier.predict(queries)]
    hm.export_onnx(classifier, tmp_path)
    baked = onnxruntime.InferenceSession(tmp_path / "classifier.onnx", providers=["CPUExecutionProvider"])
    np.testing.assert_allclose(baked.run(["score"], {"images": queries})[0], wanted, atol=2e-3)
    refitted = hm.FewShotClassifier(tmp_path).fit(support, labels, adapt=adapt)
    np.testing.assert_allclose([each.score for each in refitted.predict(queries)], wanted, atol=2e-3)
