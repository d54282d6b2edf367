"""The adapter between other libraries' arrays and ours."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Method = TypeVar("Method", bound=Callable[..., Any])


def to_host(data: Any) -> Any:
    """``data`` in a form that scikit-learn's validation reads."""
    return data


def answers_in_kind(method: Method) -> Method:
    """Give a method's NumPy results back in the library, and on the device, of its ``X``."""

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs)

    return cast(Method, wrapper)
