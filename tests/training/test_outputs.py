"""Who may write to a run's folder, and what a new run replaces."""

import os
import shutil
import subprocess
import sys

import pytest

import hypermix_fast as hm
from tests import tiny
from tests.training.worker import ROOT, run

SAVED = ROOT / "tests" / "formats" / "1"
WAITING = """
import sys
from tests.training.worker import run
def wait(record):
    if record["step"] == 3:
        print("running", flush=True)
        sys.stdin.read()
run("features", sys.argv[1], save_every=2, callback=wait)
"""


def test_a_second_run_is_refused_at_once_and_a_killed_one_leaves_no_lock(tmp_path):
    command, env = [sys.executable, "-c", WAITING, tmp_path], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline().strip() == b"running"
            for train in hm.train, hm.pretrain:
                # Opening this data or this backbone would be another error.
                with pytest.raises(hm.InputError, match="another command is writing"):
                    train(tmp_path / "no data", backbone="no backbone", out=tmp_path, overwrite=True)
        finally:
            first.kill()
    records = []
    run("features", tmp_path, resume=True, callback=records.append)
    assert records[0]["step"] == 3
    assert {path.name for path in tmp_path.iterdir()} == {"config.json", "model.safetensors", "metrics.jsonl"}


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("kind", ["export", "classifier", "checkpoint"])
def test_overwrite_replaces_all_of_our_files_and_none_of_the_users(kind, resume, tmp_path):
    out = shutil.copytree(SAVED / kind, tmp_path / "out")
    mine = {"notes.txt": b"mine", "mine.onnx": b"a graph", "classifier.onnx": b"not theirs"}
    for name, content in mine.items():
        (out / name).write_bytes(content)
    model = run("features", out, overwrite=True, resume=resume)
    assert {path.name for path in out.iterdir()} == {
        "config.json",
        "model.safetensors",
        "metrics.jsonl",
        *mine,
    }
    assert {name: (out / name).read_bytes() for name in mine} == mine
    tiny.assert_same_weights(hm.load(out), model)


def test_an_export_cannot_be_trained():
    for source in SAVED / "export", hm.EpisodeScorer(SAVED / "export"):
        with pytest.raises(hm.InputError, match="ONNX export"):
            run("features", backbone=source)


def test_a_saved_classifier_gives_its_backbone():
    model = run("features", backbone=SAVED / "classifier")
    tiny.assert_same_weights(model.backbone, hm.load(SAVED / "model").backbone)
