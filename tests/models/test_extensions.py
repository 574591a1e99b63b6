"""A user's own heads, adapters and subclasses."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize, pad

import hypermix_fast as hm
from hypermix_fast.models.heads import CosineHead, PaperHead
from tests import tiny
from tests.training.worker import keep_last_state

EXAMPLES = Path(__file__).parents[2] / "examples"
IMAGES = torch.from_numpy(tiny.splits()["test"].load([0, 1, 24, 25, 48, 49, 2, 26, 50, 72], tiny.SIZE))
EPISODE = IMAGES[None, :6], torch.tensor([[0, 0, 1, 1, 2, 2]]), IMAGES[None, 6:]


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return tiny.seeded(lambda: runpy.run_path(str(EXAMPLES / name)))


def test_the_example_head(monkeypatch, tmp_path):
    hm.pretrain(
        tiny.splits(), tmp_path / "backbone", widths=(8, 16), epochs=3, batch_size=24, precision="fp32"
    )
    data = tiny.write_splits(tmp_path / "data")
    keep_last_state(monkeypatch.setattr)  # The gain of 40 steps is so small that rounding can undo it.
    found = run_example(monkeypatch, "own_head.py", tmp_path / "backbone", data, tmp_path / "out")
    assert (found["model"].head.projection.weight - torch.eye(16)).abs().max() > 1e-3
    assert found["report"].accuracy.mean > 40
    tiny.assert_same_weights(found["model"], found["trained"].cpu())
    with pytest.raises(hm.InputError, match=r"head=ProjectionHead"):
        hm.load(tmp_path / "out")


def test_the_example_adapter(monkeypatch, tmp_path):
    found = run_example(monkeypatch, "own_adapter.py", tiny.write_splits(tmp_path / "data"), tmp_path / "out")
    assert found["model"].backbone.widths == [16, 32] and found["report"].accuracy.mean > 50
    torch.testing.assert_close(found["model"](*EPISODE), found["trained"].cpu()(*EPISODE))
    with pytest.raises(hm.InputError, match=r"adapter=EncoderAdapter"):
        hm.load(tmp_path / "out", network=found["Encoder"]())


class Contrary(CosineHead):
    """It picks the farthest class, so any path that bypasses `weights` gives other answers."""

    def weights(self, codes, labels, backend="auto"):
        weights = super().weights(codes, labels, backend)
        return torch.cat([-weights[..., :-1], weights[..., -1:]], -1)


def test_a_heads_own_weights_are_used_everywhere(tmp_path):
    model = tiny.model(Contrary)
    expected = tiny.model("cosine")(*EPISODE).argmin(-1)
    assert model.predict(*EPISODE)[1].equal(expected)
    plain = hm.evaluate(tiny.model("cosine"), tiny.splits(), episodes=10).accuracy.mean
    found = {
        hm.evaluate(model, tiny.splits(), episodes=10, detector=name).accuracy.mean for name in (None, "pnml")
    }
    assert len(found) == 1 and found.pop() < 20 < plain
    classifier = hm.FewShotClassifier(model).fit(IMAGES[:6].numpy(), list("aabbcc"), threshold=-100)
    assert [p.label for p in classifier.predict(IMAGES[6:].numpy())] == ["abc"[i] for i in expected[0]]
    hm.export_onnx(model, tmp_path, device="cpu")
    exported = hm.EpisodeScorer(tmp_path, device="cpu").score(*(part.numpy() for part in EPISODE))
    np.testing.assert_array_equal(exported[1], expected)


def test_training_goes_through_a_heads_own_weights():
    class Doubled(PaperHead):
        def fit_weights(self, codes, labels, backend):
            return 2 * super().fit_weights(codes, labels, backend)

    def first_loss(head):
        records = []
        hm.train(tiny.splits(), tiny.backbone(), head=head, steps=1, callback=records.append)
        return next(record["loss"] for record in records if "loss" in record)

    assert first_loss(type("Same", (PaperHead,), {})) == pytest.approx(first_loss("mlp"))
    assert first_loss(Doubled) != pytest.approx(first_loss("mlp"))


def test_a_head_instance_is_copied_and_decides_the_stages():
    given = tiny.seeded(lambda: PaperHead([8, 12]))
    model = hm.train(tiny.splits(), tiny.backbone(), head=given, steps=8, learning_rate=0.01)
    assert model.backbone.widths == [8, 12] and model.history["validation"]["best"]["step"] > 0
    tiny.assert_same_weights(given, tiny.seeded(lambda: PaperHead([8, 12])))


@pytest.mark.parametrize(
    ("parent", "methods", "message"),
    [
        (hm.Head, {}, "must define forward"),
        (hm.Head, {"codes": lambda self, x: pad(x, (0, 1))}, "must define forward"),
        (CosineHead, {"queries": lambda self, x: normalize(x, dim=-1)}, "could disagree"),
        (PaperHead, {"forward": lambda self, x: (pad(x, (0, 1)), x)}, "could disagree"),
    ],
)
def test_an_incomplete_head_is_explained(parent, methods, message):
    with pytest.raises(hm.InputError, match=f"Mine.*{message}"):
        hm.HyperMix(tiny.backbone(), type("Mine", (parent,), methods))


def test_the_linear_head_still_answers_to_its_old_name():
    assert tiny.model("finetune")(*EPISODE).equal(tiny.model("linear")(*EPISODE))
    assert tiny.model("finetune").head.kind == "linear"


class Squared(hm.ResNet12):
    def forward(self, x):
        return super().forward(x).square()


def test_a_resnet12_subclass_runs_its_own_forward(tmp_path):
    network = Squared((4, 8, 8, 12), "early").eval()
    network.load_state_dict(tiny.backbone().network.state_dict())
    backbone = hm.Backbone(network, tiny.SIZE)
    hm.train(tiny.splits(), backbone, tmp_path, steps=0)
    loaded = hm.load(tmp_path, network=Squared((4, 8, 8, 12), "early")).backbone
    torch.testing.assert_close(loaded(IMAGES), tiny.backbone()(IMAGES).square())
    torch.testing.assert_close(loaded.stage_means(loaded.normalize(IMAGES))[-1], loaded(IMAGES))
