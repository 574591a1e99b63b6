"""Other launch settings for each kernel, at the large size. The first of each list is the one in use."""

from importlib import import_module

import pytest
import torch

from bench.op_cases import Shape, checked_call, draw, draw_shape, our_op


def _tiles(names, *rows):
    return [{}, *(dict(zip(names.split(), row, strict=True)) for row in rows)]


# For each op: the module and name of the settings, whether they serve backward too, and changes to try.
SWEEPS = {
    "score_episodes": (
        "score_episodes.TILE",
        False,
        _tiles("COLUMNS num_warps", (32, 4), (128, 8)),
    ),
    "augment_images": (
        "augment_images.LARGE_TILE",
        False,
        _tiles("PIXELS num_warps", (128, 1), (128, 2), (256, 1), (512, 4), (512, 8)),
    ),
    "score_queries": (
        "products.PRODUCT_TILE",
        False,
        _tiles("ROWS COLUMNS num_warps", (2, 128, 1), (4, 64, 1), (4, 256, 1), (8, 128, 1)),
    ),
    "aggregate_codes": (
        "aggregate_codes.LARGE_TILE",
        True,
        _tiles("TERMS COLUMNS num_warps", (2, 128, 1), (4, 64, 1), (4, 256, 2), (8, 128, 1)),
    ),
    "episode_mixup": ("episode_mixup.LARGE_TILE", False, _tiles("num_warps", (2,), (4,))),
}


TENSOR_SUM_TILES = _tiles("ROWS TERMS COLUMNS num_warps", (64, 64, 64, 4), (64, 32, 128, 4), (128, 32, 64, 8))


@pytest.fixture
def change_tile(monkeypatch):
    """Change the settings "module.NAME" for one test, and describe them."""
    from hypermix_fast.kernels.plans import plan

    def change(place, changes):
        module, attribute = place.split(".")
        tile = getattr(import_module(f"hypermix_fast.kernels.{module}"), attribute)
        for key, value in changes.items():
            monkeypatch.setitem(tile, key, value)
        plan.cache_clear()
        return ", ".join(f"{key}={value}" for key, value in tile.items())

    yield change
    plan.cache_clear()


@pytest.mark.on("gpu")
@pytest.mark.parametrize(
    ("name", "choice"), [(name, i) for name in SWEEPS for i in range(len(SWEEPS[name][2]))]
)
def test_launch_settings(timer, machine, change_tile, name, choice):
    if machine.smoke and (choice != 1 or name not in ("augment_images", "score_queries")):
        pytest.skip("the interpreter tries two settings")
    place, backward, changes = SWEEPS[name]
    side = change_tile(place, changes[choice])
    inputs = draw(name, machine.size(4096, 1), machine)
    call, size = checked_call(name, our_op(name, backend="triton"), inputs, backward)
    time = timer.slow if machine.smoke else timer.op
    time(f"sweep {name}", side, call, bytes=size, in_use=choice == 0)


@pytest.mark.on("gpu")
@pytest.mark.parametrize("choice", range(len(TENSOR_SUM_TILES)))
def test_weighted_sums_on_tensor_cores(timer, machine, change_tile, choice):
    name, side = "aggregate_codes", change_tile("products.TENSOR_SUM_TILE", TENSOR_SUM_TILES[choice])
    shape = machine.size(Shape(64, 100, width=768), Shape(1, 17, width=8))
    inputs = draw_shape(name, shape, machine, torch.bfloat16)
    call, size = checked_call(name, our_op(name, backend="triton"), inputs, True, error=1e-2)
    time = timer.slow if machine.smoke else timer.op
    time(f"sweep {name}, 100 ways in bf16", side, call, bytes=size, in_use=choice == 0)
