"""`EpisodeScorer`: its answers, its errors, and what it needs to run."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from hypermix_fast.common.errors import InputError
from hypermix_fast.data import write_class_folders
from hypermix_fast.engines.onnx import scorer as scorer_module
from hypermix_fast.engines.onnx import serving
from hypermix_fast.engines.onnx.scorer import EpisodeScorer
from hypermix_fast.engines.protocol import Engine
from hypermix_fast.models.copies import eval_view

CLOSE = {"rtol": 1e-4, "atol": 1e-3}


@pytest.fixture(scope="module")
def scorer(exports):
    return EpisodeScorer(exports.folder("average"), exact=True)


@pytest.fixture(scope="module")
def pixels(exports):
    return exports.pixels(exports.model("average"))


@pytest.fixture(scope="module")
def in_torch(exports):
    """One episode's logits [Q, N], from the model itself."""

    def logits(*episode):
        model = eval_view(exports.model("average"))
        return model(*(torch.tensor(part)[None] for part in episode))[0].numpy()

    return logits


def test_it_is_an_engine_and_says_what_runs(exports, scorer):
    assert isinstance(scorer, Engine)
    assert EpisodeScorer(exports.folder("average"), device="cpu").name == "onnxruntime CPUExecutionProvider"


@pytest.mark.parametrize("group", [1024, 30])
def test_ragged_episodes_score_as_each_does_alone(scorer, pixels, in_torch, monkeypatch, group):
    monkeypatch.setattr(serving, "_GROUP_IMAGES", group)
    monkeypatch.setattr(serving, "chunk_size", lambda *_: 1)
    random, names = np.random.default_rng(0), np.array(["ant", "bee", "cat", "dog"])
    sizes = [(1, 1, 1), (9, 4, 2), (3, 2, 0), (5, 3, 7), (2, 2, 3)]
    support, queries = ([random.choice(pixels, size[i], replace=False) for size in sizes] for i in (0, 2))
    labels = [random.permutation(np.arange(shots) % ways) for shots, ways, _ in sizes]
    logits, predictions = scorer.score(support, [names[part] for part in labels], queries, "logits")
    assert [part.shape for part in logits] == [(asked, ways) for _, ways, asked in sizes]
    for row in (0, 1, 3, 4):
        wanted = in_torch(support[row], labels[row], queries[row])
        np.testing.assert_allclose(logits[row], wanted, **CLOSE)
        assert predictions[row].tolist() == names[wanted.argmax(1)].tolist()


def test_arrays_give_arrays(scorer, pixels, in_torch):
    support, queries = pixels[:12].reshape(3, 4, 16, 16, 3), pixels[12:18].reshape(3, 2, 16, 16, 3)
    soft = np.random.default_rng(0).dirichlet([1, 1, 1], (3, 4)).astype(np.float32)
    scores, predictions = scorer.score(torch.from_numpy(support), torch.from_numpy(soft), queries)
    wanted = np.stack([in_torch(*episode) for episode in zip(support, soft, queries, strict=True)])
    np.testing.assert_allclose(scores, wanted.max(-1), **CLOSE)
    np.testing.assert_array_equal(predictions, wanted.argmax(-1))
    logits, _ = scorer.score(support, [[0, 0, 0, 0], [0, 1, 2, 3], [0, 0, 1, 1]], queries, "logits")
    assert np.isfinite(logits).sum((1, 2)).tolist() == [2, 8, 4]


def test_a_fixed_support_set_scores_an_endless_stream(scorer, pixels, in_torch):
    fixed = scorer.with_support(pixels[:40:4], [7, 7, 3, 3, 3, 9, 9, 9, 9, 9])
    wanted = in_torch(pixels[:40:4], [1, 1, 0, 0, 0, 2, 2, 2, 2, 2], pixels[:21])
    endless = (pixels[row % len(pixels)] for row in count())
    streamed = zip(*islice(fixed.stream(endless, batch_size=4), 21), strict=True)
    for scores, labels in (streamed, fixed.score(pixels[:21])):
        np.testing.assert_allclose(scores, wanted.max(1), **CLOSE)
        np.testing.assert_array_equal(labels, np.array([3, 7, 9])[wanted.argmax(1)])
    assert [part.shape for part in fixed.score([], "logits")] == [(0, 3), (0,)]
    with pytest.raises(InputError, match=r"missing\.png"):
        fixed.score([pixels[0], "missing.png"])


