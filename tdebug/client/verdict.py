"""`run --check` over the ranks of a job: lets them run to their end or first fault, and makes one report of theirs."""

import re
from contextlib import suppress

from msgspec.structs import replace

from tdebug.client.connection import Connection
from tdebug.client.debuggee import PEER_SECONDS, Debuggee
from tdebug.protocol import requests
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import FINDING_KINDS, Diagnosis, Finding, SkippedCheck

CAUSE_SECONDS = 30.0  # The wait for the rank that made a fault, which may be calling its model again to trace it.
_SEVERITIES = ["error", "warning", "note"]
_LOST_PEER = re.compile(r"Connection (closed|reset) by (remote )?peer|remote process exited|Broken pipe")  # Torch's.


def _reason(process: Connection) -> str | None:
    status = process.status
    return status.stop.reason if status.state == "paused" and status.stop else None


def _fault(process: Connection) -> Finding | None:
    """What it cannot go on from. A rank that hangs is not paused."""
    status = process.status
    hang = next((finding for finding in status.findings if finding.kind == "hang"), None)
    return hang or (status.stop.finding if status.stop and _reason(process) == "fault" else None)


def _is_second_hand(fault: Finding) -> bool:
    return fault.is_received or bool(_LOST_PEER.search(fault.message))


class Verdict:
    def __init__(self, debuggee: Debuggee) -> None:
        self._debuggee = debuggee
        self._diagnoses: dict[Connection, Diagnosis] = {}
        self._passed: dict[Connection, int] = {}  # The serial of the last stop that each was sent on from.
        self.cut_short = False  # Whether the job is to be ended, so that its own status means nothing.

    def await_end(self) -> None:
        debuggee = self._debuggee
        while not self._is_decided():
            debuggee.wait_until(lambda: self._is_decided() or bool(self._held_up()))
            for process in self._held_up():
                self._send_on(process)
        if not any(fault.kind == "hang" for fault in self.faults()):
            debuggee.wait_until(lambda: self._all_stopped() or self._has_cause(), CAUSE_SECONDS)
            debuggee.wait_until(self._all_stopped, PEER_SECONDS)
        self.cut_short = not all(process.ended for process in debuggee.processes)

    def faults(self) -> list[Finding]:
        return [fault for process in self._debuggee.processes if (fault := _fault(process))]

    def _is_decided(self) -> bool:
        processes = self._debuggee.processes
        stopped = any(_fault(each) or _reason(each) in ("fault", "end", "interrupt") for each in processes)
        return stopped or all(each.exited if each in self._debuggee.children else each.ended for each in processes)

    def _all_stopped(self) -> bool:
        return all(rank.ended or _reason(rank) for rank in self._debuggee.ranks)

    def _has_cause(self) -> bool:
        interrupted = any(_reason(each) == "interrupt" for each in self._debuggee.processes)
        return interrupted or not all(map(_is_second_hand, self.faults()))

    def _held_up(self) -> list[Connection]:
        """At a `tdebug.breakpoint()`, or at its end while the script waits for it."""
        return [
            each
            for each in self._debuggee.processes
            if each.status.serial != self._passed.get(each)
            and (
                _reason(each) in ("step", "breakpoint") or (_reason(each) == "exit" and each in self._debuggee.children)
            )
        ]

    def _send_on(self, process: Connection) -> None:
        self._passed[process] = process.status.serial
        with suppress(Refusal):  # It has gone, which the report will say.
            if process.ended:
                self._diagnoses[process] = process.ask(requests.ReadFindings())
            process.ask(requests.Quit() if process.ended else requests.Resume("continue"))

    def diagnosis(self) -> Diagnosis:
        """The fault that stopped the job comes first, on the rank that made it."""
        debuggee = self._debuggee
        processes = sorted(debuggee.processes, key=lambda each: (each.status.rank is None, each.status.rank))
        parts = {process: self._diagnosis_of(process) for process in processes}
        findings = [replace(f, rank=each.status.rank) for each, part in parts.items() for f in part.findings]
        if len(parts) == 1:
            return replace(parts[processes[0]], findings=findings)
        faults = [replace(fault, rank=each.status.rank) for each in processes if (fault := _fault(each))]
        places = {(fault.kind, fault.rank) for fault in faults if not _is_second_hand(fault)}
        findings.sort(key=lambda f: (0, f.step) if (f.kind, f.rank) in places else (1, _SEVERITIES.index(f.severity)))
        ranks = [part for process, part in parts.items() if process.status.rank is not None]
        lost = [check for part in ranks if not part.checked for check in part.skipped]
        checked = [] if lost and not places else list(dict.fromkeys(kind for part in ranks for kind in part.checked))
        skipped: dict[str, SkippedCheck] = {}
        for check in [*([] if checked else lost), *(check for part in ranks if part.checked for check in part.skipped)]:
            if check.kind not in checked:
                skipped.setdefault(check.kind, check)
        return Diagnosis(_once_each(findings), checked, list(skipped.values()))

    def _diagnosis_of(self, process: Connection) -> Diagnosis:
        """Of one that is running, has crashed or never imported torch, only what it had already found is known."""
        if process not in self._diagnoses and _reason(process):
            try:
                return process.ask(requests.ReadFindings())
            except Refusal as refusal:
                if len(self._debuggee.processes) == 1:
                    raise Refusal(process.exit_stop.message if process.exit_stop else str(refusal)) from None
        stop, rank = process.exit_stop, process.status.rank
        reason = (
            (stop.message or "the script ended without importing torch, or by os._exit") if stop else "it was running"
        )
        reason = reason if rank is None else f"rank {rank}: {reason}"
        known = sorted(process.status.findings, key=lambda finding: finding.kind != "hang")
        return self._diagnoses.get(process) or Diagnosis(known, [], [SkippedCheck(k, reason) for k in FINDING_KINDS])


def _once_each(findings: list[Finding]) -> list[Finding]:
    """Ranks run the same code, so most findings are made by all."""
    alike: dict[object, list[Finding]] = {}
    seen: dict[object, int] = {}
    for finding in findings:
        place = finding.kind, finding.severity, finding.file, finding.line, finding.module
        seen[place, finding.rank] = nth = seen.get((place, finding.rank), 0) + 1
        alike.setdefault((place, nth), []).append(finding)
    once = []
    for first, *others in alike.values():
        ranks = ", ".join(str(other.rank) for other in others if other.rank is not None)
        also = [f"Also on {'ranks' if ',' in ranks else 'rank'} {ranks}."] if ranks else []
        once.append(replace(first, details=[*first.details, *also]))
    return once
