"""The hidden-layer basis f(x) = b + Σ w_m a(c_m + x·v_m), trained by a hand-derived gradient."""

from jaxclf._moved import publish
from jaxclf.basis._functions import (
    Result,
    cost,
    decision_function,
    fit,
    gradient,
    predict,
    predict_proba,
)
from jaxclf.basis._params import Params, flatten, init, unflatten

__all__ = [
    "Params",
    "Result",
    "cost",
    "decision_function",
    "fit",
    "flatten",
    "gradient",
    "init",
    "predict",
    "predict_proba",
    "unflatten",
]

publish(__name__, Params, Result)
