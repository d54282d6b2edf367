"""The predicting half of `SVC` and `SVCCV`."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted

from jaxclf import kernels
from jaxclf._core.devices import working_on
from jaxclf._core.memory import require_memory
from jaxclf._core.sharding import mesh_for
from jaxclf._core.tiling import dense
from jaxclf._core.types import Rows
from jaxclf.estimators._arrays import answers_in_kind
from jaxclf.estimators._base import Classifier
from jaxclf.svc._host_kernels import AnyKernel
from jaxclf.svc._machine import Machine, normals
from jaxclf.svc._predictor import Predictor, class_scores, pair_values


class KernelMachine(Classifier):
    """Predicts from scikit-learn's fitted attributes."""

    kernel: Any
    degree: int
    coef0: float
    decision_function_shape: str
    break_ties: bool

    classes_: np.ndarray
    support_: np.ndarray
    support_vectors_: Rows
    n_support_: np.ndarray
    dual_coef_: Rows
    intercept_: np.ndarray
    _gamma: float
    _stored = (
        *Classifier._stored,
        "class_weight_",
        "shape_fit_",
        "support_",
        "support_vectors_",
        "n_support_",
        "dual_coef_",
        "intercept_",
        "violation_",
        "dual_objective_",
        "n_iter_",
        "fit_status_",
        "_gamma",
    )

    @answers_in_kind
    def decision_function(self, X: Any) -> np.ndarray:
        """One value for two classes; else a score for each class, or with "ovo" for each pair."""
        return self._decision_values(self._check_queries(X))

    @answers_in_kind
    def predict(self, X: Any) -> np.ndarray:
        """The class that wins the most pairs."""
        if self.break_ties and self.decision_function_shape == "ovo":
            raise ValueError("break_ties must be False when decision_function_shape is 'ovo'.")
        X = self._check_queries(X)
        if self.break_ties and len(self.classes_) > 2:
            return self.classes_[self._decision_values(X).argmax(1)]
        with working_on(self.device):
            return self.classes_[self._predictor().winners(X)]

    @property
    def coef_(self) -> Rows:
        """The linear kernel's w for each pair."""
        check_is_fitted(self)
        if not isinstance(self._kernel(), kernels.Linear):
            raise AttributeError("coef_ is only available when using a linear kernel")
        coef = self._sign * normals(self._machine())
        coef.flags.writeable = False
        return self._like_vectors(coef)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        return tags

    def _readable(self, X: Any) -> tuple[Any, dict[str, Any]]:
        """``X``, and the options to validate it with."""
        if self.kernel == "precomputed":
            return X, {}
        if not callable(self.kernel) or isinstance(self.kernel, kernels.Kernel):
            return X, {"accept_sparse": "csr"}
        # A caller's kernel may compare texts, or sequences of unequal length.
        try:
            is_table = np.ndim(X) != 1
        except ValueError:
            X, is_table = np.fromiter(X, object), False
        checks = {"ensure_2d": is_table, "ensure_all_finite": is_table}
        return X, {"accept_sparse": "csr", "dtype": None, **checks}

    def _check_training(self, X: Any, y: Any, **options: Any) -> tuple[Rows, np.ndarray]:
        X, own = self._readable(X)
        return super()._check_training(X, y, **own, **options)

    def _check_queries(self, X: Any, **options: Any) -> Rows:
        X, own = self._readable(X)
        return super()._check_queries(X, **own, **options)

    def _kernel(self) -> AnyKernel:
        named = {
            "linear": kernels.Linear(),
            "poly": kernels.Polynomial(self._gamma, float(self.coef0), int(self.degree)),
            "rbf": kernels.RBF(self._gamma),
            "sigmoid": kernels.Sigmoid(self._gamma, float(self.coef0)),
        }
        return named.get(self.kernel, self.kernel) if isinstance(self.kernel, str) else self.kernel

    @property
    def _sign(self) -> int:
        """With two classes, scikit-learn turns LIBSVM's signs so that the second is positive."""
        return -1 if len(self.classes_) == 2 else 1

    def _like_vectors(self, values: np.ndarray) -> Rows:
        vectors = self.support_vectors_
        return type(vectors)(values) if sparse.issparse(vectors) else values

    def _machine(self) -> Machine:
        signed = (self._sign * values for values in (dense(self.dual_coef_), self.intercept_))
        return Machine(self.support_, self.support_vectors_, self.n_support_, *signed)

    def _predictor(self) -> Predictor:
        return self._on_device(
            lambda: Predictor(self._machine(), self._kernel(), mesh_for(self.device))
        )

    def _decision_values(self, X: Rows) -> np.ndarray:
        two = len(self.classes_) == 2
        if self.decision_function_shape == "ovo":
            size = 16 * X.shape[0] * len(self.intercept_)
            require_memory(size, "A value for every pair", "Use decision_function_shape='ovr'.")
        summary = pair_values if two or self.decision_function_shape == "ovo" else class_scores
        with working_on(self.device):
            values = self._predictor().summarise(X, summary)
        return -values[:, 0] if two else values
