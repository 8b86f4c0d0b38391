"""Recording in, findings out. Callers hold `Quiet`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import nn

from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Pass, Recording
from tdebug.recording.values import Value


class Rerun(Protocol):
    call: Call

    def inputs(self) -> tuple[tuple[Any, ...], dict[str, Any]]: ...
    def module(self) -> AbstractContextManager[nn.Module]: ...


def diagnose(recording: Recording, reruns: Sequence[Rerun], export: bool, ignore: Sequence[str]) -> list[Finding]:
    return []


def trace_nonfinite(recording: Recording, value: Value) -> Finding | None:
    return None


def trace_gradient(recording: Recording, this: Pass) -> Finding | None:
    return None


def explain_failure(recording: Recording) -> Finding:
    failure = recording.failure
    assert failure is not None
    return Finding(
        kind="exception", severity="error", module=None, file=failure.file, line=failure.line, message=failure.message
    )


def ignored(finding: Finding, ignore: Sequence[str]) -> bool:
    return False
