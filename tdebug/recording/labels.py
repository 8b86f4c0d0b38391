"""The names of tokens and classes. They are the user's text."""

from collections.abc import Mapping
from typing import Any

from tdebug.tensors import internals

VOCABULARY_LIMIT = 1 << 20
_SPARE_ROWS = 1024  # A table is often padded past its vocabulary.


class Labels:
    def __init__(self, classes: list[str] | None = None, vocabulary: list[str] | None = None) -> None:
        self.given = classes or []  # By `--labels`, or in a saved file.
        self.classes = self.given
        self.tokenizer: Any = None
        self._vocabulary = vocabulary or []  # In place of a tokenizer.

    @property
    def token_count(self) -> int:
        if self.tokenizer is None:
            return len(self._vocabulary)
        if hasattr(type(self.tokenizer), "__len__"):
            return len(self.tokenizer)
        sizes = (getattr(self.tokenizer, name, None) for name in ("n_vocab", "vocab_size", "get_vocab_size"))
        size = next((each for each in sizes if each is not None), 0)
        return int(size() if callable(size) else size)

    @property
    def has_tokens(self) -> bool:
        return self.tokenizer is not None or bool(self._vocabulary)

    def is_vocabulary(self, size: int) -> bool:
        return 0 < self.token_count <= size <= self.token_count + _SPARE_ROWS

    def token(self, number: int) -> str:
        """With no tokenizer, the classes of a model that predicts tokens are its tokens too."""
        if self.tokenizer is None:
            names = self._vocabulary or self.classes
            return names[number] if 0 <= number < len(names) else str(number)
        try:
            with internals.Quiet():
                text = str(self.tokenizer.decode([number]))
                pieces = getattr(self.tokenizer, "convert_ids_to_tokens", None)
                return text if text or pieces is None else str(pieces(number) or number)
        except (LookupError, OverflowError, TypeError, ValueError):  # It is no token of this tokenizer's.
            return str(number)

    def vocabulary(self) -> list[str]:
        return [self.token(number) for number in range(min(self.token_count, VOCABULARY_LIMIT))]

    def learn(self, model: Any, variables: Mapping[str, Any]) -> None:
        """Take what is still lacking from a Transformers model's config, and from the user's variables."""
        config = getattr(model, "__dict__", {}).get("config")
        named = getattr(config, "__dict__", {}).get("id2label")
        if not self.given and isinstance(named, dict) and named.get(0, "LABEL_0") != "LABEL_0":
            self.classes = [str(named.get(number, number)) for number in range(len(named))]
        if self.tokenizer is None:
            self.tokenizer = tokenizer_among(variables)


def tokenizer_among(variables: Mapping[str, Any]) -> Any:
    """An object that encodes and decodes, and is called a tokenizer or is of such a class."""
    for name, item in sorted(variables.items(), key=lambda pair: pair[0] != "tokenizer"):
        kind = type(item)
        words = " ".join([str(name), *(base.__name__ for base in kind.__mro__)]).lower()
        is_named = any(word in words for word in ("tokenizer", "encoding", "sentencepiece"))
        if is_named and not issubclass(kind, type) and hasattr(kind, "encode") and hasattr(kind, "decode"):
            return item
    return None
