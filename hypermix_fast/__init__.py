"""Few-shot image classification that can also answer "none of these"."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hypermix_fast.common.version import __version__ as __version__

# Each name is imported at its first use, so that an exported model never loads torch.
_HOMES = {
    "data": ["ImageSet", "open_split", "read_image", "read_images"],
    "data.episodes": ["EpisodeSampler"],
    "common.errors": ["HyperMixError", "InputError"],
    "evaluation.comparison": ["Comparison", "compare"],
    "evaluation.detectors": ["Mahalanobis", "Odin"],
    "evaluation.embedded": ["EpisodeBatch"],
    "evaluation.evaluator": ["evaluate", "evaluate_features"],
    "evaluation.metrics": ["aupr", "auroc", "fpr_at_tpr", "oscr"],
    "evaluation.queries": ["Queries"],
    "evaluation.report": ["Report"],
    "export.exporter": ["export_onnx"],
    "engines.onnx.scorer": ["EpisodeScorer"],
    "models.adapter": ["Adapter"],
    "models.backbone": ["Backbone"],
    "models.heads": ["Head"],
    "models.hypermix": ["HyperMix"],
    "models.resnet12": ["ResNet12"],
    "models.saving": ["load"],
    "ops": ["aggregate_codes", "episode_mixup", "score_episodes", "score_queries", "softmax_max"],
    "ops.augment_images": ["augment_images", "draw_augmentation"],
    "ops.episode_loss": ["episode_loss"],
    "ops.mixing": ["ooe_mix", "param_mix"],
    "prediction.classifier": ["FewShotClassifier"],
    "prediction.measurement": ["Measurement"],
    "prediction.measuring": ["measure"],
    "reproduction.reproduce": ["reproduce"],
    "training.pretrain": ["pretrain"],
    "training.train": ["train"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}

if TYPE_CHECKING:
    from hypermix_fast.common.errors import HyperMixError as HyperMixError
    from hypermix_fast.common.errors import InputError as InputError
    from hypermix_fast.data import ImageSet as ImageSet
    from hypermix_fast.data import open_split as open_split
    from hypermix_fast.data import read_image as read_image
    from hypermix_fast.data import read_images as read_images
    from hypermix_fast.data.episodes import EpisodeSampler as EpisodeSampler
    from hypermix_fast.engines.onnx.scorer import EpisodeScorer as EpisodeScorer
    from hypermix_fast.evaluation.comparison import Comparison as Comparison
    from hypermix_fast.evaluation.comparison import compare as compare
    from hypermix_fast.evaluation.detectors import Mahalanobis as Mahalanobis
    from hypermix_fast.evaluation.detectors import Odin as Odin
    from hypermix_fast.evaluation.embedded import EpisodeBatch as EpisodeBatch
    from hypermix_fast.evaluation.evaluator import evaluate as evaluate
    from hypermix_fast.evaluation.evaluator import evaluate_features as evaluate_features
    from hypermix_fast.evaluation.metrics import aupr as aupr
    from hypermix_fast.evaluation.metrics import auroc as auroc
    from hypermix_fast.evaluation.metrics import fpr_at_tpr as fpr_at_tpr
    from hypermix_fast.evaluation.metrics import oscr as oscr
    from hypermix_fast.evaluation.queries import Queries as Queries
    from hypermix_fast.evaluation.report import Report as Report
    from hypermix_fast.export.exporter import export_onnx as export_onnx
    from hypermix_fast.models.adapter import Adapter as Adapter
    from hypermix_fast.models.backbone import Backbone as Backbone
    from hypermix_fast.models.heads import Head as Head
    from hypermix_fast.models.hypermix import HyperMix as HyperMix
    from hypermix_fast.models.resnet12 import ResNet12 as ResNet12
    from hypermix_fast.models.saving import load as load
    from hypermix_fast.ops import aggregate_codes as aggregate_codes
    from hypermix_fast.ops import episode_mixup as episode_mixup
    from hypermix_fast.ops import score_episodes as score_episodes
    from hypermix_fast.ops import score_queries as score_queries
    from hypermix_fast.ops import softmax_max as softmax_max
    from hypermix_fast.ops.augment_images import augment_images as augment_images
    from hypermix_fast.ops.augment_images import draw_augmentation as draw_augmentation
    from hypermix_fast.ops.episode_loss import episode_loss as episode_loss
    from hypermix_fast.ops.mixing import ooe_mix as ooe_mix
    from hypermix_fast.ops.mixing import param_mix as param_mix
    from hypermix_fast.prediction.classifier import FewShotClassifier as FewShotClassifier
    from hypermix_fast.prediction.measurement import Measurement as Measurement
    from hypermix_fast.prediction.measuring import measure as measure
    from hypermix_fast.reproduction.reproduce import reproduce as reproduce
    from hypermix_fast.training.pretrain import pretrain as pretrain
    from hypermix_fast.training.train import train as train
else:
    __all__ = sorted(_HOME_OF)

    def __getattr__(name: str) -> Any:
        if name not in _HOME_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
