"""The paper's Tables 1 to 4 and Figure 5, and other readings of its method."""

import copy
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np

from hypermix_fast.evaluation.detectors import Detector, Odin
from hypermix_fast.models.heads import Head
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.reproduction import paper
from hypermix_fast.reproduction.heads import LENGTH, CosineClassifierHead, FixedLengthHead, LinearProtoNetHead
from hypermix_fast.reproduction.workbench import FINE_TUNING_RATE, NOISES, Cells, Workbench
from hypermix_fast.training.base_data import BaseData

_METHODS = {"MSP": "plain", "OEC": "oec", "OE": "oe"}
_METHODS |= {"ParamMix": "parammix", "OOE-Mix": "ooemix", "HyperMix": "hypermix"}

# The readings are tried at 5 shots, for these two rows. `variant` names the rows that they give.
COMPARED = ("MSP", "HyperMix")
TOP_LOGIT, INPUT_SPACE, FINE_TUNED = "top logit", "input space", "fine-tuned backbone"
_HEADS: dict[str, type[Head]] = {
    f"features at length {LENGTH}": FixedLengthHead,
    "cosine classifier": CosineClassifierHead,
}


def variant(row: str, reading: str) -> str:
    return f"{row}, {reading}"


READINGS = [
    TOP_LOGIT,
    *(reading for head in _HEADS for reading in (head, variant(head, TOP_LOGIT))),
    INPUT_SPACE,
    FINE_TUNED,
]
INPUT_ROWS = {variant(row, INPUT_SPACE): _METHODS[row] for row in ("MSP", "OOE-Mix", "HyperMix")}

Detectors = dict[str, Detector | None]  # by the name of the row that each gives


