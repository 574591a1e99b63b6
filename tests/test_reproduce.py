import json

import numpy as np
import pytest
import torch

import hypermix_fast as hm
from hypermix_fast.data.sets.cifar import SPLITS
from hypermix_fast.ops import class_logits
from hypermix_fast.reproduction import paper, workbench
from hypermix_fast.reproduction.features import FeatureMemory, RememberedData
from hypermix_fast.reproduction.heads import CosineClassifierHead, FixedLengthHead, LinearProtoNetHead
from hypermix_fast.reproduction.paper_experiments import READINGS
from hypermix_fast.reproduction.reproduce import benchmark_of
from hypermix_fast.reproduction.results import _claims, summarise
from tests import tiny

pytest.importorskip("matplotlib")

DATA = tiny.splits(18, (7, 6, 10))
BUDGET = {
    "steps": 1,
    "search_steps": 1,
    "input_steps": 1,
    "finetune_steps": 1,
    "episodes": 4,
    "slow_episodes": 3,
    "device": "cpu",
}


@pytest.fixture(autouse=True)
def few_validation_episodes(monkeypatch):
    monkeypatch.setattr("hypermix_fast.training.validation.EPISODES", 10)
    settings = workbench.train_settings

    def brief(preset, size, changes):
        return settings(preset, size, {"steps": 8} | changes)

    monkeypatch.setattr(workbench, "train_settings", brief)


def test_a_stopped_run_continues_and_fills_every_table(tmp_path, monkeypatch):
    train, trained = workbench.Workbench.train_paper, []

    def counted(bench, data, **changes):
        trained.append(str(changes))
        if len(trained) == 24:
            raise KeyboardInterrupt
        return train(bench, data, **changes)

    monkeypatch.setattr(workbench.Workbench, "train_paper", counted)
    monkeypatch.setattr("hypermix_fast.reproduction.reproduce.benchmark_of", lambda images: "CIFAR-FS")
    with pytest.raises(KeyboardInterrupt):
        hm.reproduce(DATA, tmp_path, backbone=tiny.backbone(mirror=True), **BUDGET)
    results = hm.reproduce(DATA, tmp_path, backbone=tiny.backbone(mirror=True), **BUDGET)
    assert trained[24] == trained[23] and trained[0] not in trained[1:]
    assert not (tmp_path / "work" / "training").exists()

    assert results == json.loads((tmp_path / "results.json").read_text())
    for name, table in results["tables"].items():
        for row in [*paper.TABLES[name]["CIFAR-FS"], "Default model"]:
            assert all(
                0 <= results["figures"][row][test][metric]["mean"] <= 100 for test, metric in table["columns"]
            )
    assert [len(search["candidates"]) for search in results["searches"]] == [3, 9, 9, 9] * 2
    assert np.count_nonzero(np.array(results["spectra"]["all images"]) > 0) == 12

    assert [entry["reading"] for entry in results["readings"]] == ["", *READINGS]
    assert [results["figures"][row]["5 shots"]["episodes"] for row in ("MSP", "ODIN")] == [4, 3]
    assert min(results["best_steps"].values()) == 1

    page = (tmp_path / "report.html").read_text()
    assert (
        page.count("data:image/svg+xml") == 4
        and "paper 81.33" in page
        and "http" not in page.split("<img")[0]
    )
    with pytest.raises(hm.InputError, match="episodes was 4 and is now 5"):
        hm.reproduce(DATA, tmp_path, backbone=tiny.backbone(mirror=True), **BUDGET | {"episodes": 5})


def test_the_default_row_is_what_train_and_evaluate_give(tmp_path, monkeypatch):
    # With so few images, train would also keep some aside for thresholds, which reproduce does not need.
    monkeypatch.setattr("hypermix_fast.training.meta_data._SPARE_PER_CLASS", 0)
    results = hm.reproduce(
        DATA, tmp_path, backbone=tiny.backbone(), default_only=True, **BUDGET | {"episodes": 50}
    )
    report = hm.evaluate(hm.train(DATA, tiny.backbone(), steps=8, device="cpu"), DATA, episodes=50)
    assert results["figures"]["Default model"]["5 shots"]["auroc"]["mean"] == pytest.approx(
        report.auroc.mean, abs=0.01
    )


def test_it_validates_on_classes_that_the_backbone_has_not_seen(tmp_path):
    splits = tiny.splits(18, (14, 1, 10))
    data = {"train": splits["train"], "test": splits["test"]}
    backbone = hm.pretrain(data, backbone=tiny.backbone(), epochs=1, seed=3)
    setup = hm.reproduce(data, tmp_path, backbone=backbone, default_only=True, **BUDGET)["setup"]
    assert setup["validation_data"] == backbone.history["settings"]["validation_data"]


def test_the_papers_test_classes_are_recognised():
    names = SPLITS["test"].split()
    images = hm.ImageSet.from_arrays(np.zeros((20, 8, 8, 3), np.uint8), names)
    assert [benchmark_of(data) for data in (images, DATA["test"])] == ["CIFAR-FS", None]


