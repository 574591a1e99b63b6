"""CUDA graphs, for timing ops and for testing them."""

from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")


def captured(function: Callable[[], Result], calls: int = 1) -> tuple[torch.cuda.CUDAGraph, Result]:
    """A graph of that many calls, and the tensors that each replay writes the last one's result to."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):  # capture fails on any host sync
        for _ in range(calls - 1):
            function()
        result = function()
    return graph, result
