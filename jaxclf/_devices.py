"""Choose the device that a driver works on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax


def resolve(device: Any) -> Any:
    """The JAX device named by an estimator's ``device``; None stays JAX's default."""
    if not isinstance(device, str):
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
    """The scope every driver runs in: ``device`` is the default and float64 is available.

    Both settings are local to the thread. Drivers name every dtype, so their results do not depend
    on the caller's ``jax_enable_x64``.
    """
    placed = contextlib.nullcontext() if device is None else jax.default_device(resolve(device))
    with placed, jax.enable_x64(True):
        yield
