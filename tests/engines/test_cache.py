"""The feature cache gives what the model would, and embeds only what it has not seen."""

import os
import pickle
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import hypermix_fast as hm
from hypermix_fast.engines.cache import LIMIT_VARIABLE, FeatureCache
from hypermix_fast.engines.engine import open_engine
from tests import tiny

OLD = Path(__file__).parents[1] / "formats" / "1"
PIXELS = tiny.splits()["val"].load(range(12), tiny.SIZE)


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERMIX_FAST_CACHE", str(tmp_path))
    monkeypatch.delenv(LIMIT_VARIABLE, raising=False)
    return tmp_path / "features" / "features.sqlite"


def query(file, text):
    with closing(sqlite3.connect(file)) as database, database:
        return database.execute(text).fetchall()


def cached(model, **options):
    engine = open_engine(model, device="cpu", **options)
    engine.use_cache()
    return engine


def flat(images):
    return images.reshape(len(images), -1).astype(np.float32)


@pytest.mark.parametrize(("kind", "method"), [("model", "_embed"), ("export", "_embed_on_cpu")])
def test_a_second_run_embeds_only_new_images(kind, method, file):
    wanted = open_engine(OLD / kind, device="cpu").embed(PIXELS)
    assert not file.exists()
    cached(OLD / kind).embed(PIXELS[::2])
    engine = pickle.loads(pickle.dumps(cached(OLD / kind)))
    with mock.patch.object(engine, method, wraps=getattr(engine, method)) as embed:
        for _ in range(2):
            np.testing.assert_allclose(engine.embed(PIXELS), wanted, atol=1e-5)
    np.testing.assert_array_equal(*(call.args[0] for call in embed.call_args_list), PIXELS[1::2])
    assert os.name == "nt" or (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (
        0o600,
        0o700,
    )


def test_all_that_changes_the_features_changes_the_key_and_the_head_does_not(file):
    nudged, recounted = tiny.backbone(), tiny.backbone()
    with torch.no_grad():
        next(nudged.parameters())[0, 0, 0, 0] += 1
        recounted.network.blocks[0].bn1.running_mean += 1
    options = [{}, {"mirror": True}, {"stages": 2}, {"mean": (0.5, 0.5, 0.5)}]
    models = [nudged, recounted, *(tiny.backbone(**option) for option in options)]
    for model, precision in [*((model, None) for model in models), (tiny.backbone(), "bf16")]:
        wanted = open_engine(model, device="cpu", precision=precision).embed(PIXELS[:1])
        np.testing.assert_array_equal(cached(model, precision=precision).embed(PIXELS[:1]), wanted)
    cached(tiny.model("mlp")).embed(PIXELS[:1])
    assert query(file, "SELECT count(*) FROM features") == [(7,)]


def test_it_is_off_for_a_users_own_network_and_at_a_limit_of_zero(file, monkeypatch):
    cached(tiny.Conv2(), image_size=tiny.SIZE).embed(PIXELS)
    cached(type("Own", (hm.Backbone,), {"__module__": __name__})(tiny.backbone().network, tiny.SIZE)).embed(
        PIXELS
    )
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    for kind in ("model", "export"):
        cached(OLD / kind).embed(PIXELS)
    assert not file.parent.exists()
    monkeypatch.setenv(LIMIT_VARIABLE, "1GB")
    with pytest.raises(hm.InputError, match="whole number of megabytes"):
        cached(OLD / "model")


def test_it_is_bounded_and_drops_the_least_recently_used(file, monkeypatch):
    monkeypatch.setenv(LIMIT_VARIABLE, "1")
    images, cache = np.random.default_rng(0).integers(0, 256, (30, 20, 768), np.uint8), FeatureCache()
    embed = mock.Mock(wraps=flat)
    for part in images:
        cache.through(embed, images[0], 768), cache.through(embed, part, 768)
    assert embed.call_count == 30 and 0.8e6 < file.stat().st_size < 1.2e6
    cache.through(embed, images[-1], 768), cache.through(embed, images[1], 768)
    assert embed.call_count == 31


def test_damage_costs_only_time(file):
    FeatureCache().through(flat, PIXELS, 768)
    query(file, "UPDATE features SET value = zeroblob(3072)")
    np.testing.assert_array_equal(FeatureCache().through(flat, PIXELS, 768), flat(PIXELS))
    file.write_bytes(b"not a database" * 100)
    with pytest.warns(UserWarning, match="without the feature cache"):
        np.testing.assert_array_equal(FeatureCache().through(flat, PIXELS, 768), flat(PIXELS))
    FeatureCache().through(flat, PIXELS, 768)
    assert query(file, "SELECT count(*) FROM features") == [(12,)]


@pytest.mark.filterwarnings("error")
def test_many_connections_share_it():
    def work(seed):
        images = np.random.default_rng(seed).choice(PIXELS, 5)
        np.testing.assert_array_equal(FeatureCache(seed % 2).through(flat, images, 768), flat(images))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(16)))
