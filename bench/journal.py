"""A pytest plugin that logs each test as it starts and ends, so that a new process can go on after a crash.

The process also stops at its first failure, which may have left the CUDA context unusable.
"""

import json
from pathlib import Path

import pytest

from bench.results import WAITING, Entry

DIED = "the process died or hung"


def pytest_addoption(parser):
    add = parser.getgroup("hypermix-fast").addoption
    add("--journal", type=Path, help="Log each test here, and leave out those that it already has.")
    add("--part", default="1/1", help="I/N: run every Nth test, starting from the Ith.")


def pytest_configure(config):
    config.pluginmanager.register(Journal(config.getoption("journal"), config.getoption("part")))


def read_journal(path: Path) -> dict[str, Entry]:
    """The last entry of each test. A line that is still being written is left out."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1]
    return {test: entry for test, entry in dict(map(json.loads, lines)).items() if entry}


class Journal:
    def __init__(self, path: Path, part: str) -> None:
        self.path, self.failed = path, False
        self.part, self.parts = map(int, part.split("/"))
        self.done = {test for test, entry in read_journal(path).items() if entry["outcome"] != WAITING}

    @pytest.hookimpl(tryfirst=True)
    def pytest_make_collect_report(self, collector):
        if not isinstance(collector, pytest.Module):
            return None
        if collector.nodeid in self.done:
            return pytest.CollectReport(collector.nodeid, "passed", None, [])
        self._log(collector.nodeid, outcome="failed", reason=DIED)  # An import can crash too.
        return None

    def pytest_collectreport(self, report):
        if not report.passed:
            self._log_report(report)
        elif report.nodeid not in self.done:
            self._log(report.nodeid)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items[self.part - 1 :: self.parts] if item.nodeid not in self.done]
        for item in items:
            self._log(item.nodeid, outcome=WAITING)

    def pytest_runtest_logstart(self, nodeid):
        # This entry stands if the process dies, so the next process does not die of the same test.
        self._log(nodeid, outcome="failed", reason=DIED)

    def pytest_runtest_logreport(self, report):
        if not self.failed and (report.when == "call" or not report.passed):
            self._log_report(report, **dict(report.user_properties), took=round(report.duration, 1))
        self.failed |= report.failed

    def pytest_runtest_logfinish(self):
        if self.failed:
            pytest.exit("the other tests go on in a new process")

    def _log_report(self, report, **figures):
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            figures["reason"] = (crash.message if crash else report.longreprtext)[-500:]
        elif report.skipped:
            figures["reason"] = getattr(report, "wasxfail", None) or report.longrepr[2]
        self._log(report.nodeid, outcome=report.outcome, **figures)

    def _log(self, test, **entry):
        with self.path.open("a", encoding="utf-8") as stream:
            stream.write(json.dumps([test, entry]) + "\n")