def test_gains_are_paired():
    noise = np.random.default_rng(0).random(100) / 2
    rows = {
        "Cosine prototypes": 0,
        "Centred cosine prototypes": 0.01,
        "+ hypernetwork": 0.03,
        "+ both mixes": 0.06,
        "Default model": 0.1,
    }
    cells = {
        row: {"5 shots": dict.fromkeys(("accuracy", "auroc"), noise + gain) | {"fpr90": {}}}
        for row, gain in rows.items()
    }
    gains = [entry.get("auroc") for entry in summarise(cells, None)["ablation"]]
    assert gains == [None, *({"mean": gain, "ci95": 0} for gain in (1, 2, 3, 4))]


def test_claims_are_those_that_the_paper_makes_for_the_data():
    scores = {"MSP": [0.5, 0.6, 0.7, 0.0], "ODIN": [0.6, 0.7, 0.8]}
    tests = workbench.TESTS
    cells = {
        row: {test: dict.fromkeys(("accuracy", "auroc"), scores.get(row, scores["MSP"])) for test in tests}
        for row in paper.TABLES["table1"]["CIFAR-FS"]
    }
    cifar, mini, other = (
        {(claim["better"], claim["worse"], claim["test"]): claim for claim in _claims(cells, benchmark)}
        for benchmark in ("CIFAR-FS", "miniImageNet", None)
    )
    assert cifar.keys() == other.keys() > mini.keys()
    assert not any("ProtoNet" in worse or "INE" in test for _, worse, test in mini)
    noisy = "HyperMix", "MSP", "40% noise"
    assert [claims[noisy]["paper"] for claims in (cifar, mini, other)] == [2.48, 2.42, None]
    assert mini["ODIN", "MSP", "5 shots"]["gain"] == {"mean": 10, "ci95": 0}
    assert [paper.choices(name, 5)["OOE-Mix"] for name in paper.IMAGE_SIZES] == [(20, 20), (10, 10)]


def test_each_picture_is_embedded_once_for_every_choice_of_stages_and_mirror():
    backbone, images, seen = tiny.backbone(), DATA["val"], []
    data = RememberedData(FeatureMemory(backbone), backbone, DATA["train"], images)
    variants = [
        data.with_options(stages=count, mirror=mirror) for count in (1, 3) for mirror in (False, True)
    ]
    with torch.no_grad():
        wanted = [each.backbone(torch.from_numpy(images.load_all(tiny.SIZE))) for each in variants]
    backbone.network.blocks[0].register_forward_hook(lambda block, inputs, output: seen.append(len(output)))
    for each, features in zip(variants, wanted, strict=True):
        np.testing.assert_allclose(each.val_features, features, atol=1e-5)
    assert sum(seen) == 2 * len(images)


def test_the_readings_heads_give_the_logits_that_their_names_say():
    support, queries = 3 * torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))

    def logits(head):
        weights = head.weights(head.codes(support)[None], torch.eye(3).repeat_interleave(2, 0)[None])
        return class_logits(head.queries(queries)[None], weights)[0]

    def at_ten(x):
        return 10 * x / x.norm(dim=1, keepdim=True)

    fixed, cosine = (tiny.seeded(lambda cls=cls: cls(8)) for cls in (FixedLengthHead, CosineClassifierHead))
    means = fixed.hypernetwork(at_ten(support)).view(3, 2, 9).mean(1)
    torch.testing.assert_close(logits(fixed), at_ten(queries) @ means[:, :8].T + means[:, 8])
    torch.testing.assert_close(
        logits(cosine), 10 * torch.cosine_similarity(queries[:, None], means[:, :8], -1)
    )
    distances = torch.cdist(queries, support.view(3, 2, 8).mean(1))
    torch.testing.assert_close(logits(LinearProtoNetHead(8, length=10)), -((distances / 2) ** 2))


def test_outlier_losses_change_protonet(tmp_path):
    backbone = tiny.backbone()
    bench = workbench.Workbench(tmp_path, backbone, DATA["test"], workbench.Budget(*[1] * 7), False)
    data = RememberedData(bench.memory, backbone, DATA["train"], DATA["val"])
    changes = {"head": LinearProtoNetHead(12, 2.0), "mix_space": "feature", "steps": 5, "validations": 1}
    layers = [
        bench.train_paper(data, method=method, **changes).head.change for method in ("plain", "oe", "oec")
    ]
    assert all(layer.any() and not torch.allclose(layer, layers[i - 1]) for i, layer in enumerate(layers))


def test_a_fine_tuned_row_has_the_first_episodes_of_the_others(tmp_path):
    model, budget = tiny.model("mlp"), workbench.Budget(1, 1, 1, 1, episodes=9, slow_episodes=4, seed=2)
    bench = workbench.Workbench(tmp_path, model.backbone, DATA["test"], budget, False)
    assert bench.test_tuned(model, 5)["auroc"] == bench.test(model, ["5 shots"])["5 shots"]["auroc"][:4]


def test_test_classes_must_be_apart(tmp_path):
    with pytest.raises(hm.InputError, match="apart"):
        hm.reproduce(DATA | {"test": DATA["val"]}, tmp_path, backbone=tiny.backbone())
