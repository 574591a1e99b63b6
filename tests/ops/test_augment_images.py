"""The formula and the kernel against torchvision's transforms in float64."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.graphs import captured
from hypermix_fast.common.errors import InputError
from hypermix_fast.ops import augment_images, draw_augmentation
from tests.ops.cases import BACKENDS, DTYPES, needs_gpu, poisoned_buffers, spread, transposed

transforms = pytest.importorskip("torchvision.transforms.functional")
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def draw(device, rows=3, size=6, pairs=False, seed=0):
    """(images, index, params, mean, std, lam), with every rotation and offsets up to the limit."""
    generator = torch.Generator().manual_seed(seed)
    shape = (rows, 2) if pairs else (rows,)
    images = torch.randint(256, (5, size, size, 3), generator=generator, dtype=torch.uint8)
    index = torch.randint(5, shape, generator=generator)
    params = draw_augmentation(index.numel(), size - 1, 0.9, generator)
    params[:, 3] = (seed + torch.arange(len(params))) % 4
    mean, std = torch.tensor([[120.0, 110, 100], [60, 70, 50]])
    lam = torch.rand(rows, generator=generator).to(device) if pairs else None
    return [*(x.to(device) for x in (images, index, params.view(*shape, 7), mean, std)), lam]


def transformed(image, params, reflect):
    down, right, flip, turns = map(int, params[:4])
    size, x = len(image), image.permute(2, 0, 1).double() / 255
    x = transforms.pad(x, size - 1, padding_mode="reflect" if reflect else "constant")
    x = transforms.crop(x, size - 1 + down, size - 1 + right, size, size)
    x = transforms.adjust_brightness(transforms.hflip(x) if flip else x, params[4])
    x = transforms.adjust_saturation(transforms.adjust_contrast(x, params[5]), params[6])
    return 255 * transforms.rotate(x, 90 * turns)


def oracle(images, index, params, mean, std, lam, reflect=False):
    rows = zip(images.cpu()[index.cpu().flatten()], params.reshape(-1, 7).tolist(), strict=True)
    x = torch.stack([transformed(*row, reflect) for row in rows])
    if lam is not None:
        share = lam.cpu().double()[:, None, None, None]
        x = share * x[::2] + (1 - share) * x[1::2]
    return transforms.normalize(x, mean.tolist(), std.tolist())


def run(inputs, backend, **options):
    with poisoned_buffers():
        return augment_images(*inputs[:5], lam=inputs[5], backend=backend, **options)


def assert_close(found, expected):
    rounding = torch.finfo(found.dtype).eps
    torch.testing.assert_close(found.cpu().double(), expected, rtol=rounding, atol=1e-5)


def check(inputs, backend, reflect=False, dtype=torch.float32):
    found = run(inputs, backend, reflect=reflect, dtype=dtype)
    assert found.dtype == dtype and found.is_contiguous(memory_format=torch.channels_last)
    assert_close(found, oracle(*inputs, reflect))


@every_backend
@pytest.mark.parametrize("reflect", [False, True])
def test_every_rotation_with_and_without_a_flip(reflect, backend, device):
    inputs = draw(device, rows=8)
    inputs[2][:, 2] = torch.arange(8) // 4
    check(inputs, backend, reflect)


@every_backend
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(size=st.integers(1, 34), pairs=st.booleans(), reflect=st.booleans(), seed=st.integers(0, 99))
def test_any_size(backend, device, size, pairs, reflect, seed):
    check(draw(device, 1, size, pairs, seed), backend, reflect)


@every_backend
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_mixed_pairs_of_more_than_one_block_under_autocast(dtype, backend, device):
    with torch.autocast(device.type, torch.bfloat16):
        check(draw(device, 1, 24, pairs=True), backend, dtype=dtype)


@every_backend
def test_no_augmentation_only_normalises(backend, device):
    images, index, _, mean, std, _ = draw(device)
    params = torch.tensor([0.0, 0, 0, 0, 1, 1, 1], device=device).expand(3, 7)
    found = augment_images(images, index.int(), params, mean, std, backend=backend)
    torch.testing.assert_close(found.permute(0, 2, 3, 1), (images[index] - mean) / std)


@every_backend
@pytest.mark.parametrize("layout", [spread, transposed])
def test_any_strides_and_unchanged_inputs(layout, backend, device):
    inputs = draw(device, 2, pairs=True)
    laid_out = [layout(x) for x in inputs]
    check(laid_out, backend)
    torch.testing.assert_close(laid_out, inputs, rtol=0, atol=0)


def test_images_past_32_bits(device):
    images, index, *rest = draw(device, 1)
    huge = torch.empty(2**32 + 4096, dtype=torch.uint8, device=device)
    far = huge.as_strided(images.shape, (2**30, *images.stride()[1:])).copy_(images)
    check([far, index.fill_(4).int(), *rest], "triton")


@every_backend
@pytest.mark.parametrize("pairs", [False, True])
def test_an_empty_batch(pairs, backend, device):
    assert run(draw(device, 0, pairs=pairs), backend).shape == (0, 3, 6, 6)


@every_backend
def test_no_gradient_is_recorded(backend, device):
    inputs = draw(device, 1, pairs=True)
    inputs[2:] = [x.clone().requires_grad_() for x in inputs[2:]]
    assert not run(inputs, backend).requires_grad


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (0, 6, "offset down in params must be whole, from -5 to 5, not 6"),
        (1, -6, "offset right"),
        (1, 0.5, "offset right"),
        (2, 2, "flip"),
        (3, 4, "rotations"),
        (4, -0.1, "brightness in params must be finite and not negative"),
        (5, torch.nan, "contrast"),
        (6, torch.inf, "saturation"),
    ],
)
def test_bad_params_are_named(column, value, message):
    inputs = draw("cpu")
    inputs[2][1, column] = value
    with pytest.raises(InputError, match=message):
        run(inputs, "auto")


@pytest.mark.parametrize(
    ("place", "spoil", "message"),
    [
        (0, lambda images: images[:, :5], "images must have shape [n, H, H, 3]"),
        (0, torch.Tensor.float, "images must be a tensor of torch.uint8"),
        (1, lambda index: index * 0 + 5, "index holds index 5, but there are 5 rows"),
        (4, torch.zeros_like, "std must be positive"),
        (5, lambda _: torch.ones(3), "index must have shape [B, 2]"),
    ],
)
def test_bad_input_is_named(place, spoil, message):
    inputs = draw("cpu")
    inputs[place] = spoil(inputs[place])
    with pytest.raises(InputError, match=re.escape(message)):
        run(inputs, "auto")


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the assert ends the process's CUDA context")
@pytest.mark.parametrize("bad", [-(2**40), 2**40])
def test_the_kernel_never_reads_at_a_bad_index(bad):
    pytest.importorskip("triton")
    from hypermix_fast.kernels import augment_images as kernel

    images, index, params, mean, std, _ = draw("cpu", 1)
    out = torch.ones(1, 6, 6, 3)
    kernel.forward(images, index.fill_(bad)[:, None], params[:, None], 0 * mean, std, None, False, out)
    assert not out.any()


def test_the_formula_never_reads_a_value_on_the_host():
    assert run(draw("meta", pairs=True), "torch").shape == (3, 3, 6, 6)


@every_backend
def test_torch_compile_with_no_graph_break(backend, device):
    torch.compiler.reset()
    inputs = draw(device, 1, pairs=True)
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    function = torch.compile(
        lambda *xs: augment_images(*xs[:5], lam=xs[5], backend=backend), fullgraph=True, backend=compiler
    )
    assert_close(function(*inputs), oracle(*inputs))


def test_the_tile_for_large_batches(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("hypermix_fast.kernels.launch._LARGE", 1)
    check(draw(device, 2, 37), "triton")  # no other test has this size, so it is planned afresh


@needs_gpu
@every_backend
def test_a_cuda_graph_replays_on_new_values(backend, device):
    inputs = draw(device, 64, 32, pairs=True)
    graph, found = captured(lambda: run(inputs, backend))
    for old, new in zip(inputs, draw(device, 64, 32, pairs=True, seed=1), strict=True):
        old.copy_(new)
    graph.replay()
    assert_close(found, oracle(*inputs))


@needs_gpu
@pytest.mark.parametrize(("rows", "size"), [(100_000, 8), (16, 224)])
def test_many_rows_and_large_images(rows, size, device):
    inputs = draw(device, rows, size)
    assert_close(run(inputs, "triton"), run(inputs, "torch").cpu().double())
