"""Exact k nearest neighbours, as pure functions. docs/knn.md explains the search."""

from jaxclf._moved import publish
from jaxclf.knn._functions import build, predict, predict_proba, search
from jaxclf.knn._search import Index, Neighbors

__all__ = ["Index", "Neighbors", "build", "predict", "predict_proba", "search"]

publish(__name__, Index, Neighbors)
