"""The torch engine's path for a GPU, run on whichever device there is."""

import copy
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import hypermix_fast as hm
from hypermix_fast.data.images.resizing import CROP_RULE, Resize
from hypermix_fast.engines import torch_engine
from hypermix_fast.engines.agreement import feature_error
from hypermix_fast.engines.batching import gpu_batch_size
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.engines.speedups import compiling
from hypermix_fast.engines.speedups.cpu_bf16 import CpuKernels
from hypermix_fast.engines.speedups.folding import fold_batch_norms
from hypermix_fast.engines.speedups.half import auto_precision
from hypermix_fast.models.timm_models import open_named
from tests import tiny

PIXELS = tiny.splits()["test"].load(np.arange(70), tiny.SIZE)


@pytest.fixture
def gpu_engine(monkeypatch):
    """Opens an engine that takes the decisions of a GPU, with batches of 32."""
    monkeypatch.setattr(torch_engine, "gpu_batch_size", lambda size: 32)

    def opened(model, auto="fp16", **options):
        monkeypatch.setattr(torch_engine, "auto_precision", lambda *_: auto)
        engine = open_engine(model, image_size=tiny.SIZE, **options)
        engine.hardware = "cuda"
        return engine

    return opened


def exact(model, pixels=PIXELS):
    return open_engine(model, image_size=tiny.SIZE, device="cpu", precision="fp32").embed(pixels)


def test_the_rules_are_fixed(monkeypatch):
    assert [gpu_batch_size(size) for size in (16, 32, 84, 224, 518, 4096)] == [2048, 2048, 256, 128, 16, 1]
    assert auto_precision(torch.device("cpu"), tiny.backbone()) == "fp32"
    for capability, precision in {(6, 1): "fp32", (9, 0): "fp16"}.items():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, given=capability: given)
        assert auto_precision(torch.device("cuda"), None) == precision


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 1e-2), ("bf16", 5e-2)])
@pytest.mark.parametrize("name", ["resnet12", "test_resnet", "test_vit"])
def test_auto_runs_half_weights_with_folded_batch_norms(gpu_engine, name, precision, limit):
    if name == "resnet12":
        model = tiny.backbone(stages=2, mirror=True)
    else:
        model = tiny.seeded(lambda: open_named(f"timm:{name}", tiny.SIZE, pretrained=False))
    wanted, engine = exact(model), gpu_engine(model, precision)
    assert engine.name.endswith(precision)
    assert 1e-5 < feature_error(engine.embed(PIXELS), wanted) < limit
    parts = list(engine._modules.half.modules())
    assert {part.weight.element_size() for part in parts if isinstance(part, nn.Conv2d | nn.Linear)} == {2}
    # In this ResNet-12, three BatchNorms follow a max pool and not a convolution.
    assert sum(isinstance(part, nn.BatchNorm2d) for part in parts) == (3 if name == "resnet12" else 0)
    assert {parameter.dtype for parameter in engine.backbone.parameters()} == {torch.float32}
    assert feature_error(engine.embed_exactly(PIXELS), wanted) < 2e-3


