"""Inputs that come with the model: from its file, its framework or its archive."""

import ast
import builtins
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tdebug.loading.building.builder import BuiltModel
from tdebug.loading.errors import headline, user_code
from tdebug.loading.inputs.factory import Inputs
from tdebug.loading.memory import isolated
from tdebug.loading.source import syntax
from tdebug.loading.source.model_file import ModelFile
from tdebug.protocol.options import Refusal

_READS_DATA = re.compile(r"load|read|open|input|next|iter|data", re.IGNORECASE)


@dataclass
class ExampleInputs:
    inputs: Inputs
    origin: str  # for the notes; empty if it goes without saying
    trusted: bool  # made for this very model, so that a failure on it is a real one


def examples_of(built: BuiltModel, model_file: ModelFile | None, *, as_written: bool) -> Iterator[ExampleInputs]:
    """In order of preference. `as_written` is false if options have changed the model's construction."""
    model = built.model
    if model_file and "example_inputs" in model_file.namespace:
        if reason := model_file.explain("example_inputs"):
            raise Refusal(f"example_inputs could not be made: {reason}")
        yield ExampleInputs(Inputs.of(model_file.namespace["example_inputs"]), "", built.is_main)
    with user_code("Reading the model's example input"):
        array = getattr(model, "example_input_array", None)
    if array is not None:
        yield ExampleInputs(Inputs.of(array), "the model's example_input_array", as_written)
    if model_file:
        yield from _own_calls(built, model_file, as_written)
    with user_code("Reading the model's dummy_inputs"):
        dummy = getattr(model, "dummy_inputs", None)
    # Every Transformers model inherits token ids, even one that takes images.
    if isinstance(dummy, dict) and getattr(model, "main_input_name", next(iter(dummy), None)) in dummy:
        yield ExampleInputs(
            Inputs.of(dummy), "the model's dummy_inputs", not getattr(model.config, "is_encoder_decoder", 0)
        )


def _own_calls(built: BuiltModel, model_file: ModelFile, as_written: bool) -> Iterator[ExampleInputs]:
    """The file's calls of the model, if their arguments are made on the spot and not read from a data set."""
    for block, call in built.uses:
        pack = ast.parse("lambda *args, **kwargs: (args, kwargs)", mode="eval").body
        packing = ast.copy_location(ast.Call(pack, call.args, call.keywords), call)
        nodes = [packing, *(statement.node for statement in model_file.plan(block, [packing]))]
        if any(isinstance(node, syntax.LOOPS) for node in nodes):
            continue
        if not all(inner is packing or _is_cheap(inner, model_file.namespace) for inner in syntax.calls(*nodes)):
            continue
        try:
            with isolated():
                args, kwargs = model_file.evaluate(block, packing)
        except Refusal:
            raise
        except Exception as error:  # noqa: BLE001 - the user's code, run out of its context
            model_file.notes.append(f"Could not make the inputs of line {call.lineno}: {headline(error)}")
            continue
        yield ExampleInputs(Inputs(list(args), kwargs), f"the call on line {call.lineno}", as_written)


def _is_cheap(call: ast.Call, namespace: dict[str, Any]) -> bool:
    root = syntax.root_name(call)
    if _READS_DATA.search(syntax.last_name(call.func)):
        return False
    if re.search("tokeni[sz]er", root, re.IGNORECASE):
        return True
    owner = namespace.get(root)
    if isinstance(call.func, ast.Attribute) and not inspect.ismodule(owner):
        return not inspect.isclass(owner)  # a method, such as x.to(device) or model.init_hidden(2)
    home = owner.__name__ if inspect.ismodule(owner) else getattr(owner, "__module__", None) or ""
    return home.partition(".")[0] in ("torch", "numpy", "math", "random") or (not home and hasattr(builtins, root))
