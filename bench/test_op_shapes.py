"""The ops from 2 to 1,000 ways, in float32 and bfloat16, inside a CUDA graph."""

import pytest
import torch

from bench.op_cases import DIFFERENTIATED, Shape, checked_call, draw_shape, side_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# The tiles and the rule for `auto` were chosen from timings of the first list. The second checks them.
TUNED = [
    Shape(512, 20, 100, 384),
    Shape(64, 100, 400, 768),
    Shape(1, 1000, 4096, 768),
    Shape(4096, 5, 20, 640),
    Shape(1024, 5, 150, 640),
]
UNTUNED = [Shape(2048, 2, 30, 512), Shape(256, 12, 60, 1024), Shape(8, 300, 600, 384)]
# These two have no matrix product, so their speed depends less on the shape.
FEWER_SHAPES = dict.fromkeys(["softmax_max", "episode_mixup"], (TUNED[1], UNTUNED[0]))


def _cases():
    """The most important first, as a time limit cuts from the end."""
    for shape in TUNED[:3] + UNTUNED + TUNED[3:]:
        for name in "score_episodes", *DIFFERENTIATED:
            if shape not in FEWER_SHAPES.get(name, [shape]):
                continue
            for dtype in DTYPES:
                # Here `auto` may use torch's product, so the kernel is timed too, to check that choice.
                kernel = dtype == "fp32" and shape.ways >= 100 and name not in FEWER_SHAPES
                for backward in [False, True][: 1 + (name in DIFFERENTIATED)]:
                    case = f"{name}, {'x'.join(map(str, shape))}, {dtype}" + ", with backward" * backward
                    for side in ["ours", "eager", "compile"] + ["triton"] * kernel:
                        yield pytest.param(case, name, shape, dtype, backward, side, id=f"{case}-{side}")


@pytest.mark.on("gpu")
@pytest.mark.parametrize(("case", "name", "shape", "dtype", "backward", "side"), list(_cases()))
def test_a_shape(timer, machine, case, name, shape, dtype, backward, side):
    if machine.smoke and (shape != TUNED[0] or (side == "compile" and name != "score_episodes")):
        pytest.skip("a smoke run takes one shape, and traces one op")
    inputs = draw_shape(name, machine.size(shape, Shape(2, 3, 4, 16)), machine, DTYPES[dtype])
    if dtype == "fp32" or side == "ours":
        limits = {"error": 1e-4 if dtype == "fp32" else 1e-2, "ties": 5e-3}
    else:  # The baselines round their logits to bfloat16, where many tie, so only their scores compare.
        limits = {"error": 0.1, "checked": 1}
    call, size = checked_call(name, side_of(name, side, machine), inputs, backward, **limits)
    facts = {"op": name, "shape": list(shape), "dtype": dtype, "backward": backward, "tuned": shape in TUNED}
    timer.op(f"shape {case}", side, call, bytes=size, **facts)
