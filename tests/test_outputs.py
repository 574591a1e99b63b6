"""Every command writes through `claim` and `atomic`: we delete only what we wrote."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hypermix_fast as hm
from hypermix_fast.common.files import atomic, write_json
from hypermix_fast.common.outputs import claim, own_files
from tests import tiny

ROOT = Path(__file__).parents[1]
SAVED = ROOT / "tests" / "formats" / "1"
HOLDER = """
import sys
from hypermix_fast.common.outputs import claim
with claim(sys.argv[1]) as output, output.replace("config.json") as scratch:
    (scratch / "half").write_text("written")
    print("holding", flush=True)
    input()
"""


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", ["model", "checkpoint", "classifier", "export"])
def test_all_of_our_old_files_go_and_the_users_stay(kind, tmp_path):
    folder = shutil.copytree(SAVED / kind, tmp_path / "out")
    assert own_files(folder) == {path.name for path in folder.iterdir()}
    theirs = {"notes.txt", "classifier.onnx", ".partial-download"}
    for name in theirs:
        (folder / name).write_text("mine")
    shutil.copy(SAVED / "export" / "backbone.onnx", folder / "kept.onnx")
    with pytest.raises(hm.InputError, match="is not empty"):
        tiny.model().save(folder)
    tiny.model().save(folder, overwrite=True)
    assert {path.name for path in folder.iterdir()} == {
        "config.json",
        "model.safetensors",
        "kept.onnx",
        *theirs,
    }


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_another_programs_file_is_never_replaced(name, tmp_path):
    (tmp_path / name).write_text('{"library": "transformers"}')
    before = contents(tmp_path)
    with pytest.raises(hm.InputError, match=f"{name} was not written by hypermix-fast"):
        tiny.model().save(tmp_path, overwrite=True)
    assert contents(tmp_path) == before


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as holder:
        holder.stdout.readline()
        with pytest.raises(hm.InputError, match="another command is writing"):
            tiny.model().save(tmp_path, overwrite=True)
        write_json(tmp_path / "beside.json", 1)
        (tmp_path / "beside.json").unlink()
        assert len(list(tmp_path.glob("*/half"))) == 1
        holder.kill()
    tiny.model().save(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_threads_are_refused_too(tmp_path):
    with claim(tmp_path / "a" / "b"), ThreadPoolExecutor() as pool:
        for _ in range(2):  # A refusal must not release the first claim.
            error = pool.submit(tiny.model().save, tmp_path / "a" / "b").exception()
            assert "another command is writing" in str(error)
    assert not list(tmp_path.iterdir())


def test_many_writers_of_single_files_share_a_folder(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: write_json(tmp_path / str(number), number), range(64)))
    assert contents(tmp_path) == {Path(str(number)): f"{number}\n".encode() for number in range(64)}


def test_a_failed_write_changes_nothing(tmp_path):
    write_json(tmp_path / "file", 1)
    before = contents(tmp_path)
    for path in tmp_path / "file", tmp_path / "new" / "file":
        with pytest.raises(ZeroDivisionError), atomic(path) as scratch:
            scratch.write_text(str(1 / 0))
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()


def test_reproduce_leaves_a_folder_named_work_alone(tmp_path):
    data = tiny.write_splits(tmp_path / "work")
    (data / "train").rename(data / "training")
    before = contents(tmp_path)
    with pytest.raises(hm.InputError, match="is not empty"):
        hm.reproduce(data, tmp_path, backbone=tiny.backbone(), default_only=True, episodes=2)
    assert contents(tmp_path) == before
