"""What a rule about the training loop is, and the records that such rules share."""

import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tdebug.diagnosis.messages import listing
from tdebug.protocol.views import Finding, Severity
from tdebug.recording.log import ModuleInfo


class Line(NamedTuple):
    """A line of the script."""

    file: str | None = None
    number: int | None = None

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}" if self.file else "an unknown line"


@dataclass
class Parameters:
    names: list[str]
    module: ModuleInfo | None  # The innermost that holds them all.
    elements: int

    def __str__(self) -> str:
        return listing(self.names)


@dataclass
class ModeLayers:
    """The paths of the layers that act differently in training and in eval mode."""

    dropouts: list[str] = field(default_factory=list)
    norms: list[str] = field(default_factory=list)  # Those that keep running statistics.
    others: list[str] = field(default_factory=list)  # Their own `forward` reads the mode.

    def __bool__(self) -> bool:
        return bool(self.dropouts or self.norms or self.others)


@dataclass(frozen=True)
class LoopRule:
    """One kind of finding. Its precedence is its place in `rules.LOOP_RULES`."""

    kind: str
    updates: int  # How many optimizer steps a run needs for this fault to show.
    causes: tuple[str, ...] = ()  # The kinds that it explains, if they are found no earlier. They are folded under it.

    def finding(
        self,
        severity: Severity,
        line: Line,
        module: ModuleInfo | None,
        message: str,
        hint: str,
        details: Sequence[str] = (),
    ) -> Finding:
        return Finding(
            kind=self.kind,
            severity=severity,
            module=module.path if module else None,
            root=module.root if module else None,
            classes=module.classes if module else (),
            file=line.file,
            line=line.number,
            source=linecache.getline(line.file or "", line.number or 0).strip(),
            message=message,
            hint=hint,
            details=list(details),
        )
