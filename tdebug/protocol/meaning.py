"""What the program tells the front end about what the model sees and says."""

from typing import Any

from msgspec import Struct

from tdebug.protocol.tensors import Picture


class Choice(Struct):
    index: int
    label: str
    probability: float


class Prediction(Struct):
    of: str
    how: str  # How scores became probabilities.
    choices: list[Choice]
    token: str | None = None  # The one at that position.


class EachRow(Struct):
    module: str
    call: int
    value: Any = None  # As JSON data, or else the same as `text`.
    text: str = ""
    error: str = ""


class Score(Struct):
    label: str
    score: float


class Saliency(Struct, kw_only=True):
    method: str
    scalar: str
    scores: list[Score] = []
    are_tokens: bool = False
    picture: Picture | None = None
    heat: list[list[float]] = []  # A figure for each of the picture's pixels.


class Spread(Struct):
    module: str
    change: float  # The norm of the change in its output, over that of its output.


class WhatIf(Struct, kw_only=True):
    edit: str
    before: Prediction | None
    after: Prediction | None
    loss: tuple[float, float] | None
    spread: list[Spread]
    output_change: float | None
    sampled: bool  # Whether the spread is from a sample of some outputs' elements.
