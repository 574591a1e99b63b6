"""From PNG files to a trained model, as one whole process."""

import pytest

import hypermix_fast as hm
from bench.timing import cli


@pytest.mark.on("gpu")
def test_quick_model(timer, machine, assets, tmp_path):
    shorter = machine.size([], ["--pretrain-epochs", 0.5, "--steps", 2])
    command = "train", assets.splits, "--out", tmp_path / "model", "--device", machine.device, *shorter
    if not machine.smoke:  # The first run on a machine also compiles the kernels.
        cli(*command)
    timer.slow("quick model", "ours", lambda: cli(*command, "--overwrite"))
    report = hm.evaluate(tmp_path / "model", assets.test, episodes=machine.size(400, 20))
    assert report.accuracy.mean > machine.size(90, 25)  # Guessing gives 20.
    timer.note(accuracy=report.accuracy.mean, data="real" if assets.real_data else "generated")
