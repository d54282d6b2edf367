"""Share many short pieces of NumPy work among the cores, with threads that outlast one call."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from jaxclf._core.devices import cores
from jaxclf._core.threads import in_callers_scope

Item = TypeVar("Item")

# With more, they would mostly wait for Python's lock.
_MOST_WORKERS = 8


def n_workers() -> int:
    return min(cores(), _MOST_WORKERS)


def share(work: Callable[[Item], object], items: Iterable[Item]) -> None:
    """Do the work for every item, on this thread and on any worker that is idle.

    Call it within `one_blas_thread`. Calls may be nested. After an exception, as on Ctrl-C, no
    further item is begun.
    """
    waiting = deque(items)

    def drain() -> None:
        try:
            while True:
                try:
                    item = waiting.popleft()
                except IndexError:
                    return
                work(item)
        finally:
            waiting.clear()

    pool, idle = _pool(os.getpid())
    helpers: list[Future] = []
    # A task that waited in the pool's queue would keep this call's arrays alive.
    while len(helpers) < len(waiting) - 1 and idle.acquire(blocking=False):
        helpers.append(pool.submit(in_callers_scope(drain)))
        helpers[-1].add_done_callback(lambda _: idle.release())
    drain()
    for helper in helpers:
        if not helper.cancel():
            helper.result()


@functools.cache
def _pool(process: int) -> tuple[ThreadPoolExecutor, threading.Semaphore]:
    """A forked process has none of its parent's threads, so each makes its own."""
    helpers = n_workers() - 1
    return ThreadPoolExecutor(max(helpers, 1), "jaxclf"), threading.Semaphore(helpers)
