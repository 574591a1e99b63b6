"""What every op promises on either back end, with a test for each kind of bug that kernels tend to have."""

from functools import partial
from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from bench.graphs import captured
from hypermix_fast.common.errors import InputError
from tests.ops.cases import (
    BACKENDS,
    DTYPES,
    OPS,
    as_tuple,
    assert_matches,
    differentiate,
    floating,
    leaves,
    needs_gpu,
    spread,
    transposed,
    upstream,
)

TRAINABLE = {name: op for name, op in OPS.items() if op.differentiable}
KEEP_DTYPES = OPS["episode_mixup"], OPS["aggregate_codes"]  # the others score, in float32

every_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
trainable_op = pytest.mark.parametrize("op", TRAINABLE.values(), ids=TRAINABLE)
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def expanded(x):
    return x[:1].expand_as(x)


@every_op
@every_backend
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_values_and_gradients(op, backend, dtype, device):
    op.check(op.inputs(device, dtype), backend)


@every_op
@every_backend
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(data=st.data())
def test_any_sizes(op, backend, device, data):
    limits = {"episodes": 2, "width": 140, "pool": 4, "mixes": 4, "images": 500}
    sizes = {axis: data.draw(st.integers(1, limits.get(axis, 11)), label=axis) for axis in op.sizes}
    if "images" in sizes:
        sizes["images"] += 500  # enough that two classes do not draw the same images and tie
    op.check(op.inputs(device, **sizes), backend)


@trainable_op
def test_the_formula_keeps_float64(op, device):
    inputs = leaves(op.inputs(device, torch.float64))
    assert torch.autograd.gradcheck(op.function, inputs, nondet_tol=1e-12)


@every_op
@every_backend
@pytest.mark.parametrize("layout", [spread, transposed, expanded])
def test_any_strides_in_both_directions(op, backend, layout, device):
    inputs = op.inputs(device)
    if layout is expanded and not op.differentiable:
        inputs[2:] = map(expanded, inputs[2:])  # equal rows of a table would tie
    else:
        inputs = [layout(x) for x in inputs]
    run = partial(
        differentiate, wanted=None if op.differentiable else (), upstream=lambda out: layout(upstream(out))
    )
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    assert_matches(run(partial(op.function, backend=backend), inputs), run(op.oracle, wide))


