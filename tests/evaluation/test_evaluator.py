import json
import tracemalloc

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import hypermix_fast as hm
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.evaluation.protocols import MetaTest, Sampled
from tests import tiny

DATA = tiny.splits()


def clusters(classes=12, per_class=30):
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(classes).repeat(per_class))
    return (rng.normal(size=(classes, 16))[labels] + 1.5 * rng.normal(size=(len(labels), 16))).astype(
        "f4"
    ), labels


@pytest.mark.parametrize(("protocol", "sizes"), [("paper", (400, 10, 10)), ("open-set", (600, 75, 75))])
def test_features_match_a_plain_loop(protocol, sizes):
    features, labels = clusters()
    report = hm.evaluate_features(torch.tensor(features), labels, protocol=protocol, seed=3)
    unit = features / np.linalg.norm(features, axis=1, keepdims=True)
    (episodes,) = Sampled(MetaTest(protocol, seed=3), 20, labels)
    assert (report.episodes, episodes.known[0].size, episodes.unknown[0].size) == sizes
    for i, (support, known, unknown, _) in enumerate(zip(*episodes.parts(), strict=True)):
        means = unit[support].mean(1)
        cosines = unit[[*known.ravel(), *unknown]] @ (means / np.linalg.norm(means, axis=1, keepdims=True)).T
        guesses = labels[support[cosines.argmax(1), 0]]
        assert report.per_episode["accuracy"][i] == np.mean(guesses[: known.size] == labels[known.ravel()])
        truth = [1] * known.size + [0] * unknown.size
        assert report.per_episode["auroc"][i] == pytest.approx(roc_auc_score(truth, cosines.max(1)), abs=2e-4)


@pytest.mark.parametrize("head", ["residual", "mlp", "cosine", "protonet", "finetune"])
@pytest.mark.parametrize("outliers", ["novel", "ine-ine"])
def test_images_match_the_model_called_on_each_episode(head, outliers):
    model, images = tiny.model(head), DATA["test"]
    seen = []
    hm.evaluate(
        model,
        DATA,
        episodes=3,
        outliers=outliers,
        detector=lambda b: seen.append(b.logits) or b.logits[..., 0],
    )
    (episodes,) = Sampled(MetaTest(outliers=outliers), 3, images.labels)
    pixels = torch.from_numpy(images.load_all(tiny.SIZE)).float()
    queries = pixels[episodes.queries]
    if outliers != "novel":
        queries[:, 10:] = (queries[:, 10:] + pixels[episodes.partner]) / 2
    expected = model(pixels[episodes.support.reshape(3, 25)], (torch.arange(25) // 5).expand(3, 25), queries)
    # A detector gets the queries in shuffled order.
    np.testing.assert_allclose(np.sort(np.concatenate(seen), 1), np.sort(expected.detach(), 1), atol=1e-4)


@pytest.mark.parametrize("episodes", [1, 500])
def test_each_needed_image_is_embedded_once(episodes):
    engine, embedded = open_engine(tiny.model()), []
    embed = engine.embed
    engine.embed = lambda images: embedded.append(len(images)) or embed(images)
    hm.evaluate(engine, DATA, episodes=episodes)
    assert sum(embedded) == (45 if episodes == 1 else len(DATA["test"]))


def test_memory_grows_by_the_results_alone():
    def peak(episodes):
        tracemalloc.start()
        try:
            hm.evaluate_features(*clusters(), episodes=episodes)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    small = peak(10_000)
    assert peak(60_000) - small < 50_000 * 3 * 8 * 1.2


def test_episodes_are_written_out_and_replayed(tmp_path):
    model, path = tiny.model(), tmp_path / "episodes.jsonl"
    first = hm.evaluate(model, DATA, episodes=7, seed=5, n_way=3, outliers="ine-ooe", save_episodes=path)
    line = json.loads(path.read_text().splitlines()[0])
    assert len({name.split("/")[0] for name in line["support"][0] + line["known"][0]}) == 1
    again = hm.evaluate(model, DATA, replay=path)
    np.testing.assert_equal(again.per_episode, first.per_episode)
    with pytest.raises(hm.InputError, match="exists already"):
        hm.evaluate(model, DATA, save_episodes=path)
    with pytest.raises(hm.InputError, match="has no image named"):
        hm.evaluate(model, DATA, split="val", replay=path)


def test_a_callers_model_keeps_its_mode_and_statistics():
    model = tiny.model().train()
    report = hm.evaluate(model, DATA, episodes=5)
    assert all(module.training for module in model.modules())
    tiny.assert_same_weights(model, tiny.model())
    assert report.auroc == hm.evaluate(tiny.model(), DATA, episodes=5).auroc


def test_any_module_is_a_backbone():
    network = tiny.seeded(tiny.Conv2)
    assert hm.evaluate(network, DATA, image_size=16, episodes=50).accuracy.mean > 20
    with pytest.raises(hm.InputError, match="image_size"):
        hm.evaluate(network, DATA)


def test_classes_that_the_model_trained_on_are_not_called_novel():
    model = hm.train(DATA, tiny.backbone(), steps=0)
    assert hm.evaluate(model, DATA, episodes=2).settings["novel_classes"]
    assert "not novel" in str(hm.evaluate(model, {"test": DATA["train"].select(range(200))}, episodes=2))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_broken_features_never_give_a_metric(bad):
    features, labels = clusters()
    features[17, 3] = bad
    with pytest.raises(hm.InputError, match="row 17 are NaN or infinite"):
        hm.evaluate_features(features, labels)
    model = tiny.model()
    model.backbone.network.blocks[-1].bn3.bias.data[0] = bad
    with pytest.raises(hm.InputError, match="NaN or infinite"):
        hm.evaluate(model, DATA, episodes=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": 0}, "episodes must be between 1 and 100,000,000"),
        ({"episodes": 10**12}, "episodes must be between"),
        ({"n_way": 10**6}, "ways must be between 2 and 10,000"),
        ({"protocol": "closed"}, "paper, open-set"),
        ({"detector": "magic"}, "msp"),
        ({"detector": hm.Odin}, "an instance such as"),
        ({"detector": "dm", "n_shot": 1}, "at least 2 shots"),
        ({"detector": lambda batch: batch.logits}, "scores of shape"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(hm.InputError, match=message):
        hm.evaluate(tiny.model(), DATA, **{"episodes": 2} | options)


def test_a_failed_test_leaves_no_episodes_behind(tmp_path):
    with pytest.raises(ZeroDivisionError):
        hm.evaluate(
            tiny.model(), DATA, detector=lambda batch: 1 / 0, save_episodes=tmp_path / "episodes.jsonl"
        )
    assert not list(tmp_path.iterdir())


def test_nan_labels_and_half_precision_weights_are_refused():
    features, labels = clusters()
    with pytest.raises(hm.InputError, match="labels are NaN"):
        hm.evaluate_features(features, np.where(labels, labels, np.nan))
    with pytest.raises(hm.InputError, match="keep it in float32"):
        hm.evaluate(tiny.model().half(), DATA)
