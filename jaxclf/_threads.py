"""Run pieces of a job side by side: NumPy and compiled programs both release Python's lock."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextlib.contextmanager
def thread_map(
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Iterator[Iterator[Result]]:
    """The results in order, from so many threads; with 0, from the caller's own.

    Leaving early, as on Ctrl-C, drops the items not yet begun and does not wait for the others.
    Threads inherit neither JAX's settings nor NumPy's error state.
    """
    if not threads:
        yield map(function, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool.map(function, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
