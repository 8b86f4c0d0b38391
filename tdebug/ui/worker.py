"""Blocking work, off the event loop."""

import queue
import threading
import time
from collections.abc import Callable


class Worker:
    """Does its jobs in order. After each batch it calls `then`, so that repeated refreshes collapse into one."""

    def __init__(self, crashed: Callable[[Exception], None], then: Callable[[], None] = lambda: None) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._crashed, self._then = crashed, then
        self._unfinished = 0
        self._lock = threading.Lock()
        self._since = 0.0
        threading.Thread(target=self._run, daemon=True).start()

    def put(self, job: Callable[[], object] | None = None) -> None:
        with self._lock:
            if not self._unfinished:
                self._since = time.monotonic()
            self._unfinished += 1
        self._jobs.put(job)

    @property
    def idle(self) -> bool:
        return not self._unfinished

    @property
    def behind(self) -> bool:
        """Whether more has been asked for since the current batch began."""
        return not self._jobs.empty()

    @property
    def busy_seconds(self) -> float:
        return time.monotonic() - self._since if self._unfinished else 0.0

    def _run(self) -> None:
        while True:
            batch = [self._jobs.get()]
            while not self._jobs.empty():
                batch.append(self._jobs.get())
            self._since = time.monotonic()
            for job in [*filter(None, batch), self._then]:
                try:
                    job()
                except Exception as error:  # noqa: BLE001 - it is shown, and the screen must outlive it.
                    self._crashed(error)
            with self._lock:
                self._unfinished -= len(batch)
