"""The predicting half of `SVC` and `SVCCV`."""

from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxclf import kernels
from jaxclf._core.devices import working_on
from jaxclf._core.memory import require_memory
from jaxclf._core.sharding import mesh_for
from jaxclf._core.tiling import dense, n_rows
from jaxclf._core.types import Rows
from jaxclf.estimators._arrays import answers_in_kind, for_drivers, to_host
from jaxclf.estimators._base import Classifier
from jaxclf.svc._driver import Machine, Predictor, normals, product_form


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
        form = product_form(self._kernel())
        if not (form and form.is_linear):
            raise AttributeError("coef_ is only available when using a linear kernel")
        coef = normals(self._machine())
        coef *= self._sign
        (coef.data if sparse.issparse(coef) else coef).flags.writeable = False
        return self._like_vectors(coef)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self.kernel == "precomputed"
        tags.input_tags.sparse = self.kernel != "precomputed"
        return tags

    def _check_training(self, X: Any, y: Any, **options: Any) -> tuple[Rows, np.ndarray]:
        if not self._is_function:
            return super()._check_training(X, y, accept_sparse=self._sparse_format, **options)
        X = _as_given(X)
        _, y = super()._check_training(np.zeros((n_rows(X), 1)), y, **options)
        del self.n_features_in_
        if len(getattr(X, "shape", ())) == 2:
            validate_data(self, X, skip_check_array=True)
        return X, y

    def _check_queries(self, X: Any, **options: Any) -> Rows:
        check_is_fitted(self)
        if not self._is_function:
            return super()._check_queries(X, accept_sparse=self._sparse_format, **options)
        X = _as_given(X)
        if not hasattr(X, "columns"):
            return X
        if hasattr(self, "feature_names_in_"):
            validate_data(self, X, reset=False, skip_check_array=True)
        # A function that was fitted on arrays cannot be expected to read a frame.
        return np.asarray(X) if isinstance(self.support_vectors_, np.ndarray) else X

    @property
    def _is_function(self) -> bool:
        return callable(self.kernel) and not product_form(self.kernel)

    @property
    def _sparse_format(self) -> str | bool:
        return self.kernel != "precomputed" and "csr"

    def _kernel(self) -> Any:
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
            size = 8 * n_rows(X) * len(self.intercept_)
            require_memory(size, "A value for every pair", "Use decision_function_shape='ovr'.")
        with working_on(self.device):
            if two:
                return -self._predictor().pair_values(X)[:, 0]
            if self.decision_function_shape == "ovo":
                return self._predictor().pair_values(X)
            return self._predictor().class_scores(X)


def _as_given(X: Any) -> Any:
    """Rows for a caller's kernel, which may compare anything: texts, images, lists or frames."""
    X = to_host(X)
    if sparse.issparse(X):
        X = for_drivers(X.tocsr())
    elif isinstance(X, list | tuple) and _is_table(X):
        X = np.array(X)
    if not n_rows(X):
        raise ValueError("X has no rows.")
    return X


def _is_table(rows: Any) -> bool:
    """Rows of as many floats are measurements. Rows of anything else may be tokens."""
    is_row = (isinstance(row, list | tuple | np.ndarray) for row in rows)
    if not rows or not all(is_row) or len(set(map(len, rows))) > 1:
        return False
    are_numbers = all(isinstance(value, Real) for row in rows for value in row)
    return are_numbers and np.array(rows).dtype.kind == "f"
