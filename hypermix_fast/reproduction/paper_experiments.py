"""The paper's Tables 1 to 4 and Figure 5."""

from dataclasses import asdict, astuple
from functools import partial
from typing import Any

import numpy as np

from hypermix_fast.evaluation.detectors import Detector, Odin
from hypermix_fast.evaluation.protocols import MetaTest
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.reproduction import paper
from hypermix_fast.reproduction.workbench import NOISES, Cells, Workbench
from hypermix_fast.training.base_data import BaseData
from hypermix_fast.training.settings import train_settings

_METHODS = {"OEC": "oec", "OE": "oe", "ParamMix": "parammix", "OOE-Mix": "ooemix", "HyperMix": "hypermix"}
INPUT_ROWS = {
    "MSP, input space": "plain",
    "OOE-Mix, input space": "ooemix",
    "HyperMix, input space": "hypermix",
}


class PaperExperiments:
    """Everything at one number of shots. `run` fills `cells`, `searches` and `best_steps`."""

    def __init__(self, bench: Workbench, data: BaseData, n_shot: int) -> None:
        self.bench, self.data, self.n_shot, self.test = bench, data, n_shot, f"{n_shot} shots"
        self.chosen: dict[str, Any] = {}
        self.searches: list[dict[str, Any]] = []
        self.cells: Cells = {}
        self.best_steps: dict[str, int] = {}

    def run(self) -> None:
        for row, (method, setting, candidates) in paper.GRIDS.items():
            aurocs = [
                self._job(f"search {row} {value}", self._try, method, {setting: value})
                for value in candidates
            ]
            published = asdict(train_settings("paper", self.data.backbone.image_size, {}))[setting]
            self.chosen[setting] = self._choose(row, setting, candidates, aurocs, published)

        plain = self._rows("plain", self._plain)
        odins, aurocs = plain["search"]
        odin = self._choose("ODIN", "temperature, epsilon", odins, aurocs, paper.odin_choice(self.n_shot))
        for row, method in _METHODS.items():
            self._rows(row, self._trained, {row: None}, {"method": method})
        self._rows("fine-tune", self._trained, {"Fine-tune MSP": None}, {"head": "finetune"})

        protonet = {"head": "protonet", "steps": self.bench.budget.finetune_steps, "mix_space": "input"}
        detectors = {"ProtoNet MSP": None, "ProtoNet ODIN": Odin(*odin), "ProtoNet DM": "dm"}
        self._rows("ProtoNet", self._trained, detectors, protonet | {"method": "plain"})
        for row in ("OEC", "OE"):
            self._rows(
                f"ProtoNet {row}",
                self._trained,
                {f"ProtoNet {row}": None},
                protonet | {"method": _METHODS[row]},
            )
        for row, method in INPUT_ROWS.items() if self.n_shot == 5 else ():
            changes = {"method": method, "mix_space": "input", "steps": self.bench.budget.input_steps}
            self._rows(row, self._trained, {row: None}, changes)

    def _job(self, name: str, work: Any, *arguments: Any) -> Any:
        return self.bench.job(f"{self.test}, {name}", partial(work, *arguments))

    def _rows(self, name: str, work: Any, *arguments: Any) -> Any:
        result = self._job(name, work, *arguments)
        self.cells |= result["cells"]
        self.best_steps[f"{self.test}, {name}"] = result["best_step"]
        return result

    def _train(self, changes: dict[str, Any]) -> HyperMix:
        shared = {"n_shot": self.n_shot, "mix_space": "feature", "steps": self.bench.budget.steps}
        return self.bench.train(self.data, "paper", **shared | self.chosen | changes)

    def _try(self, method: str, changes: dict[str, Any]) -> Any:
        changes = changes | {"method": method, "steps": self.bench.budget.search_steps}
        return self._train(changes).history["validation"]["best"]["auroc"]

    def _choose(self, row: str, setting: str, candidates: Any, aurocs: list[float], published: Any) -> Any:
        best = candidates[int(np.argmax(aurocs))]
        tried = [
            {"value": value, "auroc": round(auroc, 2)}
            for value, auroc in zip(candidates, aurocs, strict=True)
        ]
        search = {"method": row, "shots": self.n_shot, "setting": setting, "candidates": tried}
        self.searches.append(search | {"chosen": best, "paper": published})
        return best

    def _trained(self, detectors: dict[str, Detector | None], changes: dict[str, Any]) -> dict[str, Any]:
        return self._tested(self._train(changes), detectors)

    def _plain(self) -> dict[str, Any]:
        """The plain hypernetwork under each detector, with ODIN's settings searched first."""
        model, bench = self._train({"method": "plain"}), self.bench
        odins = [Odin(heat, step) for heat in paper.ODIN_TEMPERATURES for step in paper.ODIN_EPSILONS]
        assert self.data.val
        test, count = MetaTest(n_shot=self.n_shot), bench.budget.odin_search_episodes
        aurocs = [
            100 * np.mean(bench.measure(model, test, odin, self.data.val, count)["auroc"]) for odin in odins
        ]
        best = odins[int(np.argmax(aurocs))]
        detectors = {"MSP": None, "Entropy": "entropy", "ODIN": best, "DM": "dm", "pNML": "pnml"}
        return self._tested(model, detectors) | {"search": [[astuple(odin) for odin in odins], aurocs]}

    def _tested(self, model: HyperMix, detectors: dict[str, Any]) -> dict[str, Any]:
        cells: Cells = {}
        for row, detector in detectors.items():
            tests = [self.test]
            if self.n_shot == 10 and model.head.kind == "mlp":
                tests += [
                    *NOISES,
                    *(("INE-OOE", "INE-INE") if row in paper.TABLES["table2"]["CIFAR-FS"] else ()),
                ]
            cells[row] = {test: self.bench.test(model, test, detector) for test in tests}
            if self.n_shot == 5 and row in ("MSP", "HyperMix"):
                cells[row]["scores"] = self.bench.scores(model)
        return {"cells": cells, "best_step": model.history["validation"]["best"]["step"]}


def covariance_spectra(bench: Workbench, data: BaseData) -> dict[str, list[float]]:
    """Figure 5: the singular values of DM's shared covariance for five test classes, by number of shots."""
    features, labels = (
        bench.features(HyperMix(data.backbone, "cosine")).astype(np.float64),
        bench.test_images.labels,
    )
    spectra = {}
    for name, shots in {"5 shots": 5, "10 shots": 10, "all images": None}.items():
        classes = [features[labels == label][:shots] for label in range(5)]
        residuals = np.concatenate([rows - rows.mean(0) for rows in classes])
        values = np.linalg.svdvals(residuals.T @ residuals / len(residuals))
        spectra[name] = [float(f"{value:.3g}") for value in values]
    return spectra
