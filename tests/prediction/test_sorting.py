import json

import pytest

from hypermix_fast.prediction.sorting import Sorter
from tests.prediction.pages import run


def tree(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


@pytest.fixture
def saved(classifier, tmp_path):
    classifier.save(tmp_path / "saved")
    return tmp_path / "saved"


def test_photos_with_one_name_are_all_kept_and_a_rerun_adds_nothing(saved, write, tmp_path):
    photos = [write(tmp_path / "new" / str(seed), "red", 1, seed)[0] for seed in (1, 2)]
    (other,) = write(tmp_path / "new", "other", 1)
    (tmp_path / "sorted" / "red").mkdir(parents=True)
    (tmp_path / "sorted" / "red" / "red0.png").write_bytes(b"mine")
    before = tree(tmp_path / "new")
    expected = {"red/red0.png": b"mine", "_unknown/other0.png": other.read_bytes()}
    expected |= {f"red/red0 ({number}).png": path.read_bytes() for number, path in enumerate(photos, 2)}
    for summary in ("sorted: 3", "sorted: 0. Already there: 3"):
        assert summary in run("predict", saved, tmp_path / "new", "--sort-into", tmp_path / "sorted").stderr
        assert tree(tmp_path / "sorted") == expected
    assert tree(tmp_path / "new") == before


@pytest.mark.parametrize("inside", ["", "sorted"])
def test_copies_inside_the_queries_are_not_labelled_again(saved, write, tmp_path, inside):
    photos = write(tmp_path / "new", "red", 2, seed=1)
    for _ in range(2):
        lines = run(
            "predict", saved, tmp_path / "new", "--sort-into", tmp_path / "new" / inside, "--json"
        ).stdout
        assert [json.loads(line)["path"] for line in lines.splitlines()] == list(map(str, photos))
        assert len(tree(tmp_path / "new")) == 4


def test_a_photo_that_was_moved_by_hand_stays_there(write, tmp_path):
    (photo,) = write(tmp_path, "red", 1)
    Sorter(tmp_path / "sorted", ["a", "b"]).add(photo, "b")
    (sorter := Sorter(tmp_path / "sorted", ["a", "b"])).add(photo, "a")
    assert list(tree(tmp_path / "sorted")) == ["b/red0.png"]
    assert "Left in another class's folder: 1" in str(sorter)


def test_every_class_gets_its_own_folder_inside(write, tmp_path):
    folders = {"a/b": "a/b", "..": "__", "../up": "__/up", "/root": "_/root", "C:\\x": "C__x", "nul": "_nul"}
    folders |= {
        "x?": "x_ (2)",
        "x_": "x_",
        "A": "A",
        "a": "a (2)",
        "_unknown": "_unknown",
        "é" * 300: "é" * 100,
    }
    sorter = Sorter(tmp_path / "in" / "sorted", list(folders))
    folders[None] = "_unknown (2)"
    photos = write(tmp_path / "new", "red", len(folders))
    for photo, label in zip(photos, folders, strict=True):
        sorter.add(photo, label)
    for photo, folder in zip(photos, folders.values(), strict=True):
        assert (tmp_path / "in" / "sorted" / folder / photo.name).is_file()
    assert len(tree(tmp_path)) == 2 * len(photos)
