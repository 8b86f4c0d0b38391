"""Opens each kind of target: a file, a module, an archive or a Transformers model."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch

from tdebug.loading.building.builder import BuiltModel, ModelBuilder
from tdebug.loading.building.constructor import Constructor
from tdebug.loading.building.discovery import is_builder
from tdebug.loading.building.forms import FormMaker
from tdebug.loading.errors import MissingArguments, did_you_mean, existing_file, user_code
from tdebug.loading.inputs.examples import ExampleInputs
from tdebug.loading.inputs.factory import Inputs
from tdebug.loading.memory import MemoryGuard, require_fit
from tdebug.loading.source import expressions
from tdebug.loading.source.importing import ParsedFile
from tdebug.loading.source.model_file import ModelFile
from tdebug.loading.tensor_files import TENSOR_SUFFIXES, archive_kind
from tdebug.loading.weights.checkpoint import Checkpoint, Hyperparameters
from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.tensors import internals
from tdebug.tensors.frames import is_user_file

Report = Callable[[str], None]
_FILE_SUFFIXES = (".py", ".ipynb", ".pt2", ".ts", ".onnx", *TENSOR_SUFFIXES)


@dataclass
class OpenedTarget:
    built: BuiltModel
    model_file: ModelFile | None = None
    namespace: dict[str, Any] = field(default_factory=dict)
    examples: list[ExampleInputs] = field(default_factory=list)


def open_target(options: LoadOptions, checkpoint: Checkpoint | None, notes: list[str], report: Report) -> OpenedTarget:
    if options.target.startswith("hf:"):
        return _open_transformers(options.target[3:], options, report)
    place, name = _split(options.target)
    is_dotted_name = all(part.isidentifier() for part in place.split(".")) and not place.endswith(_FILE_SUFFIXES)
    if is_dotted_name and not os.path.isfile(place):
        file = _find_module_file(place)
        if file is None:
            return _open_installed(place, name, options, checkpoint, report)
        return _open_file(file, place, name, options, checkpoint, notes, report)
    path = Path(existing_file(place))
    if kind := archive_kind(path):
        report(f"reading {path.name}")
        return _open_archive(path, kind, name, options)
    if path.suffix in TENSOR_SUFFIXES:
        raise Refusal(f"{place} holds tensors, not a model's code. Use: tdebug MODEL.py --weights {place}")
    if path.suffix.lower() not in (".py", ""):
        raise Refusal(f"{place} is not a Python file, a TorchScript archive or a .pt2 archive.")
    return _open_file(path, place, name, options, checkpoint, notes, report)


def _split(target: str) -> tuple[str, str]:
    """The file and what follows its colon. Either may hold colons of its own."""
    for end in [len(target), *(colon.start() for colon in re.finditer(":", target))]:
        if os.path.isfile(os.path.expanduser(target[:end])):
            return target[:end], target[end + 1 :].strip()
    place, _, name = target.partition(":")
    return place, name.strip()


def _open_file(
    path: Path,
    typed: str,
    name: str,
    options: LoadOptions,
    checkpoint: Checkpoint | None,
    notes: list[str],
    report: Report,
) -> OpenedTarget:
    report(f"importing {path.name}")
    with user_code(f"Reading {typed}"):
        source = ParsedFile(path)
    texts = [expressions.split_name(text)[1] for text in options.arguments + options.defines]
    texts += [spec[3:] for text in options.inputs if (spec := expressions.split_name(text)[1]).startswith("py:")]
    code = [node for text in [*texts, *options.setup, options.loss or ""] for node in expressions.parse_code(text)]
    model_file = ModelFile(source, expressions.pairs("--define", options.defines), code, notes)
    whole = model_file.has_example and not options.arguments
    model_file.open(whole=whole)
    if whole and name in ("", "model") and isinstance(model := model_file.namespace.get("model"), torch.nn.Module):
        return OpenedTarget(BuiltModel(model, model_file.line_of("model")), model_file, model_file.namespace)
    saved = _hyperparameters(checkpoint, report)
    report(f"building {name or 'the model'}")
    return OpenedTarget(ModelBuilder(model_file, typed, options, saved).build(name), model_file, model_file.namespace)


def _hyperparameters(checkpoint: Checkpoint | None, report: Report) -> Hyperparameters:
    if checkpoint is None:
        return Hyperparameters()
    report(f"reading {checkpoint.name}")
    return checkpoint.hyperparameters()


def _find_module_file(dotted: str) -> Path | None:
    """The source of one of the user's own modules, found without importing its packages."""
    folders, spec = [os.getcwd(), *sys.path], None
    for part in dotted.split("."):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return None
        folders = list(spec.submodule_search_locations or ())
    origin = spec.origin if spec else None
    return Path(origin) if origin and origin.endswith(".py") and is_user_file(origin) else None


