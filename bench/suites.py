"""What a report runs. The suite NAME is the file bench/test_NAME.py, and "tests" is the test suite."""

_DIFFERENTIABLE = ["episode_mixup", "aggregate_codes", "softmax_max", "score_queries"]
OPS = [*_DIFFERENTIABLE, "score_episodes", "augment_images", "episode_loss"]
GROUPS = {"ops": ["bandwidth", *OPS]}

# The time limit cuts from the end. So the suites that fill most rows for their time come first.
SUITES = {
    "gpu": [
        *("tests", "bandwidth", "plain_calls", "evaluate_features", "meta_test", "scorer", "predict"),
        *("quick_model", *OPS, "training", "op_shapes", "sweep"),
    ],
    "cpu": [
        *("evaluate_features", "training", "meta_test", "process", "augment_images"),
        *(*_DIFFERENTIABLE, "score_episodes", "wide", "commands"),
    ],
}
MINUTES = {"gpu": 9.5, "cpu": 10.7}
CASE_SECONDS = {"gpu": 100, "cpu": 200}  # A case that takes longer counts as hung.

# A GPU report starts with work that is not timed, on all cores. This says how many processes each part gets.
TEST_PROCESSES = {"tests/ops": 6, "tests/test_gpu_path.py": 2, "tests/export": 1, "tests/prediction": 1}
OTHER_TEST_PROCESSES = 2
# Running these once fills Triton's and Inductor's caches on disk, so the timed run does not wait for them.
COMPILED = [*OPS, "op_shapes"]
COMPILING_PROCESSES = 4  # With 3, one process would get the `torch.compile` side of every case.
# bench/prepare.py makes the data and exports of these.
WITH_ASSETS = ["scorer", "meta_test", "predict", "quick_model"]
ASSET_PROCESSES = 3
UNTIMED_SECONDS = 150


def expand(names: list[str]) -> set[str]:
    """The suites that these suites and groups stand for."""
    return {suite for name in names for suite in GROUPS.get(name, [name])}


def files_of(suites: list[str]) -> list[str]:
    return [f"bench/test_{suite}.py" for suite in suites if suite != "tests"]
