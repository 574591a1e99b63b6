"""The targets for a CPU."""

from collections.abc import Iterator

from bench.results import Entry, Results
from bench.rows import Row, Rows, a_call, each, images_a_second, limit, run_of, speed_up


def cpu_rows(results: Results) -> Iterator[Row]:
    rows = Rows(results, "cpu")
    for count in "10,000", "100,000":
        work, pair = f"Meta-test on features, {count} episodes", (f"{count} episodes", "easyfsl")
        yield rows.race("evaluate_features", work, "features", pair, 100, _episodes_a_second)
    for work, side, episodes, goal in (
        ("Meta-test, exported fp32", "ONNX Runtime fp32", 400, 2),
        ("Meta-test, torch fp32", "torch fp32", 400, 2),
        ("Meta-test, int8", "ONNX Runtime int8", 400, 5.5),
        ("Meta-test, int8, 10,000 episodes", "ONNX Runtime int8, 10,000 episodes", 10_000, 100),
        ("Meta-test, int8, best preset's backbone", "best preset in int8", 400, 12),
    ):
        yield rows.race("meta_test", work, "meta-test", (side, "eager loop"), goal, run_of(episodes))
    trained = rows.entries("trained model", "fp32", "int8")
    yield limit("meta_test", "int8 against fp32, trained model", "within 0.3 points", trained, _int8_loss)
    yield rows.race("augment_images", "Sample, augment and mix a batch", "batch", ("ours", "pillow"), 5)
    for name in "pretraining", "meta-training":
        yield rows.race("training", f"A {name} step", f"{name} step", ("ours", "usual"), 2, images_a_second)
    yield each("ops", "Each op against eager", rows.cases("op ", "eager"), lambda s: speed_up(s, "eager"), 1)
    for side, work in ("--help", "`--help`"), ("import", "`import hypermix_fast`"):
        yield limit("process", f"{work}, without torch", "0.3 s", rows.entries("start-up", side), _start_up)
    work = "Peak memory of 1,000,000 episodes, less their results"
    yield limit("process", work, "that of 10,000, to 2%", rows.entries("memory", "ours"), _memory)
    pair = rows.entries("images", "1x", "10x")
    yield limit("process", "Ten times the images", "11 times as long", pair, _growth)


def _episodes_a_second(entry: Entry) -> str:
    return f"{1 / entry['seconds']:,.0f} episodes/s"


def _int8_loss(exact: Entry, quantised: Entry) -> tuple[str, bool]:
    names = {"accuracy": "accuracy", "auroc": "AUROC"}
    text = ", ".join(f"{label} {quantised[key]:.2f} against {exact[key]:.2f}" for key, label in names.items())
    return text, all(abs(quantised[key] - exact[key]) <= 0.3 for key in names)


def _start_up(entry: Entry) -> tuple[str, bool]:
    return a_call(entry), entry["seconds"] <= 0.3


def _memory(entry: Entry) -> tuple[str, bool]:
    many = entry["many"] - entry["results"]
    return f"{many / 1e6:,.0f} MB against {entry['few'] / 1e6:,.0f} MB", many <= 1.02 * entry["few"]


def _growth(few: Entry, many: Entry) -> tuple[str, bool]:
    growth = many["seconds"] / few["seconds"]
    return f"{growth:.1f} times as long", growth <= 11
