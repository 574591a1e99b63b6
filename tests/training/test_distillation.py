"""`pretrain` with teachers."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as f
from typer.testing import CliRunner

import hypermix_fast as hm
from hypermix_fast.cli import app
from hypermix_fast.data import synthetic_images
from hypermix_fast.data.images.identity import hashes_from_text
from hypermix_fast.training.distillation import DistillationObjective
from hypermix_fast.training.presets import PRESETS
from tests import tiny

BRIEF = {"epochs": 0.3, "batch_size": 30, "device": "cpu"}
COLOURS = {"mean": (0.2, 0.5, 0.7), "std": (0.5, 0.1, 0.3)}


def objective_for(teachers, student=None, images=None, **changes):
    settings = replace(PRESETS["record"].small.student, **{"batch_size": 24, "precision": "fp32"} | changes)
    model = hm.HyperMix(student or tiny.backbone(), "cosine")
    return DistillationObjective(model, teachers, images or tiny.splits()["train"], None, settings)


def draw(objective):
    return objective.draw(0, np.random.default_rng(0), torch.Generator().manual_seed(0))


def whitened(features, training, labels):
    """The default head's whitening, from its description."""
    training = f.normalize(training).double()
    residuals = torch.cat([training[labels == c] - training[labels == c].mean(0) for c in labels.unique()])
    covariance = residuals.T @ residuals / len(residuals)
    values, vectors = torch.linalg.eigh(covariance)
    whitening = vectors @ torch.diag((values + 2 * values.mean()) ** -0.5) @ vectors.T
    return f.normalize((f.normalize(features) - training.mean(0)) @ whitening).float()


def test_the_loss_is_minus_the_cosine_to_each_teachers_own_view_whitened_and_joined():
    teachers = [tiny.backbone(), hm.Backbone(tiny.seeded(tiny.Conv2), 24, **COLOURS).eval()]
    objective, train = objective_for(teachers), tiny.splits()["train"]
    batch, student = draw(objective), tiny.backbone()
    x = objective.augmented(batch)

    def seen_by(teacher, pixels):
        pixels = f.interpolate(pixels, teacher.image_size, mode="bicubic", antialias=True).contiguous()
        return teacher.network((pixels - teacher.mean[:, None, None]) / teacher.std[:, None, None])

    pixels = x * student.std[:, None, None] + student.mean[:, None, None]
    training = torch.from_numpy(train.load_all(tiny.SIZE)).permute(0, 3, 1, 2).float()
    parts = [whitened(seen_by(t, pixels), seen_by(t, training), torch.tensor(train.labels)) for t in teachers]
    projected = f.normalize(objective.projector(objective.network(x) - objective.centre))
    expected = -(projected * torch.cat(parts, 1)).sum(1).mean() / 2**0.5
    torch.testing.assert_close(objective(batch, 0), expected, atol=1e-4, rtol=0)


def test_a_student_that_is_its_own_teacher_starts_near_the_least_loss():
    teacher = tiny.seeded(lambda: hm.Backbone(torch.nn.Conv2d(3, 8, 3, 4), tiny.SIZE))
    objective = objective_for([teacher], copy.deepcopy(teacher), jitter=0, mixup=0)
    assert objective(draw(objective), 0) < -0.8


def test_only_the_student_sees_halved_images():
    teacher, student = (tiny.backbone().with_options(image_size=32) for _ in range(2))
    sizes = {}
    for name, backbone in {"teacher": teacher, "student": student}.items():
        layer = backbone.network.blocks[0]
        layer.register_forward_pre_hook(lambda _, x, name=name: sizes.update({name: x[0].shape[-1]}))
    objective = objective_for([teacher], student, synthetic_images(4, 6, size=32), small_share=0.5)
    objective(draw(objective), objective.phase(0))
    assert sizes == {"teacher": 32, "student": 16}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_teachers_stay_frozen_and_out_of_the_checkpoint(precision):
    teacher = tiny.backbone().train()
    objective = objective_for([teacher], precision=precision)
    batch = draw(objective)
    before = objective.targets(objective.augmented(batch))
    objective(batch, 0).backward()
    for optimizer in objective.optimizers():
        optimizer.step()
    assert objective.targets(objective.augmented(batch)).equal(before) and not before.requires_grad
    tiny.assert_same_weights(teacher, tiny.backbone())
    assert {key.split(".")[0] for key in objective.state_dict()} == {"network", "projector", "centre"}


