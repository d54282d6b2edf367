"""Declare pytrees that ``jax.export`` can serialise."""

import dataclasses
import json
from typing import Any, TypeVar, dataclass_transform

import jax
from jax import export

T = TypeVar("T")


def static(**options: Any) -> Any:
    """Mark a field of a `pytree` as metadata: hashable, and never traced."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Make ``cls`` a frozen dataclass that JAX can trace and export."""
    jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True)(cls))
    return export.register_pytree_node_serialization(
        cls,
        serialized_name=_export_name(cls),
        serialize_auxdata=lambda metadata: json.dumps(metadata).encode(),
        deserialize_auxdata=lambda text: tuple(json.loads(bytes(text))),
    )


def exportable(cls: type[T]) -> type[T]:
    """Let a ``NamedTuple`` be the input or result of an exported function."""
    return export.register_namedtuple_serialization(cls, serialized_name=_export_name(cls))


def _export_name(cls: type) -> str:
    # The public path, so that moving a private module does not break exported programs.
    public = [part for part in cls.__module__.split(".") if not part.startswith("_")]
    return ".".join([*public, cls.__name__])
