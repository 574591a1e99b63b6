"""Measure, save JSON as it goes, and render docs/speed.md: python -m bench.report

By default it runs the GPU's tests, then its benchmarks, then a sweep of launch settings.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.page import render, results_of
from bench.results import Results

ROOT = Path(__file__).parents[1]
OPS = ["episode_mixup", "aggregate_codes", "softmax_max", "score_queries"]
# Most important first, as the time limit cuts from the end.
SUITES = {
    "gpu": ["tests", "score_episodes", "augment_images", "training", *OPS, "meta_test", "sweep"],
    "cpu": [
        *("evaluate_features", "training", "meta_test", "process", "augment_images"),
        *(*OPS, "score_episodes", "wide", "commands"),
    ],
}
MINUTES = {"gpu": 9.5, "cpu": 10.7}
_TESTS_SECONDS = 120
_CASE_SECONDS = 200
_FINISHED = 0, 1, 5  # pytest's codes for: all passed, some failed, none left


def main() -> int:
    args = _arguments()
    machine = "cpu" if args.cpu else "gpu"
    deadline = time.monotonic() + 60 * (args.minutes or MINUTES[machine])
    with tempfile.TemporaryDirectory() as scratch:
        docs = args.out or (Path(scratch) if args.smoke else ROOT / "docs")
        (docs / "results").mkdir(parents=True, exist_ok=True)
        if not (docs / "speed.md").exists():
            shutil.copy(ROOT / "docs" / "speed.md", docs)
        try:
            if not args.render:
                _measure(args, machine, results_of(docs, machine).path, Path(scratch), deadline)
        finally:
            render(docs, results_of(docs, machine if args.smoke else "cpu"), results_of(docs, "gpu"))
        results = results_of(docs, machine)
    failed = {test: entry for test, entry in results.tests.items() if entry["outcome"] == "failed"}
    for test, entry in failed.items():
        print(f"FAILED {test}: {entry['reason']}")
    print(f"{len(results.measured())} measured, {len(failed)} failed")
    return bool(failed) or not (args.render or results.measured())


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--cpu", action="store_true", help="Measure the CPU's rows instead.")
    mode(
        "--smoke", action="store_true", help="Run both machines' code on the CPU, tiny, leaving docs/ alone."
    )
    mode("--render", action="store_true", help="Only render the page from its JSON.")
    names = ["ops", *dict.fromkeys(SUITES["cpu"] + SUITES["gpu"])]
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=names,
        metavar="SUITE",
        help=f"Keep other results. Of: {', '.join(names)}.",
    )
    add("--minutes", type=float, help="Stop after this long. Default: 9.5, or 10.7 with --cpu.")
    add("--data", type=Path, help="Real 32 px images, in place of generated ones.")
    add("--model", type=Path, help="A model trained on that data, for the int8 accuracy row.")
    add("--assets", type=Path, help="Keep generated data and exports here, for a later run of the same code.")
    add("--out", type=Path, help="Write the page and its results here, not in docs/.")
    args = parser.parse_args()
    if not (args.cpu or args.smoke or args.render):
        import torch

        if not torch.cuda.is_available():
            parser.error("there is no CUDA GPU: pass --cpu or --smoke")
    return args


def _measure(args: argparse.Namespace, machine: str, path: Path, scratch: Path, deadline: float) -> None:
    suites = list(dict.fromkeys(SUITES[machine] + SUITES["cpu"] * args.smoke))
    results, run = Results(path), time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    if args.only:
        chosen = {*args.only, *([*OPS, "score_episodes", "augment_images"] if "ops" in args.only else [])}
        suites = [suite for suite in suites if suite in chosen]
    files = [f"bench/test_{suite}.py" for suite in suites if suite != "tests"]
    replaced = *files, *["tests/"] * ("tests" in suites)
    results.tests = {test: entry for test, entry in results.tests.items() if not test.startswith(replaced)}
    results.save()
    if "tests" in suites:
        _run_tests(results, run, args.smoke)
    paths = {
        "results": path,
        "assets": args.assets or scratch / "assets",
        "data": args.data,
        "model": args.model,
    }
    options = [f"--{name}={value.absolute()}" for name, value in paths.items() if value]
    options += ["--smoke"] if args.smoke else ["-m", "gpu" if machine == "gpu" else "not gpu"]
    options += [f"--run={run}", "--continue-on-collection-errors", "--benchmark-quiet"]
    while files and time.monotonic() < deadline:
        done = len(Results(path).tests)
        if _pytest(files + options, deadline, path) in _FINISHED:
            return
        if len(Results(path).tests) == done and time.monotonic() < deadline:
            sys.exit("pytest stopped before it reached a case")
    if files:
        print("\nOut of time: measure the rest with --only.")
        results = Results(path)
        for test in [test for test, entry in results.tests.items() if entry.get("unfinished")][-1:]:
            results.record(test, run=run, outcome="skipped", reason="out of time")


def _run_tests(results: Results, run: str, smoke: bool) -> None:
    """Side by side, as compiling their kernels takes longer than running them."""
    groups = [["tests/test_gpu_path.py", "-k", part] for part in ("compile", "not compile")]
    groups += [["tests/ops", "-k", op] for op in (*OPS, "score_episodes", "augment_images")]
    if smoke:
        groups = [["tests/test_gpu_path.py", "-k", "refuses"]]
    deadline = time.monotonic() + _TESTS_SECONDS
    with ThreadPoolExecutor(len(groups)) as pool:
        for group, code in zip(groups, pool.map(lambda group: _pytest(group, deadline), groups), strict=True):
            outcome = "skipped" if code is None else "failed" if code else "passed"
            reason = "out of time" if code is None else f"pytest ended with status {code}"
            results.record(" ".join(group), run=run, outcome=outcome, reason=reason)


def _pytest(arguments: list[str], deadline: float, heartbeat: Path | None = None) -> int | None:
    """pytest's status, or None if it was stopped: at the deadline, or once `heartbeat` is stale."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", *arguments]
    process, started = subprocess.Popen(command, cwd=ROOT, start_new_session=True), time.time()
    try:
        while time.monotonic() < deadline:
            if process.poll() is not None:
                return process.returncode
            if heartbeat and time.time() - max(started, heartbeat.stat().st_mtime) > _CASE_SECONDS:
                break
            time.sleep(0.25)
        return None
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)  # with the commands that it started
            process.wait()


if __name__ == "__main__":
    sys.exit(main())
