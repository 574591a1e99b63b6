"""The targets, and each one's figures from a report's results."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from bench.results import Entry, Results

PAPER_STEPS = 200 * 38_400 // 64
MISSING = "not measured"


class Row(NamedTuple):
    """`ratio` and `goal` are set where the target is a speed-up."""

    suite: str
    work: str
    target: str
    ours: str = MISSING
    baseline: str = ""
    met: bool | None = None
    ratio: float | None = None
    goal: float | None = None


def duration(seconds: float) -> str:
    for unit, size in ("min", 60), ("s", 1), ("ms", 1e-3):
        if seconds >= size * (2 if unit == "min" else 1):
            return f"{seconds / size:.3g} {unit}" if seconds < 999 * size else f"{seconds / size:,.0f} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def times(ratio: float) -> str:
    return f"{ratio:,.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}x"


def _a_call(entry: Entry) -> str:
    return duration(entry["seconds"])


def _episodes(entry: Entry) -> str:
    return f"{1 / entry['seconds']:,.0f} episodes/s"


def _images(entry: Entry) -> str:
    return f"{entry['images'] / entry['seconds']:,.0f} images/s"


def _run_of(episodes: int) -> Callable[[Entry], str]:
    return lambda entry: duration(episodes * entry["seconds"])


def _race(
    suite: str,
    work: str,
    sides: dict[str, Entry],
    pair: tuple[str, str],
    goal: float,
    show: Callable = _a_call,
) -> Row:
    row = Row(suite, work, f"{goal:g}x", goal=goal)
    if not all(name in sides for name in pair):
        return row._replace(baseline=show(sides[pair[1]]) if pair[1] in sides else "")
    ours, theirs = (sides[name] for name in pair)
    ratio = theirs["seconds"] / ours["seconds"]
    return row._replace(ours=show(ours), baseline=show(theirs), ratio=ratio, met=ratio >= goal)


def _limit(suite: str, work: str, target: str, entry: object, judge: Callable[..., tuple[str, bool]]) -> Row:
    if not entry:
        return Row(suite, work, target)
    ours, met = judge(entry)
    return Row(suite, work, target, ours, met=met)


def _all(sides: dict[str, Entry], *names: str) -> list[Entry]:
    return [sides[name] for name in names] if all(name in sides for name in names) else []


def op_ratios(
    results: Results, machine: str, rival: str, keep: Callable[[Entry], bool] = bool
) -> list[float]:
    pairs = (_all(results.sides(case), "ours", rival) for case in results.cases(f"{machine}: op "))
    return [pair[1]["seconds"] / pair[0]["seconds"] for pair in pairs if pair and keep(pair[0])]


def _worst(work: str, ratios: list[float], goal: float) -> Row:
    def judge(ratios: list[float]) -> tuple[str, bool]:
        passed = sum(ratio >= goal for ratio in ratios)
        return (
            f"{times(min(ratios))} to {times(max(ratios))}; {passed} of {len(ratios)} meet it",
            passed == len(ratios),
        )

    return _limit("ops", work, f"{goal:g}x", ratios, judge)


def cpu_rows(results: Results) -> Iterator[Row]:
    def sides(case: str) -> dict[str, Entry]:
        return results.sides(f"cpu: {case}")

    for count in "10,000", "100,000":
        work, pair = f"Meta-test on features, {count} episodes", (f"{count} episodes", "easyfsl")
        yield _race("evaluate_features", work, sides("features"), pair, 100, _episodes)
    for work, side, episodes, goal in (
        ("Meta-test, exported fp32", "ONNX Runtime fp32", 400, 2),
        ("Meta-test, torch fp32", "torch fp32", 400, 2),
        ("Meta-test, int8", "ONNX Runtime int8", 400, 5.5),
        ("Meta-test, int8, 10,000 episodes", "ONNX Runtime int8, 10,000 episodes", 10_000, 100),
        ("Meta-test, int8, best preset's backbone", "best preset in int8", 400, 12),
    ):
        yield _race("meta_test", work, sides("meta-test"), (side, "eager loop"), goal, _run_of(episodes))
    trained = _all(sides("trained model"), "fp32", "int8")
    yield _limit("meta_test", "int8 against fp32, trained model", "within 0.3 points", trained, _int8_loss)
    yield _race("augment_images", "Sample, augment and mix a batch", sides("batch"), ("ours", "pillow"), 5)
    for name in "pretraining", "meta-training":
        yield _race("training", f"A {name} step", sides(f"{name} step"), ("ours", "usual"), 2, _images)
    yield _worst("Each op against eager", op_ratios(results, "cpu", "eager"), 1)
    for side, work in ("--help", "`--help`"), ("import", "`import hypermix_fast`"):
        entry = sides("start-up").get(side)
        yield _limit(
            "process", f"{work}, without torch", "0.3 s", entry, lambda e: (_a_call(e), e["seconds"] <= 0.3)
        )
    work = "Peak memory of 1,000,000 episodes, less their results"
    yield _limit("process", work, "that of 10,000, to 2%", sides("memory").get("ours"), _memory)
    yield _limit(
        "process", "Ten times the images", "11 times as long", _all(sides("images"), "1x", "10x"), _growth
    )


def gpu_rows(results: Results) -> Iterator[Row]:
    def sides(case: str) -> dict[str, Entry]:
        return results.sides(f"gpu: {case}")

    small = op_ratios(results, "gpu", "eager", lambda entry: entry["count"] < 100)
    yield _worst("Each small op against eager, in a CUDA graph", small, 3)
    large = (results.sides(case).get("ours") for case in results.cases("gpu: op "))
    shares = [copy_share(results, entry) for entry in large if entry and entry["count"] == 4096]
    shares = [share for share in shares if share is not None]
    yield _limit("ops", "Each large op's share of a copy's bandwidth", "80%", shares, _shares)
    yield _worst("Each op against `torch.compile`", op_ratios(results, "gpu", "compile"), 1)
    fused, work = sides("op score_episodes, 100,000 episodes"), "From episode indices to scores"
    yield _race("score_episodes", f"{work}, against `torch.compile`", fused, ("ours", "compile"), 2)
    yield _limit("score_episodes", work, "20 million episodes/s", fused.get("ours"), _millions)
    for name, work in ("augment_images", "turned"), ("augment_images, mixing", "mixed"):
        batch = sides(f"op {name}, 4,096 images")
        yield _race("augment_images", f"From uint8 images to a {work} batch", batch, ("ours", "eager"), 3)
    for name in "pretraining", "meta-training":
        for rival, label, goal in ("usual", "a DataLoader loop", 5), ("tuned", "tuned eager", 2):
            work = f"A {name} step, against {label}"
            yield _race("training", work, sides(f"{name} step"), ("ours", rival), goal, _images)
    step = sides("pretraining step").get("ours")
    yield _limit("training", "The paper's 200 epochs, from the step's time", "8 min", step, _projected)
    for side in "torch fp16", "ONNX Runtime fp16":
        yield _race(
            "meta_test", f"Meta-test, {side}", sides("meta-test"), (side, "eager loop"), 10, _run_of(400)
        )


def copy_share(results: Results, entry: Entry) -> float | None:
    copy = results.sides("gpu: copy").get("eager")
    return copy and (entry["bytes"] / entry["seconds"]) / (copy["bytes"] / copy["seconds"])


def _int8_loss(pair: list[Entry]) -> tuple[str, bool]:
    exact, quantised = pair
    names = {"accuracy": "accuracy", "auroc": "AUROC"}
    text = ", ".join(f"{label} {quantised[key]:.2f} against {exact[key]:.2f}" for key, label in names.items())
    return text, all(abs(quantised[key] - exact[key]) <= 0.3 for key in names)


def _memory(entry: Entry) -> tuple[str, bool]:
    many = entry["many"] - entry["results"]
    return f"{many / 1e6:,.0f} MB against {entry['few'] / 1e6:,.0f} MB", many <= 1.02 * entry["few"]


def _growth(pair: list[Entry]) -> tuple[str, bool]:
    growth = pair[1]["seconds"] / pair[0]["seconds"]
    return f"{growth:.1f} times as long", growth <= 11


def _shares(shares: list[float]) -> tuple[str, bool]:
    return f"{min(shares):.0%} to {max(shares):.0%}", min(shares) >= 0.8


def _millions(entry: Entry) -> tuple[str, bool]:
    rate = entry["count"] / entry["seconds"] / 1e6
    return f"{rate:.1f} million episodes/s", rate >= 20


def _projected(entry: Entry) -> tuple[str, bool]:
    return duration(PAPER_STEPS * entry["seconds"]), PAPER_STEPS * entry["seconds"] <= 8 * 60
