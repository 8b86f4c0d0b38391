"""Stands in for what could not be imported, so that it matters only if it is used."""

import traceback
from typing import Any, NoReturn

from tdebug.loading.errors import Unavailable


class Placeholder:
    """Can be named, passed around and written in an annotation. Any real use raises Unavailable."""

    def __init__(self, reason: str) -> None:
        self._tdebug_reason = reason

    def __repr__(self) -> str:
        return f"<unavailable: {self._tdebug_reason.splitlines()[0]}>"

    def __getattr__(self, name: str) -> "Placeholder":
        if name.startswith("_"):  # copy, pickle and inspect look for such names, and must not find them
            raise AttributeError(name)
        return self

    def _itself(self, other: object) -> "Placeholder":
        return self

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unavailable(self._tdebug_reason)

    __getitem__ = __or__ = __ror__ = _itself
    __call__ = __mro_entries__ = __bool__ = __len__ = __iter__ = __enter__ = __exit__ = __setitem__ = _refuse
    __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = __neg__ = __fspath__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __floordiv__ = __rfloordiv__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = _refuse


def reason_of(value: object) -> str | None:
    return value._tdebug_reason if isinstance(value, Placeholder) else None


def reasons_behind(error: BaseException) -> list[str]:
    """The reasons of the placeholders that the failing code had been given, as in `nn.Sequential(absent.layer)`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not frames or not isinstance(error, TypeError):
        return []
    frame = frames[-1]
    values = [frame.f_globals.get(name) for name in frame.f_code.co_names]
    if frame.f_locals is not frame.f_globals:
        values += frame.f_locals.values()
    return list(dict.fromkeys(filter(None, map(reason_of, values))))
