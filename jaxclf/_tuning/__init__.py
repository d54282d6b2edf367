"""Every size and threshold chosen by measurement: shared ones here, and modules for each model.

None of them changes a result beyond rounding or a solver's tolerance.
"""

import os

import jax

# Up to here, compiling another shape costs more than working on twice the rows.
COARSE_BUCKETS_UP_TO = 2048
# Larger inputs are padded by at most an eighth.
BUCKETS_PER_DOUBLING = 8
# A compiled loop cannot be interrupted, so drivers return to Python about this often.
CHUNK_SECONDS = 0.2
# A column stored in more than this share of the sparse rows is kept dense too.
COMMON_COLUMN_SHARE = 1 / 8


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_bytes() -> int:
    """The memory left on JAX's current default device; 0 if it does not say, as a CPU does not."""
    (device,) = jax.numpy.zeros(()).devices()
    memory = device.memory_stats() or {}
    return memory.get("bytes_limit", 0) - memory.get("bytes_in_use", 0)


def platform() -> str:
    """The platform that sizes are chosen for: that of JAX's current default device."""
    device = jax.default_device.value
    if device is None:
        return jax.default_backend()
    return device if isinstance(device, str) else device.platform


def on_cpu() -> bool:
    return platform() == "cpu"
