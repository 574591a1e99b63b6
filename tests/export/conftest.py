"""Tiny models, each traced once for all of the tests and precisions that use it."""

from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from hypermix_fast.data import synthetic_images
from hypermix_fast.export import exporter
from hypermix_fast.models.backbone import Backbone, resnet12_backbone
from hypermix_fast.models.hf_models import HuggingFaceAdapter
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.resnet12 import ResNet12
from hypermix_fast.models.timm_models import open_named


def resnet12(pooling, size, **options):
    return resnet12_backbone(ResNet12((48, 48, 64), pooling), size).with_options(**options)


def timm(name, **options):
    """Tracing takes time for each layer, so one block stands for a run of like ones."""
    backbone = open_named(f"timm:{name}", 32, pretrained=False)
    for part in list(backbone.network.modules()):
        if hasattr(part, "blocks"):
            part.blocks = part.blocks[:1]
    return backbone.with_options(**options)


def vit():
    """Four blocks, so that it has early features, and blocks before the last that compute every token."""
    backbone = open_named("timm:test_vit", 64, pretrained=False)
    backbone.network.blocks = backbone.network.blocks[:4]
    return HyperMix(backbone.with_options(mirror=True), "cosine")


def own():
    network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 12))
    model = HyperMix(Backbone(network, 8), "finetune")
    model.head.STEPS = 3  # Its loop is unrolled.
    return model


def hf():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "patch_size": 4}
    # Its position embeddings are for another image size, as those of facebook/dinov2-small are.
    network = transformers.Dinov2Model(
        transformers.Dinov2Config(image_size=160, initializer_range=0.3, **sizes)
    )
    description = {"kind": "hf", "name": str(Path(__file__).parent), "pooled": True}
    return HyperMix(Backbone(network, 16, adapter=HuggingFaceAdapter(description)), "cosine")


# Between them, these have every head, pooling and family of backbone, and sides that 4 does not divide.
MODELS = {
    "average": lambda: HyperMix(resnet12("average", 16), "residual"),
    "max": lambda: HyperMix(resnet12("max", 21, stages=3), "mlp"),
    "early": lambda: HyperMix(resnet12("early", 32, mirror=True), "cosine"),
    "resnet": lambda: HyperMix(timm("test_resnet", stages=3), "protonet"),
    "convnext": lambda: HyperMix(timm("test_convnext", stages=3), "residual"),
    "vit": vit,
    "own": own,
}


class Exports:
    def __init__(self, folders):
        self.folders = folders
        self.images = synthetic_images(8, 8)
        self.model, self.made = cache(self._model), cache(self._made)
        self._graphs = {}

    def _model(self, name):
        """Left in training mode, with statistics, signs and a hypernetwork that are not the trivial ones."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            model = (MODELS | {"hf": hf})[name]()
            for key, parameter in model.named_parameters():
                if parameter.ndim == 1 or "hypernetwork" in key:
                    parameter += 0.1 * torch.randn_like(parameter)
            for part in model.modules():
                if isinstance(part, nn.BatchNorm2d):
                    part.momentum = 1.0
                    part.weight[::5] *= -1
            pixels = torch.from_numpy(self.pixels(model))
            features = model.embed(pixels)
            if model.head.kind == "residual":
                model.head.whiten(features, torch.from_numpy(self.images.labels))
        return model

    def pixels(self, model):
        return self.images.load_all(model.backbone.image_size)

    def export(self, name, out, source=None, **options):
        """`source` is another form of the model `name`."""
        trace = exporter.trace_model

        def trace_once(model):
            if name not in self._graphs:
                self._graphs[name] = trace(model)
            return dict(self._graphs[name])

        with mock.patch.object(exporter, "trace_model", trace_once):
            return exporter.export_onnx(source or self.model(name), out, **options)

    def _made(self, name, precision):
        out = self.folders.mktemp(f"{name}-{precision}")
        calibrate = self.images if precision == "int8" else None
        return out, self.export(name, out, precision=precision, calibrate=calibrate)

    def folder(self, name, precision="fp32"):
        return self.made(name, precision)[0]

    def report(self, name, precision="fp32"):
        return self.made(name, precision)[1]


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    return Exports(tmp_path_factory)


@pytest.fixture(params=MODELS)
def name(request):
    return request.param
