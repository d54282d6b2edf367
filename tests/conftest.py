import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

# Virtual devices, so that sharded code is tested on any machine.
jax.config.update("jax_num_cpu_devices", 4)

# Each new shape compiles, so examples are few and have no deadline.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("JAXCLF_DATA"):
        pytest.skip("needs the public data sets: set JAXCLF_DATA to their folder")
    return Path(os.environ["JAXCLF_DATA"])
