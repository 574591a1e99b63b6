"""The benchmark on real photos. docs/photos.md describes it, and each command updates its part there."""

import argparse
import os
from pathlib import Path
from unittest.mock import patch

from bench.photos import speed
from bench.photos.answers import Bench
from bench.photos.page import render
from bench.results import ROOT, describe_machine
from hypermix_fast.common.files import read_json, scratch_folder, write_json


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.photos", description=__doc__)
    add = parser.add_argument
    add("command", choices=["answers", "training", "exports", "speed", "page"])
    add("--data", type=Path, default="photo-sets", help="holds grocery, birds, caltech101 and steel")
    add("--work", type=Path, default="build/photos", help="keeps features and exports between runs")
    add("--docs", type=Path, default=ROOT / "docs", help="holds photos.md and results/photos.json")
    add("--model", default="timm:vit_small_patch14_dinov2.lvd142m")
    add("--draws", type=int, default=100, help="tasks of 5 ways for each set and number of shots")
    add("--photos", type=int, default=1000, help="the photos that speed labels")
    add("--only", nargs="+", choices=speed.GROUPS, default=speed.GROUPS, help="the rows that speed measures")
    args = parser.parse_args(arguments)
    path, data, work = args.docs / "results" / "photos.json", args.data.resolve(), args.work.resolve()

    def saved() -> dict:
        return read_json(path) if path.exists() else {}

    def publish(parts: dict) -> None:
        write_json(path, saved() | parts)
        render(args.docs / "photos.md", saved())

    work.mkdir(parents=True, exist_ok=True)
    machine = {"machine": describe_machine()}
    if args.command == "page":
        publish({})
    elif args.command == "speed":
        with scratch_folder(work) as scratch:
            race = speed.Race(args.model, data, work, scratch, args.photos)
            for group in args.only:
                for name, row in getattr(race, group)():
                    publish({"speed": saved().get("speed", {}) | {name: row | machine}})
                    print("measured", name, flush=True)
    elif args.command == "exports":
        speed.prepare_exports(args.model, data, work)
    else:
        with patch.dict(os.environ, HYPERMIX_FAST_CACHE=str(work)):
            part = getattr(Bench(args.model, data, work, args.draws), args.command)()
        publish({args.command: part | machine})


if __name__ == "__main__":
    main()