def test_a_support_set_and_its_queries_may_be_folders(exports, scorer, tmp_path):
    write_class_folders(exports.images.select(np.arange(0, 24, 4)), tmp_path, 16)
    paths = sorted(tmp_path.rglob("*.png"))
    wanted = scorer.with_support(paths, [path.parent.name for path in paths]).score(paths)
    np.testing.assert_equal(scorer.with_support(tmp_path).score(tmp_path), wanted)


def test_chunks_and_hard_labels_change_nothing(scorer, pixels, monkeypatch):
    random, table = np.random.default_rng(0), scorer.encode(scorer.embed(pixels))
    support, queries = random.integers(64, size=(5, 3, 2)), random.integers(64, size=(5, 60))
    one_hot = np.tile(np.eye(3)[[0, 0, 1, 1, 2, 2]], (5, 1, 1))
    wanted, best = scorer.score_episodes(table, support.reshape(5, 6), queries, "logits", one_hot)
    for floats in (1, 10_000):
        monkeypatch.setattr(scorer_module, "CHUNK_FLOATS", {"cpu": floats, "cuda": floats})
        got = scorer.score_episodes(table, support.astype(np.uint8), np.asfortranarray(queries), "logits")
        np.testing.assert_allclose(got[0], wanted, **CLOSE)
        np.testing.assert_array_equal(got[1], best)
    assert scorer.score_episodes(table, support[:0], queries[:0], "msp")[0].shape == (0, 60)


def test_float_images_are_rounded(scorer, pixels):
    np.testing.assert_array_equal(scorer.embed(pixels[:2] - 0.4), scorer.embed(pixels[:2]))
    assert scorer.embed(pixels[:0]).shape == (0, 64)


