"""Steps that kernels share: indexing, masked loads and stores, and two float32 products.

Offsets are 64-bit. Loops are `while`, as Triton 3.6 cannot interpret a `for` with a run-time bound.
The products use no `tl.dot`: it would pad 5 ways to 16, and round float32 to TF32 by default.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

LANES = tl.constexpr(32)  # the threads of a warp


@triton.jit
def span(block, SIZE: tl.constexpr):
    """The indices of one block."""
    return block * SIZE + tl.arange(0, SIZE)


@triton.jit
def locate_rows(rows, ROWS: tl.constexpr):
    """(episode, rows) of this program, where each episode's rows are shared out in blocks."""
    row_blocks = tl.cdiv(rows, ROWS)
    return tl.program_id(0) // row_blocks, span(tl.program_id(0) % row_blocks, ROWS)


@triton.jit
def locate_tile(program, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """(episode, rows, columns) of one tile of `out`. Programs that run together share an episode."""
    row_blocks, column_blocks = tl.cdiv(out.rows, ROWS), tl.cdiv(out.columns, COLUMNS)
    rest = program // column_blocks
    return rest // row_blocks, span(rest % row_blocks, ROWS), span(program % column_blocks, COLUMNS)


@triton.jit
def flat_offsets(index, axes):
    """The offsets of flat indices into `launch.Axes`."""
    offsets = tl.zeros_like(tl.cast(index, tl.int64))
    for axis in tl.static_range(len(axes.sizes) - 1):
        offsets += tl.cast(index % axes.sizes[axis], tl.int64) * axes.strides[axis]
        index = index // axes.sizes[axis]
    return offsets + tl.cast(index, tl.int64) * axes.strides[len(axes.sizes) - 1]


@triton.jit
def _address(batch, episode, rows, columns):
    start = batch.data + tl.cast(episode, tl.int64) * batch.episode_stride
    pointers = start + tl.cast(rows, tl.int64) * batch.row_stride
    pointers += flat_offsets(columns, batch.column_axes)
    return pointers, (rows < batch.rows) & (columns < batch.columns)


@triton.jit
def read(batch, episode, rows, columns):
    """Load from a `launch.Batch` in its own dtype, with zeros past its edges. The indices broadcast."""
    pointers, inside = _address(batch, episode, rows, columns)
    return tl.load(pointers, inside, other=0)


@triton.jit
def load(batch, episode, rows, columns):
    """`read`, as float32."""
    return read(batch, episode, rows, columns).to(tl.float32)


@triton.jit
def store(batch, episode, rows, columns, values):
    pointers, inside = _address(batch, episode, rows, columns)
    tl.store(pointers, values, inside)


@triton.jit
def check_index(index, size):
    """Assert on the device that indices are in [0, size). Needs `launch.WITH_ASSERTS`; mask the load too."""
    tl.device_assert((index >= 0) & (index < size), "hypermix_fast: index out of range")


@triton.jit
def safe_index(index, size):
    """A negative index as one past the end, which `read` masks."""
    return tl.where(index >= 0, index, size)


@triton.jit
def combine(shares, rows):
    """shares [K, R], rows [K, C] -> [R, C]: R weighted sums of K rows.

    Threads lie along C, so each sums its own registers. Over axis 1, Triton would emit a TF32 dot.
    """
    return tl.sum(shares[:, :, None] * rows[:, None, :], 0)


@triton.jit
def lane_span(block, COLUMNS: tl.constexpr):
    """`span`, folded to [COLUMNS / 32, 1, 32] for `add_products`."""
    folds = span(block, COLUMNS // LANES)
    return folds[:, None, None] * LANES + tl.arange(0, LANES)[None, None, :]


@triton.jit
def no_products(ROWS: tl.constexpr, WAYS: tl.constexpr):
    return tl.zeros((WAYS, ROWS, LANES), tl.float32)


@triton.jit
def add_products(partial, rows, classes):
    """partial [WAYS, ROWS, 32] plus the products of rows [folds, ROWS, 32] and classes [folds, WAYS, 32].

    Each thread of a warp keeps its own sums, and they meet only once, in `total_products`.
    """
    return partial + tl.sum(rows[:, None, :, :] * classes[:, :, None, :], 0)


@triton.jit
def total_products(partial):
    """[ROWS, WAYS]"""
    return tl.trans(tl.sum(partial, 2))


@triton.jit
def inner_products(left, right, episode, rows, classes, COLUMNS: tl.constexpr):
    """[rows, classes]: the inner products of rows of `left` with rows of `right`."""
    partial = no_products(rows.shape[0], classes.shape[0])
    step = 0
    while step * COLUMNS < left.columns:
        columns = lane_span(step, COLUMNS)
        left_tile = load(left, episode, rows[None, :, None], columns)
        partial = add_products(partial, left_tile, load(right, episode, classes[None, :, None], columns))
        step += 1
    return total_products(partial)
