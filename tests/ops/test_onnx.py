"""The torch formulas are also the ONNX graph."""

import onnxruntime
import pytest
import torch

from hypermix_fast import ops
from tests.cuda_ops import CUDA_OPS
from tests.ops.cases import SCORES


class Head(torch.nn.Module):
    def forward(self, codes, labels, features):
        weights = ops.normalize_weights(ops.aggregate_codes(codes, labels))
        logits = ops.class_logits(features, weights)
        results = [ops.score_queries(features, weights, score) for score in SCORES]
        results += [ops.score_logits(logits, score) for score in ("entropy", "energy", "log_entropy")]
        return [tensor for result in results for tensor in result]


def episodes(count, samples, ways, queries, width):
    generator = torch.Generator().manual_seed(0)
    shapes = (count, samples, width + 1), (count, samples, ways), (count, queries, width)
    return [torch.rand(shape, generator=generator) for shape in shapes]


@pytest.fixture(scope="module")
def model():
    dynamic = [dict.fromkeys(range(3), torch.export.Dim.DYNAMIC)] * 3
    example = tuple(episodes(2, 3, 4, 5, 6))
    options = {"dynamo": True, "opset_version": 18, "verbose": False}
    return torch.onnx.export(Head().eval(), example, dynamic_shapes=dynamic, **options).model_proto


def run(model, inputs):
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, ["CPUExecutionProvider"])
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feeds)]


def test_every_axis_is_dynamic_and_every_op_runs_on_cuda(model):
    assert all(axis.dim_param for port in model.graph.input for axis in port.type.tensor_type.shape.dim)
    assert {node.op_type for node in model.graph.node} <= CUDA_OPS


@pytest.mark.parametrize("sizes", [(3, 25, 30, 2, 17), (1, 1, 1, 1, 1), (1, 7, 2, 1, 4)], ids=str)
def test_other_sizes(model, sizes):
    inputs = episodes(*sizes)
    torch.testing.assert_close(run(model, inputs), Head()(*inputs))


def test_saturated_scores_keep_their_digits(model):
    codes, labels = torch.tensor([[[1.0, 0.0], [-1.0, 0.0]]]), torch.eye(2)[None]
    inputs = codes, labels, torch.tensor([[[7.0], [10.0], [30.0], [400.0]]])
    torch.testing.assert_close(run(model, inputs), Head()(*inputs), rtol=1e-5, atol=0)


def test_a_nan_query_gets_nan_scores(model):
    codes, labels, features = episodes(1, 6, 3, 2, 4)
    features[0, 1, 2] = torch.nan
    assert [scores.isnan().tolist() for scores in run(model, (codes, labels, features))[::2]] == [
        [[False, True]]
    ] * 6


@pytest.mark.parametrize("spoiled", range(3))
def test_one_nan_class_gives_nan_scores(model, spoiled):
    codes, labels, features = episodes(1, 6, 3, 2, 4)
    labels[0, 0, spoiled] = torch.nan
    assert all(scores.isnan().all() for scores in run(model, (codes, labels, features))[::2])