def _open_installed(
    module_name: str, name: str, options: LoadOptions, checkpoint: Checkpoint | None, report: Report
) -> OpenedTarget:
    if not name:
        existing_file(module_name)  # raises: with no colon, it was most likely meant as a file
    _refuse_defines(options)
    report(f"importing {module_name}")
    with user_code(f"Importing {module_name}"):
        module = importlib.import_module(module_name)
    names = expressions.with_torch(vars(module))
    head = re.match(r"\w*", name)
    if head and head[0] not in names:
        with user_code(f"Importing {head[0]}"):
            if not hasattr(module, head[0]):
                raise Refusal(f"{module_name} has nothing called {head[0]}.{did_you_mean(head[0], dir(module))}")
            names[head[0]] = getattr(module, head[0])  # a lazy module makes it only now
    construct = Constructor(expressions.pairs("-a", options.arguments), names, _hyperparameters(checkpoint, report))

    def build() -> Any:
        value = eval(name, names)
        return construct(value) if is_builder(value) or options.arguments else value

    with user_code(f"Building {name}"), MemoryGuard(lambda: [build()]):
        try:
            built = BuiltModel(build(), hyperparameters=construct.from_checkpoint)
        except MissingArguments as missing:
            raise FormMaker(construct, None, options).for_arguments(missing) from None
    return OpenedTarget(built, namespace=dict(vars(module)))


def _open_archive(path: Path, kind: str, name: str, options: LoadOptions) -> OpenedTarget:
    if name or options.arguments or options.defines:
        raise Refusal(f"{path.name} is a model that is already built, so it takes no :NAME, -a or --define.")
    with user_code(f"Reading {path.name}"):
        if kind == "export":
            with path.open("rb") as file:
                program = torch.export.load(file)
            args, kwargs = program.example_inputs or ((), {})
            examples = [ExampleInputs(Inputs(list(args), dict(kwargs)), "the archive", True)] if args or kwargs else []
            return OpenedTarget(BuiltModel(program.module()), examples=examples)
        model = torch.jit.load(path, map_location=options.device or "cpu")
    if not internals.script_has_forward(model):
        raise Refusal(f"{path.name} holds weights but no forward. Use: tdebug MODEL.py --weights {options.target}")
    return OpenedTarget(BuiltModel(model))


def _open_transformers(name: str, options: LoadOptions, report: Report) -> OpenedTarget:
    _refuse_defines(options)
    if not name:
        raise Refusal("hf: needs a hub name or a folder, as in hf:distilbert/distilgpt2.")
    if importlib.util.find_spec("transformers") is None:
        raise Refusal(f"hf: targets need Transformers. Install it with: {sys.executable} -m pip install transformers")
    report("importing transformers")
    with user_code(f"Loading {name}"):
        transformers = importlib.import_module("transformers")
        report(f"loading {name}")
        name = os.path.expanduser(name)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        fields = expressions.pairs("-a", options.arguments)
        kernel = fields.pop("attn_implementation", "").strip("'\"")  # It is no field, but an option of loading.
        for path, text in fields.items():
            key = path.removeprefix("config.")
            if not hasattr(config, key.partition(".")[0]):
                raise Refusal(f"-a {path}: the config has no field {key}.{did_you_mean(key, config.to_dict())}")
            expressions.set_field(config, key, expressions.evaluate(text, {}))
        # The class that was saved has the task's head, which AutoModel would drop.
        saved = next(filter(lambda cls: hasattr(transformers, cls), config.architectures or ()), None)
        maker = getattr(transformers, saved or "AutoModel")
        # Transformers 5 loads the weights in the dtype that they were saved in, and earlier versions in float32.
        dtype = config.dtype if int(transformers.__version__.partition(".")[0]) >= 5 else torch.float32

        def build() -> Any:
            return (maker(config) if saved else maker.from_config(config)).to(dtype).eval()

        if internals.default_device() == torch.device("meta"):
            return OpenedTarget(BuiltModel(build()))
        require_fit(lambda: [build()])
        extras = {"attn_implementation": kernel} if kernel else {}
        return OpenedTarget(BuiltModel(maker.from_pretrained(name, config=config, **extras)))


def _refuse_defines(options: LoadOptions) -> None:
    if options.defines:
        raise Refusal(f"--define sets a global of your own file, and {options.target} is not one. Try -a.")
