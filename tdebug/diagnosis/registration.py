"""Layers that the optimizer will not see, and layers that are never called."""

import ast
from collections import defaultdict

from tdebug.diagnosis.sources import spans, syntax
from tdebug.diagnosis.survey import Survey, in_library
from tdebug.diagnosis.wording import finding_at, listing, move, op_name, shape
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Model, ModuleInfo, Recording

_MISSING = "missing from parameters() and state_dict(), so never trained, saved or moved by .to()"
_BY_REFLECTION = {"getattr", "children", "named_children", "modules", "named_modules", "get_submodule", "_modules"}


def unregistered_modules(survey: Survey) -> list[Finding]:
    recording = survey.recording
    known = {value.name for model in recording.models for value in model.parameters.values()}
    listed = {id(info) for model in recording.models for info in model.modules}
    with_parameters = {model.name for model in recording.models if model.parameters}
    groups: dict[tuple[str, str], dict[str, Call]] = defaultdict(dict)
    for call in survey.modules:
        own = [value for value in (call.state or {}).values() if survey.is_leaf(value) and value.name not in known]
        if not own or not call.grad_enabled or call.module is None or id(call.module) in listed:
            continue
        outer = [around for around in recording.stack(call) if id(around.module) not in listed][-1]
        holder = recording.get(outer.parent)
        if holder is None or outer.module is None or survey.root_of[call.id].opaque:
            continue
        if any(value.producer is not None for value in own):  # Its initialisation was recorded.
            groups[holder.path, "late" if outer.module.registered else "built"].setdefault(outer.name, outer)
        elif outer.name.endswith("]") or (not outer.module.registered and outer.module.root in with_parameters):
            groups[holder.path, "held"].setdefault(outer.name, outer)
    found = [_unregistered(recording, how, list(calls.values())) for (_, how), calls in groups.items()]
    return found + _loose_tensors(survey, with_parameters)


def _unregistered(recording: Recording, how: str, calls: list[Call]) -> Finding:
    subject, many = listing([call.name for call in calls]), len(calls) > 1
    hint = "Build it once, in __init__, as an attribute."
    if how == "built":
        message = f"{subject} {'are' if many else 'is'} built inside forward, with new random weights for every call."
    elif how == "late":
        message = (
            f"{subject} {'are' if many else 'is'} first built inside forward, too late for an optimizer made before."
        )
    else:
        plain = calls[0].name.endswith("]")
        held = "in a plain Python container" if plain else "outside the model"
        message = f"{subject} {'are' if many else 'is'} kept {held}: {_MISSING}."
        hint = "Use nn.ModuleList or nn.ModuleDict." if plain else "Assign it to an attribute in __init__."
    finding = finding_at(recording, calls[0], "unregistered-module", "warning", message, hint)
    holder = recording.calls[calls[0].parent or 0]
    finding.module, finding.classes = holder.path, holder.module.classes if holder.module else ()
    return finding


def _loose_tensors(survey: Survey, with_parameters: set[str]) -> list[Finding]:
    """Such as an nn.Parameter in a plain list. Of a script's tensors, too little is known."""
    passed = {value.id for call in survey.modules for value in call.inputs()} if survey.finished else set()
    found = []
    for node in survey.recording.nodes.values() if survey.finished else ():
        value = node.leaf
        if value and not value.name and value.producer is None and value.id not in passed:
            op = next(iter(survey.users.get(value.id, ())), None)
            if op and op.module and op.module.root in with_parameters and op.grad_enabled and not op.opaque:
                message = f"{op_name(op)} reads a tensor {shape(value)} that requires grad but is {_MISSING}."
                hint = "Make it an nn.Parameter attribute, or keep it in an nn.ParameterList."
                found.append(finding_at(survey.recording, op, "unregistered-module", "warning", message, hint))
    return found


def unused_modules(survey: Survey) -> list[Finding]:
    found = []
    for model in survey.recording.models:
        roots = [root for root in survey.roots if root.module and root.module.root == model.name]
        if (
            roots
            and all(root.done and not (root.opaque or root.error) for root in roots)
            and not survey.recording.dropped
        ):
            found += _unused_in(survey, model)
    return found


def _unused_in(survey: Survey, model: Model) -> list[Finding]:
    called = {call.path: call for call in survey.modules if call.module and call.module.root == model.name}
    read = {value.name for values in survey.reads.values() for value in values}
    alive = {ancestor for name in [*read, *called] for ancestor in _ancestors(name)}
    idle: dict[str, dict[str, None]] = defaultdict(dict)
    for name, value in model.parameters.items():
        # What an untraced op read is known only from the autograd graph.
        node = survey.recording.nodes.get(value.edge[0]) if value.edge else None
        if name not in alive and value.layout.requires_grad and not (node and node.uses):
            chain = _ancestors(name)
            holder = next((path for path in reversed(chain) if path in called), None)
            if holder is not None and not called[holder].opaque:
                idle[holder][next(path for path in chain if path not in alive)] = None
    infos = {info.path: info for info in model.modules}
    return [found for holder, parts in idle.items() for found in _idle(survey, called[holder], list(parts), infos)]


def _ancestors(name: str) -> list[str]:
    """The root's path, and each longer one down to this."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _idle(survey: Survey, holder: Call, paths: list[str], infos: dict[str, ModuleInfo]) -> list[Finding]:
    recording, found, unsure = survey.recording, [], []
    assert holder.module is not None
    for path in paths:
        line = _never_mentioned(recording, holder.module, path.removeprefix(holder.path).lstrip("."))
        if line is None:
            unsure.append(path)
            continue
        kind, use = ("unused-module", "calls") if path in infos else ("no-gradient", "reads")
        message = f"{path} is built here, but no code of {holder.module.classes[0]} {use} it, so it is never trained."
        finding = finding_at(recording, holder, kind, "warning", message, "Use it in forward, or remove it.")
        if path in infos:
            finding.module, finding.classes = path, infos[path].classes
        found.append(move(recording, finding, holder.module.file, line))
    if unsure:
        message = f"This run did not use {listing(unsure)}. That is normal for an idle expert or an optional branch."
        finding = finding_at(recording, holder, "unused-module", "note", message, "Check that some input reaches it.")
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
    builders = [part for part in owner.body if isinstance(part, ast.FunctionDef) and _builds(part.name)]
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


def _builds(method: str) -> bool:
    return "init" in method or method == "reset_parameters"
