"""From options to a model that is ready to run."""

import importlib.util
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy
import torch

from tdebug.loading.errors import existing_file, user_code
from tdebug.loading.specs import float_dtype, generate, parse_spec
from tdebug.protocol.options import LoadOptions, Refusal


@dataclass
class Loaded:
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss_fn: Callable[[Any], Any] | None
    namespace: dict[str, Any]
    autocast: torch.dtype | None
    file: str
    line: int
    notes: list[str]
    guessed_inputs: bool


def load(options: LoadOptions, report: Callable[[str], None]) -> Loaded:
    name, _, expression = options.target.partition(":")
    path = Path(existing_file(name))
    torch.manual_seed(options.seed)
    random.seed(options.seed)
    numpy.random.seed(options.seed)
    report(f"importing {path.name}")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None:
        raise Refusal(f"{name} is not a Python file.")
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    namespace = vars(module)
    with user_code(f"Opening {options.target}"):
        spec.loader.exec_module(module)
        model = eval(expression or "model", namespace)
        if isinstance(model, type):
            model = eval(f"{expression}({', '.join(options.arguments)})", namespace)
    example = namespace.get("example_inputs", ())
    if options.inputs:
        generator = torch.Generator().manual_seed(options.seed)
        specs = [replace(s, bounds=(0, 2)) if s.needs_bounds else s for s in map(parse_spec, options.inputs)]
        example = tuple(generate(s, torch.float32, generator) for s in specs)
    kwargs = example if isinstance(example, dict) else {}
    args = () if kwargs else example if isinstance(example, tuple) else (example,)
    code = getattr(model, "forward", model).__code__
    loss_fn = eval(f"lambda out: {options.loss}", namespace) if options.loss else namespace.get("loss_fn")
    autocast = float_dtype("--autocast", options.autocast)
    return Loaded(model, args, kwargs, loss_fn, namespace, autocast, code.co_filename, code.co_firstlineno, [], False)
