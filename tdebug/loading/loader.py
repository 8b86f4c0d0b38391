"""From options to a model that is ready to run."""

import contextlib
import inspect
import itertools
import linecache
import random
import re
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn

from tdebug.loading.errors import describe, headline, some, user_code
from tdebug.loading.inputs.examples import examples_of
from tdebug.loading.inputs.factory import InputFactory
from tdebug.loading.inputs.resolver import InputResolver
from tdebug.loading.inputs.specs import float_dtype
from tdebug.loading.inputs.texts import find_tokenizer
from tdebug.loading.signatures import forward_of, name_of
from tdebug.loading.source import expressions
from tdebug.loading.source.importing import fresh_imports
from tdebug.loading.targets import OpenedTarget, open_target
from tdebug.loading.weights.checkpoint import Checkpoint, load_weights
from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.recording.labels import tokenizer_among
from tdebug.tensors import devices
from tdebug.tensors.frames import is_user_file
from tdebug.tensors.unfilled import AllocationWatch


@dataclass
class Loaded:
    model: Callable[..., Any]  # an nn.Module, or the plain function itself
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss_fn: Callable[[Any], Any] | None
    namespace: dict[str, Any]  # the file's globals
    autocast: torch.dtype | None  # for the caller to apply
    file: str  # with `line`, the place that best represents the model; "" and 0 if there is none
    line: int
    notes: list[str]  # a line each on what was guessed, skipped or missing
    guessed_inputs: bool
    tokenizer: Any = None


def load(
    options: LoadOptions,
    report: Callable[[str], None],
    while_building: contextlib.AbstractContextManager[object] | None = None,
) -> Loaded:
    """Build the model and its inputs, telling `report` what is being waited for.

    `while_building` is entered until the model has its weights, device and dtype.
    Raises Refusal for whatever cannot be done, after which it may be called again with other options.
    """
    dtype, autocast = float_dtype("--dtype", options.dtype), float_dtype("--autocast", options.autocast)
    if options.target.startswith("hf:"):
        _device(options.device)  # before a long download
    notes: list[str] = []
    _seed(options.seed)
    with fresh_imports(options.target, notes):
        with AllocationWatch(), while_building or contextlib.nullcontext():
            opened = _open(options, notes, report)
            model = opened.built.model
            device = _device(options.device)  # only now, since the file may import the package that adds the device
            if isinstance(model, nn.Module) and (device or dtype):
                with user_code("Applying --device and --dtype"):
                    model.to(device, dtype)
        report("making the inputs")
        factory = InputFactory(model, opened.namespace, options.seed, dtype, device, notes)
        factory.tokenizer = find_tokenizer(options, model, opened.model_file)
        factory.hub_name = options.target[3:] if options.target.startswith("hf:") else ""
        resolver = InputResolver(factory, options)
        as_written = not (options.arguments or options.defines or opened.built.hyperparameters)
        own = examples_of(opened.built, opened.model_file, as_written=as_written)
        with _refusing_full_memory(), factory.dry_runner:
            args, kwargs = factory.finish(resolver.complete(itertools.chain(opened.examples, own)))
            if not resolver.guessed and _may_lack_a_package(opened):
                error = factory.dry_runner.run(lambda: (args, kwargs)).error
                if isinstance(error, ImportError):
                    raise Refusal(f"The model cannot run: {describe(error)}")
    file, line = _place(opened)
    loss_fn, notes = _loss(opened, options.loss), list(dict.fromkeys(notes))
    tokenizer = factory.tokenizer or (opened.model_file and tokenizer_among(opened.model_file.made))
    found = loss_fn, opened.namespace, autocast, file, line, notes, resolver.guessed, tokenizer
    return Loaded(model, args, kwargs, *found)


@contextlib.contextmanager
def _refusing_full_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise Refusal(f"The inputs do not fit beside the model: {headline(error)}") from error


def _seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise Refusal(f"--seed {seed}: a seed is from 0 to {2**32 - 1}.")
    torch.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)


def _device(name: str | None) -> torch.device | None:
    if name is None:
        return None
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # which one depends on the backend
        raise Refusal(f"--device {name} cannot be used here: {headline(error)[:200]}") from error


def _open(options: LoadOptions, notes: list[str], report: Callable[[str], None]) -> OpenedTarget:
    """Build the model. Then apply --weights, --train or --eval, and --setup, which may replace the model."""
    checkpoint = Checkpoint(options.weights) if options.weights else None
    opened = open_target(options, checkpoint, notes, report)
    built = opened.built
    if opened.model_file:
        opened.model_file.add_notes()
    if built.hyperparameters:
        shown = some((f"{name}={reprlib.repr(value)}" for name, value in built.hyperparameters.items()), 20)
        notes.append(f"Built with the hyperparameters in {options.weights}: {shown}")
    if not callable(built.model) or inspect.isclass(built.model):
        what = built.model.__name__ if inspect.isclass(built.model) else f"of type {type(built.model).__name__}"
        raise Refusal(f"The model of {options.target} is {what}, not an nn.Module or a function of tensors.")
    if checkpoint:
        report(f"reading {checkpoint.name}")
        load_weights(built.model, checkpoint, notes)
    if options.mode and isinstance(built.model, nn.Module):
        with user_code(f"--{options.mode}"):
            built.model.train(options.mode == "train")
    built.model = run_setup(options.setup, built.model, opened.namespace)
    return opened


def run_setup(lines: list[str], model: Any, names: dict[str, Any]) -> Any:
    """Returns the model, which the lines may have replaced."""
    for code in lines:
        names.setdefault("torch", torch)
        names["model"] = model
        with user_code(f"--setup {code}"):
            exec(compile(code, "<setup>", "exec"), names)
        model = names["model"]
    return model


def _may_lack_a_package(opened: OpenedTarget) -> bool:
    return opened.model_file is not None and opened.model_file.may_lack_a_package(name_of(opened.built.model))


def _loss(opened: OpenedTarget, expression: str | None) -> Callable[[Any], Any] | None:
    if expression is None:
        # In a file not written for tdebug, `loss_fn` is a criterion that wants labels too.
        if not (opened.model_file and opened.model_file.has_example):
            return None
        own = opened.namespace.get("loss_fn")
        if reason := opened.model_file.explain("loss_fn"):
            raise Refusal(f"loss_fn could not be defined: {reason}")
        return own if callable(own) else None
    with user_code(f"Reading --loss {expression}"):
        code = compile(expression.strip(), "<loss>", "eval")
    model = opened.built.model
    return lambda out: eval(
        code, expressions.with_torch({"F": nn.functional, **opened.namespace}, model=model, out=out)
    )


def _place(opened: OpenedTarget) -> tuple[str, int]:
    code = getattr(inspect.unwrap(forward_of(opened.built.model)), "__code__", None)
    own_file = str(opened.model_file.source.path) if opened.model_file else ""
    if code and (is_user_file(code.co_filename) or code.co_filename == own_file):
        return code.co_filename, _line_of_def(code.co_filename, code.co_firstlineno)
    return (own_file, opened.built.line) if opened.built.line else ("", 0)


def _line_of_def(file: str, first: int) -> int:
    """A function's code starts at its first decorator."""
    lines = enumerate(linecache.getlines(file)[first - 1 :], first)
    return next((number for number, text in lines if re.search(r"\b(def|lambda)\b", text)), first)
