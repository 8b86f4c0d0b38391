"""The rows of the Calls pane. A step adds rows without revisiting the old ones, so it is as quick in a long run."""

import itertools
from collections.abc import Iterator, Mapping

from tdebug.protocol.profile import ModuleCost
from tdebug.protocol.views import Breakpoint, CallRow, CallRows, Finding, Severity
from tdebug.recording.gradients import grad_out
from tdebug.recording.log import Call, ModuleInfo, Recording
from tdebug.recording.patterns import matches

ROW_LIMIT = 5000


class CallTree:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self._closed: set[int] = set()
        self._unfolded: set[int] = set()  # Calls whose ops, or ATen calls, are shown.
        self._filter = ""
        self._rows: list[int] = []
        self._row_of: dict[int, int] = {}
        self._ahead: dict[int, ModuleInfo] = {}  # Modules of the running root that have not been called.
        self._callable: set[str] = set()
        self._root: Call | None = None
        self._synced = -1
        self._shape = -1

    def fold(self, call: Call, open: bool) -> None:
        """Opening shows a call's modules, and then its ops too; closing goes the other way."""
        if open and call.id in self._closed:
            self._closed.remove(call.id)
        elif open:
            self._unfolded.add(call.id)
        elif call.id in self._unfolded:
            self._unfolded.remove(call.id)
        elif not call.leaf:
            self._closed.add(call.id)
        self._shape = -1

    def filter(self, text: str) -> None:
        if text.strip() != self._filter:
            self._filter, self._shape = text.strip(), -1

    def rows(
        self,
        start: int,
        count: int,
        find: int | None,
        breakpoints: list[Breakpoint],
        findings: list[Finding],
        costs: Mapping[int, tuple[ModuleInfo, ModuleCost]],
    ) -> CallRows:
        sought = self.recording.get(find)
        self._reveal(sought)
        self._sync()
        count = max(0, min(count, ROW_LIMIT))
        found = next((self._row_of[c.id] for c in self.recording.stack(sought) if c.id in self._row_of), None)
        if found is not None:
            start = found - count // 2
        ahead = self._ahead if not self._filter else {k: m for k, m in self._ahead.items() if self._module_passes(m)}
        total = len(self._rows) + len(ahead)
        start = max(0, min(start, total - count))
        rows = [self._row(self.recording.calls[call]) for call in self._rows[start : start + count]]
        skipped = max(0, start - len(self._rows))
        upcoming = list(itertools.islice(ahead.values(), skipped, skipped + count - len(rows)))
        rows += map(self._row_ahead, upcoming)
        modules = [self.recording.calls[row.call].module if row.call is not None else None for row in rows]
        marked = self._marked(findings)
        for row, module in zip(rows, [*modules[: len(rows) - len(upcoming)], *upcoming]):
            row.severity = marked.get(-1 if row.call is None else row.call)
            patterns = [point.pattern for point in breakpoints if point.enabled]
            named = row.kind == "module" and module and any(matches(pattern, module) for pattern in patterns)
            row.breakpoint = bool(named) or row.pattern in patterns
            row.cost = costs[id(module)][1] if row.kind == "module" and id(module) in costs else None
        return CallRows(start, total, rows, found, self.recording.dropped)

    def _marked(self, findings: list[Finding]) -> dict[int, Severity]:
        marked: dict[int, Severity] = {}
        for finding in reversed(findings):
            for call in self.recording.stack(self.recording.get(finding.call)):
                if call.id in self._row_of and finding.severity != "note":
                    marked[call.id] = finding.severity
                    break
        return marked

    def _reveal(self, call: Call | None) -> None:
        """Stopping at an op shows the ops around it."""
        if call and call.kind != "module" and call.parent is not None and call.parent not in self._unfolded:
            self._unfolded.add(call.parent)
            parent = self.recording.calls[call.parent]
            first = (parent.children or [call.id])[0]
            if first <= self._synced:
                self._shape = -1

    def _sync(self) -> None:
        recording = self.recording
        if self._shape == recording.structure_version:
            for number in range(self._synced + 1, recording.next_call):
                if (call := recording.get(number)) and not self._append(call):
                    self._shape = -1
                    break
        if self._shape != recording.structure_version:
            self._rows = [call.id for call in self._walk()]
            self._row_of = {call: row for row, call in enumerate(self._rows)}
            self._root = None
        root = recording.get(recording.top_level[-1]) if recording.top_level else None
        if root is not self._root:
            self._root, self._synced = root, root.id - 1 if root else -1
            model = next(
                (m for m in recording.models if root and m.modules[0] is root.module and not root.opaque), None
            )
            self._ahead = {id(module): module for module in model.modules if module.callable} if model else {}
            self._callable = {module.path for module in self._ahead.values()}
        for number in range(self._synced + 1, recording.next_call):
            if call := recording.get(number):
                self._ahead.pop(id(call.module), None)
        self._drop_passed()
        self._synced, self._shape = recording.next_call - 1, recording.structure_version

    def _drop_passed(self) -> None:
        """Forget modules whose parent has returned without calling them."""
        running = set()
        call = self._root
        while call and not call.done:
            running.add(call.path)
            call = self.recording.get(call.children[-1]) if call.children else None
        while self._ahead and (not running or self._parent_path(next(iter(self._ahead.values())).path) not in running):
            self._ahead.pop(next(iter(self._ahead)))

    def _parent_path(self, path: str) -> str:
        """Of the nearest module around it that can be called."""
        while path and (path := path.rpartition(".")[0]) not in self._callable:
            pass
        return path

    def _append(self, call: Call) -> bool:
        """False if it does not belong at the end."""
        if self._visible(call):
            parent, last = self.recording.get(call.parent), self._rows[-1] if self._rows else None
            if parent and not self._filter and not self.recording.within(last, parent):
                return False
            self._row_of[call.id] = len(self._rows)
            self._rows.append(call.id)
        return True

    def _visible(self, call: Call) -> bool:
        if self._filter:
            return self._passes(call)
        if call.parent is None:
            return True
        shown = call.kind == "module" or call.parent in self._unfolded
        return shown and call.parent in self._row_of and call.parent not in self._closed

    def _walk(self) -> Iterator[Call]:
        waiting = self.recording.top_level[::-1]
        while waiting:
            call = self.recording.calls[waiting.pop()]
            shown = call.kind == "module" or call.parent is None or call.parent in self._unfolded
            if self._passes(call) if self._filter else shown:
                yield call
            if shown and call.children and (self._filter or call.id not in self._closed):
                waiting += reversed(call.children)

    def _passes(self, call: Call) -> bool:
        if call.kind == "module" and call.module:
            return self._module_passes(call.module)
        return self._filter == call.name

    def _module_passes(self, module: ModuleInfo) -> bool:
        return self._filter.lower() in f"{module.path} {module.classes[0]}".lower() or matches(self._filter, module)

    def _row(self, call: Call) -> CallRow:
        parent = self.recording.get(call.parent)
        row = CallRow(call=call.id, depth=call.depth, label=call.title, kind=call.kind, edited=call.edited)
        if call.kind == "module" and call.module:
            row.type = call.module.classes[0] if call.name else ""
            row.pattern = call.name or call.module.root + "/"
            if parent and parent.path and not self._filter:
                row.label = row.label.removeprefix(parent.path + ".")
        elif call.file:
            row.pattern = f"{call.file}:{call.line}"
        if self._filter:
            row.depth = 0
        elif call.id in self._unfolded and call.children or not call.leaf and call.id not in self._closed:
            row.fold = "open"
        elif not call.leaf:
            row.fold = "closed"
        calls, top = self.recording.calls, self.recording.top_level
        if call.parent is None and call.kind == "module" and calls[top[0]].step != calls[top[-1]].step:
            row.type = f"step {call.step} {row.type}".strip()
        if call.parent is None and call.kind == "module" and not call.grad_enabled:
            row.type = f"{row.type} no_grad".strip()
        if call.skimmed_after or call.repeat is not None:  # First, as a narrow box cuts the end off.
            row.type = f"{'+ more skimmed' if call.skimmed_after else 'repeated below'} {row.type}".strip()
        if outputs := call.outputs():
            stats = outputs[0].summary()
            row.shape, row.std = outputs[0].layout.shape, stats.std if stats else None
            named = filter(None, map(self.recording.lines.name_of, outputs)) if call.kind == "op" else ()
            row.variable = ", ".join(name for name, _ in named)
            row.nonfinite = not all(value.finite() for value in outputs)
            gradient = next(filter(None, (grad_out(self.recording, call, value) for value in outputs)), None)
            if gradient and (figures := gradient.summary()):
                row.grad = figures.norm if figures.finite else float("nan" if figures.nan else "inf")
        return row

    def _row_ahead(self, module: ModuleInfo) -> CallRow:
        parent = path = self._parent_path(module.path)
        depth = 1
        while path:
            path, depth = self._parent_path(path), depth + 1
        label = module.path.removeprefix(parent + ".") if parent and not self._filter else module.path
        return CallRow(
            call=None, depth=0 if self._filter else depth, label=label, type=module.classes[0], pattern=module.path
        )
