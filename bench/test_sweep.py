"""Other launch settings for each kernel, at the large size. The first of each list is the one in use."""

from importlib import import_module

import pytest

from bench.op_cases import checked_call, draw, our_op


def _tiles(names, *rows):
    return [{}, *(dict(zip(names.split(), row, strict=True)) for row in rows)]


# For each op: the module and name of the settings, whether they serve backward too, and changes to try.
SWEEPS = {
    "score_episodes": (
        "score_episodes.TILE",
        False,
        _tiles("COLUMNS num_warps", (32, 2), (32, 4), (64, 2), (64, 8), (128, 4), (128, 8), (256, 8)),
    ),
    "augment_images": (
        "augment_images.TILE",
        False,
        _tiles("PIXELS num_warps", (128, 2), (256, 2), (256, 4), (512, 4), (1024, 4), (1024, 8)),
    ),
    "score_queries": (
        "launch.PRODUCT_TILE",
        False,
        _tiles("ROWS COLUMNS num_warps", (4, 128, 1), (8, 64, 1), (8, 256, 1), (16, 128, 2), (32, 128, 4)),
    ),
    "aggregate_codes": (
        "launch.COMBINE_TILE",
        True,
        _tiles("TERMS COLUMNS num_warps", (4, 128, 1), (8, 64, 1), (16, 64, 1), (8, 256, 2), (8, 512, 4)),
    ),
    "episode_mixup": ("episode_mixup.TILE", False, _tiles("num_warps", (1,), (2,), (8,))),
}


@pytest.mark.on("gpu")
@pytest.mark.parametrize(
    ("name", "choice"), [(name, i) for name in SWEEPS for i in range(len(SWEEPS[name][2]))]
)
def test_launch_settings(timer, machine, monkeypatch, name, choice):
    if machine.smoke and (choice != 1 or name not in ("augment_images", "score_queries")):
        pytest.skip("the interpreter tries two settings")
    place, backward, changes = SWEEPS[name]
    module, attribute = place.split(".")
    tile = getattr(import_module(f"hypermix_fast.kernels.{module}"), attribute)
    for key, value in changes[choice].items():
        monkeypatch.setitem(tile, key, value)
    inputs = draw(name, machine.size(4096, 1), machine)
    call, size = checked_call(name, our_op(name, backend="triton"), inputs, backward)
    side = ", ".join(f"{key}={value}" for key, value in tile.items())
    time = timer.slow if machine.smoke else timer.op
    time(f"sweep {name}", side, call, bytes=size, in_use=choice == 0)
