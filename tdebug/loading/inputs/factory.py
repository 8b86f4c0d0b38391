"""Makes the inputs that were given with -i."""

import ast
import itertools
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from tdebug.loading.errors import user_code
from tdebug.loading.inputs import specs
from tdebug.loading.inputs.candidates import layers_of
from tdebug.loading.inputs.dry_run import DryRun, DryRunner, InputKey, map_tensors
from tdebug.loading.inputs.specs import TensorSpec
from tdebug.loading.inputs.texts import as_arguments, encode, pretrained
from tdebug.loading.memory import isolated, require_room
from tdebug.loading.source import expressions
from tdebug.loading.tensor_files import TENSOR_SUFFIXES, read_tensors
from tdebug.protocol.options import Refusal

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_FILE = re.compile(rf"(.*({'|'.join(map(re.escape, TENSOR_SUFFIXES + _IMAGE_SUFFIXES))}))(?::(.*))?", re.IGNORECASE)
_SCALAR = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false|none|-?inf|'.*'|\".*\"", re.IGNORECASE)
_DEFAULT_BOUND = 10


@dataclass
class Inputs:
    """Arguments for the model. Until `InputFactory.finish`, a tensor to be generated is a TensorSpec."""

    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, example: Any) -> "Inputs":
        if isinstance(example, Mapping):
            return cls([], dict(example))
        return cls(list(example) if isinstance(example, tuple | list) else [example])


