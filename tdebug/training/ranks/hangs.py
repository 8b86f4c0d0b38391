"""Keeps the script's own timeout for collectives, on a clock that stops while any rank is paused."""

import atexit
import math
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from tdebug.diagnosis.loop_rule import Line
from tdebug.diagnosis.rules.ranks import hang
from tdebug.diagnosis.rules.ranks.hang import Place
from tdebug.protocol.views import Finding
from tdebug.tensors import c10d, devices
from tdebug.tensors.threads import main_frame
from tdebug.training.ranks import waits
from tdebug.training.ranks.store import STORE

POLL_SECONDS = 0.5
GRACE_SECONDS = 3 * POLL_SECONDS  # For the other ranks to say where they are, or that they are paused.


@dataclass
class _Timer:
    due: float
    waited: float = 0.0


class HangWatch:
    """It has a thread of its own, on which `on_hang` is called. That must return at once.

    `state` gives "paused", "ended" or "running", and the step.
    """

    def __init__(self, state: Callable[[], tuple[str, int]], on_hang: Callable[[Finding], None]) -> None:
        self._state, self._on_hang = state, on_hang
        self._timers: dict[Hashable, _Timer] = {}
        self._said_paused = False
        self._said_place: Place | None = None
        self._progress: tuple[object, float] = None, 0.0  # The latest, and its time.
        self._timeout = 0.0  # The one that has passed.
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="tdebug-hangs", daemon=True)
        c10d.follow_groups(self._start)

    def _start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()
            atexit.register(self._stop)

    def _stop(self) -> None:
        """Python would abort if it shut down while the thread was inside torch."""
        self._stopped.set()
        self._thread.join(5)

    def _watch(self) -> None:
        while not self._stopped.wait(POLL_SECONDS):
            if shortest := min(c10d.script_timeouts().values(), default=0):
                self._say_where(shortest)
                if self._said_place and not self._said_paused and (timeout := STORE.read("failed", float)):
                    return self._report(self._said_place, timeout)
                self._look(shortest)

    def _say_where(self, shortest: float) -> None:
        """Only what has changed, and a place only after half a timeout with no collective."""
        (state, step), now = self._state(), time.monotonic()
        if (paused := state == "paused") != self._said_paused:
            self._said_paused = paused
            STORE.add("paused", 1 if paused else -1)
        if (progress := (c10d.collective_count(), c10d.group_progress())) != self._progress[0]:
            self._progress = progress, now
        place = None
        if now - self._progress[1] > shortest / 2:
            known = self._said_place
            waiting = known and known.collective and self._timers  # The recorder is slow to read.
            place = known if waiting else self._place(state, step)
        if place != self._said_place and (rank := c10d.rank()) is not None:
            self._said_place = place
            STORE.post(f"place/{rank}", place)

    def _place(self, state: str, step: int) -> Place:
        collective = waits.current() if self._timers else None
        line = (collective.file, collective.line) if collective else waits.own_line(waits.lines_of(main_frame()))
        name = collective.name if collective else None
        return Place(name, Line(*line), step, c10d.collective_count(), state == "ended")

    def _look(self, shortest: float) -> None:
        before, self._timers = self._timers, {}
        for mark in waits.marks():
            self._timers[mark] = before.get(mark) or _Timer(shortest + GRACE_SECONDS)
        lasting = {mark: timer for mark, timer in self._timers.items() if mark in before and timer.due < math.inf}
        if not lasting or self._said_paused or STORE.count("paused"):
            return
        for mark, timer in lasting.items():
            timer.waited += POLL_SECONDS
            if timer.due <= timer.waited and self._judge(mark, timer):
                return

    def _judge(self, mark: Hashable, timer: _Timer) -> bool:
        found = waits.waits()
        own = [wait for wait in found if wait.mark == mark]
        timer.due = min((wait.timeout for wait in own), default=math.inf) + GRACE_SECONDS
        if timer.waited < timer.due:
            return False
        wait, count = found[0], c10d.collective_count()
        if not (wait.certain or any(place and place.count < count for place in _places().values())):
            timer.due = math.inf
            return False
        line = Line(wait.collective.file, wait.collective.line)
        self._report(Place(wait.collective.name, line, self._state()[1], count), timer.due - GRACE_SECONDS)
        return True

    def _report(self, place: Place, timeout: float) -> None:
        rank = c10d.rank() or 0
        self._timers, self._timeout = {}, timeout
        self._on_hang(hang.judge(rank, _places() | {rank: place}, timeout))

    def fail_together(self) -> None:
        """Before this rank ends, so that the others that stand still report the hang, and not a lost connection."""
        self._stopped.set()
        STORE.post("failed", self._timeout)
        time.sleep(GRACE_SECONDS)


def _places() -> dict[int, Place | None]:
    return {rank: STORE.read(f"place/{rank}", Place) for rank in range(devices.rank_count())}
