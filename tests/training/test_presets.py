"""Presets of several stages, presets by image size, and runs that began with older presets."""

import json
from dataclasses import replace

import pytest

import hypermix_fast as hm
from hypermix_fast.data import synthetic_images
from hypermix_fast.models.tensors import read_tensors, write_tensors
from hypermix_fast.training.fields import as_record
from hypermix_fast.training.presets import FIRST_QUICK, PRESETS, VERSION_1, BySize, Preset
from tests import tiny

BRIEF = {"widths": (4, 8), "epochs": 0.8, "batch_size": 30, "validations": 1}
RECORD = BRIEF | {"preset": "record", "epochs": 1.4, "seed": 5}
STAGES = ["teacher 1", "teacher 2", "teacher 3", "student"]
FILES = {"config.json", "model.safetensors", "metrics.jsonl"}


class Stop(Exception):
    pass


def stop_in(stage):
    def stop(record):
        if record.get("stage") == stage and record["step"] > 2:
            raise Stop

    return {"callback": stop, "save_every": 2}


def pretrain(out=None, settings=RECORD, **options):
    return hm.pretrain(tiny.splits(), out, device="cpu", **settings | options)


def train(out=None, settings=RECORD, **options):
    return hm.train(tiny.splits(), out=out, pretraining=settings, steps=2, device="cpu", **options)


@pytest.fixture(autouse=True)
def brief_validation(monkeypatch):
    monkeypatch.setattr("hypermix_fast.training.validation.EPISODES", 50)
    monkeypatch.setattr("hypermix_fast.training.validation.measure_fallback", lambda *_, **__: {})


def test_the_stages_equal_separate_calls(tmp_path):
    for index, (stage, epochs) in enumerate(zip(PRESETS["record"].small.stages, [1, 1, 0.5], strict=False)):
        settings = as_record(stage) | BRIEF | {"epochs": epochs, "seed": 5 + stage.seed}
        pretrain(tmp_path / str(index), settings | {"preset": "paper", "small_share": 0})
    teachers = [tmp_path / name for name in "012"]
    student = {"preset": "record", "epochs": 1.4, "batch_size": 30, "seed": 5}
    expected, found = pretrain(None, student, teachers=teachers), pretrain()
    tiny.assert_same_weights(found, expected)
    assert found.history["training_images"] == expected.history["training_images"]


@pytest.mark.parametrize(
    ("command", "stage"), [*((pretrain, stage) for stage in STAGES), (train, "teacher 2")]
)
def test_a_run_resumes_in_any_stage(command, stage, tmp_path):
    with pytest.raises(Stop):
        command(tmp_path, **stop_in(stage))
    with pytest.raises(hm.InputError, match="unfinished run"):
        command(tmp_path)
    with pytest.raises(hm.InputError, match="cannot resume"):
        command(tmp_path, BRIEF, resume=True)
    records = []
    model = command(tmp_path, resume=True, callback=records.append, save_every=2)
    assert (records[0]["stage"], records[0]["step"]) == (stage, 4)
    tiny.assert_same_weights(model, command())
    assert {path.name for path in tmp_path.iterdir()} == FILES
    tiny.assert_same_weights(command(tmp_path, resume=True, callback=pytest.fail), model)
    if command is pretrain:
        lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
        assert [line["stage"] for line in lines if "auroc" in line] == STAGES


def test_overwriting_leaves_no_stage_of_the_old_run(tmp_path):
    with pytest.raises(Stop):
        pretrain(tmp_path, **stop_in("student"))
    with pytest.raises(Stop):
        pretrain(tmp_path, seed=6, overwrite=True, **stop_in("teacher 1"))
    tiny.assert_same_weights(pretrain(tmp_path, seed=6, resume=True), pretrain(seed=6))


def test_all_stages_hold_out_the_same_classes():
    images = synthetic_images(14, 12, size=tiny.SIZE)
    history = hm.pretrain(images, device="cpu", **RECORD).history
    assert len(history["validation_classes"]) == 6
    assert sorted(history["validation_classes"] + history["training_classes"]) == sorted(images.classes)


def test_what_a_change_means_for_each_stage():
    options = {"preset": "record", "epochs": 0.28, "batch_size": 30, "learning_rate": 0.05, "seed": 3}
    last = pretrain(None, options, backbone=tiny.backbone(), turned_share=0.25).history["settings"]
    stages = [*last["teachers"], last]
    assert [stage["epochs"] for stage in stages] == pytest.approx([0.2, 0.2, 0.1, 0.28])
    assert [stage["learning_rate"] for stage in stages] == pytest.approx([0.05, 0.04, 0.05, 0.001])
    assert [stage["seed"] for stage in stages] == [3, 1003, 2003, 3]
    assert {(stage["batch_size"], stage["turned_share"]) for stage in stages} == {(30, 0.25)}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("network", [{"widths": (4, 8)}, {"backbone": tiny.seeded(tiny.Conv2)}])
def test_every_preset_trains_a_network_of_the_users_choice(preset, network):
    model = pretrain(None, network, preset=preset, epochs=0.01, batch_size=8)
    assert model.backbone.widths == [8 if "widths" in network else 12]


@pytest.mark.parametrize(
    ("data_size", "options", "expected"),
    [
        (48, {}, (0.1, 48)),
        (50, {}, (0.2, 20)),
        (50, {"image_size": 24}, (0.2, 24)),
        (50, {"backbone": tiny.backbone()}, (0.2, tiny.SIZE)),
    ],
)
def test_the_datas_size_picks_the_recipe(data_size, options, expected, monkeypatch):
    small, large = (replace(FIRST_QUICK, widths=(4,), epochs=epochs) for epochs in (0.1, 0.2))
    monkeypatch.setitem(PRESETS, "quick", BySize(Preset((small,), small), Preset((large,), large, 20)))
    model = hm.pretrain(synthetic_images(12, 8, size=data_size), device="cpu", **options)
    assert (model.history["settings"]["epochs"], model.backbone.image_size) == expected


@pytest.mark.parametrize("command", [pretrain, train])
def test_a_run_from_before_staged_presets_resumes_with_its_own(command, tmp_path, monkeypatch):
    settings, one = BRIEF | {"preset": "best"}, Preset((VERSION_1["best"],), FIRST_QUICK)
    monkeypatch.setitem(PRESETS, "best", BySize(one, one))
    expected = command(None, settings)
    with pytest.raises(Stop):
        command(tmp_path, settings, **stop_in(None))
    # Leave the folder as that release did: one checkpoint, without the newer settings.
    path = tmp_path / "checkpoint.safetensors"
    if command is train:
        path.unlink()
        path = tmp_path / ".hypermix-pretraining" / path.name
    tensors, config = read_tensors(path, "checkpoint")
    for name in "presets", "teachers", "schedule", "cutout", "mixup":
        del config["identity"][name]
    write_tensors(tmp_path / "older", tensors, config)
    del tensors  # Windows cannot replace a file that is mapped.
    (tmp_path / "older").replace(path)

    monkeypatch.setitem(PRESETS, "best", PRESETS["record"])
    with pytest.raises(hm.InputError, match="cannot resume"):
        command(tmp_path, BRIEF, resume=True)
    records = []
    tiny.assert_same_weights(command(tmp_path, settings, resume=True, callback=records.append), expected)
    assert records[0]["step"] == 6
