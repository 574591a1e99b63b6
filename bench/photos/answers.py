"""The default classifier's answers beside the baselines', and what meta-training adds to them."""

from functools import partial
from pathlib import Path

import numpy as np

import hypermix_fast as hm
from bench.photos import peers
from bench.photos.figures import Metrics, named, over_tasks, quality
from bench.photos.sets import SAMPLES, SHOTS, SPLIT_SETS, Photos, Task

BASELINES = "nearest mean", "nearest neighbour", "logistic regression"
TRAININGS = "hypermix", "plain"
TRAINING_SHOTS = 5, 20
_BINS = 10


class Bench:
    """A model's classifier, with the photo sets in `data`. `draws` is the number of tasks of 5 ways."""

    def __init__(self, model: str, data: Path, work: Path, draws: int) -> None:
        self.model, self.data, self.work, self.draws = model, data, work, draws
        self.classifier = hm.FewShotClassifier(model, device="cpu", cache=True)
        self.dim = self.classifier.engine.dim

    def open(self, names: tuple[str, ...], half: str) -> tuple[list[Photos], dict[str, np.ndarray]]:
        sets = [Photos.open(self.data, name, half) for name in names]
        return sets, {photos.name: photos.features(self.model, self.classifier, self.work) for photos in sets}

    def answers(self) -> dict:
        tuned = self._tune_logistic()
        sets, features = self.open(tuple(SAMPLES), "report")

        def measure(photos: Photos, task: Task, shots: int) -> Metrics:
            x = features[photos.name]
            return self._ours(photos, x, task) | self._baselines(x, task, tuned[shots])

        figures = {
            shots: over_tasks(sets, shots, self.draws, partial(measure, shots=shots), _against_baselines)
            for shots in SHOTS
        }
        return self._facts(sets) | {"logistic": tuned, "figures": figures}

    def training(self) -> dict:
        """Train on each set's validation classes. The backbone stays frozen, so the features are the same."""
        trained = {name: {method: self._trained(name, method) for method in TRAININGS} for name in SPLIT_SETS}
        sets, features = self.open(SPLIT_SETS, "report")

        def measure(photos: Photos, task: Task) -> Metrics:
            x, metrics = features[photos.name], {}
            for method, classifier in ({"untrained": self.classifier} | trained[photos.name]).items():
                scores, best, _ = classifier.fit_features(x[task.support], task.labels).classify_features(
                    x[task.queries]
                )
                metrics |= named(method, quality(best, scores, task.truth))
            return metrics

        figures = {shots: over_tasks(sets, shots, self.draws, measure, _gains) for shots in TRAINING_SHOTS}
        return self._facts(sets) | {"figures": figures}

    def _facts(self, sets: list[Photos]) -> dict:
        engine = self.classifier.engine
        facts = {"model": self.model, "engine": engine.name, "image_size": engine.image_size}
        return facts | {"draws": self.draws, "photos": {photos.name: len(photos.files) for photos in sets}}

    def _trained(self, name: str, method: str) -> hm.FewShotClassifier:
        files = Photos.open(self.data, name, "validation").files
        images = hm.ImageSet.from_arrays(files, [file.parent.name for file in files])
        # Unless a head is named, `train` returns it only if it also helps on the classes that it trained on.
        model = hm.train(images, self.model, head="residual", method=method, device="cpu")
        return hm.FewShotClassifier(model, device="cpu")

    def _ours(self, photos: Photos, x: np.ndarray, task: Task) -> Metrics:
        classifier, known = self.classifier, task.truth >= 0
        support, queries = x[task.support], x[task.queries]
        scores, best, probabilities = classifier.fit_features(support, task.labels).classify_features(queries)
        metrics = named("ours", quality(best, scores, task.truth))
        metrics["kept"] = 100 * np.mean(scores[known] >= classifier.threshold)
        metrics["caught"] = 100 * np.mean(scores[~known] < classifier.threshold)
        metrics["overconfidence"] = overconfidence(probabilities[known], task.truth[known])

        classifier.fit_features(support, task.labels, unknown=x[task.negatives])
        told = classifier.classify_features(queries)[0]
        shown = np.isin(photos.labels[task.queries], photos.labels[task.negatives])
        for kinds, rows in {"those kinds": known | shown, "other kinds": ~shown}.items():
            before, after = (quality(best[rows], each[rows], task.truth[rows]) for each in (scores, told))
            metrics[kinds] = after["auroc"] - before["auroc"]
        return metrics

    def _baselines(self, x: np.ndarray, task: Task, tuned: dict[str, tuple[peers.Logistic, str]]) -> Metrics:
        usual = x[task.support, : self.dim], task.labels, x[task.queries, : self.dim]
        fits = {
            settings: self._logistic(x, task, settings) for settings in {pair[0] for pair in tuned.values()}
        }
        found = (
            quality(*peers.nearest_mean(*usual), task.truth),
            quality(*peers.nearest_neighbour(*usual), task.truth),
            {metric: fits[settings][score][metric] for metric, (settings, score) in tuned.items()},
        )
        return {
            k: v for name, each in zip(BASELINES, found, strict=True) for k, v in named(name, each).items()
        }

    def _logistic(self, x: np.ndarray, task: Task, settings: peers.Logistic) -> dict[str, Metrics]:
        answers = peers.logistic(x[task.support], task.labels, x[task.queries], self.dim, settings)
        return {score: quality(*each, task.truth) for score, each in answers.items()}

    def _tune_logistic(self) -> dict[int, dict[str, tuple[peers.Logistic, str]]]:
        """The best settings and score on the validation classes, for each number of shots and each metric."""
        sets, features = self.open(SPLIT_SETS, "validation")

        def measure(photos: Photos, task: Task) -> Metrics:
            return {
                (metric, settings, score): value if metric == "error" else -value
                for settings in peers.GRID
                for score, metrics in self._logistic(features[photos.name], task, settings).items()
                for metric, value in metrics.items()
            }

        tuned = {}
        for shots in SHOTS:
            losses = over_tasks(sets, shots, max(2, self.draws // 5), measure)["mean"]
            worst_first = sorted(losses, key=lambda key: -losses[key][0])
            tuned[shots] = {metric: (settings, score) for metric, settings, score in worst_first}
        return tuned


def overconfidence(probabilities: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Confidence minus accuracy in each bin of confidence, weighted by the bin's share of the queries."""
    confidence, right = probabilities.max(1), probabilities.argmax(1) == truth
    bins = np.minimum(confidence * _BINS, _BINS - 1).astype(int)
    return 100 * np.bincount(bins, confidence - right, _BINS) / len(truth)


def _against_baselines(metrics: Metrics) -> Metrics:
    figures = dict(metrics)
    figures["calibration error"] = np.abs(figures.pop("overconfidence")).sum(1)
    figures["fewer errors"] = 100 * (
        (metrics["nearest mean error"] - metrics["ours error"])
        / np.maximum(metrics["nearest mean error"], 1e-9)
    )
    for baseline in BASELINES:
        figures |= _leads(metrics, "ours", baseline)
    return figures


def _gains(metrics: Metrics) -> Metrics:
    return metrics | _leads(metrics, "hypermix", "untrained") | _leads(metrics, "hypermix", "plain")


def _leads(metrics: Metrics, method: str, other: str) -> Metrics:
    """By how many points `method` is better than `other`."""
    return {
        f"error lead over {other}": metrics[f"{other} error"] - metrics[f"{method} error"],
        f"auroc lead over {other}": metrics[f"{method} auroc"] - metrics[f"{other} auroc"],
    }
