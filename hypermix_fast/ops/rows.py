"""Steps on rows of samples that the formulas share: summing them by index, and clearing padding."""

import torch
from torch import Tensor

from hypermix_fast.ops.checks import known_positive
from hypermix_fast.ops.derivatives import transformed


def sum_rows(table: Tensor, indices: Tensor, starts: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sum the rows of table [n, C] that `indices` names, in groups that begin at `starts`: [groups, C]."""
    if not (table.numel() and indices.numel()):  # CUDA's embedding_bag reads out of bounds on empty input
        return table.new_zeros(starts.shape[0], table.shape[1])
    return torch.embedding_bag(table.detach(), indices, starts, per_sample_weights=weights)[0]


def clear_padding(samples: Tensor, labels: Tensor) -> Tensor:
    """Make samples [E, S, C] finite where labels [E, S, N] are all zero, since 0 * NaN is NaN."""
    # An exported model gathers its samples from real images, so it need not pay for this pass.
    if torch.compiler.is_exporting():
        return samples
    weight = labels.sum(2, True)
    if known_positive(weight):
        return samples
    # The derivative with respect to a label of zero depends on the sample, so finite values then stay.
    filler = samples.nan_to_num(0, 0, 0) if labels.requires_grad or transformed() else 0
    return torch.where(weight == 0, filler, samples)
