"""shared-module: one layer in several slots by accident."""

import ast
from collections import defaultdict
from collections.abc import Iterator

from tdebug.diagnosis.analysis.dataflow import DataflowIndex, in_library
from tdebug.diagnosis.analysis.syntax import syntax
from tdebug.diagnosis.messages import at_line, count, finding_at, listing
from tdebug.diagnosis.rule import Context, Rule
from tdebug.protocol.views import Finding
from tdebug.recording.log import Call, Recording

KIND = "shared-module"
_FIX = "Build one for each slot, as in [Layer() for _ in range(n)], or use copy.deepcopy."


def check(context: Context) -> Iterator[Finding]:
    index = context.index
    by_module: dict[tuple[int, str], list[Call]] = defaultdict(list)
    for call in index.modules:
        if call.module and call.module.slots and not in_library(call.file):
            by_module[index.root_of[call.id].id, call.path].append(call)
    for calls in by_module.values():
        if len(calls) > 1 and _is_trained(index, calls[0]) and (finding := _judge(index, calls)):
            yield finding


RULE = Rule(KIND, check, causes=("wrong-axis",))


def _is_trained(index: DataflowIndex, call: Call) -> bool:
    return any(weight.value.name.startswith(call.path + ".") for weight in index.weights.values())


def _judge(index: DataflowIndex, calls: list[Call]) -> Finding | None:
    recording, first = index.recording, calls[0]
    assert first.module is not None
    slots = [first.path, *first.module.slots]
    message = f"{listing(slots)} are one {first.module.classes[0]}, so they share their weights."
    repeated = _multiplied_list(recording, first)
    details = [f"The list{at_line(*repeated)} repeats the one that it builds."] if repeated else []
    twins = [
        call for call in calls[1:] if call.inputs() and call.inputs() == first.inputs() and call.args == first.args
    ]
    if twins:
        message += (
            f" It is called {count(len(twins) + 1, 'time')} on the same input, so the slots cannot learn to differ."
        )
        return finding_at(recording, twins[0], KIND, "warning", message, _FIX, details)
    if len({slot.rpartition(".")[0] for slot in slots}) > 1 or not repeated:
        return None
    fed = {each for value in first.outputs() for each in index.fed_by(value.producer)}
    if any(value.producer in fed for value in calls[1].inputs()):
        message += " That is normal for weights that are tied across depth."
        return finding_at(recording, calls[1], KIND, "note", message, _FIX, details)
    message += " Its calls are side by side, as those of experts or heads are."
    return finding_at(recording, calls[1], KIND, "warning", message, _FIX, details)


def _multiplied_list(recording: Recording, call: Call) -> tuple[str, int] | None:
    """The line of `self.NAME = ... [Layer()] * n ...`. A layer that was given a name first is taken to be tied."""
    name = call.path.rpartition(".")[0].rpartition(".")[2]
    for node in ast.walk(syntax(recording, call.file)):
        if isinstance(node, ast.Assign) and any(getattr(target, "attr", "") == name for target in node.targets):
            for part in ast.walk(node.value):
                sides = [part.left, part.right] if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mult) else []
                if any(
                    isinstance(side, ast.List) and any(isinstance(e, ast.Call) for e in side.elts) for side in sides
                ):
                    return call.file or "", node.lineno
    return None
