"""The JSON file of a report: one entry a test, and the machine of each run."""

import os
import platform
from importlib import metadata
from pathlib import Path
from typing import Any

from hypermix_fast.common.files import read_json, write_json

Entry = dict[str, Any]
_PACKAGES = "torch", "triton", "onnxruntime", "onnxruntime-gpu", "torchvision", "easyfsl", "numpy"


class Results:
    """`tests` maps a test's id to its "run", "outcome" and "reason"; a benchmark's has its figures too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        saved = read_json(path) if path.exists() else {}
        self.runs: dict[str, Entry] = saved.get("runs", {})
        self.tests: dict[str, Entry] = saved.get("tests", {})

    def record(self, test: str, **entry: Any) -> None:
        self.tests[test] = entry
        self.save()

    def save(self) -> None:
        write_json(self.path, {"runs": self.runs, "tests": self.tests})

    def measured(self) -> list[Entry]:
        return [entry for entry in self.tests.values() if entry["outcome"] == "passed" and "case" in entry]

    def cases(self, prefix: str) -> list[str]:
        return list(dict.fromkeys(e["case"] for e in self.measured() if e["case"].startswith(prefix)))

    def sides(self, case: str) -> dict[str, Entry]:
        """A case's sides from its latest run alone, so that no ratio joins two runs."""
        entries = [entry for entry in self.measured() if entry["case"] == case]
        latest = max((entry["run"] for entry in entries), default=None)
        return {entry["side"]: entry for entry in entries if entry["run"] == latest}


def describe_machine() -> Entry:
    import torch

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    return {
        "cpu": next(names, platform.processor()),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "bf16": torch.cpu._is_avx512_bf16_supported(),
        "threads": torch.get_num_threads(),
        "load": round(os.getloadavg()[0], 2),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {name: installed[name] for name in _PACKAGES if name in installed},
    }
