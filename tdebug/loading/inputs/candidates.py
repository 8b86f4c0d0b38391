"""What a model's layers and its parameters' names say about its inputs."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from inspect import Parameter
from typing import Any, Literal

from torch import nn

from tdebug.loading.errors import shape_text

BATCH = 2  # BatchNorm refuses 1
_LENGTH = 8
_SIZES = {1: (64, 256, 1024, 16000), 2: (32, 28, 64, 224, 128, 256, 96, 84, 299), 3: (16, 32, 64)}
_SIZE_NAME = re.compile(r"(im(g|age)|input|sample)_?(size|res)|resolution$|seq_?len|context|ctx|block_size|window")
_IDS_NAME = re.compile(r"(^|_)(ids?|idx|ind(ex|ices)|tokens?|targets?|text|words?|captions?|seqs?|src|tgt|trg|y)$")
_LABELS_NAME = re.compile(r"(^|_)(labels?|class(es)?)$")  # one for each sample, not a sequence
_STATE_NAME = re.compile(r"h|hx|h0|h_0|hidden|state|hidden_state")
_SQUARE = f"{_LENGTH}x{_LENGTH}"
_IDS = [f"{BATCH}x{_LENGTH}:i64", f"{BATCH}:i64"]
_FULL_LENGTH = f"i64:{_LENGTH}..{_LENGTH + 1}"
_MASKS = [f"{shape}:bool:ones" for shape in (f"{BATCH}x{_LENGTH}", f"{BATCH}x1x1x{_LENGTH}", _SQUARE)]
# The first match counts.
_SPECS_BY_NAME = {
    r"mask": [*_MASKS, "None"],
    # On a GPU, pack_padded_sequence needs the list: it refuses a tensor that is on the device.
    r"(^|_)len(gth)?s?$": [f"{BATCH}:{_FULL_LENGTH}", f"py:{[_LENGTH] * BATCH}", f"{BATCH}x1:{_FULL_LENGTH}"],
    r"(^|_)pos(itions?)?(_ids)?$": [f"py:torch.arange({_LENGTH})", "py:0"],
    r"^adj": [f"py:torch.eye({BATCH})"],
    r"^(t|time|timesteps?|steps?|sigmas?)$": [f"{BATCH}:rand", f"{BATCH}:i64", f"{BATCH}x1:rand"],
    r"^edge_ind": [f"2x{_LENGTH}:i64:0..{BATCH}"],
}


@dataclass(frozen=True)
class InputLayer:
    kind: Literal["linear", "conv", "deconv", "embedding", "sequence"]
    width: int  # features, channels or rows
    dimensions: int = 0  # of a convolution
    output_width: int = 0  # of an embedding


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
        return InputLayer("embedding", shape[0], output_width=shape[1])
    for attribute in ("input_size", "embed_dim", "in_features"):
        if (own or "Linear" in kinds) and isinstance(width := getattr(module, attribute, None), int):
            return InputLayer("linear" if attribute == "in_features" else "sequence", width or _LENGTH)
    if "Linear" in kinds and len(shape) == 2:
        return InputLayer("linear", shape[1])
    if re.search("LayerNorm|RMSNorm", kinds) and len(shape) == 1:
        return InputLayer("sequence", shape[0])
    matrices = [p for p in own.values() if not nn.parameter.is_lazy(p) and p.dim() == 2]
    return InputLayer("linear", matrices[0].shape[0]) if matrices else None


def candidate_specs(model: Callable[..., Any], parameters: list[Parameter]) -> list[list[str]]:
    """For each parameter, the input specs worth trying, the likeliest first."""
    layers, sizes = layers_of(model), _declared_sizes(model)
    by_layer = [spec for layer in _entry_layers(layers) for spec in _specs_for(layer, sizes)]
    if any(_takes_ids(parameter, layers) for parameter in parameters):
        by_layer.sort(key=lambda spec: spec.endswith(":i64"))  # the embedding is then for that parameter
    # A vector may be joined to the output of an embedding, with no layer of its own.
    joined = [f"{BATCH}x{width}" for width in dict.fromkeys(layer.output_width for layer in layers[:8]) if width]
    flat = [f"{BATCH}x{_LENGTH}", f"{BATCH}x{_LENGTH}x{_LENGTH}"]
    videos = [f"{BATCH}x4x{layer.width}x32x32" for layer in layers[:1] if layer.dimensions == 2]
    generic = [*flat, *_images(sizes), *videos, _SQUARE, *_IDS, "1.0", "None"]
    return [
        _scalar_specs(parameter)
        or list(dict.fromkeys(_specs_by_name(parameter, layers, sizes) + by_layer + joined + generic))
        for parameter in parameters
    ]


def _scalar_specs(parameter: Parameter) -> list[str]:
    annotation = str(parameter.annotation)
    for kind, specs in (("bool", ["False"]), ("int", ["py:1", "py:0"]), ("float", ["1.0"])):
        if "Tensor" not in annotation and re.search(rf"\b{kind}\b", annotation):
            return specs
    return []


def _specs_by_name(parameter: Parameter, layers: list[InputLayer], sizes: list[int]) -> list[str]:
    name = parameter.name.lower()
    for pattern, specs in _SPECS_BY_NAME.items():
        if re.search(pattern, name):
            return specs
    if _STATE_NAME.fullmatch(name) and any(layer.kind == "sequence" for layer in layers):
        return ["None"]
    if _takes_ids(parameter, layers):
        return _IDS[::-1] if _LABELS_NAME.search(name) else _IDS
    if re.search(r"im(g|age)|pixel", name):
        specs = [spec for layer in layers if layer.dimensions == 2 for spec in _specs_for(layer, sizes)]
        return specs[:12] or _images(sizes)
    return []


def _takes_ids(parameter: Parameter, layers: list[InputLayer]) -> bool:
    name = parameter.name.lower()
    is_named_so = bool(_IDS_NAME.search(name) or _LABELS_NAME.search(name))
    return "LongTensor" in str(parameter.annotation) or (is_named_so and any(la.kind == "embedding" for la in layers))


def _images(declared: list[int]) -> list[str]:
    return [f"{BATCH}x3x{size}x{size}" for size in (*declared, 32, 224, 256)]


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
        if layer.dimensions == 2 and layer.width == 1:  # a waveform or a spectrogram, which the model reshapes
            yield from map(shape_text, [(BATCH, 1, 1024), (BATCH, 64, 80)])
        if layer.kind == "deconv":
            yield shape_text((BATCH, layer.width))
    else:
        flat, sequences = [(BATCH, layer.width)], [(BATCH, length, layer.width) for length in lengths]
        yield from map(shape_text, flat + sequences if layer.kind == "linear" else sequences + flat)
        for channels in (1, 3):  # a flattened image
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
