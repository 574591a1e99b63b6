import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

CAPPED = """
import resource, sys
from hypermix_fast.data import open_split, read_image
from hypermix_fast.common.errors import InputError
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**26, used + 2**26))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**24, 2**24))
for path in sys.argv[2:]:
    try:
        read_image(path, 32) if sys.argv[1] == "image" else open_split(path)
        print("accepted")
    except InputError as error:
        print(error)
"""


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("HYPERMIX_FAST_CACHE", str(folder))
    return folder


@pytest.fixture
def noise():
    """noise(*shape) gives new uint8 pixels at each call."""
    random = np.random.default_rng(0)
    return lambda *shape: random.integers(0, 256, shape, np.uint8)


@pytest.fixture
def save(tmp_path, noise):
    """save(name, image=noise, **options) writes under tmp_path, and returns the path."""

    def write(name, image=None, **options):
        image = noise(8, 8, 3) if image is None else image
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
        return path

    return write


@pytest.fixture
def link():
    """link(path, target) makes a symbolic link, or skips the test where the user may not, as on Windows."""

    def make(path, target):
        try:
            path.symlink_to(Path(target), target_is_directory=(path.parent / target).is_dir())
        except OSError:
            pytest.skip("symbolic links are not allowed")

    return make


@pytest.fixture
def under_memory_cap():
    """Open each path in a process with 64 MiB to spare, and return what it said of each."""
    if sys.platform != "linux":
        pytest.skip("the memory cap needs Linux")

    def run(kind, *paths):
        command = [sys.executable, "-c", CAPPED, kind, *map(str, paths)]
        done = subprocess.run(
            command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run
