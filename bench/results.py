"""The JSON file of a report: one entry for each test, and the machine and commit of each run."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

from hypermix_fast.common.files import read_json, write_json

Entry = dict[str, Any]
ROOT = Path(__file__).parents[1]
WAITING = "not reached"
_PACKAGES = "torch", "triton", "onnxruntime", "onnxruntime-gpu", "torchvision", "timm", "easyfsl", "numpy"
_SOURCES = "hypermix_fast", "kernels", "export", "bench"


class Results:
    """`tests` maps a test's id to its "run", "outcome" and "reason". A benchmark's entry has figures too.

    A case is one piece of work, and its sides are the ways of doing it: ours and the baselines.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        saved = read_json(path) if path.exists() else {}
        self.runs: dict[str, Entry] = saved.get("runs", {})
        self.tests: dict[str, Entry] = saved.get("tests", {})
        self._earlier = self.tests

    def save_run(self, run: str, entries: dict[str, Entry]) -> None:
        """Save all that a run has so far. Earlier figures stay until the run has measured them again."""
        fresh = {test: {"run": run} | entry for test, entry in entries.items()}
        started = set(map(suite_of, fresh))
        gaps = {suite_of(test) for test, entry in fresh.items() if entry["outcome"] != "passed"}
        again = {(entry["case"], entry["side"]) for entry in _figures(fresh)}
        # A ratio needs both of its sides from one run, so a case is kept or dropped whole.
        needed = {
            (e["case"], e["run"]) for e in _figures(self._earlier) if (e["case"], e["side"]) not in again
        }
        self.tests = {}
        for test, entry in self._earlier.items():
            if suite_of(test) not in started:
                self.tests[test] = entry
            elif suite_of(test) in gaps and _is_figure(entry) and (entry["case"], entry["run"]) in needed:
                self.tests[f"{test.partition(' @ ')[0]} @ {entry['run']}"] = entry
        self.tests |= fresh
        used = {entry["run"] for entry in self.tests.values()}
        runs = {name: machine for name, machine in self.runs.items() if name in used}
        write_json(self.path, {"runs": runs, "tests": self.tests})

    def measured(self) -> list[Entry]:
        return _figures(self.tests)

    def cases(self, prefix: str) -> list[str]:
        return list(dict.fromkeys(e["case"] for e in self.measured() if e["case"].startswith(prefix)))

    def sides(self, case: str, *needed: str) -> dict[str, Entry]:
        """A case's sides from the latest run that has the `needed` ones, so that no ratio joins two runs."""
        by_run: dict[str, dict[str, Entry]] = {}
        for entry in self.measured():
            if entry["case"] == case:
                by_run.setdefault(entry["run"], {})[entry["side"]] = entry
        enough = (run for run, sides in by_run.items() if sides.keys() >= set(needed))
        return by_run.get(max(enough, default=""), {})

    def each_case(self, prefix: str, *needed: str) -> list[dict[str, Entry]]:
        return [sides for case in self.cases(prefix) if (sides := self.sides(case, *needed))]

    def commit(self, run: str) -> str:
        return self.runs[run].get("commit") or "unknown"


def suite_of(test: str) -> str:
    """ "bench/test_scorer.py::test_embed" is in the suite "scorer", and all of tests/ is in "tests"."""
    return "tests" if test.startswith("tests") else Path(test.partition("::")[0]).stem.removeprefix("test_")


def _is_figure(entry: Entry) -> bool:
    return entry["outcome"] == "passed" and "case" in entry


def _figures(tests: dict[str, Entry]) -> list[Entry]:
    return list(filter(_is_figure, tests.values()))


def current_commit() -> str | None:
    """The checkout's commit, with "+" if its code has uncommitted changes. None if git cannot tell."""

    def git(*arguments: str) -> str:
        command = ["git", f"--git-dir={ROOT / '.git'}", *arguments]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()

    try:
        return git("rev-parse", "--short", "HEAD") + "+" * bool(git("status", "--porcelain", "--", *_SOURCES))
    except (OSError, subprocess.CalledProcessError):
        return None


def describe_machine() -> Entry:
    import torch

    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    return {
        "commit": current_commit(),
        "cpu": next(names, platform.processor()),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "bf16": torch.cpu._is_avx512_bf16_supported(),
        "threads": torch.get_num_threads(),
        "load": round(os.getloadavg()[0], 2),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {name: installed[name] for name in _PACKAGES if name in installed},
    }
