"""A scikit-learn estimator. Nothing else in the library imports this file, or scikit-learn."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from hypermix_fast.common.arrays import Floats
from hypermix_fast.common.errors import InputError
from hypermix_fast.data.episodes import Indices
from hypermix_fast.engines.engine import ModelSource
from hypermix_fast.prediction.classifier import FewShotClassifier


class FewShotEstimator(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """`FewShotClassifier` for `Pipeline`, `cross_val_score` and the like. Labels keep their type.

    Args:
        model: What embeds the images, as `FewShotClassifier` takes it. With None, X holds features [n, D].
        unknown_label: What `predict` answers below the threshold. With None, it gives the nearest class.
        keep: With `unknown_label`, the share of known images that the threshold should keep.
        adapt: Whether to adapt to the support set.
        image_size: The side that images are resized to. The default is the model's own.
        device: "cpu", "cuda", "cuda:N", or "auto" for a GPU if there is one.
        precision: The backbone's precision, as `FewShotClassifier` takes it.
    """

    def __init__(
        self,
        model: "ModelSource | None" = None,
        *,
        unknown_label: Any = None,
        keep: float = 0.9,
        adapt: bool | None = None,
        image_size: int | None = None,
        device: str = "auto",
        precision: str | None = None,
    ) -> None:
        self.model, self.unknown_label, self.keep, self.adapt = model, unknown_label, keep, adapt
        self.image_size, self.device, self.precision = image_size, device, precision

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the classes. `classifier_` is then the fitted `FewShotClassifier`.

        Args:
            X: A list or an array of images or of their paths. Without a model, features [n, D].
            y: One label for each.
        """
        if (model := self.model) is None:
            from hypermix_fast.engines.torch_engine import feature_engine

            X, y = validate_data(self, X, y, dtype=np.float32)
            model = feature_engine("cosine", X.shape[1], self.device)
        check_classification_targets(y := column_or_1d(y, warn=True))
        self.classes_, numbers = np.unique(y, return_inverse=True)
        classifier = FewShotClassifier(
            model, device=self.device, image_size=self.image_size, precision=self.precision
        )
        fit = classifier.fit_features if self.model is None else classifier.fit
        self.classifier_ = fit(
            X, numbers, keep=1 if self.unknown_label is None else self.keep, adapt=self.adapt
        )
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Give each row's label.

        Args:
            X: Images or features, as `fit` took them.
        """
        scores, best, _ = self._classify(X)
        if self.unknown_label is None:
            return np.asarray(self.classes_[best])
        # numpy would turn numbers into text to hold them beside an "unknown".
        same_kind = np.asarray(self.unknown_label).dtype.kind == self.classes_.dtype.kind
        labels = np.append(self.classes_ if same_kind else self.classes_.astype(object), [self.unknown_label])
        return np.asarray(labels[np.where(scores.astype(np.float64) >= self.classifier_.threshold, best, -1)])

    def predict_proba(self, X: Any) -> Floats:
        """Give each row's calibrated probabilities [n, classes], in the order of `classes_`.

        Args:
            X: Images or features, as `fit` took them.
        """
        if (probabilities := self._classify(X)[2]) is None:
            raise InputError(
                "probabilities cannot be calibrated on one example a class: add a second to some"
            )
        return probabilities

    def score_samples(self, X: Any) -> Floats:
        """Give each row's score. Higher means more likely known.

        Args:
            X: Images or features, as `fit` took them.
        """
        return self._classify(X)[0]

    def _classify(self, X: Any) -> tuple[Floats, Indices, Floats | None]:
        check_is_fitted(self)
        if self.model is None:
            return self.classifier_.classify_features(validate_data(self, X, dtype=np.float32, reset=False))
        return self.classifier_.classify_features(self.classifier_.embed(X))
