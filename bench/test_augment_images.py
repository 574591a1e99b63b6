import numpy as np
import pytest
import torch

from bench.op_cases import both_machines, every_side, time_op
from hypermix_fast.ops import episode_mixup
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.meta import MetaObjective
from hypermix_fast.training.settings import train_settings


@both_machines
@every_side
@pytest.mark.parametrize("name", ["augment_images", "augment_images, mixing"], ids=["turning", "mixing"])
@pytest.mark.parametrize("images", [64, 4096])
def test_augment_images(timer, machine, images, name, side):
    if machine.name == "cpu" and "mixing" in name and images > 64:
        pytest.skip("a CPU mixes no batch this large")
    time_op(timer, name, images, side)


@pytest.mark.parametrize("side", ["ours", "pillow"])
def test_a_meta_training_batch(timer, assets, side):
    """Sample 4 episodes, augment their 180 images, and mix them into 280."""
    pytest.importorskip("torchvision")
    from bench.baselines import pillow

    model, train = assets.model("paper"), assets.train
    data = BaseData(model.backbone, train, train)
    objective = MetaObjective(model, data, train_settings("paper", 32, {"precision": "fp32"}))
    dataset = pillow.Augmented(data.pixels, train.labels, model.backbone.normalisation)
    rng, generator, episodes = np.random.default_rng(0), torch.Generator(), objective.batch_size
    pools, labels = iter(pillow.EpisodePools(dataset.labels, episodes)), pillow.pool_labels("cpu")
    labels = labels.expand(episodes, -1, -1)

    def ours():
        batch = objective.draw(0, rng, generator)
        x = objective.feed.augment(batch["rows"], batch["params"]).permute(0, 2, 3, 1)
        plan = batch["first"], batch["second"], batch["lam"]
        return batch, *episode_mixup(x.unflatten(0, (episodes, -1)), labels, *plan)

    def mixed(images, *mixes):
        x = torch.stack(images).unflatten(0, (episodes, -1))
        return pillow.hypermixed(x, *mixes), pillow.hypermixed(labels, *mixes)

    batch, x, y = ours()
    drawn = zip(batch["rows"].flatten().tolist(), batch["params"].flatten(0, 1).tolist(), strict=True)
    expected = mixed([dataset.replayed(*row) for row in drawn], *pillow.mixes_of(batch))
    # Pillow rounds to whole grey levels after each of three steps, and later steps stretch the error.
    torch.testing.assert_close(x.permute(0, 1, 4, 2, 3), expected[0], rtol=0, atol=0.1)
    torch.testing.assert_close(y, expected[1])

    def theirs():
        return mixed([dataset[index][0] for index in next(pools)], *pillow.draw_mixes(episodes))

    timer("batch", side, ours if side == "ours" else theirs, seconds=1)
