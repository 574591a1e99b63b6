"""Each loss against the paper's equations, written out for one episode at a time."""

import numpy as np
import pytest
import torch
from torch.nn import functional as f

from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.fields import with_changes
from hypermix_fast.training.meta import MetaObjective
from hypermix_fast.training.muon import Muon, orthogonalize
from hypermix_fast.training.presets import VERSION_1
from hypermix_fast.training.rotation import RotationObjective
from hypermix_fast.training.settings import TrainSettings, train_settings
from hypermix_fast.training.small_maps import DenseSmallMaps
from tests import tiny

DATA = tiny.splits()


def draw(objective, step=0):
    return objective.draw(step, np.random.default_rng(step), torch.Generator().manual_seed(step))


@pytest.mark.parametrize("space", ["feature", "input"])
@pytest.mark.parametrize("head", ["mlp", "residual"])
@pytest.mark.parametrize(
    "method", ["plain", "oe", "oec", "parammix", "ooemix", "hypermix", "hypermix+oe+oec"]
)
def test_the_episodic_loss(method, head, space):
    sizes = {"n_way": 3, "n_shot": 2, "n_query": 2, "episodes_per_step": 2}
    settings = TrainSettings(head, method, mix_space=space, outlier_weight=0.3, precision="fp32", **sizes)
    model = tiny.model(head)
    data = BaseData(model.backbone, DATA["train"], DATA["val"])
    objective = MetaObjective(model, data, settings)
    batch, unknown, losses = draw(objective), head == "residual", []
    for e, rows in enumerate(batch["rows"]):
        pool = (
            objective.feed.augment(rows, batch["params"][e]) if space == "input" else objective.features[rows]
        )
        classes = DATA["train"].labels[rows].tolist()
        outside = torch.tensor([0, 0, 0, 1.0]) if unknown else torch.full((3,), 1 / 3)
        ways = classes[:6:2]
        labels = torch.stack(
            [torch.eye(len(outside))[ways.index(c)] if c in ways else outside for c in classes]
        )
        samples = {
            "support": list(zip(pool[:6], labels[:6], strict=True)),
            "queries": list(zip(pool[6:12], labels[6:12], strict=True)),
        }
        for a, b, lam in (
            zip(*(batch[key][e] for key in ("first", "second", "lam")), strict=True) if "lam" in batch else ()
        ):
            if a != b:
                assert (a < 6 and b < 6) or (6 <= a < 12 <= b)
                mixed = lam * pool[a] + (1 - lam) * pool[b], lam * labels[a] + (1 - lam) * labels[b]
                samples["support" if a < 6 else "queries"].append(mixed)
        assert len(samples["support"]) == (12 if "parammix" in method or "hyper" in method else 6)
        assert len(samples["queries"]) == (12 if "ooemix" in method or "hyper" in method else 6)

        embed = model.backbone.features if space == "input" else torch.nn.Identity()
        (support, soft), (queries, targets) = (
            map(torch.stack, zip(*part, strict=True)) for part in samples.values()
        )
        weights = (soft.T @ model.head.codes(embed(support)))[:3] / soft.sum(0)[:3, None]
        logits = f.linear(
            model.head.queries(embed(torch.cat([queries, pool[12:]]))),
            f.normalize(weights[:, :-1]) if unknown else weights[:, :-1],
            weights[:, -1],
        )
        inside, outliers = f.pad(logits, (0, int(unknown))).split([len(queries), len(pool) - 12])
        loss = f.cross_entropy(inside, targets)
        if unknown or "oe" in method.split("+"):
            loss += 0.3 * f.cross_entropy(outliers, labels[12:])
        if "oec" in method:
            s = logits.log_softmax(-1).amax(-1)
            loss += -s[:6].sigmoid().log().mean() - (1 - s[-6:].sigmoid()).log().mean()
        losses.append(loss)
    torch.testing.assert_close(objective(batch, 0), torch.stack(losses).mean(), atol=1e-4, rtol=1e-4)


def pretraining(preset, **changes):
    settings = with_changes(VERSION_1[preset], {"batch_size": 12, "precision": "fp32"} | changes)
    model = tiny.model("cosine")
    return model, RotationObjective(model, DATA["train"], DATA["val"], settings)


def test_the_papers_pretraining_loss():
    model, objective = pretraining("paper")
    batch = draw(objective)
    upright = objective.feed.augment(batch["rows"][:, 0], batch["params"][:, 0])
    logits = objective.classifier(
        model.backbone.network(torch.cat([upright.rot90(k, (2, 3)) for k in range(4)]))
    )
    labels = torch.from_numpy(DATA["train"].labels[batch["rows"][:, 0]]).repeat(4)
    turns = f.binary_cross_entropy(
        objective.rotation(logits).sigmoid(), torch.eye(4).repeat_interleave(12, 0)
    )
    torch.testing.assert_close(
        objective(batch, 0), f.cross_entropy(logits, labels) + turns, atol=1e-4, rtol=0
    )


