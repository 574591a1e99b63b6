import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hypermix_fast as hm
from hypermix_fast import cli
from tests import tiny


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tiny.write_splits(tmp_path_factory.mktemp("data"))


@pytest.fixture
def command(monkeypatch, capsys, tmp_path, data):
    """Run the real entry point in this process, in an empty folder. Gives its exit status and output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.signal, "signal", lambda *_: cli.signal.SIG_DFL)
    monkeypatch.setattr(cli, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(cli, "collect_garbage_rarely", lambda: None)

    def run(line):
        monkeypatch.setattr(
            sys, "argv", ["hypermix-fast", *(str(data) if a == "DATA" else a for a in line.split())]
        )
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, capsys.readouterr().out

    return run


def test_from_images_to_onnx_runtime_figures(command):
    for line in [
        "pretrain DATA --out backbone --epochs 2 --batch-size 60 --no-mirror",
        "train DATA --backbone backbone --steps 8 --out model",
        "export model --out onnx",
    ]:
        assert command(line)[0] == 0
    saved, exported = (
        json.loads(command(f"evaluate {name} DATA --json --device cpu")[1]) for name in ("model", "onnx")
    )
    assert (saved["engine"], exported["engine"]) == ("torch cpu", "onnxruntime CPUExecutionProvider")
    assert saved["episodes"] == 400 and saved["seconds"] > 0 and saved["accuracy"]["mean"] > 40
    for metric in ("accuracy", "auroc", "fpr90"):
        assert exported[metric] == pytest.approx(saved[metric], abs=0.1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train missing --backbone resnet12 --out out", "missing"),
        ("train DATA --backbone resnet13 --out out", "no such backbone: resnet13"),
        ("train DATA --backbone resnet12 --out out --shots 40", "has 24 images"),
        ("pretrain DATA --out out --preset fastest", "quick, best, record, paper"),
        ("pretrain DATA --out out --epochs 0", "epochs must be between"),
        ("pretrain DATA --out out --epochs inf", "epochs must be between"),
        ("pretrain DATA --out out --device meta", "not available"),
        ("export missing --out out --keep 0.8", "pass --support"),
        ("evaluate missing DATA --replay episodes.jsonl --ways 3", "leave out the options"),
        ("pretrain DATA --out out --learning-rate 1e38 --epochs 3", "at step"),
        ("evaluate missing DATA", "no such model folder: missing"),
        ("evaluate \x1b[2Jx DATA", "folder: \\x1b[2Jx"),
        ("evaluate DATA DATA", "not a model folder"),
        ("export missing --out out", "no such model folder"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(command, tmp_path, line, message):
    status, output = command(line)
    assert status.startswith("error: ") and message in status and not output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("work", "message"),
    [(lambda: torch.empty(2**50), "allocate memory"), (lambda: __import__("absent"), "needs absent")],
)
def test_a_full_memory_or_a_missing_package_gets_one_line(command, monkeypatch, work, message):
    monkeypatch.setattr(hm, "evaluate", lambda *_, **__: work())
    assert message in command("evaluate model DATA")[0]


def test_import_and_help_load_no_heavy_library():
    script = "import runpy, sys\ntry: runpy.run_module('hypermix_fast')\nfinally: print(*sys.modules)"
    root = Path(__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-c", script, "--help"], cwd=root, capture_output=True, text=True, check=True
    )
    assert "evaluate" in done.stdout
    assert not {"torch", "numpy", "onnxruntime", "triton"} & set(done.stdout.splitlines()[-1].split())


def test_every_public_name_imports():
    assert all(getattr(hm, name).__name__ == name for name in hm.__all__)
    assert not hasattr(hm, "nothing")