class InputFactory:
    def __init__(
        self,
        model: Callable[..., Any],
        namespace: dict[str, Any],
        seed: int,
        dtype: torch.dtype | None,
        device: torch.device | None,
        notes: list[str],
    ) -> None:
        self.model = model
        self.dry_runner = DryRunner(model)
        self.notes = notes
        self.tokenizer: Any = None
        self.hub_name = ""  # Of a Transformers model, which may have a processor for pictures.
        self._names = expressions.with_torch(namespace, model=model)
        self._seed = seed
        self._expression_seeds = itertools.count(seed + 1)  # so that two `py:torch.randn(3)` differ
        self._dtype = dtype
        parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
        self._device = device or (parameters[0].device if parameters else None)
        self._trainable = any(parameter.requires_grad for parameter in parameters)
        self.model_dtype = next((p.dtype for p in parameters if p.is_floating_point()), dtype or torch.float32)

    def parse(self, texts: list[str]) -> Inputs:
        inputs = Inputs()
        if sentences := [text[5:] for text in texts if text.startswith("text:")]:
            inputs = Inputs(*self.placed(as_arguments(encode(self.tokenizer, sentences, self.model), self.model)))
        for text in (text for text in texts if not text.startswith("text:")):
            name, spec = (None, text) if os.path.isfile(text) else expressions.split_name(text)
            value = self.value(spec, named=name is not None)
            if name is not None:
                inputs.kwargs[name] = value
            elif _FILE.fullmatch(spec) and isinstance(value, dict | tuple | list):
                saved = Inputs.of(_without_numpy_names(value))
                inputs.args += saved.args
                inputs.kwargs |= saved.kwargs
            else:
                inputs.args.append(value)
        return inputs

    def value(self, text: str, *, named: bool) -> Any:
        """A whole number is a scalar if it is named or 0, and otherwise the shape of a vector."""
        if text.startswith("text:"):
            return self.placed(encode(self.tokenizer, [text[5:]], self.model)["input_ids"])
        if text.startswith("py:"):
            with user_code(f"-i {text}"), isolated():
                torch.default_generator.manual_seed(next(self._expression_seeds))
                return self.placed(eval(text[3:].strip(), self._names))
        if file := _FILE.fullmatch(text):
            return self._read(file[1], file[2].lower(), file[3])
        if _SCALAR.fullmatch(text) and (named or not text.isdecimal() or text == "0"):
            return expressions.evaluate(text, {}) if text[0] not in "'\"" else ast.literal_eval(text)
        spec = specs.parse_spec(text)
        require_room(f"The input {text}", specs.size_in_bytes(spec), "Give a smaller shape.")
        return spec

    def placed(self, value: Any) -> Any:
        """Existing tensors, on the model's device and with floats in --dtype."""

        def place(tensor: torch.Tensor) -> torch.Tensor:
            moved = tensor.to(self._device, self._dtype if tensor.is_floating_point() else None)
            return tensor if moved is tensor else moved.detach().requires_grad_(tensor.requires_grad)

        return map_tensors(value, place)

    def draft(self, inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Real values, with zeros for integers whose range is not settled."""
        generator = torch.Generator().manual_seed(self._seed)

        def make(value: Any) -> Any:
            if not isinstance(value, TensorSpec):
                return value
            tensor = specs.generate(value, self._dtype or torch.float32, generator).to(self._device)
            return tensor.requires_grad_(value.grad or (tensor.is_floating_point() and not self._trainable))

        return tuple(map(make, inputs.args)), {name: make(value) for name, value in inputs.kwargs.items()}

    def dry_run(self, inputs: Inputs) -> DryRun:
        return self.dry_runner.run(lambda: self.draft(inputs))

    def finish(self, inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Real values, with each integer input ranging over the embedding that it goes into."""
        items: dict[InputKey, Any] = dict([*enumerate(inputs.args), *inputs.kwargs.items()])
        unbounded = [key for key, value in items.items() if isinstance(value, TensorSpec) and value.needs_bounds]
        tables = [layer.width for layer in layers_of(self.model) if layer.kind == "embedding"] if unbounded else []
        rows = self.dry_run(inputs).rows if len(tables) > 1 or (tables and unbounded[1:]) else {}
        for key in unbounded:
            is_mask = "mask" in str(key) and key not in rows
            bound = rows.get(key, 2 if is_mask else min(tables, default=_DEFAULT_BOUND))
            items[key] = replace(items[key], bounds=(0, min(bound, torch.iinfo(items[key].dtype).max)))
            if key not in rows and (len(tables) != 1 or rows):
                label = key if isinstance(key, str) else f"input {key + 1}"
                self.notes.append(f"No embedding gives a range for {label}, so it is in 0..{bound}.")
        return self.draft(Inputs([items[i] for i in range(len(inputs.args))], {n: items[n] for n in inputs.kwargs}))

    def _read(self, name: str, suffix: str, rest: str | None) -> Any:
        if suffix in TENSOR_SUFFIXES:
            if rest is not None:
                raise Refusal(f"Cannot read the input {name}:{rest}: only an image takes a shape.")
            return self.placed(map_tensors(read_tensors(name), lambda tensor: self._narrowed(tensor, name)))
        from tdebug.loading.inputs.images import open_image, read_image  # Pillow takes a while to import

        if self.hub_name and rest is None and (pixels := self._processed(open_image(name))) is not None:
            return self.placed(pixels).to(self.model_dtype)
        self.notes.append(f"{name} is given as plain pixels from 0 to 1, and not as a model's processor would give it.")
        spec = specs.parse_spec(rest) if rest and rest != "raw" else None
        if spec:
            require_room(f"The input {name}:{rest}", specs.size_in_bytes(spec), "Give a smaller shape.")
            if spec.fill or (spec.dtype and not spec.dtype.is_floating_point):
                raise Refusal(f"Cannot read the input {name}:{rest}: an image is floats in 0..1.")
        channels = next((layer.width for layer in layers_of(self.model) if layer.dimensions == 2), None)
        image = self.placed(read_image(name, spec.shape if spec else None, channels))
        return image.to(spec.dtype or image.dtype).requires_grad_(spec.grad) if spec else image

    def _processed(self, image: Any) -> torch.Tensor | None:
        try:
            processor = pretrained("AutoImageProcessor", self.hub_name)
        except Refusal as refusal:
            self.notes.append(str(refusal).partition("\n")[0])
            return None
        with user_code("Processing the picture"):
            pixels: torch.Tensor = processor(image.convert("RGB"), return_tensors="pt")["pixel_values"]
        return pixels

    def _narrowed(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        """NumPy saves float64 unless told otherwise, which a float32 model would refuse."""
        if tensor.dtype != torch.float64 or self.model_dtype == torch.float64 or ".np" not in name.lower():
            return tensor
        self.notes.append(f"Cast float64 in {name} to the model's {str(self.model_dtype).removeprefix('torch.')}.")
        return tensor.to(self.model_dtype)


def _without_numpy_names(saved: Any) -> Any:
    """`numpy.savez(file, a, b)` calls its arrays arr_0 and arr_1."""
    is_unnamed = isinstance(saved, dict) and all(re.fullmatch(r"arr_\d+", str(name)) for name in saved)
    return list(saved.values()) if is_unnamed else saved
