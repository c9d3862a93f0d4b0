"""Cancels blocking calls from another thread."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator


class Calls:
    """A group of calls that can be cancelled together. It is safe for concurrent use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()  # guards the next two
        self._stops: list[Callable[[], object]] = []
        self.canceled = False

    def cancel(self) -> None:
        """Stops the calls in flight, and all later ones."""
        with self._lock:
            self.canceled = True
            for stop in self._stops:
                stop()

    @contextlib.contextmanager
    def watch(self, stop: Callable[[], object]) -> Iterator[None]:
        """Has stop called if the group is cancelled before the block ends."""
        with self._lock:
            self._stops.append(stop)
            if self.canceled:
                stop()
        try:
            yield
        finally:
            with self._lock:
                self._stops.remove(stop)


of_thread: contextvars.ContextVar[Calls | None] = contextvars.ContextVar("kosa8 calls", default=None)
"""The group that this thread's calls also belong to, whatever handle they are made on."""
