import copy

import numpy as np
import pytest
import torch
from torch import nn

import hypermix_fast as hm
from tests import tiny

IMAGES = torch.from_numpy(tiny.splits()["test"].load([0, 1, 24, 25, 48, 49, 2, 26], tiny.SIZE))
LABELS = torch.tensor([[0, 0, 1, 1, 2, 2]])


def condition(module):
    tensors = {key: (value.tolist(), value.stride()) for key, value in module.state_dict().items()}
    return (
        tensors,
        [part.training for part in module.modules()],
        [p.requires_grad for p in module.parameters()],
    )


USES = {
    "wrap": lambda network, folder: hm.Backbone(network, tiny.SIZE, stages=2).with_options(image_size=24),
    "train": lambda network, folder: hm.train(tiny.splits(), network, steps=1, finetune=True),
    "pretrain": lambda network, folder: hm.pretrain(tiny.splits(), backbone=network, epochs=1),
    "load": lambda network, folder: (tiny.model().save(folder), hm.load(folder, network=network)),
}


@pytest.mark.parametrize("use", USES)
def test_a_callers_module_is_never_changed(use, tmp_path):
    network = tiny.seeded(lambda: hm.ResNet12((4, 8, 8, 12), "early"), 5)
    network.blocks[1].eval().requires_grad_(False)
    before, modes = condition(network), []
    # Another thread would see a mode that is changed only for a moment.
    network.blocks[0].register_forward_hook(lambda *_: modes.append(network.training))
    USES[use](network, tmp_path)
    assert condition(network) == before and set(modes) == {True}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "build", [lambda: nn.LazyConv2d(4, 3), lambda: nn.utils.weight_norm(nn.Conv2d(3, 4, 3))]
)
def test_modules_that_are_hard_to_copy(build):
    model = hm.train(tiny.splits(), hm.Backbone(tiny.seeded(build), tiny.SIZE), steps=1)
    assert model.backbone.widths == [4]


def test_floats_in_either_range_give_the_same_answers():
    model = tiny.model()
    expected = model(IMAGES[None, :6], LABELS, IMAGES[None, 6:])
    for scale in torch.tensor(1.0), torch.tensor(255.0), torch.tensor([1.0, 255]).repeat(4).view(8, 1, 1, 1):
        floats = IMAGES / scale
        torch.testing.assert_close(
            model(floats[None, :6], LABELS, floats[None, 6:]), expected, atol=1e-3, rtol=0
        )


def test_black_dark_and_mixed_images_keep_their_meaning():
    backbone = tiny.backbone(mean=(0, 0, 0), std=(1 / 255,) * 3)
    images = torch.stack([0.0 * IMAGES[0], 0.02 * IMAGES[0], 0.3 * IMAGES[0] + 0.7 * IMAGES[1]])
    torch.testing.assert_close(backbone.normalize(images), images.permute(0, 3, 1, 2))
    assert backbone.normalize(torch.ones(1, 2, 2, 3, dtype=torch.uint8)).max() == 1


def test_floats_need_no_branch_on_their_values():
    backbone, floats = tiny.backbone(), IMAGES.float()
    exported = torch.export.export(backbone, (floats,)).module()
    torch.testing.assert_close(exported(floats / 255), backbone(IMAGES), atol=1e-4, rtol=0)


@pytest.mark.parametrize("head", ["residual", "protonet", "linear"])
def test_what_padding_holds_changes_nothing(head):
    model, labels = tiny.model(head), torch.eye(3)[LABELS]

    def logits_and_gradients(support, labels):
        logits = model(support, labels, IMAGES[None, 6:])
        return logits, torch.autograd.grad(logits.square().mean(), list(model.backbone.parameters()))

    padded = torch.cat([IMAGES[None, :6], torch.full((1, 2, tiny.SIZE, tiny.SIZE, 3), np.nan)], 1)
    found = logits_and_gradients(padded, nn.functional.pad(labels, (0, 0, 0, 2)))
    torch.testing.assert_close(found, logits_and_gradients(IMAGES[None, :6], labels), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hm.Backbone(tiny.Conv2(), 16, stages=3), "stages is 3, but this Conv2 gives only 1"),
        (lambda: tiny.backbone(stages=5), "gives only 4"),
        (lambda: tiny.backbone(stages=0), "at least 1"),
        (lambda: hm.Backbone(tiny.Conv2(), (32, 16)), "one whole number"),
        (lambda: hm.Backbone("resnet12", 16), "must be a torch module"),
        (lambda: tiny.backbone(mean=0.5), "three numbers"),
        (lambda: tiny.backbone(adapter=hm.Adapter), "instance of Adapter"),
        (lambda: hm.ResNet12(64), "widths must be a list"),
        (lambda: hm.HyperMix(tiny.backbone(), nn.Linear(2, 2)), "subclass of Head"),
        (lambda: tiny.model().embed(IMAGES.numpy()), "must be a tensor"),
        (lambda: tiny.model()(IMAGES[None, :6], LABELS.float(), IMAGES[None, 6:]), "float labels"),
        (lambda: tiny.model().embed(IMAGES / 64 - 2), "normalised already"),
        (lambda: hm.load(tiny.model()), "load takes a folder"),
    ],
)
def test_wrong_arguments_get_our_errors(call, message):
    with pytest.raises(hm.InputError, match=message):
        call()


def test_resnet12_works_with_fx_and_func():
    network = tiny.seeded(lambda: hm.ResNet12((48, 48))).eval()
    x = tiny.seeded(lambda: torch.randn(3, 3, 16, 16))
    torch.testing.assert_close(torch.fx.symbolic_trace(network)(x), network(x))

    def total(weights, image):
        return torch.func.functional_call(network, weights, image[None]).sum()

    each = torch.func.vmap(torch.func.grad(total), (None, 0))(dict(network.named_parameters()), x)
    plain = copy.deepcopy(network)
    plain(x[1:2]).sum().backward()
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(each[name][1], parameter.grad, atol=1e-5, rtol=1e-4)
