"""How every benchmark is timed."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from bench.graphs import captured
from bench.results import ROOT

_ROUND_SECONDS = 0.02


@dataclass(frozen=True)
class Machine:
    """Where a case runs. In a smoke run, the CPU stands in for the "gpu" too."""

    name: str
    device: torch.device
    smoke: bool

    def size(self, full: Any, smoke: Any) -> Any:
        return smoke if self.smoke else full

    def compile(self, function: Callable) -> Callable:
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, dynamic=False, backend=self.size("inductor", "eager"))

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()


class Timer:
    """Times one side of a case with pytest-benchmark, and notes its median for the report."""

    def __init__(self, benchmark: Any, note: Callable[[str, Any], None], machine: Machine) -> None:
        self.benchmark, self._note, self.machine = benchmark, note, machine

    def __call__(
        self, case: str, side: str, function: Callable, *, items: int = 1, seconds: float = 0.5, **facts: Any
    ) -> None:
        """Repeat `function`, which does `items` of work, for about `seconds` and at least three times."""
        each = self._seconds_for(function, 1)
        if each < _ROUND_SECONDS / 10:
            each = self._seconds_for(function, 10) / 10
        calls = self.machine.size(max(1, int(_ROUND_SECONDS / each)), 1)
        rounds = self.machine.size(max(3, int(seconds / (calls * each))), 1)
        self._run(case, side, lambda: self._seconds_for(function, calls), rounds, calls, items=items, **facts)

    def slow(self, case: str, side: str, function: Callable, *, rounds: int = 1, **facts: Any) -> Any:
        """For work that takes seconds: no warm-up. Returns the function's last result."""

        def finished() -> Any:
            result = function()
            self.machine.wait()
            return result

        self.machine.wait()
        return self._run(case, side, finished, self.machine.size(rounds, 1), 1, **facts)

    def op(self, case: str, side: str, function: Callable, **facts: Any) -> None:
        """On a GPU, inside a CUDA graph of enough calls to hide the replay's own launch."""
        if self.benchmark.disabled:  # The run only checks values and fills the compilers' caches.
            return self.benchmark(function)
        if self.machine.device.type != "cuda":
            return self(case, side, function, seconds=0.3, **facts)
        calls = 10 if facts.get("bytes", 0) > 2**25 else 100
        graph, _ = captured(function, calls)
        return self(case, side, graph.replay, items=calls, seconds=0.1, **facts)

    def note(self, **facts: Any) -> None:
        self.benchmark.extra_info.update(facts)
        for name, value in facts.items():
            self._note(name, value)

    def _run(self, case: str, side: str, function: Callable, rounds: int, calls: int, **facts: Any) -> Any:
        self.benchmark.group = f"{self.machine.name}: {case}"
        result = self.benchmark.pedantic(function, rounds=rounds)
        if stats := self.benchmark.stats and self.benchmark.stats.stats:
            # pytest-benchmark's own table then shows one item too, so that a group's rows compare.
            stats.data[:] = [value / (calls * facts.get("items", 1)) for value in stats.data]
            facts |= {"seconds": stats.median, "spread": stats.iqr / stats.median, "rounds": rounds}
        self.note(case=f"{self.machine.name}: {case}", side=side, **facts)
        return result

    def _seconds_for(self, function: Callable, calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        self.machine.wait()
        return time.perf_counter() - start


def python(*arguments: object) -> str:
    """Run Python in the checkout on as many threads as this process has, and return what it prints."""
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def cli(*arguments: object) -> str:
    return python("-m", "hypermix_fast", *arguments)
