"""The report's list of how a run differs from the paper."""

from pathlib import PurePath
from typing import Any

from hypermix_fast.data import ImageSet
from hypermix_fast.models.backbone import Backbone
from hypermix_fast.reproduction.paper import IMAGE_SIZES
from hypermix_fast.reproduction.workbench import FINE_TUNING_RATE, Budget

_PAPERS_BACKBONE = (
    "ResNet-12 of widths 64/160/320/640 with average pooling, pretrained for 200 epochs with SGD, "
    "rotating each image four ways"
)


def backbone_name(backbone: Backbone) -> str:
    network = backbone.adapter.describe(backbone.network)
    if network["kind"] != "resnet12":
        return str(network["name"])
    return f"ResNet-12 of widths {'/'.join(map(str, network['widths']))} with {network['pooling']} pooling"


def differences(budget: Budget, setup: dict[str, Any], history: dict[str, Any], test: ImageSet) -> list[str]:
    """`history` is that of the model whose backbone the run uses."""
    ours = f"{setup['backbone_name']}, {_recipe(history.get('settings', {}))}"
    lines = [
        f"The backbone: {ours}. "
        + (
            "That is the paper's recipe." if ours == _PAPERS_BACKBONE else f"The paper's: {_PAPERS_BACKBONE}."
        ),
        _images(setup, test),
        f"Training is in {setup['precision']}. Tests are in fp32.",
        f"Hypernetworks train for {budget.steps:,} steps on cached features of unaugmented images, and mix "
        "those features. The paper trains for 10,000 steps on augmented images, and mixes the images.",
        budget.input_steps
        and f'The rows marked "input space" augment and mix images as the paper does, for '
        f"{budget.input_steps:,} steps, at 5 shots only, with the settings that the feature-space search "
        "chose. Their gains are over their own MSP row.",
        "The backbone stays frozen under a hypernetwork; the paper says that fine-tuning it helps somewhat.",
        budget.finetune_steps
        and 'The reading "fine-tuned backbone" goes on from the trained hypernetwork, and trains it with the '
        f"whole backbone for {budget.finetune_steps:,} steps of one episode. It augments and mixes images, "
        f"uses SGD at {FINE_TUNING_RATE:g} with BatchNorm in eval mode, and keeps its last state.",
        "ProtoNet usually trains the backbone. Here it trains a linear layer and a temperature on the cached "
        f"features, for {budget.protonet_steps:,} steps of the paper's SGD, with the hypernetwork's choices "
        "for OE and ODIN.",
        "A head on the frozen backbone is validated eight times in training, and keeps the best state.",
        f"The search keeps the best validation AUROC after {budget.search_steps:,} steps in feature space. "
        f"ODIN's runs on {budget.odin_search_episodes:,} episodes.",
        f"Tests have {budget.episodes:,} episodes; the paper's have 400. Mixed outliers are even mixes of "
        "two images, tested at 10 shots: the paper states neither.",
        "The default model is not in the paper. It is trained once, at 5 shots, and scores by its top logit."
        + ' It averages in the mirror image\'s features, except in the row marked "no mirror".'
        * setup["mirror"],
    ]
    return [line for line in lines if line]


def _recipe(settings: dict[str, Any]) -> str:
    if settings.get("command") != "pretrain":
        return "trained elsewhere"
    if settings.get("teachers"):
        return f"distilled from other networks for {settings['epochs']:g} epochs"
    share = f"{settings['turned_share']:.0%} of images" if settings["turned_share"] else "no images"
    rotated = "each image four ways" if settings["all_turns"] else share
    optimizer = {"muon": "Muon", "sgd": "SGD", "adamw": "AdamW"}[settings["optimizer"]]
    return f"pretrained for {settings['epochs']:g} epochs with {optimizer}, rotating {rotated}"


def _images(setup: dict[str, Any], test: ImageSet) -> str | None:
    if setup["benchmark"] is None:
        return None
    kind = PurePath(test.names([0])[0]).suffix[1:].upper().replace("JPG", "JPEG")
    stored = f"{test.native_size} px" + (f" {kind} files" if kind else "")
    return (
        f"This copy of {setup['benchmark']} holds {stored}, and the backbone sees them at "
        f"{setup['image_size']} px. The paper's images are {IMAGE_SIZES[setup['benchmark']]} px."
    )
