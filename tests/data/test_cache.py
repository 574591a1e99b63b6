"""The cache, when processes die or share it."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from hypermix_fast.data import open_split
from hypermix_fast.data.sets import cache as cache_module

# Stops in the middle of writing to the cache, until it gets a line of input.
PAUSED = """
import sys
from hypermix_fast.data import open_split
from hypermix_fast.data.sets import archives, cache, stores
owner, name = (archives, "_extract") if sys.argv[2] == "archives" else (stores.Files, "read")
work = getattr(owner, name)
def paused(*arguments):
    result = work(*arguments)
    print("paused", flush=True)
    input()
    return result
setattr(owner, name, paused)
cache.memory_budget = lambda: 0
print(open_split(sys.argv[1]).load_all(8).sum())
"""


@pytest.mark.parametrize("step", ["archives", "pixels"])
@pytest.mark.parametrize("killed", [True, False])
def test_a_run_clears_what_a_dead_one_left_and_spares_a_live_one(
    tmp_path, noise, save, cache, monkeypatch, step, killed
):
    pixels = noise(8, 8, 3)
    save("photos/cat/a.png", pixels)
    archive = shutil.make_archive(tmp_path / "photos", "zip", tmp_path / "photos")
    (cache / step).mkdir()
    (cache / step / ".partial-notes.txt").write_text("the user's")
    monkeypatch.setattr(cache_module, "memory_budget", lambda: 0)
    command, pipe = [sys.executable, "-c", PAUSED, archive, step], subprocess.PIPE
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdin=pipe, stdout=pipe, text=True
    ) as other:
        assert other.stdout.readline() == "paused\n"
        assert list((cache / step).glob(".partial-hypermix-*"))
        if killed:
            other.kill()
            other.wait()
        assert np.array_equal(open_split(archive).load_all(8), [pixels])
        if not killed:
            assert int(other.communicate("\n")[0]) == pixels.sum()
    assert [path.name for path in cache.glob("*/.*")] == [".partial-notes.txt"]
    assert len(list((cache / step).iterdir())) == 2
