"""The model that an export reads, and what must be refused before the long work of tracing it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hypermix_fast.common.errors import InputError
from hypermix_fast.common.outputs import CHECKPOINT, EXAMPLES, WEIGHTS, own_files
from hypermix_fast.data import ImageSet
from hypermix_fast.data.images.reading import is_path
from hypermix_fast.engines.engine import ModelSource, engine_of, is_export
from hypermix_fast.engines.torch_engine import TorchEngine, open_torch_engine
from hypermix_fast.models.copies import eval_view
from hypermix_fast.models.hypermix import HyperMix
from hypermix_fast.models.tensors import read_tensors
from hypermix_fast.prediction.classifier import FewShotClassifier
from hypermix_fast.prediction.cross_validation import MIN_SHOTS
from hypermix_fast.prediction.saving import is_saved_classifier

MAX_BYTES = 2_000_000_000  # An ONNX file holds 2 GiB at most.


def open_source(
    model: ModelSource, image_size: int | None, *, refit: bool
) -> tuple[TorchEngine, FewShotClassifier | None]:
    """An engine with its own float32 copy of the model on the CPU, and the classifier to bake in, if any."""
    if is_export(model):
        raise InputError(
            "this model is an ONNX export already, and cannot be exported again: "
            "give the model that it was exported from"
        )
    source = eval_view(model).float() if isinstance(model, HyperMix) else engine_of(model) or model
    engine = open_torch_engine(source, "cpu", image_size, None, "fp32")
    if (size := 4 * sum(parameter.numel() for parameter in engine.model().parameters())) > MAX_BYTES:
        raise InputError(f"the model has {size:,} bytes of weights, past the limit of {MAX_BYTES:,} for ONNX")
    if refit or not has_classes(model):
        return engine, None
    classifier = (
        model if isinstance(model, FewShotClassifier) else FewShotClassifier.load(str(model), device="cpu")
    )
    if classifier.engine.image_size != engine.image_size:
        raise InputError(
            f"this classifier's features hold only at {classifier.engine.image_size} px: "
            "pass --support to fit it again"
        )
    return engine, classifier


def has_classes(model: object) -> bool:
    """Whether this is a saved or a fitted classifier."""
    with suppress(InputError):
        return bool(model.classes) if isinstance(model, FewShotClassifier) else is_saved_classifier(model)
    return False


def check_no_weights_are_lost(out: Path, model: ModelSource, engine: TorchEngine) -> None:
    """An export replaces our files in `out`, and cannot be turned back into torch weights.

    So the only weights that may go are a saved classifier's copy of a model that is kept somewhere else.
    """
    present = own_files(out)
    if not present & {WEIGHTS, CHECKPOINT}:
        return
    if EXAMPLES in present and CHECKPOINT not in present and is_path(model):
        original, own = Path(str(model), WEIGHTS), engine.model().state_dict()
        if not (original.exists() and original.samefile(out / WEIGHTS)):
            saved = read_tensors(out / WEIGHTS, "model")[0]
            if saved.keys() == own.keys() and all(own[key].equal(tensor) for key, tensor in saved.items()):
                return
    raise InputError(
        f"{out} holds a saved model, which may be the only copy of its weights, and an export would replace "
        "it: choose another folder"
    )


def check_support(engine: TorchEngine, images: ImageSet, options: dict[str, Any]) -> None:
    """Fit a very small support set in torch, which raises if it cannot give a threshold or a classifier."""
    if len(images.classes) == 1 or np.bincount(images.labels).max() < MIN_SHOTS:
        FewShotClassifier(engine).fit(images, **options)
