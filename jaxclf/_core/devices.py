"""Choose the device that a driver works on."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import jax

from jaxclf._core.scope import usual_settings


def resolve(device: Any) -> tuple[Any, ...]:
    """The JAX devices named by an estimator's ``device``; none for JAX's default."""
    if device is None:
        return ()
    if not isinstance(device, list | tuple):
        return (_resolve_one(device),)
    devices = tuple(map(_resolve_one, device))
    if not devices or len(set(devices)) < len(devices):
        raise ValueError(f"A list of devices must name at least one, each once; got {device}.")
    return devices


def _resolve_one(device: Any) -> Any:
    if isinstance(device, jax.Device):
        return device
    try:
        return jax.local_devices(backend=device)[0]
    except RuntimeError as error:
        raise ValueError(
            f"device={device!r} was asked for, but JAX finds no such device. For an NVIDIA GPU, "
            "install the cuda extra (pip install '.[cuda]' in jaxclf's folder); or use 'cpu'."
        ) from error


@contextlib.contextmanager
def working_on(device: Any) -> Iterator[None]:
    """The scope every driver runs in: the (first) device is the default, and float64 exists.

    Both settings are local to the thread. Drivers name every dtype, so their results do not depend
    on the caller's ``jax_enable_x64``.
    """
    with usual_settings(), jax.enable_x64(True):
        devices = resolve(device)
        with jax.default_device(devices[0]) if devices else contextlib.nullcontext():
            yield


def cores() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    return _count_cores(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None)


@functools.cache
def _count_cores(affinity: int | None) -> int:
    """joblib reads files to count, so it is asked again only for another ``affinity``."""
    import joblib  # slow to import, and most pure functions never ask

    return joblib.cpu_count()


def platform() -> str:
    """The platform that sizes are chosen for: that of JAX's current default device."""
    device = jax.default_device.value
    if device is None:
        return jax.default_backend()
    return device if isinstance(device, str) else device.platform


def on_cpu() -> bool:
    return platform() == "cpu"
