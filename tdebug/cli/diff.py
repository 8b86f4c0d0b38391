"""The options of `tdebug diff`."""

import argparse
import re

from tdebug.cli.model import add_model_options, load_options
from tdebug.cli.parser import Parser, split_options
from tdebug.protocol.launch import DiffOptions
from tdebug.protocol.options import Refusal


def _tolerance(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 1e-4")
    return float(text)


def _rename(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} should be OLD=NEW")
    return old.strip(), new.strip()


def add_options(parser: Parser) -> None:
    add = parser.add_argument
    add("other", nargs="?", help=argparse.SUPPRESS)
    add("--against", default="", metavar="'OPTIONS'", help="options for the second run alone")
    add(
        "--map", dest="renames", action="append", default=[], type=_rename, metavar="OLD=NEW", help="pair these modules"
    )
    add(
        "--weights-of",
        type=str.lower,
        choices=["a", "each"],
        help="give B the weights of A, or let each keep its own (default: B keeps those that it loaded)",
    )
    add("--rtol", type=_tolerance, help="relative tolerance (default: suits the dtypes)")
    add("--atol", type=_tolerance, help="absolute tolerance")


def diff_options(target: str, options: argparse.Namespace) -> DiffOptions:
    if not (options.other or options.against):
        raise Refusal("diff needs a second target, or --against='OPTIONS' to run the same one another way")
    parser = Parser(prog="tdebug diff", add_help=False, allow_abbrev=False)
    add_model_options(parser)
    against = parser.parse(split_options(options.against, "--against"))
    asks_for_own_weights = against.weights is not None or against.seed is not None
    return DiffOptions(
        other=load_options(options.other or target, options, against),
        renames=options.renames,
        rtol=options.rtol,
        atol=options.atol,
        own_inputs=against.inputs is not None or against.seed is not None,
        weights_of=options.weights_of or ("each" if asks_for_own_weights else None),
    )
