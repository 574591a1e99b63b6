"""Every setting is used or refused."""

from dataclasses import fields
from functools import cache

import pytest
import torch

import hypermix_fast as hm
from hypermix_fast.data import synthetic_images
from hypermix_fast.training import meta
from hypermix_fast.training.fields import as_record
from hypermix_fast.training.pretrain_settings import PretrainSettings
from hypermix_fast.training.settings import TrainSettings
from tests import tiny

DATA = synthetic_images(12, 24, size=32, seed=3)
COMMON = {"precision": "fp32", "device": "cpu"}
STEPS = COMMON | {"steps": 2, "episodes_per_step": 1}
EPOCHS = COMMON | {"epochs": 0.5, "batch_size": 16, "validations": 1}

# Each field's two values. The one that differs from the run's own is tried.
VALUES = {
    PretrainSettings: {
        "widths": [(4, 6), (4, 8)],
        "pooling": ["max"],
        "epochs": [1],
        "batch_size": [12],
        "optimizer": ["sgd", "muon"],
        "learning_rate": [0.03],
        "schedule": ["cosine"],
        "cutout": [0.5],
        "mixup": [0.9],
        "all_turns": [True, False],
        "turned_share": [0.25],
        "small_share": [0.9],
        "label_smoothing": [0.4],
        "shift": [0.25],
        "reflect": [True, False],
        "jitter": [0.1],
        "mirror": [True, False],
        "flips": [False],
        "validations": [2],
        "precision": ["bf16"],
        "seed": [1],
    },
    TrainSettings: {
        "head": ["mlp", "residual"],
        "method": ["parammix"],
        "score": ["entropy"],
        "n_way": [3],
        "n_shot": [2],
        "n_query": [3],
        "steps": [3],
        "episodes_per_step": [2],
        "optimizer": ["sgd", "adamw"],
        "learning_rate": [0.03],
        "finetune": [True],
        "mix_space": ["input", "feature"],
        "param_mix": [(9, 1)],
        "ooe_mix": [(9, 1)],
        "outlier_weight": [0.1],
        "strength": [0.9],
        "base_correction": [0.9],
        "shrinkage": [0.1],
        "stages": [3],
        "mirror": [True],
        "flips": [True, False],
        "images_per_class": [22],  # Without it, 20 of the 24 are used and 4 are kept aside.
        "precision": ["bf16"],
        "backend": ["torch"],
        "seed": [1],
    },
}
RUNS = {
    "quick": (PretrainSettings, EPOCHS | {"widths": (4, 8)}),
    "student": (PretrainSettings, EPOCHS | {"teachers": tiny.backbone}),
    "paper, own network": (PretrainSettings, EPOCHS | {"preset": "paper", "backbone": tiny.Conv2}),
    "own network, no shift": (PretrainSettings, EPOCHS | {"shift": 0, "backbone": tiny.Conv2}),
    "default": (TrainSettings, STEPS | {"backbone": tiny.backbone}),
    "paper, plain": (TrainSettings, STEPS | {"preset": "paper", "method": "plain", "backbone": tiny.Conv2}),
    "nothing to train": (TrainSettings, {"head": "cosine", "device": "cpu", "backbone": tiny.backbone}),
}


@cache
def outcome(run, **changes):
    """The settings that a run recorded, and all that it computed."""
    kind, options = RUNS[run]
    options, records, backends = options | changes, [], []
    if run == "nothing to train" and {"head", "finetune"} & changes.keys():
        options["steps"] = 2
    for name in options.keys() & {"backbone", "teachers"}:
        options[name] = tiny.seeded(options[name])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hypermix_fast.training.validation.EPISODES", 50)
        patch.setattr("hypermix_fast.training.validation.measure_fallback", lambda *_, **__: {})
        # Back ends agree on their results by design, so the choice is seen where it arrives.
        loss = meta.episode_loss
        patch.setattr(meta, "episode_loss", lambda *a, **k: (backends.append(k["backend"]), loss(*a, **k))[1])
        model = (hm.train if kind is TrainSettings else hm.pretrain)(DATA, callback=records.append, **options)
    figures = [{key: value for key, value in record.items() if key != "seconds"} for record in records]
    image = torch.from_numpy(DATA.load([0], model.backbone.image_size))
    features = model.embed(image)
    computed = features.tolist(), model.head.codes(features).tolist()
    return model.history["settings"], (figures, backends, computed, model.score)


@pytest.mark.parametrize(
    ("run", "name"), [(run, field.name) for run, (kind, _) in RUNS.items() for field in fields(kind)]
)
def test_a_changed_setting_alters_the_result_or_is_refused(run, name):
    recorded, before = outcome(run)
    current = recorded[name]
    if name == "flips" and current is None:
        current = recorded.get("mix_space") != "feature"
    current = tuple(current) if isinstance(current, list) else current
    value = next(value for value in VALUES[RUNS[run][0]][name] if value != current)
    try:
        assert outcome(run, **{name: value})[1] != before
    except hm.InputError as error:
        assert name in str(error) or "would have no effect" in str(error)


def test_an_own_networks_learning_rate_is_the_one_that_is_used():
    def moved(**settings):
        start = tiny.seeded(tiny.Conv2)
        network = hm.pretrain(DATA, backbone=start, epochs=1e-3, **COMMON, **settings).backbone.network
        return (network.layers[0].weight - start.layers[0].weight).abs().max().item()

    # AdamW's first step moves each weight by the rate, and the warm-up starts at a twentieth of it.
    assert moved(learning_rate=0) == 0
    assert moved(learning_rate=1) == pytest.approx(1 / 20, rel=0.01)
    assert moved() == pytest.approx(0.002 / 20, rel=0.01)


@pytest.mark.parametrize("kind", VALUES)
def test_a_value_of_the_wrong_type_gets_our_error(kind):
    command = hm.train if kind is TrainSettings else hm.pretrain
    for name in as_record(kind()):
        for value in print, "many", [{}]:
            with pytest.raises(hm.InputError, match=name):
                command(DATA, backbone=tiny.backbone(), **{name: value})


@pytest.mark.parametrize(
    "options",
    [
        {"preset": []},
        {"callback": 3},
        {"save_every": "3"},
        {"out": 3},
        {"backbone": 3},
        {"pretraining": {"epochs": 1}},
    ],
)
def test_other_wrong_arguments_get_our_error(options):
    with pytest.raises(hm.InputError):
        hm.train(DATA, **{"backbone": tiny.backbone()} | options)
