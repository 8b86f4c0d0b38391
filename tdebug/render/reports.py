"""Stops, findings, stacks and breakpoints."""

import re
from typing import NamedTuple

from rich.text import Text

from tdebug.protocol.views import Breakpoint, CallLink, Diagnosis, Finding, Origin, Past, Remedies, Stop
from tdebug.render import tensors
from tdebug.render.source import highlight
from tdebug.render.text import ACCENT, DIM, FAULT, GOOD, SEVERITY, SUSPECT, flow, location, wrap


def position(stop: Stop) -> str:
    if stop.reason == "exit":
        return stop.message or f"the program exited with status {stop.status}"
    if stop.phase == "done":
        return "backward is done" if stop.ran_backward else "the run is done"
    name = stop.module or stop.root
    if stop.finding and stop.finding.kind == "exception":
        return f"exception in {name or 'the program'}"
    if stop.when == "line":
        return f"line {stop.line} of {stop.function}" + (f" in {stop.module}" if stop.module else "")
    if stop.call is None or (stop.reason == "fault" and stop.phase == "backward"):
        return f"at {location(stop.file, stop.line)}" if stop.file else "in the program"
    if stop.op:
        return f"{stop.when} {stop.op}" + (f" in {name}" if name else "")
    return f"{stop.when} {name}"


class StopHeading(NamedTuple):
    """The parts of the line that announces a stop. Those that do not apply are empty."""

    position: Text
    phase: Text
    step: Text
    reason: Text
    rank: Text
    history: Text


def stop_heading(stop: Stop, with_step: bool) -> StopHeading:
    style = FAULT if stop.reason == "fault" or stop.status else GOOD
    reasons = {
        "breakpoint": f"breakpoint {stop.breakpoint or ''}".strip(),
        "interrupt": "interrupted",
        "fault": "fault",
    }
    if stop.phase == "forward" and not stop.message:
        reasons["end"] = "end of forward"
    return StopHeading(
        position=Text(position(stop), f"bold {style}"),
        phase=Text("" if stop.phase == "done" else stop.phase, DIM),
        step=Text(f"step {stop.step}" if with_step else "", DIM),
        reason=Text(reasons.get(stop.reason, ""), DIM),
        rank=Text("" if stop.rank is None else f"rank {stop.rank}", DIM),
        history=_past(stop.past) if stop.past else Text("history" if stop.history else "", SUSPECT),
    )


def _past(past: Past) -> Text:
    said = Text(f"◀ the past (now: step {past.now:,})", f"bold {SUSPECT}")
    return said.append("  differs from the run", FAULT) if past.differs else said


def remedy_lines(remedies: Remedies, width: int, keys: bool = False) -> list[Text]:
    offers = [("S" if keys else "skipstep", "drops this update")] * remedies.skip
    if remedies.rollback is not None:
        step = remedies.rollback
        offers.append(("U", f"rolls back to step {step:,}") if keys else (f"rollback {step}", "carries on from there"))
        offers.append(("7", "shows the kept steps") if keys else (f"rewind {step}", "looks at it"))
    return flow([Text.assemble((name, "bold"), (f" {what}", DIM)) for name, what in offers], width) if offers else []


def stop_lines(stop: Stop, width: int, with_step: bool) -> list[Text]:
    lines = flow([*stop_heading(stop, with_step), Text(location(stop.file, stop.line), DIM)], width)
    if stop.source and not stop.finding and stop.phase != "done":
        lines.append(Text("    ").append_text(highlight(stop.source)[0]))
    for info in stop.outputs:
        lines += flow([Text(info.name, "bold"), *tensors.summary(info)], width, "    ")
    return lines + stop_details(stop, width) + (remedy_lines(stop.remedies, width) if stop.remedies else [])


def stop_details(stop: Stop, width: int) -> list[Text]:
    """What a stop has to say beyond where it is."""
    lines = wrap(stop.message, width, SUSPECT) if stop.message and stop.reason != "exit" else []
    lines += finding_lines(stop.finding, width) if stop.finding else []
    return lines + [line for shown in stop.displays for line in tensors.evaluation_lines(shown, width, named=True)]


def finding_title(finding: Finding) -> list[Text]:
    glyph, style = SEVERITY[finding.severity]
    where = finding.module or finding.root or ("the loss" if finding.module == "" else "")
    return [
        Text(f"{glyph} {finding.kind}", style if finding.severity != "note" else "bold"),
        Text(where, "bold"),
        Text(location(finding.file, finding.line), ACCENT),
        Text(f"step {finding.step}" if finding.step else "", DIM),
        Text("" if finding.rank is None else f"rank {finding.rank}", DIM),
    ]


def finding_notice(finding: Finding, width: int) -> list[Text]:
    """A finding in brief, as it is found."""
    return flow(finding_title(finding), width) + wrap(finding.message, width, indent="  ")