def test_threads_share_a_scorer(exports, pixels):
    def work(scorer, seed):
        images = np.random.default_rng(seed).choice(pixels, 6 + seed)
        return scorer.with_support(images[:4], [0, 1, 0, 1]).score(images)[0]

    shared, alone = (EpisodeScorer(exports.folder("average"), threads=1) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        for seed, got in enumerate(pool.map(work, [shared] * 16, range(16))):
            np.testing.assert_array_equal(got, work(alone, seed))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, t, x: s.embed(x[:, :8]), r"shape \[n, 16, 16, 3\]"),
        (lambda s, t, x: s.embed(x * np.nan), "0..255"),
        (lambda s, t, x: s.embed(x + 256.0), "0..255"),
        (lambda s, t, x: s.encode(np.zeros((2, 5))), r"\[n, 64\]"),
        (lambda s, t, x: s.encode(np.full((2, 64), np.nan)), "NaN"),
        (lambda s, t, x: s.score_episodes(t, [[[4]]], [[0]], "msp"), "support holds index 4"),
        (lambda s, t, x: s.score_episodes(t, [[[0]]], [[-1]], "msp"), "queries holds index -1"),
        (lambda s, t, x: s.score_episodes(t, [[[0.5]]], [[0]], "msp"), "whole numbers"),
        (lambda s, t, x: s.score_episodes(t, [[0]], [[0]], "msp"), r"\[E, N, K\]"),
        (lambda s, t, x: s.score_episodes(t, [[[0]]], [[0], [1]], "msp"), "1 episodes"),
        (
            lambda s, t, x: s.score_episodes(t, np.zeros((1, 2, 0), int), [[0]], "msp"),
            "needs a support image",
        ),
        (lambda s, t, x: s.score_episodes(t, [[[0]]], [[0]], "odin"), "must be one of"),
        (lambda s, t, x: s.score_episodes(t, [[0]], [[0]], "msp", [[1.0]]), "labels must have shape"),
        (lambda s, t, x: s.score_episodes(t, [[0]], [[0]], "msp", [[[-1.0, 2.0]]]), "not negative"),
        (lambda s, t, x: s.score_episodes(t, [[0]], [[0]], "msp", [[[0.0]]]), "no class"),
        (lambda s, t, x: s.score([x], [[0, 1]], [x]), r"episode 0: labels must be \[4\]"),
        (lambda s, t, x: s.score([x, x], [[0] * 4], [x]), "one entry for every episode"),
        (lambda s, t, x: s.score(x, [0, 0, 1, 1], x), "one image, not several"),
        (lambda s, t, x: s.with_support([], []), "no support images"),
        (lambda s, t, x: s.with_support(x, [0, 1, 1, np.nan]), "NaN"),
    ],
)
def test_bad_input_is_named(scorer, pixels, call, message):
    with pytest.raises(InputError, match=message):
        call(scorer, scorer.encode(np.ones((4, 64))), pixels[:4])


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("head.onnx", lambda content: None, "missing"),
        ("backbone.onnx", lambda content: content[:-100], "truncated"),
        ("backbone.onnx", lambda content: content[:5000] + bytes(8) + content[5008:], "damaged"),
        ("config.json", lambda content: b'{"model_type": "vit"}', "not written by hypermix-fast"),
        ("config.json", lambda content: content.replace(b'"format": ', b'"format": 9'), "upgrade"),
        ("config.json", lambda content: content.replace(b'"files"', b'"other"'), "damaged"),
    ],
)
def test_damaged_and_foreign_files_are_named(exports, pixels, tmp_path, file, damage, message):
    path = shutil.copytree(exports.folder("average"), tmp_path / "copy") / file
    content = damage(path.read_bytes())
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        EpisodeScorer(path.parent).embed(pixels[:1])


def test_the_winograd_graph_may_be_left_behind(exports, scorer, pixels, tmp_path):
    shutil.copytree(exports.folder("average"), tmp_path / "copy", ignore=shutil.ignore_patterns("*-cpu.onnx"))
    np.testing.assert_allclose(
        EpisodeScorer(tmp_path / "copy", exact=True).embed(pixels), scorer.embed(pixels), **CLOSE
    )


def test_a_batch_to_each_thread_gives_the_same_features_in_order(exports, pixels, monkeypatch):
    wanted = EpisodeScorer(exports.folder("average"), device="cpu", threads=1).embed(pixels)
    monkeypatch.setattr(scorer_module, "_CPU_PIXELS", 1)
    scorer = EpisodeScorer(exports.folder("average"), device="cpu", threads=2)
    with mock.patch.object(scorer, "graph", wraps=scorer.graph) as graph:
        got = scorer.embed(np.concatenate([pixels] * 3))
    np.testing.assert_allclose(got, np.tile(wanted, (3, 1)), **CLOSE)
    graph.assert_called_once_with("backbone-cpu.onnx", 1)


SERVER = """
import json, sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxscript", "triton", "safetensors", "timm"]))
from hypermix_fast.engines.onnx.scorer import EpisodeScorer
paths = sys.argv[2:]
scorer = EpisodeScorer(sys.argv[1], exact=True)
print(json.dumps(scorer.score([paths[:4]], [[0, 0, 1, 1]], [paths[4:]])[0][0].tolist()))
"""


def test_it_runs_without_torch(exports, scorer, tmp_path):
    write_class_folders(exports.images.select(np.arange(0, 64, 3)), tmp_path, 20)
    paths = sorted(tmp_path.rglob("*.png"))
    command = [sys.executable, "-c", SERVER, exports.folder("average"), *paths]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    wanted, _ = scorer.with_support(paths[:4], [0, 0, 1, 1]).score(paths[4:])
    np.testing.assert_allclose(json.loads(printed), wanted, **CLOSE)
