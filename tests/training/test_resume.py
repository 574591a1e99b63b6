import json
import os
import signal
import subprocess
import sys

import pytest

import hypermix_fast as hm
from hypermix_fast.models.saving import read_tensors
from tests import tiny
from tests.training.worker import JOBS, ROOT, run

pytestmark = pytest.mark.usefixtures("rising_validation")


class Stop(Exception):
    pass


def stopped(job, out, **options):
    def stop(record):
        if record["step"] > 2:
            raise Stop

    with pytest.raises(Stop):
        run(job, out, save_every=2, callback=stop, **options)


def worker(*arguments, launcher=()):
    command = [
        sys.executable,
        *launcher,
        "-m",
        "tests.training.worker",
        *(",".join(map(str, a)) for a in arguments),
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def one_thread():
    """As the workers have: sums repeat bit for bit only with the same number of threads."""
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("job", [job for job in JOBS if job != "record"])  # test_presets.py has that one.
def test_a_resumed_run_ends_with_identical_weights(job, tmp_path):
    stopped(job, tmp_path)
    records = []
    tiny.assert_same_weights(run(job, tmp_path, resume=True, callback=records.append), run(job))
    assert records[0]["step"] == 3 or job == "pretrain"
    logged = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    steps = [record["step"] for record in logged if "loss" in record]
    assert steps == sorted(set(steps)) and steps[0] <= 2


@pytest.mark.skipif(sys.platform != "linux", reason="the worker forks")
def test_nothing_is_lost_to_a_kill_a_signal_or_a_full_disk(tmp_path, one_thread):
    # A run renames five files: its metrics, two checkpoints, its weights and its config.
    faults = [("SIGKILL", write) for write in range(1, 6)] + [
        ("SIGTERM", 2),
        ("SIGINT", 1),
        ("SIGINT", 2),
        ("full", 2),
    ]
    done = worker(*(("features", tmp_path / f"{fault}{write}", fault, write) for fault, write in faults))
    codes = [-getattr(signal, fault) if fault != "full" else 1 for fault, _ in faults]
    assert [int(line) for line in done.stdout.split()] == codes
    assert "could not write checkpoint.safetensors" in done.stderr
    for name, step in {"SIGTERM2": 4, "SIGINT2": 4, "full2": 3}.items():
        assert read_tensors(tmp_path / name / "checkpoint.safetensors", "checkpoint")[1]["step"] == step
    expected = run("features")
    for fault, write in faults:
        out = tmp_path / f"{fault}{write}"
        run("features", out, resume=True)
        tiny.assert_same_weights(hm.load(out), expected)
        assert {path.name for path in out.iterdir()} == {"config.json", "model.safetensors", "metrics.jsonl"}


@pytest.mark.skipif(sys.platform != "linux", reason="the worker forks")
def test_a_run_of_several_stages_survives_a_kill_between_them(tmp_path, one_thread):
    # The first teacher renames its metrics, the whole run's identity, three checkpoints and its model.
    faults = [("SIGKILL", write) for write in (2, 3, 7, 8)] + [("SIGINT", 9)]
    done = worker(*(("record", tmp_path / f"{fault}{write}", fault, write) for fault, write in faults))
    assert [int(line) for line in done.stdout.split()] == [-getattr(signal, fault) for fault, _ in faults]
    expected = run("record")
    for folder in tmp_path.iterdir():
        tiny.assert_same_weights(run("record", folder, resume=True), expected)
        assert not list(folder.glob(".*"))


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun needs a build with gloo and libuv")
def test_two_processes_make_the_same_update_as_one(tmp_path):
    jobs = ["features", "finetune", "linear", "student", "record"]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    done = worker(*((job, tmp_path / job, "shared", 0) for job in jobs), launcher=launcher)
    assert set(done.stdout.splitlines()) == {"rank 0"}
    for job in jobs:
        records = []
        alone = run(job, callback=records.append)
        shared = hm.load(tmp_path / job, network=None if JOBS[job][1] is tiny.backbone else JOBS[job][1]())
        tiny.assert_same_weights(shared, alone, atol=2e-5, rtol=1e-4)
        lines = (tmp_path / job / "metrics.jsonl").read_text().splitlines()
        assert [json.loads(line).get("loss", 0) for line in lines] == pytest.approx(
            [r.get("loss", 0) for r in records], rel=1e-4
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 9, "seed": 1}, "steps was 8 and is now 9; seed was 0 and is now 1"),
        ({"backbone": tiny.seeded(lambda: hm.ResNet12((4, 8, 8, 12), "early"), 1)}, "backbone was"),
        ({"mirror": True}, "mirror was False"),
        ({"backbone": tiny.backbone(mean=(0, 0, 0))}, "mean was"),
        ({"data": tiny.splits() | {"train": tiny.splits()["test"]}}, "training_data was"),
    ],
)
def test_resuming_something_else_names_the_difference(changes, message, tmp_path):
    stopped("features", tmp_path)
    with pytest.raises(hm.InputError, match=message):
        run("features", tmp_path, resume=True, **changes)


def test_a_damaged_checkpoint_is_refused(tmp_path):
    stopped("features", tmp_path)
    tiny.zero_a_page(tmp_path / "checkpoint.safetensors")
    with pytest.raises(hm.InputError, match="checksum"):
        run("features", tmp_path, resume=True)


def test_the_output_folder_is_guarded(tmp_path):
    stopped("features", tmp_path)
    with pytest.raises(hm.InputError, match=r"unfinished run.*--resume"):
        run("features", tmp_path)
    with pytest.raises(hm.InputError, match="unfinished run"):
        hm.load(tmp_path)
    finished = run("features", tmp_path, resume=True)
    saved = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(hm.InputError, match="not empty"):
        run("features", tmp_path)
    with pytest.raises(hm.InputError, match="seed was"):
        run("features", tmp_path, resume=True, seed=1)
    with pytest.raises(hm.InputError, match="is a file"):
        run("features", tmp_path / "config.json" / "below")
    tiny.assert_same_weights(run("features", tmp_path, resume=True, callback=pytest.fail), finished)
    stopped("features", tmp_path, overwrite=True, seed=1)
    assert (tmp_path / "model.safetensors").read_bytes() == saved
    assert run("features", tmp_path, resume=True, seed=1).history["settings"]["seed"] == 1


def test_overwrite_and_resume_together_replace_another_run_and_continue_their_own(tmp_path):
    stopped("features", tmp_path)
    stopped("features", tmp_path, seed=1, overwrite=True, resume=True)
    records = []
    resumed = run("features", tmp_path, seed=1, overwrite=True, resume=True, callback=records.append)
    assert records[0]["step"] == 3
    tiny.assert_same_weights(resumed, run("features", seed=1))


@pytest.mark.parametrize(
    "files",
    [
        {"model.safetensors": "theirs"},
        {"model.safetensors": "theirs", "metrics.jsonl": ""},
        {"metrics.jsonl": '{"step": 1, "loss": 2.5}\n'},
    ],
)
def test_resume_does_not_take_over_a_strangers_files(files, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(hm.InputError, match="not empty"):
        run("features", tmp_path, resume=True)
