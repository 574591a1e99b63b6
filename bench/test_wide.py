"""Every detector, learner, interface and reader at extreme shapes. There is no baseline."""

import json
import pickle
import shutil
import time
from functools import cache, partial

import numpy as np
import pytest
from PIL import Image

import hypermix_fast as hm
from bench.assets import SIZE, clustered_features
from bench.timing import cli
from hypermix_fast.data import synthetic_images
from hypermix_fast.models.heads import HEADS

SHAPES = {
    "5-way 5-shot": {},
    "1 shot": {"n_shot": 1},
    "50 shots": {"n_shot": 50},
    "2 ways": {"n_way": 2},
    "100 ways": {"n_way": 100},
    "224 px": {"image_size": 224},
    "1 episode": {"episodes": 1},
    "100,000 episodes": {"episodes": 100_000},
}
ON_FEATURES = [
    *(f"detector {name}" for name in ("msp", "top_logit", "entropy", "energy", "pnml")),
    *(f"head {name}" for name in ("residual", "mlp", "protonet", "finetune")),
]
_FLAGS = {"n_shot": "--shots", "n_way": "--ways", "episodes": "--episodes", "image_size": "--image-size"}


def options_of(shape, machine):
    if machine.smoke and shape != "1 episode":
        pytest.skip("a smoke run takes one shape")
    return dict(SHAPES[shape])


def folder_for(options, assets):
    if assets.smoke:
        return assets.pngs(8, 20)
    return assets.pngs(130, 8) if options.get("n_way") == 100 else assets.pngs(20, 60)


@cache
def features_for(ways):
    return clustered_features(*((130, 8) if ways == 100 else (20, 60)))


def time_what_fits(timer, feature, shape, run, wanted):
    """Time as many of the wanted episodes as take a moment. The page says how many that was."""
    episodes, limit = 1, 0.3 if wanted > 1000 else 0.05
    assert np.isfinite(run(episodes=1).auroc.mean)
    while episodes < wanted:
        start = time.perf_counter()
        run(episodes=episodes)
        if time.perf_counter() - start > limit:
            break
        episodes = min(wanted, 10 * episodes if episodes < 10_000 else wanted)
    timer.slow(f"wide {feature}", shape, lambda: run(episodes=episodes), episodes=episodes)


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if "px" not in shape])
@pytest.mark.parametrize("feature", ON_FEATURES)
def test_on_features(timer, machine, feature, shape):
    options, (kind, name) = options_of(shape, machine), feature.split()
    wanted = options.pop("episodes", 1000)
    options[kind] = HEADS[name](640).eval() if kind == "head" else name
    run = partial(hm.evaluate_features, *features_for(options.get("n_way")), device="cpu", **options)
    time_what_fits(timer, feature, shape, run, wanted)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("detector", ["dm", "odin"])
def test_on_images(timer, machine, assets, detector, shape):
    options = options_of(shape, machine)
    if (detector, shape) == ("dm", "1 shot"):
        pytest.skip("DM needs two shots")
    wanted, images = options.pop("episodes", 100), hm.open_split(folder_for(options, assets), "test")
    run = partial(hm.evaluate, assets.model("small"), images, detector=detector, **options)
    time_what_fits(timer, f"detector {detector}", shape, run, wanted)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("interface", ["Python, saved", "Python, exported", "CLI, exported", "CLI, saved"])
def test_interfaces(timer, machine, assets, interface, shape):
    options = options_of(shape, machine)
    if machine.smoke and interface.startswith("CLI"):
        pytest.skip("a smoke run starts few processes")
    size, folder = options.get("image_size", SIZE), folder_for(options, assets)
    options.setdefault("episodes", 2 if size > SIZE else 10)
    model = assets.exported("small", size=size) if "exported" in interface else assets.saved("small", size)

    def run():
        if interface.startswith("Python"):
            return hm.evaluate(model, folder, device="cpu", **options).to_dict()
        flags = [part for name, value in options.items() for part in (_FLAGS[name], value)]
        return json.loads(cli("evaluate", model, folder, *flags, "--json", "--device", "cpu"))

    report = timer.slow(f"wide {interface}", shape, run, episodes=options["episodes"])
    assert report["episodes"] == options["episodes"]
    assert ("onnxruntime" in report["engine"]) == ("exported" in interface)


def photos(path, pictures, size):
    (path / "photos").mkdir(parents=True)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).resize(size).save(path / "photos" / f"{number}.jpg", quality=90)
    return path


def as_csv(path, source):
    shutil.copytree(source, path / "images")
    rows = [f"{file.parent.name},{file.name}" for file in sorted(source.glob("*/*.png"))]
    (path / "test.csv").write_text("\n".join(["class_name,image_name", *rows]))
    return path


def as_pickle(path, pixels, labels):
    path.mkdir()
    (path / "test.pickle").write_bytes(pickle.dumps({"data": pixels, "labels": labels.tolist()}))
    return path


@pytest.mark.parametrize("size", [SIZE, 224], ids="{} px".format)
@pytest.mark.parametrize("reader", ["PNG", "JPEG", "12 MP JPEG", "zip", "CSV", "pickle", "array"])
def test_readers(timer, machine, assets, reader, size, tmp_path, monkeypatch):
    """Open and decode. An item is an image."""
    if machine.smoke and size > SIZE:
        pytest.skip("a smoke run takes one shape")
    if reader == "CSV":
        pytest.importorskip("chardet")
    monkeypatch.setenv("HYPERMIX_FAST_CACHE", str(tmp_path / "cache"))
    classes = machine.size((20, 60 if size == SIZE else 10), (8, 20))
    source, images, path = assets.pngs(*classes), synthetic_images(*classes), tmp_path / "data"
    pixels = images.load_all(SIZE)
    data = {
        "PNG": lambda: source,
        "JPEG": lambda: photos(path, pixels[: machine.size(100, 2)], (500, 375)),
        "12 MP JPEG": lambda: photos(path, pixels[: machine.size(4, 1)], (4000, 3000)),
        "zip": lambda: shutil.make_archive(path, "zip", source),
        "CSV": lambda: as_csv(path, source),
        "pickle": lambda: as_pickle(path, pixels, images.labels),
        "array": lambda: hm.ImageSet.from_arrays(pixels, images.labels),
    }[reader]()
    count = len(list(path.glob("*/*.jpg"))) or len(pixels)
    found = timer.slow(
        f"reader {reader}", f"{size} px", lambda: hm.open_split(data, "test").load_all(size), items=count
    )
    assert found.shape == (count, size, size, 3)
    if "JPEG" not in reader and size == SIZE:
        np.testing.assert_array_equal(found, pixels)
