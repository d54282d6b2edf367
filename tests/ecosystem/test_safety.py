import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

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
