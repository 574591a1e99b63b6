"""The report's machinery: it outlives crashes, and a new run replaces old figures row by row."""

import shutil
import sys
import time

import pytest

from bench import suites
from bench.gpu_targets import bandwidth_share, gpu_rows
from bench.jobs import Job, run_jobs
from bench.journal import DIED
from bench.page import PAGES, SINGLE_RUNS, render, results_of
from bench.results import ROOT, WAITING, Results
from hypermix_fast.common.files import read_json

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="the report ends process groups")

CRASHES = """
import ctypes
ruined = []
def test_first(): pass
def test_segfault(): ctypes.string_at(0)
def test_after_the_segfault(): pass
def test_ruins_the_process(): ruined.append(True); raise RuntimeError("an illegal memory access")
def test_after_the_ruin(): assert not ruined
def test_segfault_at_the_end(): ctypes.string_at(0)
"""
LATE_ERROR = """
import torch
def fail(): raise RuntimeError("an illegal memory access")
def test_launch(): torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, fail
def test_next(): torch.cuda.is_initialized() and torch.cuda.synchronize()
"""
HANG = "import time\ndef test_hang(): time.sleep(600)\ndef test_last(): pass\n"


def job_of(folder, files, *options, **settings):
    (folder / "pytest.ini").touch()
    for name, text in files.items():
        (folder / name).write_text(text)
    paths = [str(folder / name) for name in files]
    return Job([*paths, *options], folder, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, **settings)


def outcomes(job):
    return {test.rpartition("::")[2]: entry["outcome"] for test, entry in job.entries().items()}


def run(*jobs):
    run_jobs(jobs, time.monotonic() + 300)


@posix_only
def test_a_crash_takes_no_other_test_with_it(tmp_path):
    files = {
        "test_import.py": "import ctypes; ctypes.string_at(0)",
        "test_broken.py": "import no_such_module",
    }
    run(job := job_of(tmp_path, files | {"test_crashes.py": CRASHES}))
    failed = "test_import.py", "test_broken.py", "test_segfault", "test_ruins_the_process"
    passed = "test_first", "test_after_the_segfault", "test_after_the_ruin"
    expected = dict.fromkeys((*failed, "test_segfault_at_the_end"), "failed") | dict.fromkeys(
        passed, "passed"
    )
    assert outcomes(job) == expected
    assert job.entries()["test_crashes.py::test_segfault"]["reason"] == DIED
    assert "illegal memory access" in job.entries()["test_crashes.py::test_ruins_the_process"]["reason"]


@posix_only
def test_parts_share_the_tests_out_across_crashes(tmp_path):
    jobs = [job_of(tmp_path, {"test_crashes.py": CRASHES}, f"--part={part}/2") for part in (1, 2)]
    run(*jobs)
    assert [list(outcomes(job).values()) for job in jobs] == [["passed"] * 3, ["failed"] * 3]


@posix_only
def test_a_kernels_late_error_fails_the_test_that_launched_it(tmp_path):
    run(job := job_of(tmp_path, {"test_late.py": LATE_ERROR}, "-ptests.conftest"))
    assert outcomes(job) == {"test_launch": "failed", "test_next": "passed"}


def hung_job(folder):
    job = job_of(folder, {"test_hang.py": HANG})
    job.start()
    while f'::test_hang", {{"outcome": "failed", "reason": "{DIED}"' not in job.journal.read_text():
        assert job.process.poll() is None
        time.sleep(0.05)
    return job


@posix_only
def test_a_hung_test_fails_and_the_others_run(tmp_path):
    job = hung_job(tmp_path)
    job.patience = 0
    job.advance()
    job.process.wait()
    job.advance()
    assert job.done and outcomes(job) == {"test_hang": "failed", "test_last": "passed"}


@posix_only
def test_the_deadline_fails_no_test(tmp_path):
    job = hung_job(tmp_path)
    job.kill()
    assert outcomes(job) == {"test_hang": WAITING, "test_last": WAITING}


@posix_only
def test_a_job_that_cannot_start_is_a_failure(tmp_path):
    run(job := job_of(tmp_path, {"test_hang.py": HANG}, "--no-such-option"))
    assert list(outcomes(job).values()) == ["failed"]


def figure(case, side, seconds, **facts):
    return {"outcome": "passed", "case": f"gpu: {case}", "side": side, "seconds": seconds, **facts}


