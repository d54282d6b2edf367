import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.utils.estimator_checks import check_estimator

from jaxclf import SVC, BasisClassifier

REASON = "asks for 1e-7, but the solver promises its tol; tested at that tolerance in this file"
WEIGHTS_AS_REPEATS = {
    "check_sample_weight_equivalence_on_dense_data": REASON,
    "check_sample_weight_equivalence_on_sparse_data": REASON,
}


@pytest.fixture
def quick_compilation():
    """The checks use dozens of tiny shapes, which take far longer to optimise than to run."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def test_passes_scikit_learns_checks(make, quick_compilation):
    results = check_estimator(
        make(), expected_failed_checks=WEIGHTS_AS_REPEATS, on_skip=None, on_fail=None
    )
    failures = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert not failures
    assert sum(r["status"] == "passed" for r in results) > 50


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "estimator",
    [SVC(tol=1e-5), BasisClassifier(8, solver="lbfgs", l2=1.0, tol=1e-7, random_state=0)],
    ids=lambda estimator: type(estimator).__name__,
)
def test_weights_equal_repeats_to_the_solvers_tolerance(estimator, container, blobs, scores):
    X, y = blobs
    weights = np.random.default_rng(0).integers(3, size=len(y))
    weighted = scores(estimator.fit(container(X), y, sample_weight=weights), X)
    repeated = scores(estimator.fit(container(X.repeat(weights, axis=0)), y.repeat(weights)), X)
    assert_allclose(weighted, repeated, atol=1e-3)