def test_each_rotation_of_a_class_is_a_class_of_its_own():
    model, objective = pretraining("best")
    batch = draw(objective)
    turns = batch["params"][:, 0, 3].long()
    assert turns.bincount().tolist() == [6, 2, 2, 2]
    logits = objective.classifier(
        model.backbone.network(objective.feed.augment(batch["rows"], batch["params"]))
    )
    logs = logits.log_softmax(-1).view(12, len(DATA["train"].classes), 4)
    expected = -0.9 * logs[range(12), batch["labels"][:, 0], turns].mean() - 0.1 * logs.mean()
    torch.testing.assert_close(objective(batch, 0), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("preset", ["paper", "best"])
def test_mixup_blends_two_images_and_their_losses(preset):
    model, objective = pretraining(preset, mixup=0.8)
    batch = draw(objective)
    lam = batch["lam"].flatten()
    first, second = (objective.feed.augment(batch["rows"][:, :, i], batch["params"][:, :, i]) for i in (0, 1))
    assert 0.2 <= lam.min() < lam.max() <= 1 and not first.equal(second)
    x = lam[:, None, None, None] * first + (1 - lam[:, None, None, None]) * second
    logits, rotations = objective.classifier(model.backbone.network(x)), batch["params"][..., 3].long()
    targets = batch["labels"] if preset == "paper" else 4 * batch["labels"] + rotations
    options = {"label_smoothing": objective.settings.label_smoothing, "reduction": "none"}
    one, other = (f.cross_entropy(logits, targets[:, :, i].flatten(), **options) for i in (0, 1))
    expected = (lam * one + (1 - lam) * other).mean()
    if preset == "paper":
        expected += f.binary_cross_entropy(objective.rotation(logits).sigmoid(), torch.eye(4).repeat(12, 1))
    torch.testing.assert_close(objective(batch, 0), expected, atol=1e-4, rtol=0)


def test_cutout_blanks_one_square():
    _, objective = pretraining("best", cutout=0.5)
    batch = draw(objective)
    batch["holes"][:] = torch.tensor([0.5, 0.125])  # Its left part lies outside the image.
    expected = objective.feed.augment(batch["rows"], batch["params"])
    expected[:, :, 4:12, :6] = 0
    assert objective.augmented(batch).equal(expected)


def test_the_cosine_schedule_is_torchs_after_its_warm_up():
    _, objective = pretraining("paper", schedule="cosine", epochs=5)
    optimizer = torch.optim.SGD(objective.parameters(), 1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for step in range(100):
        assert objective.rate(step) == pytest.approx(min(schedule.get_last_lr()[0], (step + 1) / 20))
        optimizer.step()
        schedule.step()


def test_an_epoch_shows_each_image_once_and_the_papers_rate_falls_in_steps():
    _, objective = pretraining("paper")
    first, second = (torch.cat([draw(objective, s)["rows"][:, 0] for s in range(e, e + 20)]) for e in (0, 20))
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(240)) and not first.equal(second)
    rates = [objective.rate(20 * epoch) for epoch in (0, 59, 60, 120, 160, 199)]
    assert rates == pytest.approx([1, 1, 0.2, 0.04, 0.008, 0.008])


@pytest.mark.parametrize(("size", "betas"), [(32, ((2, 5), (20, 20))), (84, ((0.1, 10), (10, 10)))])
def test_the_paper_preset_follows_table_4(size, betas):
    s = train_settings("paper", size, {"n_shot": 10})
    assert (s.param_mix, s.ooe_mix) == betas
    assert (s.head, s.optimizer, s.learning_rate, s.steps, s.mix_space) == (
        "mlp",
        "sgd",
        1e-3,
        10_000,
        "input",
    )


@pytest.mark.parametrize("shape", [(6, 40), (40, 6), (8, 8)])
def test_orthogonalize_applies_the_quintic_to_the_singular_values(shape):
    matrix = tiny.seeded(lambda: torch.randn(shape))
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize(matrix).double(), left * values @ right, atol=1e-4, rtol=0)


def test_the_dense_form_of_a_small_convolution_is_the_same_convolution():
    layer, x = tiny.seeded(
        lambda: (torch.nn.Conv2d(48, 64, 3, padding=1, bias=False), torch.randn(128, 48, 2, 2))
    )
    with DenseSmallMaps():
        found = layer(x.requires_grad_())
    assert "Convolution" not in found.grad_fn.name()
    results = [(y, torch.autograd.grad(y.square().mean(), [x, layer.weight])) for y in (found, layer(x))]
    torch.testing.assert_close(*results)


def test_a_muon_step_rescales_then_follows_the_orthogonal_gradient():
    weight, grad = tiny.seeded(lambda: torch.randn(2, 9, 4, 3, 3))
    expected = 3 * weight / weight.norm() - 0.1 * orthogonalize(grad.flatten(1)).view_as(grad)
    weight = weight.clone().requires_grad_()
    weight.grad = grad
    Muon([weight], 0.1).step()
    torch.testing.assert_close(weight.detach(), expected)
