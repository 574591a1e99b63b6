"""Standard output and error that outlive their reader, as in `predict --report sheet.html | head`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, TextIO


class _Unbreakable:
    """Writes to a stream until its reader has gone, and then to the null device."""

    def __init__(self, stream: TextIO, null: TextIO) -> None:
        self._stream, self._null = stream, null

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except BrokenPipeError:
            os.dup2(self._null.fileno(), self._stream.fileno())


@contextmanager
def ignoring_closed_output() -> Iterator[None]:
    """Let the work go on when stdout or stderr is closed, now or later."""
    with Path(os.devnull).open("w", errors="ignore") as null:
        out, err = (_Unbreakable(stream or null, null) for stream in (sys.stdout, sys.stderr))
        with redirect_stdout(out), redirect_stderr(err):
            try:
                yield
            finally:
                out.flush()
