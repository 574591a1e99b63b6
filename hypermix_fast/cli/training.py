"""The commands that train."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

import hypermix_fast as hm
from hypermix_fast.cli.options import Data, Device, ImageSize, Out, Overwrite, Seed, Shots, Ways, given

Resume = Annotated[bool, Option("--resume", help="Continue the run in --out, or start it if there is none.")]
SaveEvery = Annotated[
    int | None, Option(metavar="STEPS", help="Steps between checkpoints. Default: a tenth.")
]
LearningRate = Annotated[float | None, Option(help="Default: the preset's.")]
Precision = Annotated[str, Option(help="fp32, bf16, or auto: bf16 where the hardware has it.")]
Mirror = Annotated[
    bool | None,
    Option(help="Average each image's features with its mirror image's: better, at twice the cost."),
]
Flips = Annotated[
    bool | None, Option(help="Flip training images. Default: yes, unless classes are mirror images.")
]


def demo(device: Device = "auto") -> None:
    """Pretrain, meta-train, export and meta-test on synthetic images, offline."""
    from hypermix_fast.cli.demo import run_demo

    report = run_demo(device)
    print(f"Unseen synthetic classes (random guesses give 20 accuracy and 50 AUROC):\n{report}")


def pretrain(
    data: Data,
    out: Out,
    preset: Annotated[str, Option(help="quick, best, record or paper.")] = "quick",
    teacher: Annotated[
        list[str] | None,
        Option(help="A model whose features to learn, in any form of --backbone. Repeat for several."),
    ] = None,
    backbone: Annotated[
        str | None, Option(help="Start from this model folder, timm:NAME, hf:NAME or checkpoint file.")
    ] = None,
    epochs: Annotated[
        float | None, Option(help="Of the last stage; the others scale with it. Default: the preset's.")
    ] = None,
    batch_size: Annotated[
        int | None, Option(help="The total over all processes. Default: the preset's.")
    ] = None,
    learning_rate: LearningRate = None,
    image_size: ImageSize = None,
    mirror: Mirror = None,
    flips: Flips = None,
    precision: Precision = "auto",
    seed: Seed = 0,
    save_every: SaveEvery = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Train a backbone on the training classes: from their labels, or from teachers."""
    settings = given(epochs=epochs, batch_size=batch_size, learning_rate=learning_rate)
    settings |= given(mirror=mirror, flips=flips, backbone=backbone, teachers=teacher)
    settings |= given(preset=preset, image_size=image_size, precision=precision, seed=seed, device=device)
    model = hm.pretrain(
        data, out, resume=resume, overwrite=overwrite, save_every=save_every, progress=True, **settings
    )
    _announce(model, out)


def train(
    data: Data,
    out: Out,
    backbone: Annotated[
        str | None,
        Option(
            help="A model folder, timm:NAME, hf:NAME, resnet12, or an RFS, SKD or FEAT file (as cifar:FILE "
            "or mini-imagenet:FILE if it does not record its data set). Default: pretrain a ResNet-12 first."
        ),
    ] = None,
    pretrain_preset: Annotated[
        str | None,
        Option(
            help="Without --backbone: quick, best, record or paper. Default: quick, unless --preset is paper."
        ),
    ] = None,
    pretrain_epochs: Annotated[
        float | None, Option(help="Without --backbone. Default: that preset's.")
    ] = None,
    preset: Annotated[str, Option(help="default or paper.")] = "default",
    method: Annotated[
        str, Option(help="plain, oe, oec, parammix, ooemix or hypermix; join with +.")
    ] = "hypermix",
    head: Annotated[
        str | None, Option(help="residual, mlp (the paper's), protonet, linear or cosine.")
    ] = None,
    image_size: ImageSize = None,
    steps: Annotated[int | None, Option(help="Default: the preset's.")] = None,
    ways: Ways = 5,
    shots: Shots = 5,
    finetune: Annotated[bool, Option("--finetune", help="Train the backbone too.")] = False,
    mix_space: Annotated[str | None, Option(help="feature (cached, fast) or input (the paper's).")] = None,
    images_per_class: Annotated[
        int | None,
        Option(help="At most this many, if two episodes fit. Default: 150 in feature space."),
    ] = None,
    strength: Annotated[
        float | None,
        Option(help="The share of the trained hypernetwork's output to keep. Default: by validation."),
    ] = None,
    base_correction: Annotated[
        float | None,
        Option(help="How far to lower images near the training classes; 0 is off. Default: by validation."),
    ] = None,
    episodes_per_step: Annotated[int, Option(help="The total over all processes.")] = 4,
    learning_rate: LearningRate = None,
    mirror: Mirror = None,
    flips: Flips = None,
    precision: Precision = "auto",
    seed: Seed = 0,
    save_every: SaveEvery = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = "auto",
) -> None:
    """Meta-train a head on a backbone. Without --backbone, pretrain one first."""
    settings = given(
        preset=preset,
        pretraining=given(preset=pretrain_preset, epochs=pretrain_epochs),
        method=method,
        head=head,
        image_size=image_size,
        steps=steps,
        n_way=ways,
        n_shot=shots,
        finetune=finetune or None,
        mix_space=mix_space,
        images_per_class=images_per_class,
        strength=strength,
        base_correction=base_correction,
        episodes_per_step=episodes_per_step,
        learning_rate=learning_rate,
        mirror=mirror,
        flips=flips,
        precision=precision,
        seed=seed,
        save_every=save_every,
        device=device,
    )
    _announce(
        hm.train(data, backbone, out, resume=resume, overwrite=overwrite, progress=True, **settings), out
    )


def _announce(model: "hm.HyperMix", out: Path) -> None:
    best = model.history["validation"]["best"]
    if os.environ.get("RANK", "0") != "0":
        return
    if reason := model.history["validation"].get("untrained"):
        print(f"Saved {out}, without a trained head: {reason}.")
        print("To keep the head anyway, as for a model that is meant for new classes, pass --head residual")
    elif best is None:
        print(f"Saved {out}, with no validation figures: the model has trained on nearly all of the classes")
    else:
        print(
            f"Saved {out}: step {best['step']:,}, with accuracy {best['accuracy']:.2f} "
            f"and AUROC {best['auroc']:.2f} on the validation classes"
        )
