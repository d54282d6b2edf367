"""A kernel SVC, exact k-NN and a hidden-layer classifier, written once in JAX."""

import importlib
from typing import Any

from jaxclf._status import Status

# Loaded on first use, so that the pure functions never import scikit-learn.
_LAZY = {
    "BasisClassifier": "jaxclf.estimators.basis",
    "KNeighborsClassifier": "jaxclf.estimators.knn",
    "KNeighborsClassifierCV": "jaxclf.estimators.knn_cv",
    "SVC": "jaxclf.estimators.svc",
}

__all__ = ["Status", *_LAZY]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'jaxclf' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
