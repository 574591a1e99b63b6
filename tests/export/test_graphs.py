"""The exported graphs against torch in float64, for every backbone, head and precision."""

import copy
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch

from hypermix_fast.engines.onnx.scorer import EpisodeScorer
from hypermix_fast.export.rounding import round_weights
from tests.cuda_ops import CUDA_OPS

CNNS = ("average", "max", "early", "resnet")


def exact(model):
    return copy.deepcopy(model).double().eval().requires_grad_(False)


def distance(got, wanted):
    return (np.linalg.norm(got - wanted, axis=1) / np.linalg.norm(wanted, axis=1)).max()


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 5e-5), ("fp16", 1e-2), ("int8", 0.25)])
def test_features_match_torch(exports, name, precision, limit):
    model = exports.model(name)
    pixels = exports.pixels(model)[::3]
    wanted = exact(model).embed(torch.from_numpy(pixels)).numpy()
    scorer = EpisodeScorer(exports.folder(name, precision), exact=precision == "fp32")
    for count in (1, 3, len(pixels)):
        got = scorer.embed(pixels[:count])
        assert got.dtype == np.float32
        assert distance(got, wanted[:count]) < limit


@pytest.mark.parametrize(
    ("episodes", "shots", "ways", "asked"), [(1, 1, 1, 1), (1, 30, 11, 2), (4, 5, 3, 13)]
)
def test_every_output_matches_float64(exports, name, episodes, shots, ways, asked):
    random, model = np.random.default_rng(ways), exports.model(name)
    head, scorer = exact(model.head), EpisodeScorer(exports.folder(name))
    features = random.normal(size=(20, head.dim)).astype(np.float32)
    support, queries = (random.integers(20, size=(episodes, count)) for count in (shots, asked))
    labels = random.dirichlet(np.full(ways, 0.2), (episodes, shots)).astype(np.float32)
    labels[1:, :, 1:2] = labels[2:, -1] = 0

    codes, vectors = head(torch.from_numpy(features).double())
    weights = head.weights(codes[support], torch.from_numpy(labels).double())
    logits = vectors[queries] @ weights[..., :-1].mT + weights[:, None, :, -1]
    ranked, p = logits.sort(-1).values, logits.softmax(-1)
    wanted = {
        "logits": logits,
        "msp": p.amax(-1),
        "log_odds": (ranked[..., -1] - ranked[..., :-1].logsumexp(-1)).clamp_max(1e30),
        "top_logit": ranked[..., -1],
        "entropy": torch.xlogy(p, p).sum(-1),
        "energy": logits.logsumexp(-1),
    }
    table = scorer.encode(features)
    for output, values in wanted.items():
        got, best = scorer.score_episodes(table, support, queries, output, labels)
        np.testing.assert_allclose(got, values, rtol=1e-4, atol=2e-4, err_msg=output)
        np.testing.assert_array_equal(best, logits.argmax(-1))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_graphs_are_valid_and_have_cuda_kernels(exports, name, precision):
    for file in exports.folder(name, precision).glob("*.onnx"):
        graph, fused = onnx.load(file), file.name == "backbone-cuda.onnx"
        onnx.checker.check_model(graph, full_check=True)
        assert [(opset.domain, opset.version) for opset in graph.opset_import] == [
            ("", 18),
            *[("com.microsoft", 1)] * fused,
        ]
        assert graph.ir_version == onnx.helper.find_min_ir_version_for(graph.opset_import[:1])
        if file.name != "backbone-cpu.onnx":
            assert {node.op_type for node in graph.graph.node} <= CUDA_OPS | (
                {"Attention"} if fused else set()
            )


def test_energy_survives_a_padded_first_class_and_very_low_logits(exports):
    scorer = EpisodeScorer(exports.folder("resnet"))  # ProtoNet: a logit is minus a squared distance.
    table = scorer.encode(np.eye(2, scorer.dim) * 20)
    energy, best = scorer.score_episodes(table, [[0]], [[1]], "energy", [[[0.0, 1.0]]])
    assert (energy.tolist(), best.tolist()) == ([[-800]], [[1]])


@pytest.mark.parametrize("name", ["average", "vit", "own", "hf"])
def test_files_hold_no_paths(exports, name):
    for file in exports.folder(name).iterdir():
        content = file.read_bytes()
        for text in (sys.prefix, str(Path(__file__).parents[2]), str(file.parent), "site-packages", '.py"'):
            assert text.encode() not in content


