"""The paper's pretraining step, and its meta-training step in input space. An item is a step."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from bench.assets import SIZE
from bench.baselines.ops import augment_images
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.meta import MetaObjective
from hypermix_fast.training.presets import PAPER
from hypermix_fast.training.processes import World
from hypermix_fast.training.rotation import RotationObjective
from hypermix_fast.training.settings import train_settings
from hypermix_fast.training.step import Stepper

pytest.importorskip("torchvision")
from bench.baselines import pillow, training

# Ours is first, or it would find the plans that the others' cuDNN search leaves behind.
every_side = pytest.mark.parametrize("side", ["ours", "usual", "tuned"])


@pytest.mark.on("cpu", "gpu")
@every_side
def test_pretraining(timer, machine, assets, side):
    model, settings = assets.model("paper").to(machine.device), PAPER
    settings = replace(settings, batch_size=machine.size(settings.batch_size, 2))
    objective = RotationObjective(model, assets.train, assets.train, settings).to(machine.device)
    plain = training.Pretraining(objective)
    if side == "ours":
        batch = first_batch(objective, machine, 2)
        images = plain_images(objective, batch["rows"][:, 0], batch["params"][:, 0])
        check_step(objective, batch, plain, images, batch["labels"][:, 0])
    time_steps(timer, "pretraining step", side, objective, plain, assets, images=4 * objective.batch_size)


@pytest.mark.on("cpu", "gpu")
@every_side
def test_meta_training(timer, machine, assets, side):
    model = assets.model("paper").to(machine.device)
    settings = train_settings("paper", SIZE, {"episodes_per_step": machine.size(4, 1)})
    objective = MetaObjective(model, BaseData(model.backbone, assets.train, assets.train), settings)
    plain = training.MetaTraining(model)
    if side == "ours":
        batch = first_batch(objective, machine, 1)
        pools = plain_images(objective, batch["rows"], batch["params"]).unflatten(0, batch["rows"].shape)
        check_step(objective, batch, plain, pools, *pillow.mixes_of(batch))
    time_steps(timer, "meta-training step", side, objective, plain, assets, images=70 * objective.batch_size)


def first_batch(objective, machine, rows_on_cpu):
    """Whole on a GPU, where another shape would be compiled again."""
    batch = objective.draw(0, np.random.default_rng(0), torch.Generator().manual_seed(0))
    rows = rows_on_cpu if machine.device.type == "cpu" else None
    return {key: part[:rows].to(machine.device) for key, part in batch.items()}


def plain_images(objective, rows, params):
    feed = objective.feed
    return augment_images(feed.pixels, rows, params, feed.backbone.mean, feed.backbone.std).contiguous()


def check_step(objective, batch, plain, *inputs):
    """The same loss and the same gradient as the baseline, from the same weights and random draws."""
    results = []
    for module, loss in (objective, objective(batch, 0)), (plain, plain(*inputs)):
        gradients = torch.autograd.grad(loss, [p for p in module.parameters() if p.requires_grad])
        results.append((loss.item(), torch.cat([gradient.flatten() for gradient in gradients])))
    (found, found_gradient), (expected, expected_gradient) = results
    rounding = 0.05 if objective.feed.bf16 else 1e-3
    assert found == pytest.approx(expected, rel=rounding)
    assert cosine_similarity(found_gradient.double(), expected_gradient.double(), 0) > 1 - 2 * rounding


def time_steps(timer, case, side, objective, plain, assets, **facts):
    machine, backbone, train = timer.machine, objective.feed.backbone, assets.train
    if side == "ours":
        steps = map(Stepper(objective, World(machine.device), seed=0), count())
        facts["precision"] = "bf16" if objective.feed.bf16 else "fp32"
    elif side == "usual":
        dataset = pillow.Augmented(train.load_all(SIZE), train.labels, backbone.normalisation)
        steps = plain.usual(dataset, objective.batch_size, machine.device)
    elif machine.name == "gpu":
        feed = training.DeviceFeed(train.load_all(SIZE), train.labels, backbone)
        steps = plain.tuned(feed, objective.batch_size, machine.device)
    else:
        pytest.skip("tuned eager is a baseline for GPUs")

    # On a GPU, enough steps to pass the capture, and to drain what a DataLoader fetched ahead.
    many = 100 if machine.device.type == "cuda" else 1

    def run():
        return [next(steps) for _ in range(many)][-1]

    with torch.backends.cudnn.flags(enabled=True, benchmark=side != "ours"):
        run()
        assert timer.slow(case, side, run, rounds=3, items=many, **facts).isfinite()