class Tangled(nn.Module):
    """Of its three convolutions, only the last may be folded."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(3, 3, 1) for _ in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3))
        for norm in self.norms:
            norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), nn.init.normal_(norm.weight)

    def forward(self, x):
        x = self.norms[0](self.convs[0](self.convs[0](x)))
        x = self.norms[1](self.convs[1](x).relu())
        return self.norms[2](self.convs[2](x))


def test_folding_keeps_the_function():
    module, x = (
        tiny.seeded(Tangled).eval(),
        torch.randn(2, 3, 4, 4, generator=torch.Generator().manual_seed(0)),
    )
    fold_batch_norms(folded := copy.deepcopy(module), x)
    assert [type(norm) for norm in folded.norms] == [nn.BatchNorm2d, nn.BatchNorm2d, nn.Identity]
    torch.testing.assert_close(folded(x), module(x))


class NeedsFloat32(Tangled):
    def forward(self, x):
        return super().forward(x.float())


class ReusesAConvolution(Tangled):
    def forward(self, x):
        return self.norms[0](y := self.convs[0](x)) + y


@pytest.mark.parametrize("network", [NeedsFloat32, ReusesAConvolution])
def test_auto_steps_aside_for_a_network_that_half_weights_would_break(gpu_engine, network):
    module = tiny.seeded(network)
    wanted, engine = exact(module), gpu_engine(module)
    assert engine.precision == "fp32" and feature_error(engine.embed(PIXELS), wanted) < 2e-3


class OverflowsOnWhite(nn.Module):
    def forward(self, x):
        return x + 1 + ((x.mean((1, 2, 3), keepdim=True) - 2).relu() * 1e4) ** 2


def test_an_image_that_overflows_is_redone_in_float32(gpu_engine):
    pixels = np.stack([PIXELS[0], np.full_like(PIXELS[0], 255), PIXELS[1]])
    wanted, engine = exact(OverflowsOnWhite(), pixels), gpu_engine(OverflowsOnWhite())
    features = engine.embed(pixels)
    assert engine.precision == "fp16" and wanted[1].min() > 65504
    np.testing.assert_allclose(features[1], wanted[1], rtol=1e-4)
    np.testing.assert_array_equal(features[[0, 2]], engine.embed(PIXELS[:2]))


def test_a_gpu_gets_few_batch_shapes_and_padded_tables(gpu_engine):
    model, shapes = tiny.model(), []
    wanted = exact(model)
    model.backbone.register_forward_pre_hook(lambda _, inputs: shapes.append(len(inputs[0])))
    engine = gpu_engine(model, precision="fp32")
    for count in 1, 8, 17, 70:
        assert feature_error(engine.embed(PIXELS[:count]), wanted[:count]) < 2e-3
    assert shapes == [8, 8, 32, 32, 32, 8]
    table = engine.encode(wanted)
    assert [part.stride() for part in table] == [(16, 1), (16, 1)]
    torch.testing.assert_close([part.cpu() for part in table], list(model.head(torch.tensor(wanted).float())))


def test_only_a_long_job_on_a_known_network_is_compiled(gpu_engine, monkeypatch):
    compile_ = mock.Mock(wraps=partial(torch.compile, backend="eager", fullgraph=True))
    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(compiling, "_SMALL_JOB", 200)
    engine, own = gpu_engine(tiny.model()), gpu_engine(hm.Backbone(tiny.Conv2(), tiny.SIZE))
    engine.expect(199), own.expect(10**9), own.embed(PIXELS)
    wanted = engine.embed(PIXELS)
    assert not compile_.called
    engine.expect(200)
    for _ in range(2):
        np.testing.assert_array_equal(engine.embed(PIXELS), wanted)
    assert compile_.call_count == 1 and engine._runs[False]._full is not engine._runs[False]._run


@pytest.mark.parametrize("compiled", [lambda x: -x, lambda x: 1 / 0], ids=["wrong", "raises"])
def test_a_long_stream_tries_the_compiler_once_and_steps_aside(monkeypatch, compiled):
    monkeypatch.setattr(torch, "compile", compile_ := mock.Mock(return_value=compiled))
    monkeypatch.setattr(compiling, "_SMALL_JOB", 10)
    run, batch = compiling.CompiledWhenLong(lambda x: x, 16, 4), torch.ones(4, 2)
    assert all(run(batch) is batch for _ in range(5)) and compile_.call_count == 1


def small_vit(size=96):
    backbone = tiny.seeded(lambda: open_named("timm:test_vit", size, pretrained=False))
    return backbone, tiny.splits()["test"].load(range(0, 90, 30), size)


def test_a_cpu_with_bf16_uses_it_for_pretrained_networks_on_large_images(monkeypatch):
    (vit, _), cpu = small_vit(), torch.device("cpu")
    others = [
        small_vit(32)[0],
        vit.with_options(image_size=Resize(96, CROP_RULE)),
        hm.Backbone(vit.network, 96),
        tiny.backbone().with_options(image_size=96),
    ]
    for has_bf16, precision in {True: "bf16", False: "fp32"}.items():
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda answer=has_bf16: answer)
        assert [auto_precision(cpu, backbone) for backbone in (vit, *others)] == [precision] + ["fp32"] * 4


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("auto", 5e-2)])
def test_early_features_follow_the_usual_ones(monkeypatch, precision, limit):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    vit, pixels = small_vit()
    engine, wanted = (
        open_engine(vit, device="cpu", precision=precision),
        vit(torch.tensor(pixels), early=True),
    )
    both = engine.embed(pixels, early=True)
    assert both.shape == (3, 128) == (3, engine.dim + engine.early_dim)
    assert feature_error(both, wanted.detach().numpy()) < limit
    np.testing.assert_array_equal(both[:, :64], engine.embed(pixels))
    assert engine.embed(pixels[:0], early=True).shape == (0, 128)
    assert engine.name == ("torch cpu bf16" if precision == "auto" else "torch cpu")


@pytest.mark.parametrize(
    "options", [{}, {"scale": 0.1}, {"is_causal": True}, {"attn_mask": torch.eye(5) > 0}]
)
def test_unfused_attention_is_the_same_function(options):
    query, key, value = torch.randn(3, 2, 2, 5, 8, generator=torch.Generator().manual_seed(0)) + 3
    wanted = nn.functional.scaled_dot_product_attention(query, key, value, **options)
    with CpuKernels(nn.Identity()):
        torch.testing.assert_close(
            nn.functional.scaled_dot_product_attention(query, key, value, **options), wanted
        )
