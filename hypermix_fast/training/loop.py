"""The training loop."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hypermix_fast.common.errors import HyperMixError
from hypermix_fast.common.outputs import CHECKPOINT
from hypermix_fast.common.progress import note, track
from hypermix_fast.models.tensors import load_state
from hypermix_fast.training.objective import Objective
from hypermix_fast.training.processes import deferred_signals, seeded
from hypermix_fast.training.run import Run
from hypermix_fast.training.step import Stepper

_LOG_EVERY = 20
_DEFAULT_SAVES = 10


def fit(
    objective: Objective, run: Run, seed: int, *, validate_start: bool, keep_start: bool = True
) -> dict[str, Any]:
    """Train, and leave the objective in its best validated state. Returns that state's step and figures.

    The best state has the highest accuracy plus AUROC. With `validate_start` the untrained state competes
    too, and a state that is worse than it in either figure cannot win. With `keep_start=False` it is only
    measured. With no validation, the last state stays.
    """
    with seeded(seed, run.world.device), run.logging(), torch.inference_mode(False), torch.enable_grad():
        loop = _Loop(objective, run, seed, keep_start)
        if run.checkpoint:
            loop.restore(*run.checkpoint)
        elif validate_start and objective.validations:
            loop.start = loop.validate()
        if loop.step < objective.steps:
            objective.load()
            loop.train()
    objective.load_state_dict(loop.best_weights if loop.best else loop.finite_weights())
    return {"start": loop.start, "best": loop.best}


class _Loop:
    def __init__(self, objective: Objective, run: Run, seed: int, keep_start: bool) -> None:
        self.keep_start = keep_start
        self.objective, self.run, self.world = objective, run, run.world
        self.stepper = Stepper(objective, run.world, seed) if objective.steps else None
        self.step, self.began = 0, time.monotonic()
        self.losses: list[Tensor] = []
        self.start: dict[str, float] | None = None
        self.best: dict[str, float] | None = None
        self.best_weights: dict[str, Tensor] = {}

    def train(self) -> None:
        steps, count = self.objective.steps, self.objective.validations
        validations = {-(-steps * part // count) for part in range(1, count + 1)}
        save_every = self.run.save_every or max(_LOG_EVERY, -(-steps // _DEFAULT_SAVES))
        title = f"Training {self.run.label}" if self.run.label else "Training"
        with (
            deferred_signals() as signals,
            track(title, steps - self.step, self.run.progress) as advance,
        ):
            while self.stepper and self.step < steps:
                self.losses.append(self.stepper(self.step))
                self.step += 1
                advance(1)
                saves = self.step % save_every == 0 and self.step < steps
                alone_and_stopping = signals and self.world.size == 1
                # Only these steps wait for the device, and only here can processes agree to stop.
                logs = self.step % _LOG_EVERY == 0 or self.step == steps
                if not (logs or saves or self.step in validations or alone_and_stopping):
                    continue
                self.log_loss()
                if self.step in validations:
                    self.validate()
                stop = self.world.highest(signals[0] if signals else 0)
                if saves or stop:
                    self.save()
                if stop:
                    self.world.wait()
                    signals.append(stop)
                    if self.run.folder:
                        note(f"Saved step {self.step:,}: continue with --resume", self.run.progress)
                    raise HyperMixError(f"training was stopped by a signal at step {self.step:,}")

    def log_loss(self) -> None:
        losses = self.world.mean(torch.stack(self.losses)).cpu()
        self.losses.clear()
        if not losses.isfinite().all():
            first = int(losses.isfinite().logical_not().nonzero()[0])
            raise self._diverged(f"the loss became {losses[first]}", self.step - len(losses) + first + 1)
        self._log({"loss": float(losses.mean())})

    def validate(self) -> dict[str, float]:
        weights = self.finite_weights()
        figures = self.objective.validate()
        self._log(figures)
        text = (
            f"Step {self.step:,}: validation accuracy {figures['accuracy']:.2f}, AUROC {figures['auroc']:.2f}"
        )
        note(text, self.run.progress)
        if not self.keep_start and not self.step and self.objective.steps:
            return figures
        floor = self.start if self.keep_start else None
        holds = not floor or all(figures[name] >= floor[name] for name in figures)
        if not self.best or (holds and sum(figures.values()) > sum(self.best[name] for name in figures)):
            self.best = {"step": self.step, **figures}
            self.best_weights = {key: value.to("cpu", copy=True) for key, value in weights.items()}
        return figures

    def save(self) -> None:
        assert self.stepper
        parts = {
            "now": self.finite_weights(),
            "best": self.best_weights,
            "optimizer": self.stepper.state_dict(),
        }
        tensors = {f"{part}:{key}": value for part, group in parts.items() for key, value in group.items()}
        seconds = time.monotonic() - self.began
        self.run.save(
            tensors, {"step": self.step, "seconds": seconds, "start": self.start, "best": self.best}
        )

    def restore(self, tensors: Mapping[str, Tensor], state: dict[str, Any]) -> None:
        def part(name: str) -> dict[str, Tensor]:
            return {
                key.partition(":")[2]: value for key, value in tensors.items() if key.startswith(f"{name}:")
            }

        assert self.stepper
        load_state(self.objective, part("now"), CHECKPOINT)
        self.stepper.load_state_dict(part("optimizer"))
        self.step, self.start, self.best = state["step"], state["start"], state["best"]
        self.best_weights = part("best")
        self.began -= state["seconds"]
        note(f"Resuming from step {self.step:,}", self.run.progress)

    def finite_weights(self) -> dict[str, Tensor]:
        self.world.follow_leader(self.objective.buffers())
        weights = self.objective.state_dict()
        if not all(value.isfinite().all() for value in weights.values()):
            raise self._diverged("the weights became NaN or infinite", self.step)
        return weights

    def _diverged(self, what: str, step: int) -> HyperMixError:
        return HyperMixError(f"{what} at step {step:,}: try a lower learning rate. No model was written")

    def _log(self, figures: dict[str, float]) -> None:
        stage = {"stage": self.run.label} if self.run.label else {}
        seconds = round(time.monotonic() - self.began, 3)
        self.run.log({"step": self.step, **figures, **stage, "seconds": seconds})
