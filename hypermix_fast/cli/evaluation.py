"""The commands that measure."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

import hypermix_fast as hm
from hypermix_fast.cli.options import Data, Device, ImageSize, Json, Model, Out, Seed, Shots, Ways, given


def evaluate(
    model: Model,
    data: Data,
    episodes: Annotated[int | None, Option(help="Default: 400, or 600 in the open-set protocol.")] = None,
    seed: Seed = 0,
    image_size: ImageSize = None,
    protocol: Annotated[str, Option(help="paper or open-set.")] = "paper",
    detector: Annotated[
        str | None, Option(help="msp, top_logit, entropy, energy, pnml, odin or dm. Default: the model's.")
    ] = None,
    ways: Ways = 5,
    shots: Shots = 5,
    noise: Annotated[
        float, Option(metavar="SHARE", help="Replace this share of the support with outliers.")
    ] = 0.0,
    outliers: Annotated[
        str, Option(help="The unknown queries: novel, or mixes: ine-ooe, ine-ine.")
    ] = "novel",
    split: Annotated[str, Option(help="train, val or test.")] = "test",
    head: Annotated[str | None, Option(help="Use cosine, protonet or linear, not the model's head.")] = None,
    precision: Annotated[
        str | None, Option(help="fp32 (exact), fp16 or bf16. Default: the fastest safe one.")
    ] = None,
    save_episodes: Annotated[Path | None, Option(metavar="FILE", help="Write each episode's files.")] = None,
    replay: Annotated[Path | None, Option(metavar="FILE", help="Run the episodes of such a file.")] = None,
    as_json: Json = False,
    device: Device = "auto",
) -> None:
    """Measure accuracy, AUROC and FPR@90 over episodes."""
    test = given(episodes=episodes, seed=seed, protocol=protocol, noise=noise, outliers=outliers, split=split)
    test |= given(n_way=ways, n_shot=shots, detector=detector, save_episodes=save_episodes, replay=replay)
    engine = given(image_size=image_size, head=head, precision=precision, device=device)
    report = hm.evaluate(model, data, progress=True, **test, **engine)
    print(json.dumps(report.to_dict()) if as_json else report)


def reproduce(
    data: Data,
    out: Out,
    backbone: Annotated[
        str | None, Option(help="As for train. Default: pretrain the quick preset first.")
    ] = None,
    image_size: ImageSize = None,
    steps: Annotated[int, Option(help="Steps a method in feature space.")] = 10_000,
    search_steps: Annotated[int, Option(help="Steps a candidate of the grid search.")] = 2000,
    input_steps: Annotated[int, Option(help="Steps a method in input space.")] = 500,
    finetune_steps: Annotated[int, Option(help="Steps a ProtoNet method.")] = 50,
    episodes: Annotated[int, Option(help="Episodes a test.")] = 600,
    default_only: Annotated[
        bool, Option("--default-only", help="Only the default model's ablation.")
    ] = False,
    seed: Seed = 0,
    device: Device = "auto",
) -> None:
    """Run the paper's experiments and write a report. Run it again to continue."""
    budget = given(
        steps=steps,
        search_steps=search_steps,
        input_steps=input_steps,
        finetune_steps=finetune_steps,
        episodes=episodes,
        seed=seed,
    )
    options = given(backbone=backbone, image_size=image_size, default_only=default_only, device=device)
    hm.reproduce(data, out, progress=True, **budget, **options)
    print(f"Wrote {out / 'report.html'} and {out / 'results.json'}")
