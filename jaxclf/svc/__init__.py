"""A two-class kernel SVC, whose dual is solved by projected gradient on working sets."""

from jaxclf._moved import publish
from jaxclf.svc._functions import Model, decision_function, dual_objective, fit, predict

__all__ = ["Model", "decision_function", "dual_objective", "fit", "predict"]

publish(__name__, Model)