def meta_test(**sides):
    entries = {side.replace("_", " "): seconds for side, seconds in sides.items()}
    return {
        f"bench/test_meta_test.py::{side}": figure("meta-test", side, seconds)
        if seconds
        else {"outcome": "skipped"}
        for side, seconds in entries.items()
    }


def saved(folder, run, entries, **facts):
    """The results after one more run, as a later process reads them."""
    results = results_of(folder, "gpu")
    machine = {"cpu": "CPU", "vectors": "AVX2", "bf16": False, "threads": 1, "gpu": "GPU", "versions": {}}
    results.runs[run] = machine | {"commit": f"commit{run}"} | facts
    results.save_run(run, entries)
    return Results(results.path)


def rows_of(results):
    return {row.work: row for row in gpu_rows(results)}


def test_a_new_run_replaces_only_the_rows_that_it_measured(tmp_path):
    saved(tmp_path, "1", meta_test(eager_loop=8, torch_fp16=4, ONNX_Runtime_fp16=2))
    for name in "2", "3":
        results = saved(tmp_path, name, meta_test(eager_loop=30, torch_fp16=10, ONNX_Runtime_fp16=None))
        rows = (rows_of(results)[f"Meta-test, {side} fp16"] for side in ("torch", "ONNX Runtime"))
        assert [(row.ratio, {entry["run"] for entry in row.entries}) for row in rows] == [
            (3, {name}),
            (4, {"1"}),
        ]
        assert list(results.runs) == ["1", name]
    results = saved(tmp_path, "4", meta_test(eager_loop=30, torch_fp16=10, ONNX_Runtime_fp16=5))
    assert list(results.runs) == ["4"] and len(results.tests) == 3


def test_a_share_of_bandwidth_is_of_the_same_gpus(tmp_path):
    op = {"bench/test_score_queries.py::ours": figure("op score_queries", "ours", 2, bytes=100)}
    peak = {"bench/test_bandwidth.py::test": figure("bandwidth", "elementwise", 1, bytes=200)}
    saved(tmp_path, "1", op)
    for run, gpu, share in ("2", "another GPU", None), ("3", "GPU", 0.25):
        results = saved(tmp_path, run, peak, gpu=gpu)
        assert bandwidth_share(results, results.sides("gpu: op score_queries")["ours"]) == share


def test_the_shapes_show_losses_and_a_cut_is_no_success(tmp_path):
    (tmp_path / "results").mkdir()
    for name in PAGES:
        shutil.copy(ROOT / "docs" / name, tmp_path / name)
    entries = {"bench/test_op_shapes.py::late": {"outcome": WAITING}}
    for op, times in ("score_queries", (1, 16, 8)), ("softmax_max", (2, 4, 1)):
        facts = {"op": op, "shape": [1, 2, 3, 4], "dtype": "bf16", "backward": False, "tuned": True}
        for side, seconds in zip(("ours", "eager", "compile"), times, strict=True):
            entries[f"bench/test_op_shapes.py::{op} {side}"] = figure(f"shape {op}", side, seconds, **facts)
    render(tmp_path, results_of(tmp_path, "cpu"), saved(tmp_path, "1", entries))
    page, details = ((tmp_path / name).read_text(encoding="utf-8") for name in PAGES)
    assert "| 2.00x to 16.0x; 2 of 2 meet it |  |  | 1x | incomplete |" in page
    assert "| 0.50x to 8.00x; 1 of 2 meet it |  |  | 0.909x | **no** |" in page
    assert "| 2.00x over 2 cases |" in page
    assert "| 1, 2, 3, 4; bf16 | 8.00x | **0.50x** |" in details


def test_the_pages_are_rendered_from_their_results(tmp_path):
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    render(docs, results_of(docs, "cpu"), results_of(docs, "gpu"))
    for name in PAGES:
        assert (docs / name).read_text(encoding="utf-8") == (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert set(read_json(SINGLE_RUNS)["figures"]) <= set(rows_of(results_of(docs, "gpu")))


def test_every_benchmark_is_in_a_report():
    listed = suites.files_of(suites.SUITES["cpu"] + suites.SUITES["gpu"])
    assert {ROOT / file for file in listed} == set(ROOT.glob("bench/test_*.py"))
