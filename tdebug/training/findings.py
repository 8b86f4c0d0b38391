"""The findings that are made while a script runs. They outlive the recording of each step."""

from collections.abc import Callable, Hashable, Iterable
from types import FrameType

import torch

from tdebug.diagnosis import fold, ignored
from tdebug.engine.engine import Engine
from tdebug.engine.observer import Observer
from tdebug.protocol.launch import Launch
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass

KIND_LIMIT = 8  # Findings of one kind. A sweep that builds many models repeats its faults.


class LiveFindings(Observer):
    """Observers report here at any time. A finding that is caught stops the program at the current or next event.

    It must come after every observer that reports, and after `Readings`.
    """

    def __init__(self, engine: Engine, launch: Launch) -> None:
        self._engine, self._launch = engine, launch
        self.on_change: Callable[[Finding | None], None] = lambda new: None
        self._found: dict[Hashable, Finding] = {}
        self._due: list[Finding] = []

    def all(self) -> list[Finding]:
        return list(self._found.values())

    def folded(self) -> list[Finding]:
        return fold(self.all())

    def report(self, finding: Finding | None, step: int | None = None, subject: Hashable = None) -> None:
        """One kind is reported once for a `subject`, which by default is its line, unless a note becomes a warning."""
        if finding is None or ignored(finding, self._launch.ignore):
            return
        key = finding.kind, subject or (finding.file, finding.line)
        if known := self._found.get(key):
            if known.severity != "note" or finding.severity == "note":
                return
        elif sum(other.kind == finding.kind for other in self._found.values()) >= KIND_LIMIT:
            return
        finding.step = self._engine.loop.step if step is None else step
        self._found[key] = finding
        if self._launch.stops_at(finding.kind):
            self._due.append(finding)
        self.on_change(finding)

    def withdraw(self, kind: str, subject: Hashable) -> None:
        """What the run did later has shown that this was no fault."""
        if self._found.pop((kind, subject), None):
            self.on_change(None)

    def stop_is_due_for(self, kind: str) -> bool:
        return any(finding.kind == kind for finding in self._due)

    def _take_due(self) -> list[Finding]:
        due, self._due = self._due, []
        return due

    def root_returned(self, call: Call) -> Iterable[Finding]:
        return self._take_due()

    def backward_began(self, backward_pass: Pass) -> Iterable[Finding]:
        return self._take_due()

    def backward_ended(self, backward_pass: Pass) -> Iterable[Finding]:
        return self._take_due()

    def optimizer_began(self, optimizer: torch.optim.Optimizer, frame: FrameType | None) -> Iterable[Finding]:
        return self._take_due()

    def optimizer_ended(self, optimizer: torch.optim.Optimizer) -> Iterable[Finding]:
        return self._take_due()

    def history_expires(self) -> Iterable[Finding]:
        return self._take_due()

    def script_ended(self) -> Iterable[Finding]:
        return self._take_due()
