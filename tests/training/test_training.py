import json
import random

import numpy as np
import pytest
import torch

import hypermix_fast as hm
from hypermix_fast.data import synthetic_images
from hypermix_fast.training.holdout import at_most
from hypermix_fast.training.meta import MetaObjective
from tests import tiny

DATA = tiny.splits()
SMALL = {"n_way": 3, "n_shot": 2, "n_query": 2, "episodes_per_step": 2, "precision": "fp32"}


def test_pretraining_then_meta_training_learns_unseen_classes():
    data = tiny.splits(30, (24, 7, 8))
    network = {"widths": (8, 16, 24, 32), "batch_size": 48}
    before = hm.evaluate(hm.pretrain(data, epochs=1, learning_rate=0, **network), data, episodes=200)
    after = hm.evaluate(hm.train(data, hm.pretrain(data, epochs=6, **network), steps=20), data, episodes=200)
    assert after.accuracy.mean > max(75, before.accuracy.mean + 10) and after.auroc.mean > 70


@pytest.mark.parametrize("options", [{"method": "hypermix+oec"}, {"preset": "paper", "finetune": True}])
def test_kernels_on_and_off_give_the_same_losses(options, device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("hypermix_fast.training.loop._LOG_EVERY", 1)
    monkeypatch.setattr(MetaObjective, "validate", lambda self: {"accuracy": 0.0, "auroc": 0.0})

    def losses(backend, **more):
        records, sizes = [], SMALL | {"episodes_per_step": 1, "steps": 4, "learning_rate": 0.01} | more
        hm.train(
            DATA, tiny.backbone(), backend=backend, device=device, callback=records.append, **sizes, **options
        )
        return [record["loss"] for record in records if "loss" in record]

    reference = losses("torch")
    assert losses("triton") == pytest.approx(reference, rel=1e-4)
    assert losses("torch", learning_rate=0) != pytest.approx(reference, rel=1e-4)


@pytest.mark.parametrize(
    ("figures", "best"),
    [
        ([(50, 50), (60, 60), (70, 65), (55, 55)], 2),
        ([(50, 50), (40, 40), (45, 45), (50, 50)], 0),
        ([(50, 50), (90, 49), (51, 50), (49, 90)], 2),
    ],
)
def test_the_best_validated_state_is_returned_and_never_below_the_start(figures, best, monkeypatch):
    states = []

    def validate(objective):
        states.append({key: value.clone() for key, value in objective.head.state_dict().items()})
        return dict(zip(("accuracy", "auroc"), figures[len(states) - 1], strict=True))

    monkeypatch.setattr(MetaObjective, "validate", validate)
    # test_correction.py tests the same promise for a head whose strength and correction are tuned.
    model = hm.train(DATA, tiny.backbone(), steps=3, strength=1, base_correction=0, **SMALL)
    assert model.history["validation"]["best"]["step"] == best
    torch.testing.assert_close(model.head.state_dict(), states[best], rtol=0, atol=0)
    assert not states[0]["offset"].equal(states[2]["offset"])


@pytest.mark.parametrize("options", [{}, {"mix_space": "input"}, {"finetune": True}, {"head": "protonet"}])
def test_only_fine_tuning_changes_the_backbone_and_never_the_callers(options, rising_validation):
    given = tiny.backbone()
    model = hm.train(DATA, given, steps=2, device="cpu", **SMALL, **options)
    tiny.assert_same_weights(given, tiny.backbone())
    changed = {
        key for key, value in given.state_dict().items() if not value.equal(model.backbone.state_dict()[key])
    }
    assert bool(changed) == ("finetune" in options or "head" in options)
    assert not any("running" in key for key in changed)


def test_a_seed_repeats_and_global_state_is_left_alone():
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, torch.get_num_threads(), torch.backends.cudnn.benchmark, torch.is_grad_enabled()

    def run(seed):
        return hm.pretrain(DATA, backbone=tiny.seeded(tiny.Conv2), epochs=2, seed=seed, device="cpu")

    before = state()
    first = run(1)
    assert state() == before
    torch.rand(3)
    tiny.assert_same_weights(first, run(1))
    with pytest.raises(AssertionError):
        tiny.assert_same_weights(first, run(2))


def test_metrics_go_to_json_lines_and_to_the_callback(tmp_path):
    records = []
    model = hm.train(DATA, tiny.backbone(), tmp_path, steps=8, callback=records.append, **SMALL)
    assert [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()] == records
    assert [record["step"] for record in records if "auroc" in record] == list(range(9))
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors", "metrics.jsonl"}
    tiny.assert_same_weights(hm.load(tmp_path), model.cpu())


def test_held_out_classes_are_recorded():
    images = synthetic_images(14, 12, size=16)
    history = hm.train(images, tiny.backbone(), steps=0).history
    assert len(history["validation_classes"]) == 6
    assert sorted(history["validation_classes"] + history["training_classes"]) == sorted(images.classes)


def test_at_most_spreads_over_each_class():
    images = hm.ImageSet.from_arrays(np.zeros((13, 8, 8, 3), np.uint8), [0] * 10 + [1] * 3)
    assert at_most(images, 5).rows.tolist() == [0, 2, 4, 6, 8, 10, 11, 12]


def test_a_loss_that_turns_nan_is_named_and_leaves_nothing(tmp_path):
    with pytest.raises(hm.HyperMixError, match=r"the loss became (nan|inf) at step \d"):
        options = {"preset": "paper", "mix_space": "feature", "steps": 160, "learning_rate": 1e30}
        hm.train(DATA, tiny.backbone(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_shot": 30}, "has 24 images"),
        ({"n_way": 10}, "too few classes"),
        ({"method": "cutmix"}, "hypermix"),
        ({"stepz": 3}, "a setting must be one of"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"param_mix": (0, 1)}, "positive"),
        ({"finetune": True, "mix_space": "feature"}, "cannot fine-tune"),
        ({"image_size": 4}, "cannot take images of 4 px"),
    ],
)
def test_bad_settings_are_refused_before_any_work(options, message, tmp_path, monkeypatch):
    monkeypatch.setattr(hm.ImageSet, "load", None)
    with pytest.raises(hm.InputError, match=message):
        hm.train(DATA, tiny.backbone(), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_backbones_classes_are_neither_validated_on_nor_called_novel(tmp_path):
    images = synthetic_images(16, 12, size=tiny.SIZE)
    # One name is not UTF-8, as folders from old archives are.
    data = images.load_all(tiny.SIZE), [f"caf\udce9 {label}" for label in images.labels]
    first = hm.pretrain(data, tmp_path, backbone=tiny.backbone(), epochs=1, seed=0).history
    second = hm.train(data, tmp_path, steps=np.int64(1), seed=1).history
    assert second["validation_classes"] == first["validation_classes"]
    model = hm.train(tiny.splits(), tmp_path, steps=0)
    for head in None, "cosine":
        assert hm.evaluate(model, data, episodes=2, head=head).settings["novel_classes"] is False
