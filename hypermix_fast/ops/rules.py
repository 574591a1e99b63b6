"""Where `backend="auto"` prefers a kernel to torch's matrix product. Each rule follows timings on an H100.

They are fixed rules, never timings of the present run, so that a run repeats exactly.
"""

from hypermix_fast.ops.checks import Description

_FEW_WAYS = 24  # up to here, our float32 products beat torch's even without tensor cores
_ONE_TILE = 128  # classes; past this, torch's float32 product beats three TF32 ones
_MANY_QUERIES = 16_384  # enough tiles of 128 queries to fill the GPU


def aggregate_codes(codes: Description, labels: Description) -> bool:
    ways = labels.shape[2]
    if ways <= _FEW_WAYS:
        return not _few_long_sums(codes)
    return _is_half(codes) and not labels.requires_grad  # the labels' gradient has few programs


def score_queries(features: Description, weights: Description) -> bool:
    episodes, queries, _ = features.shape
    ways = weights.shape[1]
    if ways <= _FEW_WAYS:
        return not (weights.requires_grad and _few_long_sums(features))
    return _many_ways(features, ways, episodes * queries)


def score_episodes(
    codes: Description, features: Description, support: Description, queries: Description
) -> bool:
    ways = support.shape[1]
    return ways <= _FEW_WAYS or _many_ways(features, ways, queries.shape[0] * queries.shape[1])


def episode_loss(codes: Description, labels: Description, features: Description, _: Description) -> bool:
    if labels.shape[2] <= _FEW_WAYS and _few_long_sums(features):
        return False
    return aggregate_codes(codes, labels)


def _many_ways(features: Description, ways: int, queries: int) -> bool:
    return _is_half(features) or (ways <= _ONE_TILE and queries >= _MANY_QUERIES)


def _few_long_sums(rows: Description) -> bool:
    """A program sums all of an episode's rows alone, so a few long episodes would leave the GPU idle."""
    return rows.shape[1] > 256 and rows.shape[0] < 32


def _is_half(tensor: Description) -> bool:
    return tensor.dtype.itemsize < 4
