import subprocess
import sys

import jax
import jax.numpy as jnp

from jaxclf._core.threads import thread_map


def test_threads_work_on_the_callers_device_and_in_its_float_width():
    device = jax.devices("cpu")[2]
    with jax.default_device(device), jax.enable_x64(True), thread_map(jnp.ones, [1, 2], 2) as made:
        found = [(len(array), array.device, array.dtype) for array in made]
    assert found == [(1, device, "float64"), (2, device, "float64")]


def test_the_blas_limit_holds_and_ends_from_any_thread():
    """In a process of its own, since the tests run under a limit already."""
    script = """
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info
from jaxclf._core.threads import one_blas_thread

def counts():
    return {i["num_threads"] for i in threadpool_info() if i["user_api"] == "blas"}

before, other = counts(), ThreadPoolExecutor(1)
for _ in range(2):
    first, second = one_blas_thread(), one_blas_thread()
    first.__enter__()
    other.submit(second.__enter__).result()
    first.__exit__(None, None, None)
    assert counts() <= {1}
    other.submit(second.__exit__, None, None, None).result()
    assert counts() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
