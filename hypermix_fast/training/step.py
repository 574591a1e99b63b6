"""One optimiser step: eager, across processes, or replayed as a CUDA graph."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from hypermix_fast.common.errors import InputError
from hypermix_fast.training.objective import Batch, Objective
from hypermix_fast.training.processes import World

# These steps create the optimisers' state and compile the kernels, which a capture cannot do.
_EAGER_STEPS = 3


class Stepper:
    """`stepper(step)` draws a batch, updates the objective and returns the loss, with no host sync."""

    def __init__(self, objective: Objective, world: World, seed: int) -> None:
        if objective.batch_size % world.size:
            raise InputError(
                f"a batch of {objective.batch_size} does not divide among {world.size} processes"
            )
        self.objective, self.world, self.seed = objective, world, seed
        self.module: nn.Module = objective
        if world.size > 1:
            # Other people's networks often hold parameters that their output does not depend on.
            self.module = DistributedDataParallel(objective, find_unused_parameters=not objective.capturable)
        self.optimizers = objective.optimizers()
        self.groups = [(group, group["lr"]) for each in self.optimizers for group in each.param_groups]
        # The default stream cannot be captured.
        captures = self.on_gpu and world.size == 1 and objective.capturable
        self.stream = torch.cuda.Stream() if captures else None
        if self.on_gpu:
            # A graph would freeze a Python number, but reads a tensor afresh.
            for group, rate in self.groups:
                group["lr"] = torch.tensor(float(rate), device=world.device)
        self.phase, self.steps_in_phase = 0, 0
        self.graph: tuple[torch.cuda.CUDAGraph, Batch, Tensor] | None = None

    @property
    def on_gpu(self) -> bool:
        return self.world.device.type == "cuda"

    def __call__(self, step: int) -> Tensor:
        rng = np.random.default_rng([self.seed, step])
        batch_seed, dropout_seed = rng.integers(2**62, size=2).tolist()
        batch = self.objective.draw(step, rng, torch.Generator().manual_seed(batch_seed))
        batch = {key: part[self.world.rank :: self.world.size] for key, part in batch.items()}
        torch.default_generator.manual_seed(dropout_seed + self.world.rank)
        if self.on_gpu:
            torch.cuda.manual_seed(dropout_seed + self.world.rank)

        factor = self.objective.rate(step)
        for group, rate in self.groups:
            group["lr"] = group["lr"].fill_(rate * factor) if self.on_gpu else rate * factor
        if (phase := self.objective.phase(step)) != self.phase:
            self.phase, self.steps_in_phase, self.graph = phase, 0, None
        self.steps_in_phase += 1

        if self.on_gpu:
            batch = {key: part.contiguous().pin_memory() for key, part in batch.items()}
        if self.stream is None:
            return self.update(self._uploaded(batch))
        if self.steps_in_phase > _EAGER_STEPS:
            return self._replay(batch)
        # Autograd and cuBLAS remember the stream that they first ran on, so it must be the capture's.
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            loss = self.update(self._uploaded(batch))
        torch.cuda.current_stream().wait_stream(self.stream)
        return loss

    def update(self, batch: Batch) -> Tensor:
        """The part of a step that runs on the device."""
        loss: Tensor = self.module(batch, self.phase)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    def _uploaded(self, batch: Batch) -> Batch:
        return {key: part.to(self.world.device, non_blocking=self.on_gpu) for key, part in batch.items()}

    def _replay(self, batch: Batch) -> Tensor:
        if self.graph is None:
            graph, inputs = torch.cuda.CUDAGraph(), self._uploaded(batch)
            # By default, any CUDA call on another of the caller's threads would spoil the capture.
            with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
                loss = self.update(inputs)
            self.graph = graph, inputs, loss
        graph, inputs, loss = self.graph
        for key, part in batch.items():
            inputs[key].copy_(part, non_blocking=True)
        graph.replay()
        return loss.clone()

    def state_dict(self) -> dict[str, Tensor]:
        """The optimisers' state, keyed by parameter name and slot."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.objective.named_parameters()}
        return {
            f"{names[parameter]}/{slot}": value
            for optimizer in self.optimizers
            for parameter, state in optimizer.state.items()
            for slot, value in state.items()
        }

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        owners = {p: each for each in self.optimizers for group in each.param_groups for p in group["params"]}
        for key, value in tensors.items():
            name, slot = key.rsplit("/", 1)
            parameter = self.objective.get_parameter(name)
            # Fused optimisers walk raw memory, so a state must have its parameter's layout.
            same = value.shape == parameter.shape
            restored = torch.empty_like(parameter).copy_(value) if same else value.to(parameter.device)
            owners[parameter].state[parameter][slot] = restored
