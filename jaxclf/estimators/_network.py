"""The predicting half of `BasisClassifier`."""

from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from jaxclf._core.devices import working_on
from jaxclf.basis._params import Params
from jaxclf.basis._prediction import Predictor
from jaxclf.basis._scaling import Scaling
from jaxclf.estimators._arrays import answers_in_kind
from jaxclf.estimators._base import Classifier


class Network(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Classifier):
    """Predicts and transforms from the fitted parameters and their scaling."""

    classes_: np.ndarray
    params_: Params
    _centre: np.ndarray
    _factor: np.ndarray

    @answers_in_kind
    def predict(self, X: Any) -> Any:
        winners = self._answer("winners", X)
        return self.classes_[winners]

    @answers_in_kind
    def decision_function(self, X: Any) -> Any:
        """f(x): one value a row for two classes, positive for ``classes_[1]``; else one a class."""
        return self._answer("decisions", X)

    @answers_in_kind
    def predict_proba(self, X: Any) -> Any:
        return self._answer("probabilities", X)

    @answers_in_kind
    def predict_log_proba(self, X: Any) -> Any:
        return self._answer("log_probabilities", X)

    @answers_in_kind
    def transform(self, X: Any) -> Any:
        """The learned features a(c_m + x·v_m), a column for each unit."""
        return self._answer("features", X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.params_.c)

    def _scaling(self) -> Scaling:
        return Scaling(self._centre, self._factor)

    def _answer(self, kind: str, X: Any) -> np.ndarray:
        X = self._check_queries(X, accept_sparse="csr", ensure_all_finite=False)
        with working_on(self.device):
            return self._on_device(lambda: Predictor(self.params_, self._scaling())).answer(kind, X)
