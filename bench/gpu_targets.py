"""The targets for an H100."""

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

from bench.results import Entry, Results
from bench.rows import (
    Row,
    Rows,
    Sides,
    a_call,
    duration,
    each,
    images_a_second,
    limit,
    run_of,
    speed_up,
    summary,
    times,
)

PAPER_STEPS = 200 * 38_400 // 64
_BOUND_BY_MEMORY = "episode_mixup", "aggregate_codes", "score_queries"
# Microseconds of a plain call at commit c39e9a2 on an H100's host: forward, and with backward.
_FORMER_HOST_TIME = {
    "episode_mixup": (76, 259),
    "aggregate_codes": (46, 221),
    "softmax_max": (39, 187),
    "score_queries": (74, 278),
}


def gpu_rows(results: Results) -> Iterator[Row]:
    for part in _inference, _training, _ops_in_a_graph, _ops_by_shape, _plain_calls:
        yield from part(Rows(results, "gpu"))


def bandwidth_share(results: Results, entry: Entry) -> float | None:
    """The share of the bandwidth that this run was given, or else of the last measured on the same GPU."""
    machine = results.runs[entry["run"]]
    peaks = {
        other["run"]: other["bytes"] / other["seconds"]
        for other in results.measured()
        if other["case"] == "gpu: bandwidth" and results.runs[other["run"]]["gpu"] == machine["gpu"]
    }
    peak = machine.get("bandwidth") or peaks.get(max(peaks, default=""))
    return peak and entry["bytes"] / entry["seconds"] / peak


def _inference(rows: Rows) -> Iterator[Row]:
    work = "`predict` on JPEG photos"
    yield limit("predict", work, "6,000 images/s", rows.entries("photos", "ours"), _photos)
    yield rows.race("predict", f"{work}, against timm", "photos", ("ours", "timm"), 2, images_a_second)
    for model, goal in ("ResNet-12 fp16", 1.4), ("ResNet-12 fp32", 1.4), ("DINOv2-S fp16", 2):
        case, pair = f"scorer {model}", ("embed", "default session")
        yield rows.race("scorer", f"`embed`, {model}", case, pair, goal, images_a_second)
        yield rows.race("scorer", f"`embed`, {model}, one image", f"{case}, one image", pair, 2)
        work = f"`score` against our `embed`, {model}"
        yield rows.race("scorer", work, case, ("score", "embed"), 0.8, images_a_second)
    for side, goal in ("torch fp16", 12), ("ONNX Runtime fp16", 8):
        yield rows.race(
            "meta_test", f"Meta-test, {side}", "meta-test", (side, "eager loop"), goal, run_of(400)
        )
    work, entries = "Meta-test on features, a million episodes", rows.entries("features", "ours")
    yield limit("evaluate_features", work, "3 million episodes/s", entries, partial(_millions, goal=3))


def _training(rows: Rows) -> Iterator[Row]:
    work, entries = "From PNG files to the quick model", rows.entries("quick model", "ours")
    yield limit("quick_model", work, "12 s", entries, lambda entry: (a_call(entry), entry["seconds"] <= 12))
    for name in "pretraining", "meta-training":
        for rival, label, goal in ("usual", "a DataLoader loop", 5), ("tuned", "tuned eager", 2):
            work = f"A {name} step, against {label}"
            yield rows.race("training", work, f"{name} step", ("ours", rival), goal, images_a_second)
    step = rows.entries("pretraining step", "ours")
    yield limit("training", "The paper's 200 epochs, from the step's time", "8 min", step, _projected)


def _ops_in_a_graph(rows: Rows) -> Iterator[Row]:
    small = [sides for sides in rows.cases("op ", "eager") if sides["ours"]["count"] < 100]
    yield each("ops", "Each small op against eager", small, lambda sides: speed_up(sides, "eager"), 3)
    work, cases = "Each op at 5 ways against `torch.compile`", rows.cases("op ", "compile")
    yield each("ops", work, cases, lambda sides: speed_up(sides, "compile"), 1)

    def share(sides: Sides) -> float | None:
        return bandwidth_share(rows.results, sides["ours"])

    large = [sides for op in _BOUND_BY_MEMORY for sides in rows.cases(f"op {op}, 4,096") if share(sides)]
    yield each("ops", "Large ops' share of memory bandwidth", large, share, 0.85, "{:.0%}".format)
    case, work = "op score_episodes, 100,000 episodes", "From episode indices to scores"
    yield rows.race("score_episodes", f"{work}, against `torch.compile`", case, ("ours", "compile"), 2)
    entries = rows.entries(case, "ours")
    yield limit("score_episodes", work, "20 million episodes/s", entries, partial(_millions, goal=20))
    for name, kind in ("augment_images", "rotated"), ("augment_images, mixing", "mixed"):
        work, case = f"From uint8 images to a {kind} batch, against eager", f"op {name}, 4,096 images"
        yield rows.race("augment_images", work, case, ("ours", "eager"), 3)
    work, case = "`episode_loss` against `torch.compile`", "op episode_loss, 4 episodes, with backward"
    yield rows.race("episode_loss", work, case, ("ours", "compile"), 2)


def _ops_by_shape(rows: Rows) -> Iterator[Row]:
    cases, work = rows.cases("shape ", "eager", "compile"), "Each op at 2 to 1,000 ways"
    eager = rows.cases("shape ", "eager")
    yield each("op_shapes", f"{work} against eager", eager, lambda sides: speed_up(sides, "eager"), 1)
    yield each(
        "op_shapes", f"{work} against `torch.compile`", cases, lambda s: speed_up(s, "compile"), 1 / 1.1
    )
    work = "Their geometric mean against the better of the two"
    yield summary("op_shapes", work, "2x", cases, _mean_speed_up)
    untuned = [sides for sides in cases if not sides["ours"]["tuned"]]
    yield summary("op_shapes", "The same at shapes that we did not tune to", "2x", untuned, _mean_speed_up)


def _plain_calls(rows: Rows) -> Iterator[Row]:
    def against_former(sides: Sides) -> float:
        ours = sides["ours"]
        return _FORMER_HOST_TIME[ours["op"]][ours["backward"]] / 1e6 / ours["seconds"]

    cases, work = rows.cases("plain ", "eager"), "Each op called plainly"
    yield each("plain_calls", f"{work}, against eager", cases, lambda sides: speed_up(sides, "eager"), 1)
    older = [sides for sides in cases if sides["ours"]["op"] in _FORMER_HOST_TIME]
    yield each("plain_calls", f"{work}, against its time at c39e9a2", older, against_former, 3)
    work, case = "`episode_loss` called plainly, against eager", "plain episode_loss, with backward"
    yield rows.race("plain_calls", work, case, ("ours", "eager"), 3)


def _photos(entry: Entry) -> tuple[str, bool]:
    return images_a_second(entry), 1 / entry["seconds"] >= 6000


def _millions(entry: Entry, goal: float) -> tuple[str, bool]:
    rate = entry.get("count", 1) / entry["seconds"] / 1e6
    return f"{rate:.3g} million episodes/s", rate >= goal


def _projected(entry: Entry) -> tuple[str, bool]:
    return duration(PAPER_STEPS * entry["seconds"]), PAPER_STEPS * entry["seconds"] <= 8 * 60


def _mean_speed_up(cases: list[Sides]) -> tuple[str, bool]:
    mean = geometric_mean(speed_up(sides, "eager", "compile") for sides in cases)
    return f"{times(mean)} over {len(cases)} cases", mean >= 2
