import json
import shutil

import numpy as np
import pytest
from PIL import Image

import hypermix_fast as hm
from hypermix_fast.data import synthetic_images, write_class_folders
from hypermix_fast.data.images.identity import hashes_from_text
from hypermix_fast.evaluation.copies import CopiesApart
from hypermix_fast.evaluation.protocols import MetaTest, Sampled
from tests import tiny


@pytest.fixture(scope="module")
def doubled(tmp_path_factory):
    """Each picture as a PNG and as a larger JPEG."""
    folder = tmp_path_factory.mktemp("doubled") / "data"
    write_class_folders(synthetic_images(7, 10, 48), folder, 48)
    for path in list(folder.glob("*/*.png")):
        Image.open(path).resize((96, 96)).save(path.with_suffix(".jpg"), quality=85)
    return folder


def pictures(line):
    episode = json.loads(line)
    return [name[:-4] for part in episode.values() for name in np.ravel(part)]


def test_copies_never_meet_and_are_counted(doubled, tmp_path):
    report = hm.evaluate(tiny.model(), doubled, episodes=60, save_episodes=tmp_path / "many")
    lines = (tmp_path / "many").read_text().splitlines()
    assert [len(set(pictures(line))) for line in lines] == [45] * 60
    assert report.to_dict()["copies"] == 70
    assert "copies of another: 70" in str(report)
    hm.evaluate(tiny.model(), doubled, episodes=2, save_episodes=tmp_path / "few")
    assert (tmp_path / "few").read_text().splitlines() == lines[:2]


def test_a_replay_whose_queries_are_its_support_is_mended(tmp_path):
    data, path = tiny.splits(), tmp_path / "episodes"
    hm.evaluate(tiny.model(), data, episodes=5, save_episodes=path)
    episodes = [json.loads(line) for line in path.read_text().splitlines()]
    lines = [json.dumps(each | {"known": [row[:2] for row in each["support"]]}) for each in episodes]
    path.write_text("\n".join(lines))
    report = hm.evaluate(tiny.model(), data, replay=path, save_episodes=tmp_path / "run")
    assert report.settings["replaced_images"] >= 50
    for episode in map(json.loads, (tmp_path / "run").read_text().splitlines()):
        assert not set(np.ravel(episode["support"])) & set(np.ravel(episode["known"]))


def test_a_class_of_copies_is_named(doubled):
    with pytest.raises(hm.InputError, match=r"too few different pictures.* 20 images show 10"):
        hm.evaluate(tiny.model(), doubled, n_shot=9, n_way=2, episodes=20)


@pytest.mark.parametrize("test", [MetaTest(), MetaTest(noise=0.4, n_way=3), MetaTest(outliers="ine-ine")])
def test_only_repeats_change_and_each_keeps_its_class(test):
    images, rng = tiny.splits()["test"], np.random.default_rng(0)
    groups = np.arange(len(images))
    groups[rng.integers(len(images), size=60)] = rng.integers(len(images), size=60)
    source = Sampled(test, 300, images.labels)
    apart = CopiesApart(source, images, groups)
    (before,), (after,) = ([block.flat() for block in blocks] for blocks in (source, apart))
    clean = np.array([len(set(row)) == len(row) for row in groups[before]])
    assert 0 < clean.sum() < 300 and (before[clean] == after[clean]).all()
    assert all(len(set(row)) == len(row) for row in groups[after])
    assert (images.labels[before] == images.labels[after]).all()
    assert apart.replaced == (before != after).sum()


def test_unnamed_classes_are_told_by_their_pictures():
    def arrays(split):
        return tiny.splits()[split].load_all(tiny.SIZE), tiny.splits()[split].labels

    model = hm.train({"train": arrays("train"), "val": arrays("val")}, tiny.backbone(), steps=0)
    assert hm.evaluate(model, arrays("test"), episodes=20).settings["novel_classes"]
    images, labels = arrays("train")
    report = hm.evaluate(model, (images.repeat(3, 1).repeat(3, 2), labels + 100), head="cosine")
    trained = len(hashes_from_text(model.history["training_images"]))
    assert (report.settings["novel_classes"], report.settings["training_images"]) == (False, trained)


def test_classes_under_other_names_are_told_by_their_pictures(tmp_path):
    write_class_folders(synthetic_images(12, 24, tiny.SIZE), tmp_path / "root" / "set", tiny.SIZE)
    model = hm.train(tmp_path / "root" / "set", tiny.backbone(), steps=0)
    shutil.move(tmp_path / "root" / "set", tmp_path / "root" / "moved")
    assert not hm.evaluate(model, tmp_path / "root", episodes=20).settings["novel_classes"]
