"""unused-module: layers that are never called. A parameter that is never read is reported here too, as no-gradient."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, in_library
from tdebug.diagnosis.analysis.syntax import spans, syntax
from tdebug.diagnosis.messages import finding_at, listing, move
from tdebug.diagnosis.rule import Context, Rule
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Model, ModuleInfo, Recording

KIND = "unused-module"
_BY_REFLECTION = {"getattr", "children", "named_children", "modules", "named_modules", "get_submodule", "_modules"}


def check(context: Context) -> Iterator[Finding]:
    for model in context.recording.models if not context.recording.dropped else ():
        roots = [root for root in context.index.roots if root.module and root.module.root == model.name]
        if roots and all(root.done and not (root.opaque or root.error) for root in roots):
            yield from _unused_in(context.index, model)


RULE = Rule(KIND, check, several_per_line=True)


def _unused_in(index: DataflowIndex, model: Model) -> list[Finding]:
    called = {call.path: call for call in index.modules if call.module and call.module.root == model.name}
    read = {value.name for values in index.reads.values() for value in values}
    alive = {ancestor for name in [*read, *called] for ancestor in _ancestors(name)}
    idle: dict[str, dict[str, None]] = defaultdict(dict)
    for name, value in model.parameters.items():
        # What an untraced op read is known only from the autograd graph.
        node = index.recording.nodes.get(value.edge[0]) if value.edge else None
        if name not in alive and value.layout.requires_grad and not (node and node.uses):
            chain = _ancestors(name)
            holder = next((path for path in reversed(chain) if path in called), None)
            if holder is not None and not called[holder].opaque:
                idle[holder][next(path for path in chain if path not in alive)] = None
    infos = {info.path: info for info in model.modules}
    return [found for holder, parts in idle.items() for found in _idle(index, called[holder], list(parts), infos)]


def _ancestors(name: str) -> list[str]:
    """The root's path, and each longer one down to this."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _idle(index: DataflowIndex, holder: Call, paths: list[str], infos: dict[str, ModuleInfo]) -> list[Finding]:
    recording, found, unsure = index.recording, [], []
    assert holder.module is not None
    for path in paths:
        line = _never_mentioned(recording, holder.module, path.removeprefix(holder.path).lstrip("."))
        if line is None:
            unsure.append(path)
            continue
        kind, use = (KIND, "calls") if path in infos else ("no-gradient", "reads")
        message = f"{path} is built here, but no code of {holder.module.classes[0]} {use} it, so it is never trained."
        finding = finding_at(recording, holder, kind, "warning", message, "Use it in forward, or remove it.")
        if path in infos:
            finding.module, finding.classes = path, infos[path].classes
        found.append(move(recording, finding, holder.module.file, line))
    if unsure:
        message = f"This run did not use {listing(unsure)}. That is normal for an idle expert or an optional branch."
        finding = finding_at(recording, holder, KIND, "note", message, "Check that some input reaches it.")
        if len(unsure) == 1 and unsure[0] in infos:
            finding.module, finding.classes = unsure[0], infos[unsure[0]].classes
        found.append(
            finding if holder.module.builtin else move(recording, finding, holder.module.file, holder.module.line)
        )
    return found


def _never_mentioned(recording: Recording, holder: ModuleInfo, attribute: str) -> int | None:
    """The line that sets an attribute, if no input could make the code use it."""
    if holder.builtin or in_library(holder.file):
        return None
    tree = syntax(recording, holder.file)
    owners = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef) and spans(node, holder.line)]
    if not owners or owners[-1].name != holder.classes[0]:
        return None
    owner, line = owners[-1], None
    builders = _builders(owner)
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute | ast.Name):
            continue
        word, inside = node.attr if isinstance(node, ast.Attribute) else node.id, spans(owner, node.lineno)
        building = inside and any(spans(builder, node.lineno) for builder in builders)
        if word in _BY_REFLECTION and inside and not building:
            return None
        if isinstance(node, ast.Attribute) and word == attribute:
            if building and isinstance(node.ctx, ast.Store):
                line = line or node.lineno
            elif not building and (inside or ast.unparse(node.value) != "self"):
                return None
    return line


def _builders(owner: ast.ClassDef) -> list[ast.FunctionDef]:
    """`__init__`, torch's `reset_parameters`, and the methods that only those mention."""
    methods = {part.name: part for part in owner.body if isinstance(part, ast.FunctionDef)}
    mentioned_by: dict[str, set[str]] = defaultdict(set)
    for name, method in methods.items():
        for node in ast.walk(method):
            if isinstance(node, ast.Attribute) and node.attr in methods:
                mentioned_by[node.attr].add(name)
    found = {"__init__", "reset_parameters"}
    while more := {name for name, users in mentioned_by.items() if users <= found} - found - {"forward"}:
        found |= more
    return [method for name, method in methods.items() if name in found]
