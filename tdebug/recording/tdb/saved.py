"""What a file holds, once it is in memory."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from msgspec import Struct

from tdebug.protocol.views import Diagnosis, Finding
from tdebug.recording.log import Event, Recording
from tdebug.recording.tdb.schema import Scene
from tdebug.recording.values import Value

Record = TypeVar("Record", bound=Struct)


@dataclass
class Saved:
    recording: Recording
    scene: Scene = field(default_factory=Scene)
    event: Event | None = None  # The stop, and its finding.
    fault: Finding | None = None
    diagnosis: Diagnosis | None = None  # None if the run was not diagnosed.
    extras: dict[str, Value] = field(default_factory=dict)  # Tensors of no call, such as the generators' states.

    def files(self) -> set[str]:
        """Every source file that anything points at."""
        recording = self.recording
        findings = [*(self.diagnosis.findings if self.diagnosis else []), *filter(None, [self.fault])]
        for finding in findings:
            findings += finding.consequences
        files = {call.file for call in recording.calls.values()}
        files |= {call.module.file for call in recording.calls.values() if call.module}
        files |= {module.file for model in recording.models for module in model.modules}
        files |= {finding.file for finding in findings} | {backward_pass.file for backward_pass in recording.passes}
        files |= {activation.file for activation in recording.lines.activations.values()}
        files.add(recording.failure.file if recording.failure else None)
        files.add(self.scene.line[0] if self.scene.line else None)
        return set(filter(None, files))


def recast(kind: type[Record], source: Struct, **changes: Any) -> Record:
    """A record of the file's as one of memory's, or the reverse. Fields that only one of them has are left out."""
    shared = {name: getattr(source, name) for name in kind.__struct_fields__ if hasattr(source, name)}
    return kind(**shared | changes)
