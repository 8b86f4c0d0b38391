"""The public Python names."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tdebug.protocol.views import Diagnosis, Finding, SkippedCheck

__all__ = ["Finding", "Report", "breakpoint", "check", "debug"]


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    checked: list[str] = field(default_factory=list)  # The kinds of finding that were looked for.
    skipped: list[SkippedCheck] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """True if there is no error or warning."""
        return all(finding.severity == "note" for finding in self.findings)

    def __str__(self) -> str:
        from tdebug.render.reports import diagnosis_lines
        from tdebug.render.text import safe

        return "\n".join(
            safe(line).plain for line in diagnosis_lines(Diagnosis(self.findings, self.checked, self.skipped), 100)
        )


def debug(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss_fn: Callable[[Any], Any] | None = None,
) -> None:
    """Open the screen on `model(*args, **kwargs)`, and return when it is quit.

    The model's buffers and gradients, and the random generators, are left as they were.
    """
    from tdebug.agent.targets import embedded

    embedded.debug(embedded.as_loaded(model, args, kwargs, loss_fn, sys._getframe(1)))


def check(
    model: Callable[..., Any],
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    loss_fn: Callable[[Any], Any] | None = None,
) -> Report:
    """Run the model forward and backward once, leaving it as it was, and report what is wrong."""
    from tdebug.agent.targets import embedded

    diagnosis = embedded.check(embedded.as_loaded(model, args, kwargs, loss_fn, sys._getframe(1)))
    return Report(diagnosis.findings, diagnosis.checked, diagnosis.skipped)


def breakpoint(*_: object, **__: object) -> None:
    """Pause here. It takes any arguments, as PYTHONBREAKPOINT requires."""
    from tdebug.agent.targets import embedded

    embedded.pause_at(sys._getframe(1))