class PaperExperiments:
    """Everything at one number of shots. `run` fills `cells`, `searches` and `best_steps`."""

    def __init__(self, bench: Workbench, data: BaseData, n_shot: int, benchmark: str | None) -> None:
        self.bench, self.data, self.n_shot, self.test = bench, data, n_shot, f"{n_shot} shots"
        self.published = paper.choices(benchmark, n_shot)
        self.chosen: dict[str, Any] = {}
        self.searches: list[dict[str, Any]] = []
        self.cells: Cells = {}
        self.best_steps: dict[str, int] = {}
        self._models: dict[str, HyperMix] = {}

    def run(self) -> None:
        for row, (method, setting, candidates) in paper.GRIDS.items():
            aurocs = [
                self._job(f"search {row} {value}", self._try, method, {setting: value})
                for value in candidates
            ]
            self.chosen[setting] = self._choose(row, setting, candidates, aurocs)
        odins = [Odin(heat, step) for heat in paper.ODIN_TEMPERATURES for step in paper.ODIN_EPSILONS]
        aurocs = self._job("search ODIN", self._try_odins, odins)
        odin = Odin(*self._choose("ODIN", "temperature, epsilon", [*map(astuple, odins)], aurocs))

        others: Detectors = {"Entropy": "entropy", "ODIN": odin, "DM": "dm", "pNML": "pnml"}
        for row in _METHODS:
            self._rows(row, self._hypernetwork_rows, row, others if row == "MSP" else {})
        self._rows("fine-tune", self._trained, {"Fine-tune MSP": None}, {"head": "linear", "validations": 0})
        others = {"ProtoNet ODIN": odin, "ProtoNet DM": "dm"}
        for row in ("MSP", "OEC", "OE"):
            self._rows(f"ProtoNet {row}", self._protonet_rows, row, others if row == "MSP" else {})
        if self.n_shot == 5:
            self._run_readings()

    def _run_readings(self) -> None:
        budget = self.bench.budget
        for row in COMPARED:
            for reading, head in _HEADS.items():
                name = variant(row, reading)
                detectors = {name: None, variant(name, TOP_LOGIT): "top_logit"}
                self._rows(name, self._trained, detectors, {"method": _METHODS[row], "head": head})
            if budget.finetune_steps:
                self._rows(variant(row, FINE_TUNED), self._fine_tuned_rows, row)
        for row, method in INPUT_ROWS.items() if budget.input_steps else ():
            changes = {"method": method, "mix_space": "input", "steps": budget.input_steps}
            self._rows(row, self._trained, {row: None}, changes)

    def _job(self, name: str, work: Any, *arguments: Any) -> Any:
        return self.bench.job(f"{self.test}, {name}", partial(work, *arguments))

    def _rows(self, name: str, work: Any, *arguments: Any) -> None:
        result = self._job(name, work, *arguments)
        self.cells |= result["cells"]
        if best := result["best"]:
            self.best_steps[f"{self.test}, {name}"] = best["step"]

    def _train(self, changes: dict[str, Any], data: BaseData | None = None) -> HyperMix:
        shared: dict[str, Any] = {
            "n_shot": self.n_shot,
            "mix_space": "feature",
            "steps": self.bench.budget.steps,
        }
        return self.bench.train_paper(data or self.data, **shared | self.chosen | changes)

    def _hypernetwork(self, row: str) -> HyperMix:
        """Several jobs need the same model. A resumed run trains it again, with the same result."""
        if row not in self._models:
            self._models[row] = self._train({"method": _METHODS[row]})
        return self._models[row]

    def _try(self, method: str, changes: dict[str, Any]) -> Any:
        changes = changes | {"method": method, "steps": self.bench.budget.search_steps, "validations": 1}
        return self._train(changes).history["validation"]["best"]["auroc"]

    def _try_odins(self, odins: list[Odin]) -> list[float]:
        assert self.data.val
        model = self._hypernetwork("MSP")
        return [self.bench.validation_auroc(model, self.data.val, self.n_shot, odin) for odin in odins]

    def _choose(self, row: str, setting: str, candidates: Any, aurocs: list[float]) -> Any:
        best = candidates[int(np.argmax(aurocs))]
        tried = [
            {"value": value, "auroc": round(auroc, 2)}
            for value, auroc in zip(candidates, aurocs, strict=True)
        ]
        search = {"method": row, "shots": self.n_shot, "setting": setting, "candidates": tried}
        self.searches.append(search | {"chosen": best, "paper": self.published.get(row)})
        return best

    def _hypernetwork_rows(self, row: str, others: Detectors) -> dict[str, Any]:
        model, detectors, tests = self._hypernetwork(row), {row: None} | others, [self.test]
        if self.n_shot == 10:
            tests += [*NOISES, *(("INE-OOE", "INE-INE") if row in paper.TABLES["table2"]["CIFAR-FS"] else ())]
        compared = self.n_shot == 5 and row in COMPARED
        if compared:
            detectors[variant(row, TOP_LOGIT)] = "top_logit"
        result = self._tested(model, detectors, tests)
        if compared:
            result["cells"][row]["scores"] = self.bench.scores(model)
        return result

    def _protonet_rows(self, row: str, others: Detectors) -> dict[str, Any]:
        length = float(np.linalg.norm(self.data.train_features, axis=1).mean())
        head = LinearProtoNetHead(self.data.backbone.widths, length)
        changes = {"head": head, "method": _METHODS[row], "steps": self.bench.budget.protonet_steps}
        return self._trained({f"ProtoNet {row}": None} | others, changes)

    def _fine_tuned_rows(self, row: str) -> dict[str, Any]:
        """Go on from the row's trained hypernetwork, with the loss's gradient reaching the backbone too."""
        data = BaseData(copy.deepcopy(self.data.backbone), self.data.train, None)
        changes = {"head": self._hypernetwork(row).head, "method": _METHODS[row], "finetune": True}
        changes |= {"mix_space": "input", "steps": self.bench.budget.finetune_steps}
        changes |= {"episodes_per_step": 1, "learning_rate": FINE_TUNING_RATE}
        model = self._train(changes | {"validations": 0}, data)
        tests = {self.test: self.bench.test_tuned(model, self.n_shot)}
        return {"cells": {variant(row, FINE_TUNED): tests}, "best": None}

    def _trained(self, detectors: Detectors, changes: dict[str, Any]) -> dict[str, Any]:
        return self._tested(self._train(changes), detectors, [self.test])

    def _tested(self, model: HyperMix, detectors: Detectors, tests: list[str]) -> dict[str, Any]:
        cells = {row: self.bench.test(model, tests, detector) for row, detector in detectors.items()}
        return {"cells": cells, "best": model.history["validation"]["best"]}


def covariance_spectra(bench: Workbench, data: BaseData) -> dict[str, list[float]]:
    """Figure 5: the singular values of DM's shared covariance for five test classes, by number of shots."""
    features = bench.features(data.backbone, bench.test_images).astype(np.float64)
    labels = bench.test_images.labels
    spectra = {}
    for name, shots in {"5 shots": 5, "10 shots": 10, "all images": None}.items():
        classes = [features[labels == label][:shots] for label in range(5)]
        residuals = np.concatenate([rows - rows.mean(0) for rows in classes])
        values = np.linalg.svdvals(residuals.T @ residuals / len(residuals))
        spectra[name] = [float(f"{value:.3g}") for value in values]
    return spectra
