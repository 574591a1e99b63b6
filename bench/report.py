"""Measure, save the results as JSON, and render docs/speed.md from them: python -m bench.report

By default it runs the test suite and then the benchmarks, on a GPU.
"""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from bench import suites
from bench.jobs import Job, run_jobs
from bench.page import PAGES, render, results_of
from bench.results import ROOT, WAITING, Entry, Results, describe_machine, suite_of

# Many processes share the cores, so none may start a thread or a compiler for each core.
_SHARING = {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}


def main() -> int:
    started, args = time.monotonic(), _arguments()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # The results are still saved.
    machine, run = "cpu" if args.cpu else "gpu", time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    with tempfile.TemporaryDirectory() as scratch:
        docs = args.out or (Path(scratch) if args.smoke else ROOT / "docs")
        _copy_pages(docs, [] if args.smoke else ["results/speed-cpu.json", "results/speed-gpu.json"])
        results = results_of(docs, machine)
        try:
            if not args.render:
                deadline = started + 60 * (args.minutes or suites.MINUTES[machine])
                _measure(args, machine, results, run, Path(scratch), deadline)
        finally:
            render(docs, results if args.smoke else results_of(docs, "cpu"), results_of(docs, "gpu"))
    return 0 if args.render else _summarise({t: e for t, e in results.tests.items() if e["run"] == run})


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--cpu", action="store_true", help="Measure the CPU's rows instead.")
    mode("--smoke", action="store_true", help="Run all benchmarks at tiny sizes on the CPU. docs/ stays.")
    mode("--render", action="store_true", help="Only render the pages from their JSON.")
    names = [*suites.GROUPS, *dict.fromkeys(suites.SUITES["cpu"] + suites.SUITES["gpu"])]
    add = parser.add_argument
    add("--only", nargs="+", choices=names, metavar="SUITE", help=f"Some of: {', '.join(names)}.")
    add("--minutes", type=float, help="Stop after this long. Default: 9.5, or 10.7 with --cpu.")
    add("--data", type=Path, help="Real 32 px images, in place of generated ones.")
    add("--model", type=Path, help="A model trained on that data, for the int8 accuracy row.")
    add("--assets", type=Path, help="Keep generated data and exports here, for a later run of the same code.")
    add("--out", type=Path, help="Write the pages and their results here, not in docs/.")
    add("--commit", help="The commit to record, in a copy of the code that has no .git folder.")
    args = parser.parse_args()
    if not (args.cpu or args.smoke or args.render):
        import torch

        if not torch.cuda.is_available():
            parser.error("there is no CUDA GPU: pass --cpu or --smoke")
    return args


def _copy_pages(docs: Path, results: list[str]) -> None:
    (docs / "results").mkdir(parents=True, exist_ok=True)
    for name in (*PAGES, *results):
        if not (docs / name).exists():
            shutil.copy(ROOT / "docs" / name, docs / name)


def _measure(
    args: argparse.Namespace, machine: str, results: Results, run: str, scratch: Path, deadline: float
) -> None:
    chosen = list(dict.fromkeys(suites.SUITES[machine] + suites.SUITES["cpu"] * args.smoke))
    chosen = [suite for suite in chosen if not args.only or suite in suites.expand(args.only)]
    paths = {"assets": args.assets or scratch / "assets", "data": args.data, "model": args.model}
    options = [f"--{name}={value.absolute()}" for name, value in paths.items() if value]
    options += ["--smoke"] if args.smoke else ["-m", "gpu" if machine == "gpu" else "not gpu"]
    results.runs[run] = describe_machine() | ({"commit": args.commit} if args.commit else {})

    tests = _test_jobs(scratch, args.smoke) if "tests" in chosen else []
    files = suites.files_of(chosen)
    patience = suites.CASE_SECONDS[machine]
    timed = [Job([*files, *options, "--benchmark-quiet"], scratch, patience=patience)] if files else []

    def save() -> None:
        benchmarks = {test: entry for job in timed for test, entry in job.entries().items()}
        if not any(job.done for job in timed):
            listed = set(map(suite_of, benchmarks))
            benchmarks |= {file: {"outcome": WAITING} for file in files if suite_of(file) not in listed}
        results.save_run(run, _test_results(tests) | benchmarks)

    try:
        if machine == "gpu":  # Nothing is saved meanwhile, as a test compares the pages with their results.
            preparing = _preparing_jobs(chosen, options, scratch, args.smoke)
            limit = time.monotonic() + suites.UNTIMED_SECONDS if timed and not args.smoke else deadline
            run_jobs(tests + preparing, min(limit, deadline))
        run_jobs(timed, deadline, save)
    finally:
        save()


def _split(arguments: list[str], processes: int, scratch: Path) -> list[Job]:
    return [Job([*arguments, f"--part={i + 1}/{processes}"], scratch, _SHARING) for i in range(processes)]


def _test_jobs(scratch: Path, smoke: bool) -> list[Job]:
    if smoke:
        return _split(["tests/test_gpu_path.py", "-k", "refuses"], 1, scratch)
    others = ["tests", *(f"--ignore={path}" for path in suites.TEST_PROCESSES)]
    jobs = [job for path, count in suites.TEST_PROCESSES.items() for job in _split([path], count, scratch)]
    return jobs + _split(others, suites.OTHER_TEST_PROCESSES, scratch)


def _preparing_jobs(chosen: list[str], options: list[str], scratch: Path, smoke: bool) -> list[Job]:
    """These only save time. Whatever they leave undone, the timed run does when it needs it."""
    jobs = []
    if needy := [suite for suite in chosen if suite in suites.WITH_ASSETS]:
        arguments = ["bench/prepare.py", "-k", " or ".join(f"for_{suite}" for suite in needy), *options]
        jobs += _split(arguments, 1 if smoke else suites.ASSET_PROCESSES, scratch)
    if files := suites.files_of([suite for suite in chosen if suite in suites.COMPILED]):
        arguments = [*(files[:1] if smoke else files), *options, "--benchmark-disable"]
        jobs += _split(arguments, 1 if smoke else suites.COMPILING_PROCESSES, scratch)
    return jobs


def _test_results(jobs: list[Job]) -> dict[str, Entry]:
    """The tests that failed, and one entry that counts every outcome."""
    entries = {test: entry for job in jobs for test, entry in job.entries().items()}
    counts = Counter(entry["outcome"] for entry in entries.values())
    failed = {test: entry for test, entry in entries.items() if entry["outcome"] == "failed"}
    return {"tests": {"outcome": "counted", "counts": counts}} | failed if jobs else {}


def _summarise(entries: dict[str, Entry]) -> int:
    """Print what went wrong, and return the exit status."""
    failed = {test: entry for test, entry in entries.items() if entry["outcome"] == "failed"}
    for test, entry in failed.items():
        print(f"FAILED {test}: {entry['reason']}")
    counts = entries.get("tests", {}).get("counts", {})
    late = [suite_of(test) for test, entry in entries.items() if entry["outcome"] == WAITING]
    if late := ["tests"] * (WAITING in counts) + late:
        print(f"Out of time. Run the rest with --only {' '.join(dict.fromkeys(late))}")
    measured, passed = (
        sum(entry["outcome"] == "passed" for entry in entries.values()),
        counts.get("passed", 0),
    )
    print(f"{measured} measured, {passed} tests passed, {len(failed)} failed")
    return int(bool(failed) or not measured + passed)


if __name__ == "__main__":
    sys.exit(main())
