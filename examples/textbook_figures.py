"""The figures of Machine Learning Refined (Watt, Borhani and Katsaggelos), on generated data.

One panel is the boundary of four tanh units after the book's recipe; three are k-NN at k = 1, 5, 9.
"""

from pathlib import Path

import jax
import numpy as np
import optax
from matplotlib.figure import Figure

from jaxclf import basis, knn


def main(picture: Path = Path("results/textbook.png")) -> dict[str, float]:
    """Save the picture, and give each panel's accuracy on the training points."""
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(100, 2))
    wave = 0.5 + 0.25 * np.sin(2 * np.pi * X[:, 0])
    y = np.where(X[:, 1] + 0.06 * rng.normal(size=100) > wave, 1, -1)

    start = basis.init(jax.random.key(0), n_features=2, n_hidden=4, scheme="textbook")
    params = basis.fit(start, X, y, optimizer=optax.sgd(0.01), steps=10_000).params

    axis = np.linspace(0, 1, 200)
    points = np.vstack([X, np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)])
    panels = {"M = 4": basis.predict(params, points)}
    panels |= {f"k = {k}": knn.predict(X, y, points, k) for k in (1, 5, 9)}

    figure = Figure(figsize=(14, 3.8), layout="constrained")
    for ax, (title, labels) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        plane = np.reshape(labels[len(X) :], (len(axis), -1))
        ax.contourf(axis, axis, plane, [-2, 0, 2], colors=["tab:blue", "tab:red"], alpha=0.2)
        ax.contour(axis, axis, plane, [0], colors="black", linewidths=1)
        ax.scatter(*X.T, c=np.where(y > 0, "tab:red", "tab:blue"), s=16)
        ax.set(title=title, aspect="equal")
    picture.parent.mkdir(exist_ok=True)
    figure.savefig(picture, dpi=100)
    return {title: float((labels[: len(X)] == y).mean()) for title, labels in panels.items()}


if __name__ == "__main__":
    print(main())
