"""The graph as torchviz draws it.

torchviz is given stand-ins for the recorded nodes. The real ones raise after backward, recurse too deep in a long
chain, and do not exist in a saved recording.
"""

import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from tdebug.protocol.options import Refusal
from tdebug.recording.files import replacing
from tdebug.recording.log import Node

FORMATS = ("dot", "gv", "svg", "png", "pdf")
LAYOUT_SECONDS = 120


def dot_source(nodes: list[Node]) -> str:
    from torchviz import make_dot

    classes = {name: type(_label(name), (), {}) for name in {node.name for node in nodes} | {"Start"}}
    stand_ins: dict[int, Any] = {}
    parameters = {}
    for node in nodes:
        stand_in = stand_ins[node.id] = classes[node.name]()
        stand_in.next_functions = [(stand_ins.get(edge[0]), edge[1]) for edge in node.inputs if edge]
        if node.leaf:
            stand_in.variable = torch.empty(node.leaf.layout.shape, device="meta")
            parameters[_label(node.leaf.name)] = stand_in.variable
    # A first node that lists all others, inputs first, keeps torchviz's recursion shallow. It is cut out below.
    start = classes["Start"]()
    start.next_functions = [(stand_in, 0) for stand_in in stand_ins.values()]
    used = {edge[0] for node in nodes for edge in node.inputs if edge}
    first = _Output((), start)
    ends = [_Output(node.shape or (), stand_ins[node.id]) for node in nodes if node.id not in used]
    graph = make_dot((first, *ends), params=parameters)
    scaffolding = re.compile(rf"\b({id(first)}|{id(start)})\b")
    graph.body = [line for line in graph.body if not scaffolding.search(line)]
    return str(graph.source)


def _label(name: str) -> str:
    """DOT reads a backslash as an escape, and a control character would make the SVG invalid."""
    shown = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)
    return shown.replace("\\", "\\\\")


class _Output(SimpleNamespace):
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, shape: tuple[int, ...], node: Any) -> None:
        super().__init__(size=lambda: shape, grad_fn=node, _is_view=lambda: False)


def export(nodes: list[Node], path: Path) -> str:
    """Write the file, and say what was written."""
    kind = path.suffix.lower().lstrip(".")
    if kind not in FORMATS:
        raise Refusal(f"cannot tell a format from {path.name!r}: end it with .dot, .svg, .png or .pdf")
    if not nodes:
        raise Refusal("there is no autograd graph yet")
    source = dot_source(nodes)
    problem = ""
    if kind not in ("dot", "gv"):
        problem = _render(source, kind, path)
        if not problem:
            return f"wrote {path}"
        path = path.with_suffix(".dot")
    with replacing(path) as file:
        file.write(source.encode())
    return f"wrote {path}{problem}"


def _render(source: str, kind: str, path: Path) -> str:
    if not shutil.which("dot"):
        return f"; for {kind.upper()}, install Graphviz (apt install graphviz, or conda install graphviz)"
    try:
        done = subprocess.run(["dot", f"-T{kind}"], input=source.encode(), capture_output=True, timeout=LAYOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return f"; Graphviz had not laid it out after {LAYOUT_SECONDS} s"
    if done.returncode:
        return f"; Graphviz failed: {done.stderr.decode(errors='replace').strip()[:200]}"
    with replacing(path) as file:
        file.write(done.stdout)
    return ""
