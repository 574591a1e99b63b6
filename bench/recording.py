"""A pytest plugin that saves each benchmark as it ends, and lets a run go on in a fresh process."""

import pytest
import torch

from bench.results import Results, describe_machine


class Recorder:
    def __init__(self, results: Results, run: str) -> None:
        self.results, self.run = results, run
        if run not in results.runs:
            results.runs[run] = describe_machine()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        tests = self.results.tests
        items[:] = [item for item in items if tests.get(item.nodeid, {}).get("run") != self.run]

    def pytest_collectreport(self, report):
        if not report.passed:
            self._record(report)

    def pytest_runtest_logstart(self, nodeid):
        # This stands if the process dies, so the next one does not die of the same case.
        reason = "the process died or hung"
        self.results.record(nodeid, run=self.run, outcome="failed", reason=reason, unfinished=True)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self._record(report, **dict(report.user_properties), took=round(report.duration, 1))

    def pytest_runtest_logfinish(self, nodeid):
        if self.results.tests[nodeid]["outcome"] == "failed" and torch.cuda.is_initialized():
            pytest.exit("a failure may have spoilt the CUDA context")

    def _record(self, report, **figures):
        if report.skipped:
            figures["reason"] = report.longrepr[2]
        elif report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            figures["reason"] = (crash.message if crash else report.longreprtext)[-500:]
        self.results.record(report.nodeid, run=self.run, outcome=report.outcome, **figures)
