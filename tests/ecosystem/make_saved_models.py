"""Write the files that show that later releases still open this format version.

Run it when FORMAT_VERSION rises, and keep the folders of the earlier versions.
"""

from pathlib import Path

import numpy as np

import jaxclf
from jaxclf.estimators.saving import FORMAT_VERSION

ESTIMATORS = [
    jaxclf.SVC(C=3.0),
    jaxclf.SVCCV(Cs=[1.0, 10.0], gammas=[0.5], cv=2),
    jaxclf.KNeighborsClassifier(3, weights="distance"),
    jaxclf.KNeighborsClassifierCV(max_neighbors=3),
    jaxclf.BasisClassifier(n_hidden=4, random_state=0),
]


def main():
    folder = Path(__file__).parent / "saved" / f"version{FORMAT_VERSION}"
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    codes = np.arange(30) % 3
    X = 2 * np.eye(3, 2)[codes] + 0.6 * rng.standard_normal((30, 2))
    queries = rng.normal(0.7, 1, (10, 2))
    answers = {"queries": queries}
    for estimator in ESTIMATORS:
        name = type(estimator).__name__
        jaxclf.save(estimator.fit(X, np.array(["a", "b", "c"])[codes]), folder / f"{name}.npz")
        scores = getattr(estimator, "predict_proba", None) or estimator.decision_function
        answers |= {f"{name} labels": estimator.predict(queries), f"{name} scores": scores(queries)}
    np.savez(folder / "answers.npz", **answers)


if __name__ == "__main__":
    main()
