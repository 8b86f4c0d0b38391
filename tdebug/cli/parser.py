"""A parser that raises Refusal, and the reading of files of options."""

import argparse
import codecs
import difflib
import re
import shlex
from pathlib import Path
from typing import NoReturn

from tdebug.protocol.options import Refusal


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message}; see {self.prog} --help")

    def parse(self, words: list[str], intermixed: bool = False) -> argparse.Namespace:
        """With `intermixed`, options may come between the positional arguments."""
        options, unknown = (self.parse_known_intermixed_args if intermixed else self.parse_known_args)(words)
        if not unknown:
            return options
        message, first = f"unrecognized arguments: {' '.join(unknown)}", unknown[0].partition("=")[0]
        if first.startswith("--") and (near := difflib.get_close_matches(first, self.flags(), 1)):
            raise Refusal(f"{message}; did you mean {near[0]}?")
        self.error(message)

    def flags(self) -> list[str]:
        return [flag for action in self._actions if action.help != argparse.SUPPRESS for flag in action.option_strings]


def read_text(name: str) -> str:
    """A text file as editors and Windows save it."""
    try:
        data = Path(name).expanduser().read_bytes()
    except OSError as error:
        raise Refusal(f"cannot read {name}: {error.strerror}") from None
    coding = re.match(rb"(?:[^\n]*\n)?[ \t]*#[^\n]*coding[:=][ \t]*([-\w.]+)", data)
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if utf16 else coding[1].decode() if coding else "utf-8"
    try:
        return re.sub("\r\n?", "\n", data.removeprefix(codecs.BOM_UTF8).decode(encoding))
    except (UnicodeDecodeError, LookupError) as error:
        raise Refusal(f"cannot read {name} as {encoding} ({error}); save it as UTF-8") from None


def split_options(text: str, source: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\\n", " "), comments=True)
    except ValueError as error:
        raise Refusal(f"cannot read the options in {source}: {error}") from None