def test_bf16_teachers_give_nearly_the_same_targets():
    exact, half = (objective_for([tiny.backbone()], precision=precision) for precision in ("fp32", "bf16"))
    x = exact.augmented(draw(exact))
    assert f.cosine_similarity(exact.targets(x), half.targets(x.bfloat16())).mean() > 0.98


def test_a_new_student_learns():
    records = []
    options = BRIEF | {"epochs": 10, "learning_rate": 0.02, "widths": (8, 16), "callback": records.append}
    hm.pretrain(tiny.splits(), teachers=tiny.backbone(), **options)
    losses = [record["loss"] for record in records if "loss" in record]
    assert losses[-1] < losses[0] - 0.05


@pytest.mark.parametrize(
    ("teacher", "options", "widths"),
    [(tiny.backbone, {}, [4, 8, 8, 12]), (tiny.backbone, {"widths": (5,)}, [5]), (tiny.Conv2, {}, None)],
)
def test_the_student_starts_from_a_first_teacher_that_is_a_resnet12(teacher, options, widths):
    model = hm.pretrain(tiny.splits(), teachers=[tiny.seeded(teacher)], **BRIEF, **options)
    assert model.backbone.network.widths == (widths or list(PRESETS["quick"].small.student.widths))
    assert (model.history["settings"]["optimizer"], model.history["settings"]["mixup"]) == ("adamw", 0.5)


@pytest.mark.parametrize("renamed", [False, True])
def test_a_teachers_training_data_stays_out_of_validation(renamed):
    data = tiny.splits()
    leaked = (
        replace(data["val"], classes=[f"other {name}" for name in data["val"].classes])
        if renamed
        else data["val"]
    )
    teacher = hm.pretrain({"train": leaked, "val": data["test"]}, backbone=tiny.backbone(), **BRIEF)
    history = hm.pretrain(
        data, backbone=tiny.backbone(), teachers=[tiny.backbone(), teacher], **BRIEF
    ).history
    assert history["validation_classes"] and set(history["validation_classes"]) < set(data["train"].classes)
    assert set(leaked.classes) < set(history["training_classes"])
    taught, own = ({*map(bytes, hashes_from_text(h["training_images"]))} for h in (teacher.history, history))
    assert taught < own


def test_other_teachers_are_another_run(tmp_path):
    options = BRIEF | {"backbone": tiny.backbone(), "resume": True}
    hm.pretrain(tiny.splits(), tmp_path, teachers=[tiny.backbone()], **options)
    changed = tiny.backbone()
    changed.network.blocks[0].conv1.weight.data += 1
    for teachers in [changed], [tiny.backbone(**COLOURS)], [tiny.backbone()] * 2, []:
        with pytest.raises(hm.InputError, match="teachers was"):
            hm.pretrain(tiny.splits(), tmp_path, teachers=teachers, **options)


@pytest.mark.parametrize("teachers", [3, [None], ["no such folder"]])
def test_a_teacher_that_is_no_model_gets_our_error(teachers):
    with pytest.raises(hm.InputError, match=r"not a model|no such"):
        hm.pretrain(tiny.splits(), teachers=teachers)


def test_the_command_takes_several_teachers(tmp_path):
    data, first, second = tiny.write_splits(tmp_path / "data"), tmp_path / "first", tmp_path / "second"
    tiny.model("cosine").save(first)
    tiny.model(**COLOURS).save(second)
    words = ["pretrain", data, "--teacher", first, "--teacher", second, "--backbone", second, "--epochs", 1]
    result = CliRunner().invoke(app, [*map(str, words), "--device", "cpu", "--out", str(tmp_path / "out")])
    assert result.exit_code == 0, result.exception
    expected = hm.pretrain(data, backbone=second, teachers=[first, second], epochs=1, device="cpu")
    tiny.assert_same_weights(hm.load(tmp_path / "out"), expected)
