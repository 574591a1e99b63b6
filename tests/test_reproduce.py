import json

import numpy as np
import pytest

import hypermix_fast as hm
from hypermix_fast.data.sets.cifar import SPLITS
from hypermix_fast.reproduction import paper, workbench
from hypermix_fast.reproduction.reproduce import _benchmark
from hypermix_fast.reproduction.results import summarise
from tests import tiny

pytest.importorskip("matplotlib")

DATA = tiny.splits(18, (7, 6, 10))
BUDGET = {
    "steps": 1,
    "search_steps": 1,
    "input_steps": 1,
    "finetune_steps": 1,
    "episodes": 4,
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
    train, trained = workbench.Workbench.train, []

    def counted(bench, data, preset, **changes):
        trained.append((preset, data.backbone.mirror, data.backbone.stages, str(changes)))
        if len(trained) == 24:
            raise KeyboardInterrupt
        return train(bench, data, preset, **changes)

    monkeypatch.setattr(workbench.Workbench, "train", counted)
    monkeypatch.setattr("hypermix_fast.reproduction.reproduce._benchmark", lambda images: "CIFAR-FS")
    with pytest.raises(KeyboardInterrupt):
        hm.reproduce(DATA, tmp_path, backbone=tiny.backbone(mirror=True), **BUDGET)
    results = hm.reproduce(DATA, tmp_path, backbone=tiny.backbone(mirror=True), **BUDGET)
    assert trained[24] == trained[23] and trained[0] not in trained[1:]

    assert results == json.loads((tmp_path / "results.json").read_text())
    for name, table in results["tables"].items():
        for row in [*paper.TABLES[name]["CIFAR-FS"], "Default model"]:
            assert all(
                0 <= results["figures"][row][test][metric]["mean"] <= 100 for test, metric in table["columns"]
            )
    assert [len(search["candidates"]) for search in results["searches"]] == [3, 9, 9, 9] * 2
    assert np.count_nonzero(np.array(results["spectra"]["all images"]) > 0) == 12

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
    assert [_benchmark(data) for data in (images, DATA["test"])] == ["CIFAR-FS", None]


def test_gains_are_paired():
    noise = np.random.default_rng(0).random(100) / 2
    rows = {
        "Cosine prototypes": 0,
        "Centred cosine prototypes": 0.01,
        "+ hypernetwork": 0.03,
        "Default model": 0.06,
    }
    cells = {
        row: {"5 shots": dict.fromkeys(("accuracy", "auroc"), noise + gain) | {"fpr90": {}}}
        for row, gain in rows.items()
    }
    gains = [entry.get("auroc") for entry in summarise(cells, None)["ablation"]]
    assert gains == [None, *({"mean": gain, "ci95": 0} for gain in (1, 2, 3))]


def test_test_classes_must_be_apart(tmp_path):
    with pytest.raises(hm.InputError, match="apart"):
        hm.reproduce(DATA | {"test": DATA["val"]}, tmp_path, backbone=tiny.backbone())
