"""The default model: what each of its parts adds, and how it fares away from its training episodes."""

import math
from functools import partial
from typing import Any

from hypermix_fast.common.errors import InputError
from hypermix_fast.reproduction.features import RememberedData
from hypermix_fast.reproduction.workbench import NOISES, TESTS, Cells, Workbench, draw_episodes

DEFAULT, UNMIRRORED = "Default model", "Default model, no mirror"
COSINE, CENTRED, WHITENED = "Cosine prototypes", "Centred cosine prototypes", "+ whitening"
STAGES, HYPERNETWORK, BOTH_MIXES = "+ earlier stages", "+ hypernetwork", "+ both mixes"
STRESS_TESTS = ("1 shot", "5 shots", "10 shots", "15 ways", "40% noise")

# Each row's changes to the default settings, and whether it sees the last stage alone. The base
# correction is off, except in the default model.
_ABLATION: dict[str, tuple[dict[str, Any], bool]] = {
    COSINE: ({"head": "cosine"}, True),
    CENTRED: ({"steps": 0, "shrinkage": math.inf}, True),
    WHITENED: ({"steps": 0}, True),
    STAGES: ({"steps": 0}, False),
    HYPERNETWORK: ({"method": "plain"}, False),
    "+ ParamMix alone": ({"method": "parammix"}, False),
    "+ OOE-Mix alone": ({"method": "ooemix"}, False),
    BOTH_MIXES: ({}, False),
    DEFAULT: ({"base_correction": None}, False),
}


def ablation_pairs(cells: Cells) -> dict[str, str | None]:
    """Each row of the ablation, and the row that it adds one thing to."""
    rows = [row for row in _ABLATION if row in cells]
    chain = rows[: rows.index(HYPERNETWORK) + 1]
    chained = dict(zip(chain, [None, *chain], strict=False))
    return dict.fromkeys(rows, HYPERNETWORK) | chained | {DEFAULT: BOTH_MIXES}


def run_default(bench: Workbench, data: RememberedData, beside_paper: bool) -> Cells:
    """With `beside_paper`, the default model also takes the tests of Tables 2 and 3."""
    stress = [test for test in STRESS_TESTS if _possible(bench, test)]
    tests = [*dict.fromkeys([*stress, *NOISES, "INE-OOE", "INE-INE"])] if beside_paper else stress
    last_stage = data.with_options(stages=1)

    def work(row: str, changes: dict[str, Any], narrow: bool) -> dict[str, Any]:
        source = last_stage if narrow else data
        if row == UNMIRRORED:
            source = data.with_options(mirror=False)
        model = bench.train_default(source, **{"base_correction": 0} | changes)
        if row not in (DEFAULT, UNMIRRORED):
            return bench.test(model, stress)
        cells = bench.test(model, tests) | {"tuned": model.history["validation"]["tuned"]}
        return cells | ({"scores": bench.scores(model)} if row == DEFAULT else {})

    rows = {row: recipe for row, recipe in _ABLATION.items() if row != STAGES or data.backbone.stages > 1}
    if beside_paper and data.backbone.mirror:
        rows[UNMIRRORED] = _ABLATION[DEFAULT]
    return {row: bench.job(row, partial(work, row, *recipe)) for row, recipe in rows.items()}


def _possible(bench: Workbench, test: str) -> bool:
    """Not every data set has 16 test classes."""
    try:
        draw_episodes(TESTS[test], bench.test_images, 1, 0)
    except InputError:
        return False
    return True
