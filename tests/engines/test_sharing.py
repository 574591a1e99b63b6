"""An engine is safe to share among threads and processes, and leaves its caller's module alone."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import hypermix_fast as hm
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.engines.torch_engine import TorchEngine
from tests import tiny

ROOT = Path(__file__).parents[2]
OLD = ROOT / "tests" / "formats" / "1"
PIXELS = tiny.splits()["val"].load(range(0, 96, 4), tiny.SIZE)
LABELS = np.arange(24) // 6


def network():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.ReLU()
    return nn.Sequential(*layers)


@pytest.mark.parametrize("build", [network, tiny.model])
def test_threads_get_one_threads_answers_from_a_module_in_train_mode(build):
    module = tiny.seeded(build).train()
    before = copy.deepcopy(module)
    classifier = hm.FewShotClassifier(module, image_size=tiny.SIZE).fit(PIXELS, LABELS)
    wanted = hm.FewShotClassifier(copy.deepcopy(module).eval(), image_size=tiny.SIZE).fit(PIXELS, LABELS)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(classifier.predict, [PIXELS] * 12)) == [wanted.predict(PIXELS)] * 12
    tiny.assert_same_weights(module, before)
    assert all(part.training for part in module.modules())
    assert all(parameter.requires_grad for parameter in module.parameters())

    with torch.no_grad():
        next(module.parameters()).neg_()
    assert classifier.predict(PIXELS) == wanted.predict(PIXELS)


def test_an_engine_on_a_live_model_shares_its_weights_and_never_sets_its_mode(monkeypatch):
    model = tiny.model().train()
    wanted = copy.deepcopy(model).eval().embed(torch.from_numpy(PIXELS)).detach()
    own, train = set(model.modules()), nn.Module.train
    monkeypatch.setattr(
        nn.Module, "train", lambda part, *mode: pytest.fail() if part in own else train(part, *mode)
    )
    engine = TorchEngine(model.head, model.backbone, torch.device("cpu"))
    np.testing.assert_allclose(engine.embed(PIXELS), wanted, atol=1e-6)
    for ours, theirs in zip(engine.backbone.parameters(), model.backbone.parameters(), strict=True):
        assert ours.data_ptr() == theirs.data_ptr() and theirs.requires_grad and not ours.requires_grad


@pytest.mark.parametrize("kind", ["model", "export"])
def test_a_used_classifier_pickles(kind):
    classifier = hm.FewShotClassifier(OLD / kind).fit(PIXELS, LABELS, keep=1)
    wanted = classifier.predict(PIXELS)
    twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(classifier))))
    assert twice.predict(PIXELS) == copy.deepcopy(classifier).predict(PIXELS) == wanted


FORKING = """
import multiprocessing, sys, numpy as np, torch, hypermix_fast as hm
torch.set_num_threads(2)
torch.ones(2**20).sum()  # This starts the threads that a fork loses.
pixels = np.random.default_rng(0).integers(0, 256, (200, 16, 16, 3), np.uint8)
models = sys.argv[1], hm.EpisodeScorer(sys.argv[2], device="cpu", threads=2)
fitted = [hm.FewShotClassifier(model, device="cpu" if model is models[0] else "auto") for model in models]
fitted = [one.fit(pixels[:4], [0, 0, 1, 1], keep=1) for one in fitted]
wanted = [[item.score for item in one.predict(pixels)] for one in fitted]

def scores(classifier):
    classifier = fitted[classifier] if isinstance(classifier, int) else classifier
    return [item.score for item in classifier.predict(pixels)]

with multiprocessing.get_context("fork").Pool(1) as pool:
    np.testing.assert_allclose(pool.map_async(scores, [0, 1, *fitted]).get(60), wanted * 2, atol=1e-3)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_worker_answers():
    subprocess.run([sys.executable, "-c", FORKING, OLD / "model", OLD / "export"], cwd=ROOT, check=True)


def test_a_forked_worker_with_cuda_is_told_to_spawn(monkeypatch):
    engine = open_engine(tiny.model(), device="cpu")
    engine.device = torch.device("cuda")
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: True)
    for used in (engine, pickle.loads(pickle.dumps(engine))):  # Unpickling itself must not raise.
        with pytest.raises(hm.HyperMixError, match="spawn"):
            used.embed(PIXELS)
