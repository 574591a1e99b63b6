"""Each command as a whole process, on 1,200 generated images and a small network."""

import shutil

import pytest

from bench.timing import cli

COMMANDS = {
    "predict, exported": "predict {exported} --support {support} {data} --json",
    "predict, saved": "predict {saved} --support {support} {data} --json",
    "doctor": "doctor",
    "pretrain, 1 epoch": "pretrain {data} --epochs 1 --out {out}",
    "train, 100 steps": "train {data} --backbone {saved} --steps 100 --out {out}",
    "export": "export {saved} --out {out}",
    "demo": "demo",
    "reproduce, default model": "reproduce {splits} --backbone {saved} --default-only --steps 20 --out {out}",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_commands(timer, machine, assets, name, tmp_path):
    if machine.smoke and name != "predict, exported":
        pytest.skip("a smoke run starts few processes")
    classes, per_class = machine.size((60, 20), (8, 20))
    paths = {"data": assets.pngs(classes, per_class), "support": assets.pngs(5, 5), "out": tmp_path / "out"}
    paths |= {"saved": assets.saved("small"), "exported": assets.exported("small")}
    if "{splits}" in COMMANDS[name]:
        for number, folder in enumerate(sorted(paths["data"].iterdir())):
            shutil.copytree(folder, tmp_path / "splits" / ("train", "val", "test")[number % 3] / folder.name)
        paths["splits"] = tmp_path / "splits"
    arguments = [part.format(**paths) for part in COMMANDS[name].split()]
    printed = timer.slow(f"command {name}", "ours", lambda: cli(*arguments, "--device", "cpu"))
    if name.startswith("predict"):
        assert len(printed.splitlines()) == classes * per_class
    assert paths["out"].exists() == ("{out}" in COMMANDS[name])