@every_op
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_offsets_past_32_bits(op, axis, device):
    """Each stride fits in 32 bits, but the last element lies 2**31 elements in. Untouched pages are free."""
    inputs = op.inputs(device, torch.float16, episodes=3)
    huge = torch.empty(2**31 + 4096, dtype=torch.float16, device=device)
    start = 0
    for place in floating(inputs):
        x = inputs[place]
        if x.shape[axis] > 2:
            far = x.movedim(axis, 0).contiguous()
            strides = (-(-(2**31) // (len(far) - 1)), *far.stride()[1:])
            inputs[place] = huge.as_strided(far.shape, strides, start).copy_(far).movedim(0, axis)
            start += far.numel()
    assert start > 0
    op.check(inputs, "triton")


@trainable_op
@every_backend
def test_a_gradient_with_stride_zero_for_one_output_at_a_time(op, backend, device):
    inputs = op.inputs(device)
    for place in floating(as_tuple(op.oracle(*inputs))):
        grads = []
        for function in partial(op.function, backend=backend), op.oracle:
            sources = leaves(inputs)
            as_tuple(function(*sources))[place].sum().backward()
            grads.append([x.grad for x in sources])
        torch.testing.assert_close(*grads)


@trainable_op
def test_backward_repeats_exactly_and_changes_nothing_it_is_given(op, device):
    inputs = leaves(op.inputs(device))
    outputs = [out for out in as_tuple(op.function(*inputs, backend="triton")) if out.requires_grad]
    grads = [upstream(out) for out in outputs]
    before = [x.detach().clone() for x in (*inputs, *outputs, *grads)]
    sources = [x for x in inputs if x.requires_grad]
    first, second = (torch.autograd.grad(outputs, sources, grads, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close([*inputs, *outputs, *grads], before, rtol=0, atol=0)


@every_op
@every_backend
@pytest.mark.parametrize("first_is_half", [True, False])
def test_autocast_with_mixed_dtypes_loses_no_precision(op, backend, first_is_half, device):
    inputs = op.inputs(device)
    for place in [0] if first_is_half else floating(inputs)[1:]:
        inputs[place] = inputs[place].bfloat16()

    def function(*inputs):
        with torch.autocast(device.type, torch.bfloat16):
            return op.function(*inputs, backend=backend)

    found = differentiate(function, inputs, None if op.differentiable else ())
    assert_matches(found, op.expect(inputs))
    is_score = op not in KEEP_DTYPES
    assert found[0][0].dtype == (torch.float32 if is_score else inputs[0].dtype)


@every_op
@every_backend
def test_each_axis_may_be_one_long_or_empty(op, backend, device):
    op.check(op.inputs(device, **dict.fromkeys(op.sizes, 1)), backend)
    for axis in op.sizes:
        inputs = op.inputs(device, **{axis: 0})
        if axis == "shots" or (axis == "ways" and op not in KEEP_DTYPES):
            with pytest.raises(InputError, match="at least 1"):
                op.run(inputs, backend)
        elif axis in ("pool", "images"):
            with pytest.raises(InputError, match="0 rows"):
                op.run([x.cpu() for x in inputs], backend)  # a GPU would assert instead
        else:
            op.check(inputs, backend)


class NoEmptyBags(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "embedding_bag" in op.name():
            assert all(x.numel() for x in args[:3]), f"{op.name()} got an empty tensor"
        return op(*args, **(kwargs or {}))


@every_op
@pytest.mark.parametrize("where", ["cpu", "meta"])  # meta tensors take a GPU's branches
def test_embedding_bag_never_gets_an_empty_tensor(op, where):
    """On CUDA that is an illegal memory access, which ruins the process's context."""
    for axis in op.sizes.keys() & {"episodes", "mixes", "queries", "width", "ways"}:
        if axis != "ways" or op in KEEP_DTYPES:
            for wanted in [0], None:
                with NoEmptyBags():
                    op.run(op.inputs(where, **{axis: 0}), "torch", wanted)


@trainable_op
@every_backend
def test_any_inputs_may_require_gradients(op, backend, device):
    inputs = op.inputs(device, episodes=1)
    places = floating(inputs)
    for count in range(len(places) + 1):
        for wanted in combinations(places, count):
            op.check(inputs, backend, wanted)


@every_op
@every_backend
def test_torch_compile_with_no_graph_break_or_recompile(op, backend, device):
    torch.compiler.reset()
    compiler = "inductor" if device.type == "cuda" else "aot_eager"
    function = torch.compile(lambda *xs: op.function(*xs, backend=backend), fullgraph=True, backend=compiler)
    for episodes, stance in (2, "default"), (5, "fail_on_recompile"):
        inputs = leaves(op.inputs(device, episodes=episodes), None if op.differentiable else ())

        def marked(*inputs):
            for x in inputs if op.differentiable else inputs[2:]:
                torch._dynamo.mark_dynamic(x, 0)
            return function(*inputs)

        with torch.compiler.set_stance(stance):
            assert_matches(
                differentiate(marked, inputs, None if op.differentiable else ()), op.expect(inputs)
            )


@needs_gpu
@every_op
def test_a_cuda_graph_replays_on_new_values(op, device):
    inputs = op.inputs(device)
    step = partial(differentiate, op.function, inputs, None if op.differentiable else ())
    graph, found = captured(step)
    for old, new in zip(inputs, op.inputs(device, seed=1), strict=True):
        old.copy_(new)
    graph.replay()
    assert_matches(found, op.expect(inputs))


@needs_gpu
@every_op
def test_100_000_episodes_match_and_repeat_exactly(op, device):
    sizes = {"images": 100_000} if "images" in op.sizes else {}
    inputs = op.inputs(device, episodes=100_000, **sizes)
    found, expected = op.run(inputs, "triton"), op.expect(inputs)
    torch.testing.assert_close(op.run(inputs, "triton"), found, rtol=0, atol=0)
    if found[0][-1].dtype == torch.int64:
        # Among 400,000 queries, a few may have two logits that float32 cannot order.
        clear = (found[0][-1] == expected[0][-1]).all(1)
        assert (~clear).sum() <= 3
        found, expected = ([[x[clear] for x in part] for part in result] for result in (found, expected))
    assert_matches(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
@every_op
def test_tensors_on_a_gpu_that_is_not_the_current_one(op):
    op.check(op.inputs(torch.device("cuda", 1)), "triton")
