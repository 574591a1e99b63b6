"""Start-up time, and how memory and time grow with the work."""

import json
import sys

import pytest

import hypermix_fast as hm
from bench.timing import python

_STARTS = {
    "--help": "import sys; sys.argv[1:] = ['--help']; from hypermix_fast.cli import main; main()",
    "import": "import hypermix_fast",
}
_NO_TORCH = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
# ru_maxrss would start at the parent's peak.
_PEAKS = """
import json, re, sys
import hypermix_fast as hm
from bench.assets import clustered_features
from hypermix_fast.cli import keep_freed_memory
keep_freed_memory()
features, peaks = clustered_features(20, int(sys.argv[1])), []
for episodes in map(int, sys.argv[2:]):
    report = hm.evaluate_features(*features, episodes=episodes, device="cpu")
    assert report.episodes == episodes
    peak = 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
    peaks.append([peak, sum(values.nbytes for values in report.per_episode.values())])
print(json.dumps(peaks))
"""


@pytest.mark.parametrize("side", _STARTS)
def test_start_up(timer, side):
    assert python("-c", _NO_TORCH + _STARTS[side]).split()[-1] == "False"
    timer.slow("start-up", side, lambda: python("-c", _STARTS[side]), rounds=7)


def test_memory(timer, machine):
    if sys.platform != "linux":
        pytest.skip("reads the peak from /proc")
    sizes = machine.size((600, 10_000, 1_000_000), (20, 10, 100))
    (few, _), (many, results) = json.loads(timer.slow("memory", "ours", lambda: python("-c", _PEAKS, *sizes)))
    timer.note(few=few, many=many, results=results)


@pytest.mark.parametrize("times", [1, 10])
def test_ten_times_the_images(timer, machine, assets, times):
    """Listing, decoding, embedding and scoring, with a small network so that it hides none of the rest."""
    classes, per_class = machine.size((20, 60 * times), (8, 20))
    model, folder = assets.model("small"), assets.pngs(classes, per_class)
    episodes = machine.size(200 * times, 1)
    assert hm.evaluate(model, folder, episodes=1).episodes == 1
    timer.slow("images", f"{times}x", lambda: hm.evaluate(model, folder, episodes=episodes), rounds=3)
