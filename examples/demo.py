"""Train the three classifiers on handwritten digits, and draw their boundaries on 2-D data."""

import time
from pathlib import Path

import jax
from matplotlib.figure import Figure
from sklearn.base import BaseEstimator, clone
from sklearn.datasets import load_digits, make_moons
from sklearn.model_selection import train_test_split

from jaxclf import SVC, BasisClassifier, KNeighborsClassifier
from jaxclf.plot import decision_boundary

PICTURE = Path("results/demo.png")


def classify_digits(estimators: list[BaseEstimator]) -> None:
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X, y, stratify=y, random_state=0)
    print(f"Digits: {len(X_train)} training and {len(X_test)} test images, on {jax.devices()[0]}")
    print(f"{'':22}{'accuracy':>10}{'first call':>12}{'warm':>10}")
    for estimator in estimators:
        seconds = []
        for _ in range(2):  # the first call also compiles
            started = time.perf_counter()
            accuracy = clone(estimator).fit(X_train, y_train).score(X_test, y_test)
            seconds.append(time.perf_counter() - started)
        name = type(estimator).__name__
        print(f"{name:22}{accuracy:10.3f}{seconds[0]:10.3f} s{seconds[1]:8.3f} s")


def draw_boundaries(estimators: list[BaseEstimator]) -> None:
    X, y = make_moons(200, noise=0.2, random_state=0)
    figure = Figure(figsize=(13, 4.2), layout="constrained")
    for ax, estimator in zip(figure.subplots(1, len(estimators)), estimators, strict=True):
        decision_boundary(clone(estimator).fit(X, y), X, y, ax=ax)
        ax.set_title(type(estimator).__name__)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=120)
    print(f"Decision boundaries: {PICTURE}")


if __name__ == "__main__":
    estimators = [SVC(C=10), KNeighborsClassifier(), BasisClassifier(random_state=0)]
    classify_digits(estimators)
    draw_boundaries(estimators)
