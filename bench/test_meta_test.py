"""The paper's meta-test on ResNet-12. An item is an episode."""

import json

import numpy as np
import pytest
import torch

import hypermix_fast as hm
from bench.assets import SIZE
from bench.baselines.network import HyperNetwork
from bench.timing import cli
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.evaluation.protocols import MetaTest, Sampled

# The largest error of the logits, relative to their norm. What int8 costs a trained model has its own case.
_TOLERANCE = {"fp32": 1e-3, "fp16": 0.02, "int8": 0.2}
_CPU_SIDES = {
    "ONNX Runtime fp32": ("paper", "fp32", 400),
    "ONNX Runtime int8": ("paper", "int8", 400),
    "ONNX Runtime int8, 10,000 episodes": ("paper", "int8", 10_000),
    "best preset in int8": ("best", "int8", 400),
    "torch fp32": ("paper", None, 400),
}


def episode_pixels(assets, count):
    """uint8 [count, 45, H, W, 3]: the first episodes that `evaluate` draws, support first."""
    block = next(iter(Sampled(MetaTest(), count, assets.test.labels)))
    rows = np.concatenate([block.support.reshape(count, -1), block.queries], 1)
    return assets.test.load(rows.ravel(), SIZE).reshape(count, -1, SIZE, SIZE, 3)


def loop_inputs(model, pixels):
    """Each episode's normalised images [1, 45, 3, H, W], and their support labels."""
    device = model.backbone.mean.device
    images = [model.backbone.normalize(x).contiguous()[None] for x in torch.from_numpy(pixels).to(device)]
    return images, torch.eye(5, device=device).repeat_interleave(5, 0)[None]


@torch.no_grad()
def check_engine(engine, assets, name, precision):
    """One episode's logits against the plain modules', or for another network against our torch model's."""
    model, pixels = hm.load(assets.saved(name)), episode_pixels(assets, 1)
    (images,), labels = loop_inputs(model, pixels)
    if name == "paper":
        expected = HyperNetwork(model)(images, labels)
    else:
        expected = model(torch.from_numpy(pixels[:, :25]), labels, torch.from_numpy(pixels[:, 25:]))
    table, rows = engine.encode(engine.embed(pixels[0])), np.arange(45)
    found = engine.score_episodes(table, rows[:25].reshape(1, 5, 5), rows[None, 25:], "logits")[0]
    error = float(np.linalg.norm(found - expected.numpy()) / np.linalg.norm(expected.numpy()))
    assert error <= _TOLERANCE[precision]
    return error


@pytest.mark.on("cpu", "gpu")
@torch.no_grad()
def test_the_eager_loop(timer, machine, assets):
    """The images are ready in memory, and no metric is computed. On the CPU only the backbone is timed."""
    model = assets.model("paper").to(machine.device)
    count = machine.size(10 if machine.name == "cpu" else 400, 2)
    plain, (episodes, labels) = HyperNetwork(model), loop_inputs(model, episode_pixels(assets, count))

    def loop(episodes=episodes):
        if machine.name == "cpu":
            return [plain.network(images[0]) for images in episodes]
        return [plain(images, labels).softmax(-1).max(-1) for images in episodes]

    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        loop(episodes[:1])
        timer.slow("meta-test", "eager loop", loop, rounds=3, items=count)


@pytest.mark.parametrize("side", _CPU_SIDES)
def test_our_whole_process(timer, machine, assets, side):
    name, precision, episodes = _CPU_SIDES[side]
    if machine.smoke and (name, precision, episodes) != ("paper", "int8", 400):
        pytest.skip("a smoke run starts one such process")
    folder = assets.exported(name, precision) if precision else assets.saved(name)
    timer.note(error=check_engine(open_engine(folder, device="cpu"), assets, name, precision or "fp32"))
    command = "evaluate", folder, assets.data, "--episodes", episodes, "--json", "--device", "cpu"
    report = json.loads(timer.slow("meta-test", side, lambda: cli(*command), items=episodes))
    assert report["episodes"] == episodes
    timer.note(engine=report["engine"], data="real" if assets.real_data else "generated")


@pytest.mark.on("gpu")
@pytest.mark.parametrize("side", ["torch fp16", "ONNX Runtime fp16"])
def test_half_precision(timer, machine, assets, side, request):
    """Sampling, hashing, upload, embedding, scoring and metrics, from decoded images."""
    if side == "torch fp16":
        engine = open_engine(assets.saved("paper"), device=str(machine.device), precision="fp16")
    else:
        device = request.getfixturevalue("onnx_device")
        engine = open_engine(assets.exported("paper", "fp16"), device=device)
    check_engine(engine, assets, "paper", "fp16")
    images, episodes = (
        hm.ImageSet.from_arrays(assets.test.load_all(SIZE), assets.test.labels),
        machine.size(400, 1),
    )
    timer("meta-test", side, lambda: hm.evaluate(engine, images, episodes=episodes), items=episodes)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_int8_against_fp32(timer, machine, assets, precision):
    if not (machine.smoke or (assets.trained and assets.real_data)):
        pytest.skip("needs a trained model and its data: pass --model and --data")
    folder, episodes = assets.exported("trained", precision), machine.size(10_000, 5)
    report = timer.slow(
        "trained model", precision, lambda: hm.evaluate(folder, assets.test, episodes=episodes, device="cpu")
    )
    assert report.episodes == episodes
    timer.note(accuracy=report.accuracy.mean, auroc=report.auroc.mean)
