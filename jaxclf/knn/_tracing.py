"""Tell whether the trace of a caller's function stands for the function."""

import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax

_TRUSTED_PACKAGES = {"jax", *sys.stdlib_module_names}
_JAX_ERRORS = {name for name in dir(jax.errors) if name.endswith("Error")}


def swallows_errors(function: Callable[..., Any], *shapes: jax.ShapeDtypeStruct) -> bool:
    """Whether a handler unwittingly hides the error by which JAX says it cannot follow the code.

    The trace then holds the handler's fallback. One that names JAX's errors means to do so.
    """
    catchers: dict[BaseException, FrameType] = {}

    def watch(frame: FrameType, event: str, details: Any) -> Any:
        frame.f_trace_lines = False
        if event == "exception" and isinstance(details[1], TypeError | IndexError):
            catchers[details[1]] = frame  # the last frame that an error reaches has caught it
        return watch

    def watched(*arguments: Any) -> None:
        previous = sys.gettrace()
        sys.settrace(watch)
        try:
            function(*arguments)
        finally:
            sys.settrace(previous)

    jax.eval_shape(watched, *shapes)
    return any(
        re.search("tracer|jax", repr(error), re.IGNORECASE)
        and frame.f_globals.get("__name__", "").partition(".")[0] not in _TRUSTED_PACKAGES
        and _JAX_ERRORS.isdisjoint(frame.f_code.co_names)
        for error, frame in catchers.items()
    )
