import gc
import os
import signal
import tempfile
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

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


def pytest_configure(config):
    """Compiling is most of a run, so its workers and subprocesses share a fresh disk cache."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        options = {
            "jax_compilation_cache_dir": folder.name,
            "jax_persistent_cache_min_compile_time_secs": 0,
        }
        for name, value in options.items():
            os.environ[name.upper()] = str(value)
            jax.config.update(name, value)


def pytest_ignore_collect(collection_path, config):
    """A GPU's machine need not have what only the other tests import, such as pandas."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text("utf-8") or None
    return None


@pytest.fixture(scope="session", autouse=True)
def _less_overhead():
    # Tracing makes many long-lived objects; and idle BLAS threads spin on the other worker's core.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_interrupts():
    # A shell starts its background jobs with SIGINT ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def data_folder():
    if not os.environ.get("JAXCLF_DATA"):
        pytest.skip("needs the public data sets: set JAXCLF_DATA to their folder")
    return Path(os.environ["JAXCLF_DATA"])


@pytest.fixture
def compiled():
    """The names of the programs that are compiled during the test."""
    names = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)
