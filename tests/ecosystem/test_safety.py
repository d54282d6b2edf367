import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

from jaxclf import BasisClassifier, KNeighborsClassifier

IMPORTS = """
import sys
import jax

settings = dict(jax.config.values)
from jaxclf import Status, basis, kernels, knn, svc
assert "sklearn" not in sys.modules

from jaxclf import *
assert "matplotlib" not in sys.modules and "torch" not in sys.modules
assert {name: jax.config.values[name] for name in settings} == settings

jax.config.update("jax_num_cpu_devices", 3)  # refused once any device has been started
assert len(jax.devices("cpu")) == 3
"""


def test_importing_changes_no_setting_and_starts_no_device():
    result = subprocess.run([sys.executable, "-c", IMPORTS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_do_not_depend_on_x64(make, blobs, scores, dtype):
    X, y = (blobs[0] / 3).astype(dtype), blobs[1]
    answers = []
    for enabled in False, True:
        with jax.enable_x64(enabled):
            answers.append(scores(make().fit(X, y), X))
            assert jax.config.jax_enable_x64 is enabled
    assert_array_equal(*answers, strict=True)


def test_strict_settings_change_no_result(make, blobs, scores):
    X, y = blobs

    def answers():
        estimator = make().fit(X, y)
        return scores(estimator, np.r_[X, 100 * X]), estimator.predict(100 * X)

    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
        jax.debug_nans(True),
        jax.debug_infs(True),
        np.errstate(all="raise"),
    ):
        found = answers()
        assert (jax.numpy_rank_promotion.value, np.geterr()["under"]) == ("raise", "raise")
    assert_equal(found, answers())


FORKS = """
import multiprocessing
import numpy as np
from jaxclf import KNeighborsClassifier, knn

def estimator():
    return KNeighborsClassifier(1).fit(np.eye(2), [4, 5]).predict(np.eye(2)).tolist()

def function():
    return knn.predict(np.eye(2), [4, 5], np.eye(2), 1).tolist()

def in_child(job):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            return pool.apply_async(job).get(60)
        except RuntimeError as error:
            return str(error)

assert in_child(estimator) == in_child(function) == function() == [4, 5]
assert "spawn" in in_child(estimator) and "spawn" in in_child(function)
assert estimator() == [4, 5]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_works_or_if_jax_had_started_says_to_spawn():
    result = subprocess.run([sys.executable, "-c", FORKS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_threads_fit_and_share_a_model(make, blobs, scores):
    X, y = blobs
    shared = make().fit(X, y)

    def work(shift):
        return scores(shared, X + shift), scores(make().fit(X, (y + shift) % 3), X)

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(work, range(4)))
    assert_array_equal(together, [work(shift) for shift in range(4)])


def test_a_missing_gpu_is_an_error_that_says_what_to_install(make, blobs):
    if jax.default_backend() == "gpu":
        pytest.skip("needs a machine without a GPU")
    with pytest.raises(ValueError, match="cuda extra"):
        make(device="gpu").fit(*blobs)


def test_a_network_too_large_for_memory_is_refused(blobs):
    with pytest.raises(MemoryError, match=r"\d GB.*n_hidden"):
        BasisClassifier(n_hidden=10**12).fit(*blobs)


def test_too_many_neighbours_for_memory_are_refused():
    X = np.arange(1_000_000, dtype=np.float32)[:, None]
    estimator = KNeighborsClassifier()
    with pytest.raises(MemoryError, match=r"\d GB.*n_neighbors"):
        estimator.fit(X, np.zeros(len(X))).kneighbors(n_neighbors=len(X) - 1)
