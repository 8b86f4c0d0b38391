"""What a model's layers and its parameters' names say about its inputs."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from torch import nn

from tdebug.loading.inputs.specs import shape_text

BATCH = 2  # BatchNorm refuses 1
_LENGTH = 8
_SIZES = {1: (64, 256, 1024, 16000), 2: (32, 28, 64, 224, 128, 256, 96, 84, 299), 3: (16, 32, 64)}
_SIZE_NAME = re.compile(r"(im(g|age)|input|sample)_?(size|res)|resolution|seq_?len|context|ctx|block_size|window")
_IDS_NAME = re.compile(r"(^|_)(ids?|idx|ind(ex|ices)|tokens?|labels?|targets?|text|words?|seq|src|tgt|trg|y)$")
_TIME_NAME = re.compile(r"t|time|timesteps?|steps?|sigmas?")
_STATE_NAME = re.compile(r"h|hx|h0|h_0|hidden|state|hidden_state")


@dataclass(frozen=True)
class InputLayer:
    kind: str  # linear, conv, deconv, embedding, sequence
    width: int  # features, channels or rows
    dimensions: int = 0  # of a convolution


def layers_of(model: object) -> list[InputLayer]:
    """The kinds of layer that take an input of a known width, in the order of their definition."""
    found = (_as_layer(module) for module in model.modules()) if isinstance(model, nn.Module) else ()
    return list(dict.fromkeys(filter(None, found)))


def _as_layer(module: nn.Module) -> InputLayer | None:
    # Not `module.weight`: under spectral_norm, reading that changes the module's buffers.
    own = dict(module.named_parameters(recurse=False))
    kinds = " ".join([getattr(module, "original_name", ""), *(cls.__name__ for cls in type(module).__mro__)])
    shape = tuple(own["weight"].shape) if "weight" in own and not nn.parameter.is_lazy(own["weight"]) else ()
    if conv := re.search(r"Conv(Transpose)?([123])d", kinds):
        channels = getattr(module, "in_channels", shape[0 if conv[1] else 1] if shape else 0)
        return InputLayer("deconv" if conv[1] else "conv", channels or 3, int(conv[2]))
    if "Embedding" in kinds and len(shape) == 2:
        return InputLayer("embedding", shape[0])
    for attribute, kind in (("input_size", "sequence"), ("embed_dim", "sequence"), ("in_features", "linear")):
        if (own or "Linear" in kinds) and isinstance(width := getattr(module, attribute, None), int):
            return InputLayer(kind, width or _LENGTH)
    if "Linear" in kinds and len(shape) == 2:
        return InputLayer("linear", shape[1])
    if re.search("LayerNorm|RMSNorm", kinds) and len(shape) == 1:
        return InputLayer("sequence", shape[0])
    matrices = [p for p in own.values() if not nn.parameter.is_lazy(p) and p.dim() == 2]
    return InputLayer("linear", matrices[0].shape[0]) if matrices else None


def forward_signature(model: Callable[..., Any]) -> inspect.Signature:
    function = forward_of(model)
    if schema := getattr(function, "schema", None):  # TorchScript
        kind = Parameter.POSITIONAL_OR_KEYWORD
        return inspect.Signature(
            [
                Parameter(
                    a.name.replace(".", "_"),
                    kind,
                    default=a.default_value if a.has_default_value() else Parameter.empty,
                    annotation=str(a.type),
                )
                for a in schema.arguments
                if a.name != "self"
            ]
        )
    try:
        return inspect.signature(function)
    except ValueError:  # written in C
        return inspect.signature(lambda *args, **kwargs: None)


def forward_of(model: Callable[..., Any]) -> Callable[..., Any]:
    """The function that takes the inputs, from inside DataParallel and torch.compile."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return forward_of(model.module)
    if isinstance(model, nn.Module):
        return forward_of(model._modules["_orig_mod"] or model) if "_orig_mod" in model._modules else model.forward
    return model


