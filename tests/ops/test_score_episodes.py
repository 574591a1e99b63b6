from importlib import import_module

import pytest
import torch

from hypermix_fast.ops import score_episodes
from tests.ops.cases import BACKENDS, OPS, SCORES

OP = OPS["score_episodes"]
every_backend = pytest.mark.parametrize("backend", BACKENDS)


@every_backend
@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [False, True])
def test_each_score(score, normalize, backend, device):
    OP.check(OP.inputs(device), backend, score=score, normalize=normalize)


@every_backend
@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": 20, "ways": 5, "shots": 5, "width": 640},
        {"queries": 33, "ways": 9, "shots": 11, "width": 65},
    ],
    ids=["paper", "blocks"],
)
def test_more_than_one_block(sizes, backend, device):
    OP.check(OP.inputs(device, episodes=1, images=200, **sizes), backend, score="log_odds", normalize=True)


@every_backend
def test_1000_ways(backend, device):
    if backend == "triton" and device.type == "cpu":
        pytest.skip("too slow in the interpreter")
    OP.check(OP.inputs(device, images=5000, ways=1000), backend)


@every_backend
@pytest.mark.parametrize("size", [0.0, 1e-14], ids=["zero", "under the clamp"])
def test_normalizing_weights_with_almost_no_norm(size, backend, device):
    codes, *rest = OP.inputs(device)
    codes[:, :-1] *= size
    OP.check([codes, *rest], backend, score="top_logit", normalize=True)


@every_backend
def test_int32_indices_and_padded_rows(backend, device):
    codes, features, support, queries = OP.inputs(device)
    padded = torch.nn.functional.pad(codes, (0, 8), value=torch.nan)[:, :-8]
    OP.check([padded, features, support.int(), queries.int()], backend)


@every_backend
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_reaches_only_the_episodes_that_draw_it(backend, device):
    codes, features, support, queries = OP.inputs(device)
    support, queries = support.clamp_min(1), queries.clamp_min(1)
    codes[0] = features[0] = torch.nan
    support[0, 1, 0] = queries[1, 2] = 0
    scores, _ = score_episodes(
        codes, features, support, queries, "top_logit", normalize=True, backend=backend
    )
    assert scores.isnan().tolist() == [[True] * 4, [False, False, True, False]]


@every_backend
def test_no_gradient_is_recorded(backend, device):
    codes, *rest = OP.inputs(device)
    assert not score_episodes(codes.requires_grad_(), *rest, backend=backend)[0].requires_grad


@pytest.mark.parametrize("episodes", [2, 5, 23])
def test_chunks_and_blocks_of_the_formula(episodes, device, monkeypatch):
    module = import_module("hypermix_fast.ops.score_episodes")
    monkeypatch.setattr(module, "_BLOCK_BYTES", 500)
    monkeypatch.setattr(module, "_CHUNK_BYTES", 600 // torch.get_num_threads())
    monkeypatch.setattr(module, "_LARGE_BYTES", 600)
    outputs, _ = OP.check(OP.inputs(device, episodes=episodes, images=500), "torch", normalize=True)
    assert all(output.is_contiguous() for output in outputs)
