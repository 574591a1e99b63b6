"""The code for ONNX Runtime's CUDA provider. A stand-in records what it is asked, and computes on the CPU."""

import os
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from hypermix_fast import EpisodeScorer, HyperMixError, InputError
from hypermix_fast.cli.doctor import examine
from hypermix_fast.engines.engine import open_engine
from hypermix_fast.engines.onnx import cuda, fixed_batch
from hypermix_fast.engines.onnx.runtime import CPU
from tests.cuda_ops import CUDA_OPS

CLOSE = {"rtol": 1e-4, "atol": 1e-3}
OLD_EXPORT = Path(__file__).parents[1] / "formats" / "1" / "export"


@pytest.fixture
def gpu(monkeypatch, exports):
    """`sessions` are those opened on the GPU. Set `fault` to make the provider misbehave."""
    for name in ("average", "vit"):
        exports.folder(name)
    state = SimpleNamespace(sessions=[], fault=None, busy=threading.Lock())

    class Session(ort.InferenceSession):
        def __init__(self, model, options, providers, **others):
            super().__init__(model, options, [CPU], **others)
            self.file, self.threads, self.runs = getattr(model, "name", None), set(), 0
            self.cuda = None if providers[0] == CPU else providers[0][1]
            if self.cuda:
                state.sessions.append(self)
                if state.fault == "no capture" and "enable_cuda_graph" in self.cuda:
                    raise RuntimeError("not all nodes are on the GPU")

        def get_providers(self):
            return [cuda.CUDA] * (bool(self.cuda) and state.fault != "no libraries") + [CPU]

        def run_with_iobinding(self, binding):
            if self.cuda and state.fault == "no cuDNN":
                raise RuntimeError("cannot load libcudnn.so.9")
            self.threads.add(threading.get_ident())
            self.runs += 1
            if state.fault == "stale replay" and "enable_cuda_graph" in self.cuda and self.runs > 1:
                return
            assert state.busy.acquire(blocking=False), "two threads are using the GPU"
            try:
                super().run_with_iobinding(binding)
            finally:
                state.busy.release()

    make, from_numpy = ort.OrtDevice.make, ort.OrtValue.ortvalue_from_numpy
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_numpy", lambda array, *_: from_numpy(array.copy()))
    monkeypatch.setattr(ort.OrtDevice, "make", staticmethod(lambda *_: make("cpu", 0)))
    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [cuda.CUDA, CPU])
    for name in ("synchronize_inputs", "synchronize_outputs"):
        monkeypatch.setattr(ort.IOBinding, name, mock.Mock(side_effect=AssertionError("a device-wide sync")))
    monkeypatch.setattr(ort, "set_default_logger_severity", mock.Mock())
    monkeypatch.setattr(cuda, "count_gpus", lambda: 2)
    monkeypatch.setattr(cuda, "load_libraries", lambda: None)
    monkeypatch.setattr(cuda, "_first_user", None)
    monkeypatch.setattr(fixed_batch, "gpu_batch_size", lambda size: 24)
    return state


@pytest.fixture(scope="module")
def pixels(exports):
    return exports.pixels(exports.model("average"))


def backbones(gpu):
    return [session for session in gpu.sessions if session.file and session.file.startswith("backbone")]


def test_each_batch_size_gets_one_fast_session_and_buffers_made_once(exports, gpu, pixels):
    wanted = EpisodeScorer(exports.folder("average"), device="cpu").embed(pixels)
    scorer = EpisodeScorer(exports.folder("average"))
    for count in (1, 9, 64):
        scorer.embed(pixels[:count])
    with mock.patch.object(scorer.runtime, "upload", side_effect=AssertionError("a new buffer")):
        for first, count in [(3, 1), (5, 2), (7, 16), (1, 17), (0, 48), (2, 61)]:
            rows = slice(first, first + count)
            np.testing.assert_allclose(scorer.embed(pixels[rows]), wanted[rows], **CLOSE)
    fast = {"use_tf32": 1, "prefer_nhwc": 1, "cudnn_conv_algo_search": "HEURISTIC"}
    replayed = fast | {"enable_cuda_graph": 1}
    opened = [(session.get_inputs()[0].shape[0], session.cuda) for session in backbones(gpu)]
    assert opened == [(1, fast), (1, replayed), (16, fast), (16, replayed), (24, fast)]
    assert [session.runs for session in backbones(gpu)[:4]] == [2, 4, 2, 5]
    assert {session.file for session in backbones(gpu)} == {"backbone.onnx"}
    assert scorer.name == "onnxruntime CUDAExecutionProvider"


@pytest.mark.parametrize("fault", ["no capture", "stale replay"])
def test_a_cuda_graph_that_fails_or_differs_steps_aside(exports, gpu, pixels, fault):
    wanted = EpisodeScorer(exports.folder("average"), device="cpu").embed(pixels[:3])
    gpu.fault, scorer = fault, EpisodeScorer(exports.folder("average"))
    np.testing.assert_allclose([scorer.embed(image[None])[0] for image in pixels[:3]], wanted, **CLOSE)


