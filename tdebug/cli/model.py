"""The options that say how to build a model and its inputs."""

import argparse

from tdebug.cli.parser import Parser
from tdebug.protocol.options import LoadOptions


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 63):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**63")
    return int(text)


def add_model_options(parser: Parser) -> None:
    add = parser.add_argument_group("the model and its inputs").add_argument
    add(
        "-i",
        "--input",
        dest="inputs",
        action="append",
        metavar="[NAME=]SPEC",
        help="an input: 2x3x224x224, ids=2x16:i64, a file, 'text:A sentence'",
    )
    add(
        "-a",
        "--arg",
        dest="arguments",
        action="append",
        metavar="NAME=VALUE",
        help="a constructor argument, or config.field",
    )
    add("--define", dest="defines", action="append", metavar="NAME=VALUE", help="replace a global of the file")
    add("--setup", action="append", metavar="CODE", help="Python to run after the model is built")
    add("--weights", metavar="FILE", help="a state dict, checkpoint, safetensors file or archive")
    add("--tokenizer", metavar="NAME", help="for -i 'text:...': a hub name, a folder, or a variable of the file")
    add("--loss", metavar="EXPR", help="the scalar to back-propagate, in terms of `out`")
    add("--train", dest="mode", action="store_const", const="train", help="put the model in training mode")
    add("--eval", dest="mode", action="store_const", const="eval", help="put the model in eval mode")
    add("--device", help="move the model and inputs here")
    add("--dtype", help="convert the model and float inputs")
    add("--autocast", metavar="DTYPE", help="run forward under torch.autocast")
    add("--seed", type=_seed, metavar="N", help="set before the file is imported (default 0)")


def load_options(target: str, *layers: argparse.Namespace) -> LoadOptions:
    """Later layers add to the lists of earlier ones, and replace their other options and their inputs."""
    options = LoadOptions(target=target)
    for layer in layers:
        for name in LoadOptions.__struct_fields__[1:]:
            if (given := getattr(layer, name)) is not None:
                adds = isinstance(given, list) and name != "inputs"
                setattr(options, name, getattr(options, name) + given if adds else given)
    return options