def candidates(model: Callable[..., Any], parameter: Parameter) -> list[str]:
    """Input specs worth trying for one parameter, the likeliest first."""
    name, annotation = parameter.name.lower(), str(parameter.annotation)
    layers = layers_of(model)
    if "Tensor" not in annotation:
        for kind, specs in (("bool", ["False"]), ("int", ["py:1", "py:0"]), ("float", ["1.0"])):
            if re.search(rf"\b{kind}\b", annotation):
                return specs
    sizes = _declared_sizes(model)
    by_layer = [spec for layer in _entry_layers(layers) for spec in _specs_for(layer, sizes)]
    ids = [f"{BATCH}x{_LENGTH}:i64", f"{BATCH}:i64"]
    square = f"{_LENGTH}x{_LENGTH}"
    images = [f"{BATCH}x3x{size}x{size}" for size in (*sizes, 32, 224, 256)]
    first: list[str] = []
    if "mask" in name:
        first = [f"{shape}:bool:ones" for shape in (f"{BATCH}x{_LENGTH}", f"{BATCH}x1x1x{_LENGTH}", square)] + ["None"]
    elif re.search(r"(^|_)len(gth)?s?$", name):
        first = [f"{BATCH}:i64:{_LENGTH}..{_LENGTH + 1}"]
    elif re.search(r"(^|_)pos(itions?)?(_ids)?$", name):
        first = [f"py:torch.arange({_LENGTH})", "py:0"]
    elif name.startswith("adj"):
        first = [f"py:torch.eye({BATCH})"]
    elif _TIME_NAME.fullmatch(name):
        first = [f"{BATCH}:rand", f"{BATCH}:i64", f"{BATCH}x1:rand"]
    elif name.startswith("edge_ind"):
        first = [f"2x{_LENGTH}:i64:0..{BATCH}"]
    elif _STATE_NAME.fullmatch(name) and any(layer.kind == "sequence" for layer in layers):
        first = ["None"]
    elif "LongTensor" in annotation or (_IDS_NAME.search(name) and any(la.kind == "embedding" for la in layers)):
        first = ids
    elif re.search(r"im(g|age)|pixel", name):
        first = [spec for layer in layers if layer.dimensions == 2 for spec in _specs_for(layer, sizes)][:12] or images
    generic = [f"{BATCH}x{_LENGTH}", f"{BATCH}x{_LENGTH}x{_LENGTH}", *images, square, *ids, "1.0", "None"]
    return list(dict.fromkeys(first + by_layer + generic))


def _entry_layers(layers: list[InputLayer]) -> list[InputLayer]:
    """The first of each kind, then some more: the order of definition need not be that of use."""
    firsts = [next(layer for layer in layers if layer.kind == kind) for kind in dict.fromkeys(la.kind for la in layers)]
    return list(dict.fromkeys(firsts + layers[:8]))


def _specs_for(layer: InputLayer, declared: list[int]) -> Iterator[str]:
    lengths = [_LENGTH, *declared]
    if layer.kind == "embedding":
        yield from (f"{BATCH}x{length}:i64" for length in (min(_LENGTH, *lengths), *lengths))
        yield f"{BATCH}:i64"
    elif layer.dimensions:
        sizes = [1] * (layer.kind == "deconv") + declared + [2 * size for size in declared if layer.dimensions == 1]
        for size in (*sizes, *_SIZES[layer.dimensions]):
            yield shape_text((BATCH, layer.width, *[size] * layer.dimensions))
        if layer.dimensions == 1:  # often transposed on the way in
            yield shape_text((BATCH, _SIZES[1][0], layer.width))
        if layer.kind == "deconv":
            yield shape_text((BATCH, layer.width))
    else:
        flat, sequences = [(BATCH, layer.width)], [(BATCH, length, layer.width) for length in lengths]
        yield from map(shape_text, flat + sequences if layer.kind == "linear" else sequences + flat)
        for channels in (1, 3):  # a flattened picture
            side = round((layer.width / channels) ** 0.5)
            if side > 4 and channels * side * side == layer.width:
                yield shape_text((BATCH, channels, side, side))


def _declared_sizes(model: object) -> list[int]:
    """Numbers that the model or its config keeps under names such as `image_size`."""
    owners: list[object] = [*itertools.islice(model.modules(), 20)] if isinstance(model, nn.Module) else []
    owners += [value for value in getattr(model, "__dict__", {}).values() if hasattr(value, "__dict__")]
    found = [
        value[-1] if isinstance(value, tuple | list) and value else value
        for owner in owners
        for name, value in vars(owner).items()
        if _SIZE_NAME.search(str(name)) and not isinstance(owner, nn.RNNBase)
    ]
    return list(dict.fromkeys(size for size in found if type(size) is int and 1 < size <= 3000))[:3]
