"""The batched ops: each has a torch formula and a fused Triton kernel behind one function."""

from hypermix_fast.ops.aggregate_codes import aggregate_codes
from hypermix_fast.ops.augment_images import augment_images, draw_augmentation
from hypermix_fast.ops.backend import Backend
from hypermix_fast.ops.episode_loss import episode_loss
from hypermix_fast.ops.episode_mixup import episode_mixup
from hypermix_fast.ops.logits import (
    LogitScore,
    Score,
    class_logits,
    normalize_weights,
    score_logits,
)
from hypermix_fast.ops.score_episodes import score_episodes
from hypermix_fast.ops.score_queries import score_queries
from hypermix_fast.ops.softmax_max import softmax_max

__all__ = [
    "Backend",
    "LogitScore",
    "Score",
    "aggregate_codes",
    "augment_images",
    "class_logits",
    "draw_augmentation",
    "episode_loss",
    "episode_mixup",
    "normalize_weights",
    "score_episodes",
    "score_logits",
    "score_queries",
    "softmax_max",
]
