"""Reads an image as an NCHW tensor in 0..1."""

import numpy
import torch
from PIL import Image, ImageOps

from tdebug.loading.errors import existing_file, headline, shape_text
from tdebug.protocol.options import Refusal

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def open_image(name: str) -> Image.Image:
    try:
        with Image.open(existing_file(name)) as opened:
            return ImageOps.exif_transpose(opened)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise Refusal(f"Cannot read {name} as an image: {headline(error)}") from error


def read_image(name: str, shape: tuple[int, ...] | None, model_channels: int | None) -> torch.Tensor:
    """The channels are those of the shape (HW, CHW or NCHW), or else the model's, or else grey or RGB."""
    if shape is not None and (not 2 <= len(shape) <= 4 or 0 in shape or (len(shape) > 2 and shape[-3] not in _MODES)):
        raise Refusal(f"{name}: {shape_text(shape)} is no shape for an image. Use NxCxHxW, with 1 to 4 channels.")
    image = open_image(name)
    channels = shape[-3] if shape and len(shape) > 2 else model_channels
    if channels not in _MODES:
        channels = 1 if Image.getmodebase(image.mode) == "L" and image.mode != "P" else 3
    pixels = _pixels(image, channels or 3)[None]
    if shape is None:
        return pixels.contiguous()
    if pixels.shape[-2:] != shape[-2:]:
        pixels = torch.nn.functional.interpolate(pixels, shape[-2:], mode="bilinear", antialias=True)
    return (
        pixels[0] if len(shape) == 3 else pixels.expand(shape[0] if len(shape) == 4 else 1, -1, -1, -1)
    ).contiguous()


def _pixels(image: Image.Image, channels: int) -> torch.Tensor:
    if image.mode[0] in "IF":  # Pillow's own conversion would clip 16 bits to 8
        grey = torch.from_numpy(numpy.array(image).astype(numpy.float32)) / (1 if image.mode == "F" else 65535)
        return torch.stack([torch.ones_like(grey) if band == "A" else grey for band in _MODES[channels]])
    if image.mode == "P":
        image = image.convert("RGBA")
    array = numpy.array(image.convert(_MODES[channels])).reshape(image.height, image.width, channels)
    return torch.from_numpy(array).permute(2, 0, 1).float() / 255
