"""Share rows among several devices.

Traced code learns of sharding from its arrays alone, and one device is the case of one shard, so
nothing is written twice.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxclf._core.devices import resolve


def mesh_for(device: Any) -> Mesh | None:
    """The mesh for an estimator's ``device``; None unless it lists several."""
    devices = resolve(device)
    return Mesh(np.array(devices), ("rows",)) if len(devices) > 1 else None


def place_rows(rows: Any, mesh: Mesh | None) -> Any:
    """Give each device its share of a pytree of rows, whose number ``mesh.size`` must divide."""
    if mesh is None:
        return jax.device_put(rows)
    return jax.device_put(rows, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))


def shard_count(rows: Array) -> int:
    """How many devices share ``rows``, traced or not. Inside `map_shards` it is one."""
    mesh = jax.typeof(rows).sharding.mesh
    return 1 if mesh.manual_axes else max(mesh.size, 1)


def map_shards(function: Callable[..., Any], rows: Any, *shared: Any) -> Any:
    """Run ``function(shard_number, its_rows, *shared)`` on each device, inside a trace.

    ``rows`` is a pytree whose first leaf decides the devices; `shard_count` must divide its length.
    Results gain a leading axis of shards, for the caller to sum, merge or reshape back into rows.
    """

    def stacked(number: Any, *arguments: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[None], function(number, *arguments))

    first = jax.tree.leaves(rows)[0]
    if shard_count(first) == 1:
        return stacked(0, rows, *shared)
    mesh = jax.typeof(first).sharding.mesh
    split = PartitionSpec(mesh.axis_names)
    return jax.shard_map(
        lambda *arguments: stacked(lax.axis_index(mesh.axis_names), *arguments),
        mesh=mesh,
        in_specs=(split, *[PartitionSpec()] * len(shared)),
        out_specs=split,
        check_vma=False,
    )(rows, *shared)


def replicated(array: Array) -> Array:
    """A whole copy on every device, inside a trace."""
    if shard_count(array) == 1:
        return array
    mesh = jax.typeof(array).sharding.mesh
    return lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))


def with_automatic_axes(array: Array) -> Array:
    """The same buffers on a mesh that lets the compiler place intermediate values.

    ``jax.make_mesh`` makes explicit axes, on which padding and gathering rows are errors.
    """
    mesh = jax.typeof(array).sharding.mesh
    if not mesh.explicit_axes:
        return array
    concrete = getattr(array, "sharding", None)
    if not isinstance(concrete, NamedSharding):
        raise ValueError(
            "Inside a caller's jit, sharded arrays need a mesh with automatic axes: "
            "make it with jax.sharding.Mesh(devices, names)."
        )
    automatic = concrete.mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    return jax.device_put(array, NamedSharding(automatic, concrete.spec))
