import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

import hypermix_fast as hm
from hypermix_fast.models.heads import HEADS
from hypermix_fast.ops import class_logits
from tests import tiny

SUPPORT, QUERIES = tiny.seeded(lambda: (torch.randn(2, 12, 9), torch.randn(2, 5, 9)))
LABELS = torch.eye(3).repeat_interleave(4, 0).expand(2, 12, 3)


def make(kind):
    return tiny.seeded(lambda: HEADS[kind](9))


def logits(head, support=SUPPORT, labels=LABELS, queries=QUERIES):
    return class_logits(head.queries(queries), head.weights(head.codes(support), labels))


def class_means(rows):
    return rows.unflatten(1, (3, 4)).mean(2)


def cosines(support, queries):
    return normalize(queries, dim=-1) @ normalize(class_means(normalize(support, dim=-1)), dim=-1).mT


def test_the_papers_head_is_eq_5():
    head = make("mlp")
    assert [tuple(p.shape) for p in head.parameters() if p.ndim == 2] == [(256, 9), (256, 256), (10, 256)]
    weights = class_means(head.hypernetwork(SUPPORT))
    torch.testing.assert_close(logits(head), QUERIES @ weights[..., :9].mT + weights[:, None, :, 9])


def test_protonet_is_minus_the_squared_distance():
    torch.testing.assert_close(logits(make("protonet")), -torch.cdist(QUERIES, class_means(SUPPORT)).square())


def test_the_default_head_starts_at_cosine_prototypes():
    torch.testing.assert_close(logits(make("cosine")), 10 * cosines(SUPPORT, QUERIES))
    torch.testing.assert_close(logits(make("residual")), 25 * (cosines(SUPPORT, QUERIES) - 0.3))


def test_whitening_undoes_the_shrunk_within_class_covariance():
    base = tiny.seeded(lambda: torch.randn(200, 9) @ torch.randn(9, 9) + 2)
    head, labels = make("residual"), torch.arange(200) % 4 * 10
    head.whiten(base, labels, shrinkage=0.5)
    unit = normalize(base, dim=-1).double()
    covariance = np.mean([np.cov(unit[labels == c].T, bias=True) for c in labels.unique()], axis=0)
    root = np.linalg.cholesky(np.linalg.inv(covariance + 0.5 * covariance.trace() / 9 * np.eye(9)))
    support, queries = (
        (normalize(x, dim=-1) - unit.mean(0)) @ torch.tensor(root) for x in (SUPPORT, QUERIES)
    )
    torch.testing.assert_close(
        logits(head), 25 * (cosines(support, queries).float() - 0.3), atol=1e-4, rtol=0
    )


def test_fine_tuning_matches_torch_sgd_on_a_linear_layer():
    for support, queries, ours in zip(SUPPORT, QUERIES, logits(make("finetune")), strict=True):
        layer = torch.nn.Linear(9, 3)
        layer.load_state_dict({"weight": torch.zeros(3, 9), "bias": torch.zeros(3)})
        optimizer = torch.optim.SGD(layer.parameters(), 1.0, momentum=0.9)
        for _ in range(100):
            optimizer.zero_grad()
            cross_entropy(layer(normalize(support, dim=-1)), LABELS[0]).backward()
            optimizer.step()
        torch.testing.assert_close(ours, layer(normalize(queries, dim=-1)), atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", HEADS)
def test_padding_changes_nothing_and_never_wins(kind):
    head = make(kind)
    padded = logits(head, torch.cat([SUPPORT, QUERIES], 1), torch.nn.functional.pad(LABELS, (0, 2, 0, 5)))
    torch.testing.assert_close(padded[..., :3], logits(head), atol=1e-4, rtol=1e-4)
    assert padded[..., 3:].isneginf().all()


@pytest.mark.parametrize("kind", HEADS)
def test_a_query_gets_the_same_answer_alone(kind):
    model = tiny.model(kind, mirror=True, stages=2)
    images = tiny.seeded(lambda: torch.randint(256, (1, 9, 16, 16, 3), dtype=torch.uint8))
    support, labels = images[:, :4], torch.tensor([[0, 1, 1, 2]])
    scores, classes = model.predict(support, labels, images[:, 4:])
    alone = model.predict(support, labels, images[:, 8:].flip(3))
    torch.testing.assert_close(alone, (scores[:, 4:], classes[:, 4:]), atol=1e-4, rtol=1e-4)


def test_the_papers_resnet12_has_its_published_size():
    network = hm.ResNet12()
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == 12.4
    assert [mean.shape[1] for mean in network.stages(torch.zeros(2, 3, 16, 16))] == [64, 160, 320, 640]


def test_a_mean_of_whole_numbers_does_not_round_mixed_images():
    backbone = tiny.backbone(mean=(0, 0, 0), std=(1, 1, 1))
    assert backbone.normalize(torch.full((1, 2, 2, 3), 127.5)).unique().tolist() == [0.5]
