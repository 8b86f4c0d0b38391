"""The `2x3:f32:ones` language for generated tensors."""

import math
import re
from dataclasses import dataclass

import torch

from tdebug.loading.errors import did_you_mean
from tdebug.protocol.options import Refusal

_SHORT_DTYPES = {
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{"bf16": "bfloat16", "u8": "uint8", "c64": "complex64", "c128": "complex128"},
}
_FILLS = ("zeros", "ones", "rand", "randn")
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
SPEC_EXAMPLES = "2x3x224x224, 2x16:i64:0..100, scale=0.5, batch.npy or 'py:EXPRESSION'"


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    fill: str | None = None
    bounds: tuple[float, float] | None = None
    grad: bool = False

    @property
    def is_integer(self) -> bool:
        return self.dtype not in (None, torch.bool) and not is_differentiable(self.dtype or torch.float32)

    @property
    def needs_bounds(self) -> bool:
        return self.is_integer and self.bounds is None and self.fill not in ("zeros", "ones")


def is_differentiable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def find_dtype(word: str) -> torch.dtype | None:
    name = word.strip().lower().removeprefix("torch.")
    dtype = vars(torch).get(_SHORT_DTYPES.get(name, name))
    return dtype if isinstance(dtype, torch.dtype) else None


def float_dtype(flag: str, word: str | None) -> torch.dtype | None:
    if word is None:
        return None
    dtype = find_dtype(word)
    if dtype is None or not dtype.is_floating_point:
        raise Refusal(f"{flag} {word}: not a floating-point dtype. Use f32, f64, f16 or bf16.")
    return dtype


def parse_shape(text: str) -> tuple[int, ...] | None:
    text = text.strip().removeprefix("torch.Size")
    while text[:1] + text[-1:] in ("()", "[]"):
        text = text[1:-1].strip()
        if not text:
            return ()
    sizes = re.split(r"\s*[xX×,*]\s*|\s+", text.removesuffix(","))
    return tuple(map(int, sizes)) if all(size.isdecimal() for size in sizes) else None


def parse_spec(text: str) -> TensorSpec:
    first, *words = (part.strip() for part in text.split(":"))
    if (typed := re.fullmatch(r"([\w.]+)\s*(\[.*\])", first)) and find_dtype(typed[1]):
        first, words = typed[2], [typed[1], *words]
    shape = parse_shape(first)
    if shape is None:
        raise Refusal(f"Cannot read the input {text}: {first!r} is not a shape. Inputs look like {SPEC_EXAMPLES}.")
    dtypes, fills, bounds, grad = [], [], None, False
    for word in map(str.lower, words):
        if dtype := find_dtype(word):
            dtypes.append(dtype)
        elif word in _FILLS:
            fills.append(word)
        elif ends := re.fullmatch(rf"({_NUMBER})\s*\.\.\s*({_NUMBER})", word):
            fills.append("range")
            bounds = float(ends[1]), float(ends[2])
        elif word == "grad":
            grad = True
        else:
            hint = did_you_mean(word, [*_SHORT_DTYPES, *_SHORT_DTYPES.values(), *_FILLS, "grad", "bool", "long"])
            raise Refusal(f"Cannot read the input {text}: {word!r} is no dtype, fill, range or 'grad'.{hint}")
    spec = TensorSpec(shape, dtypes[0] if dtypes else None, fills[0] if fills else None, bounds, grad)
    if problem := "it has two dtypes or two fills" if max(len(dtypes), len(fills)) > 1 else _contradiction(spec):
        raise Refusal(f"Cannot read the input {text}: {problem}.")
    return spec


def _contradiction(spec: TensorSpec) -> str | None:
    if spec.grad and spec.dtype and not is_differentiable(spec.dtype):
        return "only floats can require grad"
    if spec.is_integer and spec.fill in ("rand", "randn"):
        return "integers take a range, such as 0..100"
    if spec.bounds is None:
        return None
    low, high = spec.bounds
    if low >= high:
        return "the range is empty (its upper bound is excluded)"
    if spec.dtype == torch.bool:
        return "bool takes no range"
    if spec.dtype and spec.is_integer:
        limits = torch.iinfo(spec.dtype)
        if low % 1 or high % 1 or low < limits.min or high - 1 > limits.max:
            return f"the range must be whole numbers that fit {spec.dtype}"
    return None


def size_in_bytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * (spec.dtype or torch.float32).itemsize


def generate(spec: TensorSpec, floats: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Make the tensor on the CPU. Integers with no range are zeros."""
    dtype = spec.dtype or floats
    if spec.fill in ("zeros", "ones") or spec.needs_bounds:
        return torch.full(spec.shape, spec.fill == "ones", dtype=dtype, device="cpu")
    if not is_differentiable(dtype):
        low, high = spec.bounds or (0, 2)
        return torch.randint(int(low), int(high), spec.shape, dtype=dtype, generator=generator, device="cpu")
    # Drawn in one precision and then cast, so that runs in two dtypes get the same input.
    drawn = torch.empty(spec.shape, dtype=torch.complex64 if dtype.is_complex else torch.float32, device="cpu")
    if spec.fill in ("rand", "range"):
        return drawn.uniform_(*(spec.bounds or (0, 1)), generator=generator).to(dtype)
    return drawn.normal_(generator=generator).to(dtype)
