"""Backbones by name. Each is written to a local folder first, so that no test needs the network."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import hypermix_fast as hm
from hypermix_fast.data import synthetic_images
from hypermix_fast.models.timm_models import TimmAdapter, open_named
from tests import tiny

PIXELS = torch.from_numpy(synthetic_images(2, 1).load_all(32))
COLOURS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.25, 0.4]}
TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 16}
VISION = TRANSFORMER | {"image_size": 32, "patch_size": 8}


def cnn(t):
    network = t.ResNetModel(t.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 12, 16], depths=[1] * 4))
    return network, lambda x: network(x).pooler_output.flatten(1)


def vit_without_pooler(t):
    network = t.ViTForImageClassification(t.ViTConfig(**VISION))
    return network, lambda x: network.vit(x).last_hidden_state[:, 0]


def clip(t):
    network = t.CLIPModel(t.CLIPConfig(vision_config=VISION, text_config=TRANSFORMER))
    return network, lambda x: network.vision_model(x).pooler_output


def dinov2(t):
    network = t.Dinov2Model(t.Dinov2Config(**VISION))
    return network, lambda x: network(x).pooler_output


def write_hf(build, folder):
    """Returns the features that transformers itself gives for PIXELS."""
    transformers = pytest.importorskip("transformers")
    network, features = tiny.seeded(lambda: build(transformers))
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **COLOURS)
    network.eval().save_pretrained(folder)
    processor.save_pretrained(folder)
    return features(processor([*map(Image.fromarray, PIXELS.numpy())], return_tensors="pt")["pixel_values"])


@pytest.mark.parametrize("build", [cnn, vit_without_pooler, clip, dinov2])
def test_hf_models_give_their_own_features_and_reload_without_their_source(build, tmp_path):
    expected = write_hf(build, tmp_path / "hf")
    model = hm.load(f"hf:{tmp_path / 'hf'}")
    torch.testing.assert_close(model.embed(PIXELS), expected, atol=1e-4, rtol=1e-4)
    model.save(tmp_path / "saved")
    shutil.rmtree(tmp_path / "hf")
    assert hm.load(tmp_path / "saved").embed(PIXELS).equal(model.embed(PIXELS))
    assert hm.load(tmp_path / "saved", image_size=16).backbone.widths == [16]


def early_by_a_hook(backbone, norm_names):
    """The class token where it leaves the second of four blocks' first normalisation, in a plain call."""
    norms = [part for name, part in backbone.network.named_modules() if name.endswith(norm_names)]
    seen = []
    with norms[1].register_forward_hook(lambda _, inputs, output: seen.append(output[:, 0])):
        output = backbone.network(backbone.normalize(PIXELS))
    return output, seen[0]


@pytest.mark.parametrize("build", [vit_without_pooler, clip, dinov2])
def test_early_features_of_hf_transformers(build, tmp_path):
    write_hf(build, tmp_path)
    backbone = hm.load(f"hf:{tmp_path}").backbone
    _, early = early_by_a_hook(backbone, ("norm1", "layernorm_before"))
    torch.testing.assert_close(backbone(PIXELS, early=True), torch.cat([backbone(PIXELS), early], 1))


@pytest.mark.parametrize(
    "arguments",
    [{}, {"reg_tokens": 2, "qk_norm": True, "init_values": 0.5, "pre_norm": True}, {"global_pool": "avg"}],
)
def test_a_timm_transformer_gives_its_own_output_and_early_features(arguments):
    timm = pytest.importorskip("timm")
    options = {"img_size": 32, "patch_size": 8, "depth": 4, "num_classes": 0} | arguments
    network = tiny.seeded(lambda: timm.create_model("test_vit", **options)).eval()
    backbone = hm.Backbone(network, 32, adapter=TimmAdapter({}))
    output, early = early_by_a_hook(backbone, "norm1")
    torch.testing.assert_close(backbone(PIXELS), output)
    torch.testing.assert_close(backbone(PIXELS, early=True), torch.cat([output, early], 1))
    both = backbone(PIXELS, early=True) + backbone(PIXELS.flip(2), early=True)
    torch.testing.assert_close(backbone.with_options(mirror=True)(PIXELS, early=True), both / 2)
    assert tiny.backbone().early_dim == 0 and tiny.backbone()(PIXELS, early=True).shape == (2, 12)


def test_an_hf_cnn_trains_evaluates_and_exports(tmp_path):
    write_hf(cnn, tmp_path / "hf")
    model = hm.train(tiny.splits(), f"hf:{tmp_path / 'hf'}", steps=2, device="cpu")
    assert model.backbone.widths == [8, 12, 16]
    hm.export_onnx(model, tmp_path / "onnx", device="cpu")
    ours, exported = (
        hm.evaluate(m, tiny.splits(), episodes=20).accuracy.mean for m in (model, tmp_path / "onnx")
    )
    assert exported == pytest.approx(ours, abs=1) and ours > 30


def test_a_local_timm_folder_loads_and_is_not_needed_again(tmp_path):
    timm = pytest.importorskip("timm")
    folder, arguments = tmp_path / "timm", {"depth": 1}
    network = tiny.seeded(
        lambda: timm.create_model("test_vit", img_size=32, num_classes=0, **arguments)
    ).eval()
    colours = {"mean": [0.1, 0.2, 0.3], "std": [0.5, 0.5, 0.5]}
    config = {"input_size": [3, 32, 32], "fixed_input_size": True, "num_classes": 0, **colours}
    folder.mkdir()
    (folder / "config.json").write_text(
        json.dumps({"architecture": "test_vit", "model_args": arguments, "pretrained_cfg": config})
    )
    save_file(network.state_dict(), folder / "model.safetensors")
    hm.load(f"timm:local-dir:{folder}").save(tmp_path / "saved")
    shutil.rmtree(folder)
    x = ((PIXELS / 255 - torch.tensor(colours["mean"])) / 0.5).permute(0, 3, 1, 2)
    torch.testing.assert_close(hm.load(tmp_path / "saved").embed(PIXELS), network(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "size"), [("maxvit_pico_rw_256", 224), ("halonet26t", 256)])
def test_a_timm_model_keeps_its_own_size_only_if_it_must(name, size):
    pytest.importorskip("timm")
    assert open_named(f"timm:{name}", pretrained=False).image_size == size


@pytest.mark.parametrize("source", ["timm:no_such_model", "timm:local-dir:{}", "hf:{}", "cifar:{}/net.pth"])
def test_a_name_that_leads_nowhere_is_our_error(source, tmp_path):
    with pytest.raises(hm.InputError):
        hm.load(source.format(tmp_path))


def test_names_are_told_from_folders_without_torch():
    code = """
import sys
from hypermix_fast.models.config import is_source_name as is_name
assert is_name("hf:a/b") and is_name("timm:hf-hub:a/b")
assert not any(map(is_name, ["hf", "C:/models/timm", "./timm:x", None]))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