def finding_lines(finding: Finding, width: int, unfolded: bool = False, height: int | None = None) -> list[Text]:
    """If the details would push the fix past `height` lines, it comes before them."""
    lines = flow(finding_title(finding), width)
    if finding.source:
        source = Text.assemble(("  │ ", DIM), highlight(finding.source)[0])
        source.truncate(width, overflow="ellipsis")
        lines.append(source)
    lines += wrap(finding.message, width, indent="  ")
    details = [line for detail in finding.details for line in wrap(detail, width, DIM, "    ")]
    fix = wrap(f"Fix: {finding.hint}", width, GOOD, "  ") if finding.hint else []
    lines += fix + details if height and len(lines + details + fix) > height else details + fix
    if finding.consequences and not unfolded:
        kinds = ", ".join(dict.fromkeys(other.kind for other in finding.consequences))
        lines += wrap(f"▸ it also causes: {kinds}", width, DIM, "  ")
    for other in finding.consequences if unfolded else ():
        lines += wrap(f"▾ and so, {other.kind}: {other.message}", width, DIM, "  ")
    return lines


def diagnosis_lines(diagnosis: Diagnosis, width: int) -> list[Text]:
    """Every finding in full, then a count of them, then the checks that did not run."""
    findings = diagnosis.findings
    if not findings:
        return nothing_found(diagnosis, width)
    lines = [line for finding in findings for line in [*finding_lines(finding, width, unfolded=True), Text()]]
    counts = [(sum(finding.severity == severity for finding in findings), severity) for severity in SEVERITY]
    total = ", ".join(f"{count} {severity}{'s' if count > 1 else ''}" for count, severity in counts if count)
    return [*lines, Text(total), *skipped_lines(diagnosis, width)]


def nothing_found(diagnosis: Diagnosis, width: int, ending: str = ".") -> list[Text]:
    """A report with no findings. It has a tick only if every check ran."""
    if diagnosis.skipped:
        lines = wrap(f"? Nothing wrong was found by the checks that ran{ending}", width, SUSPECT)
    else:
        lines = wrap(f"✓ Nothing wrong was found{ending}", width, GOOD)
    lines += skipped_lines(diagnosis, width)
    return lines + (wrap(f"Looked for: {', '.join(diagnosis.checked)}.", width, DIM, "  ") if diagnosis.checked else [])


def skipped_lines(diagnosis: Diagnosis, width: int) -> list[Text]:
    """The checks that did not run, grouped by the reason."""
    kinds: dict[str, list[str]] = {}
    found = {each.kind for finding in diagnosis.findings for each in [finding, *finding.consequences]}
    for check in diagnosis.skipped:
        kinds.setdefault(check.reason, []).append(f"any other {check.kind}" if check.kind in found else check.kind)
    sentences = [f"Not checked: {', '.join(names)} ({reason.removesuffix('.')})." for reason, names in kinds.items()]
    return [line for sentence in sentences for line in wrap(sentence, width, SUSPECT, "  ")]


def link_items(link: CallLink) -> list[Text]:
    number = "" if link.call is None or link.visit else f"#{link.call}"
    inside = f"in {link.module}" if link.module and not link.label.startswith(link.module) else ""
    return [
        Text(number, DIM),
        Text(link.label, "bold"),
        Text(inside, DIM),
        Text(location(link.file, link.line), ACCENT),
    ]


def link_lines(link: CallLink, width: int, indent: str = "") -> list[Text]:
    lines = flow(link_items(link), width, indent)
    if link.source:
        lines.append(Text(indent + "    ").append_text(highlight(link.source)[0]))
    return lines


def stack_lines(links: list[CallLink], width: int) -> list[Text]:
    return [line for link in links for line in link_lines(link, width, "▶ " if link.current else "  ")[:1]]


def origin_lines(origin: Origin, width: int) -> list[Text]:
    lines = link_lines(origin.producer, width)
    for info, maker in origin.operands:
        lines += flow([Text("from", DIM), Text(info.name), *tensors.summary(info)], width, "  ")
        lines += flow(link_items(maker), width, "      ")
    return lines + [
        line for user in origin.consumers for line in flow([Text("used by", DIM), *link_items(user)], width, "  ")
    ]


def breakpoint_line(point: Breakpoint) -> Text:
    facts = {
        "in backward": point.phase == "backward",
        f"if {point.condition}": point.condition,
        "once": point.temporary,
        "disabled": not point.enabled,
        f"ignoring {point.ignore}": point.ignore,
        f"hit {point.hits}×": point.hits,
    }
    when = "at" if point.when == "after" and re.search(r":\d+$", point.pattern) else point.when
    rest = "".join(f"  {fact}" for fact, holds in facts.items() if holds)
    return Text.assemble(
        (f"● {point.number} ", FAULT if point.enabled else DIM), f"{when} ", (point.pattern, "bold"), (rest, DIM)
    )
