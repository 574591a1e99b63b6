"""The commands that measure."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import hypermix_fast as hm
from hypermix_fast.cli.options import (
    Data,
    Device,
    ImageSize,
    Json,
    Model,
    Out,
    Seed,
    Shots,
    Ways,
    given,
    prepare_output,
)
from hypermix_fast.common.errors import InputError
from hypermix_fast.common.files import check_new_file


def evaluate(
    model: Model,
    data: Data,
    episodes: Annotated[int | None, Option(help="Default: 400 in the paper's protocol, else 600.")] = None,
    seed: Seed = 0,
    image_size: ImageSize = None,
    protocol: Annotated[str, Option(help="paper, open-set, or closed-set for no unknowns.")] = "paper",
    detector: Annotated[
        str | None, Option(help="msp, top_logit, entropy, energy, pnml, odin or dm. Default: the model's.")
    ] = None,
    ways: Ways = 5,
    shots: Shots = 5,
    queries: Annotated[int | None, Option(help="Known queries a class. Default: the protocol's.")] = None,
    unknown_queries: Annotated[
        int | None, Option(help="Unknown queries an episode, or 0 for none. Default: the protocol's.")
    ] = None,
    unknown_classes: Annotated[
        int | None, Option(help="The classes that they come from, or 0 for all. Default: the protocol's.")
    ] = None,
    unknown_data: Annotated[
        str | None, Option(metavar="DATA", help="Take the unknown queries from this data set or folder.")
    ] = None,
    skip_small_classes: Annotated[
        bool, Option("--skip-small-classes", help="Leave out classes with too few images for an episode.")
    ] = False,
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
    details: Annotated[
        bool, Option("--details", help="Add AUPR, OSCR, FPR@95, each class's accuracy and the confusions.")
    ] = False,
    save_queries: Annotated[
        Path | None, Option(metavar="FILE", help="Write each query's image, prediction and score as CSV.")
    ] = None,
    save_report: Annotated[
        Path | None, Option(metavar="FILE", help="Write the result as JSON, for the compare command.")
    ] = None,
    as_json: Json = False,
    device: Device = "auto",
) -> None:
    """Measure accuracy, AUROC and FPR@90 over episodes."""
    written = [path for path in (save_episodes, save_queries, save_report) if path]
    for path in written:
        check_new_file(path)
    if len({path.resolve() for path in written}) < len(written):
        raise InputError("give each of the --save options a file of its own")
    test = given(episodes=episodes, seed=seed, protocol=protocol, noise=noise, outliers=outliers, split=split)
    test |= given(n_way=ways, n_shot=shots, detector=detector, save_episodes=save_episodes, replay=replay)
    test |= given(n_query=queries, n_unknown=unknown_queries, unknown_classes=unknown_classes)
    test |= given(unknown_data=unknown_data, skip_small_classes=skip_small_classes)
    engine = given(image_size=image_size, head=head, precision=precision, device=device)
    report = hm.evaluate(model, data, details=details or bool(save_queries), progress=True, **test, **engine)
    if save_report:
        report.save(save_report)
    if save_queries and report.queries:
        report.queries.save(save_queries)
    prepare_output()
    print(json.dumps(report.to_dict()) if as_json else report)


def compare(
    first: Annotated[Path, Argument(help="A file from evaluate --save-report.")],
    second: Annotated[Path, Argument(help="Another, of the same episodes.")],
    as_json: Json = False,
) -> None:
    """Subtract the second report from the first, episode by episode."""
    comparison = hm.compare(first, second)
    prepare_output()
    print(json.dumps(comparison.to_dict()) if as_json else comparison)


def reproduce(
    data: Data,
    out: Out,
    backbone: Annotated[
        str | None, Option(help="As for train. Default: pretrain the quick preset first.")
    ] = None,
    image_size: ImageSize = None,
    steps: Annotated[int, Option(help="Steps a method in feature space.")] = 10_000,
    search_steps: Annotated[int, Option(help="Steps a candidate of the grid search.")] = 2000,
    input_steps: Annotated[
        int | None,
        Option(help="Steps a method in input space; 0 for none. Default: --steps on a GPU, else 0."),
    ] = None,
    finetune_steps: Annotated[int, Option(help="Steps of fine-tuning the backbone; 0 for none.")] = 100,
    episodes: Annotated[int, Option(help="Episodes a test.")] = 600,
    slow_episodes: Annotated[int, Option(help="Episodes a test of ODIN or of a fine-tuned backbone.")] = 100,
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
        slow_episodes=slow_episodes,
        seed=seed,
    )
    options = given(backbone=backbone, image_size=image_size, default_only=default_only, device=device)
    hm.reproduce(data, out, progress=True, **budget, **options)
    print(f"Wrote {out / 'report.html'} and {out / 'results.json'}")
