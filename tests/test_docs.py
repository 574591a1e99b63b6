"""The commands and the Python of the README and the docs run, with a tiny model in place of timm's."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import hypermix_fast as hm
from hypermix_fast.cli import app, prediction
from hypermix_fast.data import write_class_folders
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
}
BLOCK = re.compile(r"(?s)```(sh|python)\n(.*?)```")
# What each page's examples must leave behind.
WRITTEN = {
    "README.md": ["report.html", "onnx/classifier.onnx", "model/model.safetensors"],
    "guide.md": ["classifier/classifier.npz", "report.html", "sorted", "onnx/classifier.onnx"],
    "training.md": ["model/model.safetensors"],
    "predict.md": ["sheet.html", "my-classifier/classifier.npz"],
    "integration.md": ["own-model/config.json"],
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    tiny.write_splits(folder / "DATA")
    tiny.model("cosine").save(folder / "tiny")
    images = tiny.splits()["test"]
    write_class_folders(images.select(range(0, 96, 4)), folder / "pool", tiny.SIZE)
    for source, name in zip(
        sorted((folder / "pool").iterdir()),
        ["photos/bolt", "photos/nut", "new-photos", "other-photos"],
        strict=True,
    ):
        shutil.copytree(source, folder / name)
    write_class_folders(images.select(range(1, 48, 4)), folder / "more-photos", tiny.SIZE)
    write_class_folders(images.select(range(2, 72, 4)), folder / "fresh", tiny.SIZE)
    for source, name in zip(sorted((folder / "fresh").iterdir()), ["bolt", "nut", "washer"], strict=True):
        shutil.copytree(source, folder / "test-photos" / name)
    write_class_folders(images.select(range(3, 24, 4)), folder / "extra-photos", tiny.SIZE)
    for source, name in zip(
        folder.glob("pool/*/*"), ["bolt1", "bolt2", "nut1", "new1", "new2"], strict=False
    ):
        shutil.copy(source, folder / f"{name}.jpg")
    return folder


@pytest.mark.parametrize("name", sorted(name for name, text in PAGES.items() if BLOCK.search(text)))
def test_a_pages_examples_run(name, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "here"))
    if name == "evaluation.md":
        shutil.copytree("tiny", "model")
    if name == "export.md":
        hm.export_onnx("tiny", "onnx", support="photos")
    monkeypatch.setattr(prediction, "DEFAULT_MODEL", "tiny")
    variables = {}
    for language, code in BLOCK.findall(re.sub(r"timm:[\w.]+", "tiny", PAGES[name])):
        if language == "python":
            exec(code, variables)
            continue
        for words in filter(None, (shlex.split(line, comments=True) for line in code.splitlines())):
            # CI itself runs the install, the tests, the benchmarks and the demo.
            if words[0] == "hypermix-fast":
                brief = ["--steps", "8"] if words[1] == "train" else []
                result = CliRunner().invoke(app, words[1:] + brief)
                assert result.exit_code == 0, (words, result.exception)
    assert all(Path(file).exists() for file in WRITTEN.get(name, []))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    folder = ROOT if (ROOT / name).exists() else ROOT / "docs"
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", PAGES[name])
    assert [target for target in targets if not (folder / target).exists()] == []


def test_the_api_page_lists_every_public_name():
    assert [name for name in hm.__all__ if f"`{name}" not in PAGES["api.md"]] == []