def test_threads_take_turns_and_one_thread_replays(exports, gpu, pixels):
    def work(scorer, seed):
        return scorer.with_support(pixels[seed : seed + 4], [0, 1, 0, 1]).score(pixels[: 1 + 4 * seed])[0]

    alone = EpisodeScorer(exports.folder("average"), device="cpu")
    wanted = [work(alone, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(work, [EpisodeScorer(exports.folder("average"))] * 16, range(16)))
    np.testing.assert_allclose(np.concatenate(got), np.concatenate(wanted), **CLOSE)
    assert [len(session.threads) for session in gpu.sessions if "enable_cuda_graph" in session.cuda] == [1, 1]


def test_tf32_is_for_the_backbone_alone_and_can_be_turned_off(exports, gpu, pixels):
    def tf32(scorer, embed="embed"):
        gpu.sessions.clear()
        features = getattr(scorer, embed)(np.zeros((20, scorer.image_size, scorer.image_size, 3), np.uint8))
        scorer.score_episodes(scorer.encode(features), [[[0]]], [[1]], "msp")
        return [session.cuda["use_tf32"] for session in gpu.sessions]

    folder = exports.folder("average")
    assert tf32(EpisodeScorer(folder)) == tf32(EpisodeScorer(OLD_EXPORT, exact=False)) == [1, 0]
    assert tf32(EpisodeScorer(folder), "embed_exactly") == [0, 0]
    for scorer in (EpisodeScorer(folder, exact=True), open_engine(folder, precision="fp32")):
        assert tf32(scorer) == [0, 0]
    assert tf32(EpisodeScorer(OLD_EXPORT)) == [0, 0]
    assert tf32(EpisodeScorer(exports.folder("average", "fp16"))) == [1, 0]
    with pytest.raises(InputError, match="cannot be exact"):
        EpisodeScorer(exports.folder("average", "fp16"), exact=True)


def test_the_default_logger_has_nothing_to_say(exports, gpu):
    EpisodeScorer(exports.folder("average"), device="cuda:0")
    assert not any("device_id" in session.cuda for session in gpu.sessions)
    assert not ort.set_default_logger_severity.called
    EpisodeScorer(exports.folder("average"), device="cuda:1")
    assert gpu.sessions[-1].cuda["device_id"] == 1 and ort.set_default_logger_severity.called


def test_a_vit_runs_its_fused_graph(exports, gpu):
    pixels = exports.pixels(exports.model("vit"))[:30]
    wanted = EpisodeScorer(exports.folder("vit"), device="cpu").embed(pixels)
    np.testing.assert_allclose(EpisodeScorer(exports.folder("vit")).embed(pixels), wanted, **CLOSE)
    assert [session.file for session in backbones(gpu)] == ["backbone-cuda.onnx"]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", ["vit", "hf"])
def test_no_node_of_a_vit_is_left_for_the_cpu(exports, name, precision):
    for file in ("backbone.onnx", "backbone-cuda.onnx"):
        ops = [node.op_type for node in onnx.load(exports.folder(name, precision) / file).graph.node]
        # The provider does have kernels for these, but puts the arithmetic on their results on the CPU.
        assert {*ops} <= (CUDA_OPS | {"Attention"}) - {"Shape", "Range", "Expand", "ConstantOfShape"}
    # The last block of a timm ViT has a single query, so there is nothing to gain by fusing it.
    assert (ops.count("Attention"), ops.count("Softmax")) == {"vit": (3, 1), "hf": (1, 0)}[name]


@pytest.mark.parametrize(("fault", "message"), [("no cuDNN", "libcudnn"), ("no libraries", "did not load")])
def test_a_gpu_that_cannot_convolve_is_left_or_refused(exports, gpu, pixels, fault, message):
    gpu.fault = fault
    with pytest.raises(InputError, match=f"cannot use CUDA.*{message}.*install"):
        EpisodeScorer(exports.folder("average"), device="cuda")
    with pytest.warns(UserWarning, match=f"runs on the CPU, though there is a GPU.*{message}"):
        scorer = EpisodeScorer(exports.folder("average"))
    assert scorer.provider == CPU and np.isfinite(scorer.embed(pixels[:1])).all()
    with warnings.catch_warnings(action="error"):
        automatic, named = examine("auto")[-1], examine("cuda")[-1]
    assert (automatic.state, automatic.fatal, named.fatal) == (f"onnxruntime {CPU}", False, True)
    assert message in automatic.fix and message in named.state


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_asking_for_cuda_without_a_gpu_is_an_error(monkeypatch, device):
    monkeypatch.setattr(cuda, "count_gpus", lambda: 0)
    with pytest.raises(InputError, match="cannot use CUDA: there is no NVIDIA GPU"):
        EpisodeScorer(OLD_EXPORT, device=device)


def test_a_forked_worker_is_told_to_spawn(exports, gpu, pixels, monkeypatch):
    scorer = EpisodeScorer(exports.folder("average"))
    monkeypatch.setattr(cuda, "_first_user", os.getpid() + 1)
    for used in (scorer, pickle.loads(pickle.dumps(scorer))):  # Unpickling itself must not raise.
        with pytest.raises(HyperMixError, match="spawn"):
            used.embed(pixels)


@pytest.mark.parametrize(
    ("torch_cuda", "loads"), [("blocked", True), (None, True), ("12.8", True), ("13.2", False)]
)
def test_libraries_are_loaded_quietly_unless_torch_has_the_same_cuda(monkeypatch, capsys, torch_cuda, loads):
    torch = None if torch_cuda == "blocked" else SimpleNamespace(version=SimpleNamespace(cuda=torch_cuda))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(ort, "cuda_version", "13.0", raising=False)
    monkeypatch.setattr(ort, "preload_dlls", mock.Mock(side_effect=lambda: print("Failed to load")))
    cuda.load_libraries.__wrapped__()
    assert (ort.preload_dlls.called, capsys.readouterr().out) == (loads, "")
