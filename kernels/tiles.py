"""Steps that kernels share: indexing, and masked loads and stores.

Offsets are 64-bit. Loops are `while`, as Triton 3.6 cannot interpret a `for` with a run-time bound.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl


@triton.jit
def span(block, SIZE: tl.constexpr):
    """The indices of one block."""
    return block * SIZE + tl.arange(0, SIZE)


@triton.jit
def locate_rows(program, rows, ROWS: tl.constexpr):
    """(episode, rows) of a program, where each episode's rows are shared out in blocks."""
    row_blocks = tl.cdiv(rows, ROWS)
    return program // row_blocks, span(program % row_blocks, ROWS)


@triton.jit
def _column_blocks(out, COLUMNS: tl.constexpr):
    """At least one, since the first block also writes what belongs to a whole row."""
    return tl.maximum(tl.cdiv(out.columns, COLUMNS), 1)


@triton.jit
def is_first_column(program, out, COLUMNS: tl.constexpr):
    return program % _column_blocks(out, COLUMNS) == 0


@triton.jit
def locate_tile(program, out, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """(episode, rows, columns) of one tile of `out`. Programs that run together share an episode."""
    row_blocks, column_blocks = tl.cdiv(out.rows, ROWS), _column_blocks(out, COLUMNS)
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
def table_rows(table, indices, episode, rows, column):
    """The rows of `table` that `indices` names. Padding and bad indices become a row past its end."""
    named = read(indices, episode, rows, column)
    present = (rows < indices.rows) & (column < indices.columns)
    return tl.where(present, safe_index(named, table.rows), table.rows)
