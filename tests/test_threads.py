import jax
import jax.numpy as jnp

from jaxclf._core.threads import thread_map


def test_threads_work_on_the_callers_device_and_in_its_float_width():
    device = jax.devices("cpu")[2]
    with jax.default_device(device), jax.enable_x64(True), thread_map(jnp.ones, [1, 2], 2) as made:
        found = [(len(array), array.device, array.dtype) for array in made]
    assert found == [(1, device, "float64"), (2, device, "float64")]
