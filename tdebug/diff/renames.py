"""`--map OLD=NEW`: what a module of A's is called in B."""

import re
from collections.abc import Collection, Sequence

from tdebug.protocol.options import Refusal


class Renames:
    """OLD is a whole path or the start of some; failing that, it is a name anywhere in a path. The longest wins."""

    def __init__(self, renames: Sequence[tuple[str, str]], paths: Collection[str], others: Collection[str]) -> None:
        self._new: dict[str, str] = {}
        for given in renames:
            old, new = (name.removesuffix("*").strip(".") for name in given)
            if not (_occurs(old, paths) and _occurs(new, others)):
                side, name = ("B", new) if _occurs(old, paths) else ("A", old)
                advice = "; A's name comes first" if _occurs(new, paths) and _occurs(old, others) else ""
                raise Refusal(f"--map {'='.join(given)}: {side} has no module {name}{advice}")
            self._new[old] = new
        self._prefix = self._new.pop("", "")
        patterns = [
            ("^" if any(f"{path}.".startswith(f"{old}.") for path in paths) else r"(?<![^.])") + re.escape(old)
            for old in sorted(self._new, key=len, reverse=True)
        ]
        self._pattern = re.compile(rf"(?:{'|'.join(patterns)})(?![^.])") if patterns else None

    def __call__(self, path: str) -> str:
        renamed = self._pattern.sub(lambda found: self._new[found[0]], path) if self._pattern else path
        return ".".join(filter(None, [self._prefix, *renamed.split(".")]))


def _occurs(name: str, paths: Collection[str]) -> bool:
    return not name or any(f".{name}." in f".{path}." for path in paths)
