"""Blocking work, off the event loop."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from tdebug.protocol.options import Refusal

Given = TypeVar("Given")
Outcome = TypeVar("Outcome")
Post = Callable[[Callable[[], object]], None]  # From any thread: run this on the event loop.


class _Task(NamedTuple):
    snapshot: Callable[[], Any]
    work: Callable[[Any], Any]
    done: Callable[[Any], object]
    failed: Callable[[str], object]


class Worker:
    """Does one task at a time, in order. Call it only on the event loop."""

    def __init__(self, post: Post, on_idle: Callable[[], None] = lambda: None) -> None:
        self._post, self._on_idle = post, on_idle
        self._waiting: deque[_Task] = deque()
        self._started: queue.SimpleQueue[tuple[_Task, Any] | None] = queue.SimpleQueue()
        self._busy_since: float | None = None
        threading.Thread(target=self._run, daemon=True).start()  # Not an executor, whose threads delay the exit.

    def submit(
        self,
        snapshot: Callable[[], Given],
        work: Callable[[Given], Outcome],
        done: Callable[[Outcome], object],
        failed: Callable[[str], object],
    ) -> None:
        """Only `work` runs on the worker's thread. `snapshot` is called just before it, to make its argument."""
        self._waiting.append(_Task(snapshot, work, done, failed))
        self._start_next()

    def close(self) -> None:
        """Its thread ends after the task that is under way."""
        self._started.put(None)

    @property
    def idle(self) -> bool:
        return self._busy_since is None

    @property
    def busy_seconds(self) -> float:
        return 0.0 if self._busy_since is None else time.monotonic() - self._busy_since

    def _start_next(self) -> None:
        if self.idle and self._waiting:
            task, self._busy_since = self._waiting.popleft(), time.monotonic()
            self._started.put((task, task.snapshot()))

    def _run(self) -> None:
        for task, given in iter(self._started.get, None):
            try:
                report = partial(task.done, task.work(given))
            except Refusal as refusal:
                report = partial(task.failed, str(refusal))
            except Exception as error:  # noqa: BLE001 - it is shown, and the screen must stay up.
                report = partial(task.failed, f"internal error in tdebug: {error!r}")
            self._post(partial(self._finish, report))

    def _finish(self, report: Callable[[], object]) -> None:
        report()
        self._busy_since = None
        self._start_next()
        if self.idle:
            self._on_idle()