def test_axes_are_named(exports):
    found = {}
    for file in ("backbone", "hypernetwork", "head"):
        session = ort.InferenceSession(
            exports.folder("average") / f"{file}.onnx", None, ["CPUExecutionProvider"]
        )
        found[file] = {end.name: end.shape for end in (*session.get_inputs(), *session.get_outputs())}
    assert found["backbone"] == {"images": ["B", 16, 16, 3], "features": ["B", 64]}
    assert found["hypernetwork"] == {"features": ["B", 64], "codes": ["B", 65], "vectors": ["B", 64]}
    assert found["head"]["labels"] == ["E", "S", "N"]
    assert found["head"]["logits"] == ["E", "Q", "N"]


@pytest.mark.parametrize("name", ["average", "max", "early"])
def test_winograd_graph_holds_no_3x3_convolution(exports, name):
    nodes = onnx.load(exports.folder(name) / "backbone-cpu.onnx").graph.node
    counts = Counter(node.op_type for node in nodes)
    assert counts["Conv"] <= 1  # The first shortcut, on the image itself.
    assert counts["Transpose"] <= 3


def test_other_networks_get_no_winograd_graph(exports):
    assert not (exports.folder("vit") / "backbone-cpu.onnx").exists()


@pytest.mark.parametrize("name", CNNS)
def test_int8_cnns_stay_in_integers(exports, name, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    ort.InferenceSession(exports.folder(name, "int8") / "backbone.onnx", options, ["CPUExecutionProvider"])
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
    assert counts["QLinearConv"] >= 12
    assert not {"Conv", "FusedConv", "NhwcFusedConv", "LeakyRelu", "Relu", "Add", "BatchNormalization"} & set(
        counts
    )
    assert counts["QuantizeLinear"] <= 2, counts
    assert counts["DequantizeLinear"] == exports.model(name).backbone.stages, counts
    assert counts["Transpose"] <= 4, counts


def test_int8_weights_cannot_saturate_16_bit_sums(exports):
    tensors = onnx.load(exports.folder("average", "int8") / "backbone.onnx").graph.initializer
    weights = [onnx.numpy_helper.to_array(t) for t in tensors if t.data_type == onnx.TensorProto.INT8]
    assert 2**14 < 2 * 255 * max(np.abs(weight.astype(int)).max() for weight in weights) < 2**15


@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-3), ("fp16", 0.05), ("int8", 0.05)])
def test_both_outputs_of_a_vit_keep_the_differences_between_images(exports, precision, limit):
    model = exports.model("vit")
    pixels = exports.pixels(model)[::3]
    wanted = exact(model).backbone(torch.from_numpy(pixels), early=True).numpy()
    for file in exports.folder("vit", precision).glob("backbone*.onnx"):
        session = ort.InferenceSession(file, None, ["CPUExecutionProvider"])
        assert [end.name for end in session.get_outputs()] == ["features", "early"]
        for got, part in zip(session.run(None, {"images": pixels}), np.hsplit(wanted, 2), strict=True):
            assert np.linalg.norm(got - part) < limit * np.linalg.norm(part - part.mean(0))


def test_an_int8_vit_runs_in_integers_and_answers_each_image_alone(exports):
    folder, pixels = exports.folder("vit", "int8"), exports.pixels(exports.model("vit"))[:11]
    counts = Counter(node.op_type for node in onnx.load(folder / "backbone.onnx").graph.node)
    assert (counts["MatMulIntegerToFloat"], counts["Erf"]) == (3 * 9 + 1, 1)
    scorer = EpisodeScorer(folder)
    alone = np.vstack([scorer.embed(image[None], early=True) for image in pixels])
    np.testing.assert_allclose(scorer.embed(pixels, early=True), alone, atol=1e-5)


@pytest.mark.parametrize("inputs", [1, 7, 150])
def test_rounded_weights_cannot_saturate_and_beat_plain_rounding(inputs):
    random = np.random.default_rng(inputs)
    weight = random.normal(size=(inputs, 40)).astype(np.float32)
    rows = 30 * random.normal(size=(500, 5)) @ random.normal(size=(5, inputs))
    integers, scales = round_weights(weight, rows.T @ rows / len(rows))
    for signed in (integers.astype(int), -integers.astype(int)):
        assert 255 * np.add.reduceat(signed.clip(0), range(0, inputs, 2)).max() < 2**15
    plain = np.rint(weight / scales)
    ours, theirs = (np.linalg.norm(rows @ (part * scales - weight)) for part in (integers, plain))
    assert ours <= theirs / (3 if inputs > 100 else 1)
