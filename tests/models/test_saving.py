import json
import os

import pytest
import torch
from safetensors.torch import save_file

import hypermix_fast as hm
from hypermix_fast.data.images.resizing import CROP_RULE, Resize
from hypermix_fast.models.heads import HEADS
from hypermix_fast.models.hypermix import describe
from hypermix_fast.models.timm_models import open_named
from tests import tiny


def answers(model):
    size = model.backbone.image_size
    images = tiny.seeded(lambda: torch.randint(256, (1, 5, size, size, 3), dtype=torch.uint8))
    return model(images[:, :3], torch.tensor([[0, 1, 1]]), images[:, 3:])


@pytest.mark.parametrize("head", HEADS)
def test_a_saved_model_gives_the_same_answers(tmp_path, head):
    model = tiny.model(head, stages=2, mirror=True, mean=(0.1, 0.2, 0.3))
    model.save(tmp_path)
    state = torch.get_rng_state()
    assert torch.equal(answers(hm.load(tmp_path)), answers(model))
    assert torch.equal(state, torch.get_rng_state())
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(("name", "stages"), [("test_resnet", 3), ("test_convnext", 3), ("test_vit", 1)])
def test_timm_backbones_keep_their_own_output_and_reload(tmp_path, name, stages):
    pytest.importorskip("timm")
    backbone = open_named(f"timm:{name}", 64, pretrained=False).eval()
    backbone = backbone.with_options(stages=backbone.adapter.transfer_stages(backbone.network))
    x = torch.randn(2, 3, 64, 64)
    assert len(backbone.widths) == stages
    torch.testing.assert_close(backbone.features(x)[:, -backbone.widths[-1] :], backbone.network(x))
    torch.testing.assert_close(backbone.stage_means(x)[-1], backbone.network(x))
    model = hm.HyperMix(backbone).eval()
    model.save(tmp_path)
    assert torch.equal(answers(hm.load(tmp_path)), answers(model))


def test_a_users_network_is_asked_for_by_name(tmp_path):
    model = hm.HyperMix(hm.Backbone(tiny.Conv2(), 16)).eval()
    model.save(tmp_path)
    with pytest.raises(hm.InputError, match=r"network=Conv2"):
        hm.load(tmp_path)
    assert torch.equal(answers(hm.load(tmp_path, network=tiny.Conv2())), answers(model))
    with pytest.raises(hm.InputError, match=r"cannot take|the head takes"):
        hm.load(tmp_path, network=tiny.Conv2(), image_size=64)


def write_format_1(model, folder, **changes):
    config = {"library": "hypermix-fast", "format": 1, "kind": "model"} | describe(model) | changes
    config["preprocessing"]["resize"] = CROP_RULE
    tensors = {key: value.contiguous() for key, value in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"config": json.dumps(config)})
    (folder / "config.json").write_text(json.dumps(config))


def test_format_1_may_record_stages_that_its_network_did_not_have(tmp_path):
    model = hm.HyperMix(hm.Backbone(tiny.Conv2(), 16)).eval()
    write_format_1(model, tmp_path, stages=3)
    assert torch.equal(answers(hm.load(tmp_path, network=tiny.Conv2())), answers(model))


def test_a_model_keeps_its_resize_rule_and_new_training_takes_the_current_one(tmp_path):
    write_format_1(tiny.model(), tmp_path)
    hm.load(tmp_path, image_size=24).save(tmp_path / "again")
    assert hm.load(tmp_path / "again").backbone.resize == Resize(24, CROP_RULE)
    assert hm.train(tiny.splits(), tmp_path, steps=0).backbone.resize == Resize(16) != Resize(16, CROP_RULE)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(f / "model.safetensors", 9000), "truncated"),
        (lambda f: tiny.zero_a_page(f / "model.safetensors"), "checksum"),
        (lambda f: os.truncate(f / "config.json", 50), "damaged"),
        (lambda f: (f / "model.safetensors").unlink(), "missing"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text('{"model_type": "bert"}'), "not written by hypermix-fast"),
        (lambda f: edit_config(f, format=3), "format 3.*upgrade"),
        (lambda f: edit_config(f, head="mlp"), "differ in head"),
        (lambda f: edit_config(f, mirror=True), "differ in mirror"),
        (lambda f: edit_config(f, preprocessing={}), "damaged"),
        (lambda f: edit_config(f, history={"settings": 1}), "different models"),
    ],
)
def test_damage_is_named(tmp_path, damage, message):
    tiny.model().save(tmp_path)
    damage(tmp_path)
    with pytest.raises(hm.InputError, match=message):
        hm.load(tmp_path)


def test_saving_overwrites_only_when_asked(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(hm.InputError, match=r"not empty \(notes.txt\)"):
        tiny.model().save(tmp_path)
    tiny.model().save(tmp_path, overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"
