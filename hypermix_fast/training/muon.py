"""Muon (Jordan et al., 2024) for convolutions: momentum updates that are made nearly orthogonal."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_QUINTIC = 3.4445, -4.7750, 2.0315
_STREAMS = 8


class Muon(Optimizer):
    """Rescales each weight to a norm of sqrt(output channels) before its step, in place of weight decay.

    That is harmless only for layers that a normalisation follows. Updates are orthogonalised in `dtype`.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        momentum: float = 0.7,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(parameters, {"lr": lr, "momentum": momentum})
        self.dtype = dtype
        self._streams: list[torch.cuda.Stream] = []

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        work = [(weight, group) for group in self.param_groups for weight in group["params"]]
        if not work[0][0].is_cuda:
            for weight, group in work:
                self._update(weight, group)
            return
        # One weight's two dozen small kernels leave a GPU almost idle, so the weights run side by side.
        main = torch.cuda.current_stream()
        self._streams = self._streams or [torch.cuda.Stream() for _ in work[:_STREAMS]]
        for place, stream in enumerate(self._streams):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                for weight, group in work[place::_STREAMS]:
                    self._update(weight, group)
        for stream in self._streams:
            main.wait_stream(stream)

    def _update(self, weight: Any, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["velocity"] = torch.zeros_like(weight)
        velocity = state["velocity"].mul_(group["momentum"]).add_(weight.grad)
        # Channels last, which is how the weights lie in memory.
        update = weight.grad.add(velocity, alpha=group["momentum"]).permute(0, 2, 3, 1)
        update = orthogonalize(update.flatten(1).to(self.dtype)).float().view(update.shape)
        update = update.permute(0, 3, 1, 2)
        weight.mul_(len(weight) ** 0.5 / weight.norm()).sub_(update.mul_(group["lr"]))


def orthogonalize(matrix: Tensor, steps: int = 3) -> Tensor:
    """Newton-Schulz steps, which push the singular values toward 1.

    They run on the small Gram matrix, so the wide one is multiplied twice in all, not twice a step.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, steps).T.contiguous()
    matrix = matrix / (matrix.norm() + 1e-7)
    gram, factors = matrix @ matrix.T, []
    for step in range(steps):
        factor = torch.addmm(gram, gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2])
        factor.diagonal().add_(_QUINTIC[0])
        factors.append(factor)
        if step < steps - 1:
            gram = factor @ gram @ factor
    product: Tensor = torch.linalg.multi_dot([*reversed(factors), matrix])
    return product
