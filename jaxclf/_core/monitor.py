"""The host loop that gives every driver progress, a time limit and a prompt Ctrl-C."""

import math
import sys
import time
from collections.abc import Iterator
from typing import Self

# A compiled loop cannot be interrupted, so drivers return to Python about this often.
CHUNK_SECONDS = 0.2
_BAR_WIDTH = 30
_REDRAW_SECONDS = 0.1


class Monitor:
    """Paces one fit, as a context manager. Leaving ends the bar, and the chunks of any thread."""

    def __init__(self, label: str = "", *, verbose: bool = False, max_time: float | None = None):
        self._label = label
        self._verbose = verbose
        self._deadline = time.monotonic() + (math.inf if max_time is None else max_time)
        self._drawn_at = -math.inf
        self._line = ""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._deadline = -math.inf
        if self._line:
            print(self._line, file=sys.stderr, flush=True)

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    def chunks(self, first: int = 1) -> Iterator[int]:
        """Yield how many steps to run next, at least once and then until time is up.

        The body of the loop must wait for its result. Sizes follow the clock, so a result must not
        depend on where the chunks end.
        """
        steps = first
        while True:
            started = time.monotonic()
            yield steps
            now = time.monotonic()
            if now >= self._deadline:
                return
            growth = min(CHUNK_SECONDS, self._deadline - now) / max(now - started, 1e-6)
            steps = int(min(max(steps * min(growth, 8), 1), 2**30))

    def report(self, fraction: float, note: str = "") -> None:
        """Show that ``fraction`` of the work is done."""
        if not self._verbose:
            return
        fraction = min(max(fraction, 0.0), 1.0) if math.isfinite(fraction) else 0.0
        bar = "#" * round(fraction * _BAR_WIDTH)
        line = f"\r{self._label} [{bar:<{_BAR_WIDTH}}] {fraction:4.0%} {note}"
        self._line = line.ljust(len(self._line))
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            print(self._line, end="", file=sys.stderr, flush=True)
            self._drawn_at = time.monotonic()
