"""Runs of pytest that outlive a failure, a crash or a hang, by going on in a new process."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from bench.journal import DIED, read_journal
from bench.results import ROOT, WAITING, Entry

_FINISHED = 0, 1, 5  # pytest's statuses for: all passed, some failed, nothing left to run
_OPTIONS = "-q", "--tb=short", "--show-capture=no", "--continue-on-collection-errors", "-pbench.journal"
_SAVE_SECONDS = 20


class Job:
    """pytest with these arguments. A test that takes over `patience` seconds counts as hung."""

    def __init__(
        self, arguments: Sequence[str], scratch: Path, environment: dict | None = None, patience: float = 100
    ) -> None:
        self.arguments, self.patience = arguments, patience
        self.environment = os.environ | (environment or {})
        self.journal = Path(tempfile.mkdtemp(dir=scratch)) / "journal.jsonl"
        self.journal.touch()
        self.process: subprocess.Popen | None = None
        self.done = False
        self._ended_before: set[str] = set()
        self._error: dict[str, Entry] = {}

    def entries(self) -> dict[str, Entry]:
        """The outcome of each test. One that is running, or that the deadline stopped, is still waiting."""
        entries = read_journal(self.journal)
        if not self.done:
            crashes = (test for test, entry in entries.items() if entry.get("reason") == DIED)
            entries |= {test: {"outcome": WAITING} for test in crashes if test not in self._ended_before}
        return entries | self._error

    def start(self) -> None:
        self._ended_before = self._ended()
        command = [sys.executable, "-m", "pytest", *_OPTIONS, f"--journal={self.journal}", *self.arguments]
        self.journal.touch()  # Its time tells when the process was last heard from.
        self.process = subprocess.Popen(command, cwd=ROOT, env=self.environment, start_new_session=True)

    def advance(self) -> None:
        """Start the next process if this one has stopped early."""
        status = self.process.poll()
        if status is None and time.time() - self.journal.stat().st_mtime < self.patience:
            return
        self.kill()
        waiting = any(entry["outcome"] == WAITING for entry in read_journal(self.journal).values())
        if status in _FINISHED and not waiting:
            self.done = True
        elif self._ended() != self._ended_before:
            self.start()
        else:
            reason = f"pytest stopped with status {status} before it reached a test"
            self.done, self._error = True, {self.arguments[0]: {"outcome": "failed", "reason": reason}}

    def kill(self) -> None:
        """End the process, and the workers and commands that it started."""
        with suppress(ProcessLookupError, PermissionError):  # All have gone; macOS raises the second.
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _ended(self) -> set[str]:
        return {test for test, entry in read_journal(self.journal).items() if entry["outcome"] != WAITING}


def run_jobs(jobs: Sequence[Job], deadline: float, save: Callable[[], None] | None = None) -> None:
    """Run the jobs side by side until they end or `time.monotonic()` reaches the deadline."""
    try:
        for job in jobs:
            job.start()
        saved = time.monotonic()
        while (running := [job for job in jobs if not job.done]) and time.monotonic() < deadline:
            time.sleep(0.2)
            for job in running:
                job.advance()
            if save and time.monotonic() > saved + _SAVE_SECONDS:
                save()
                saved = time.monotonic()
    finally:
        for job in jobs:
            if job.process and not job.done:
                job.kill()
