"""The options of each way to start tdebug."""

import argparse
import codecs
import difflib
import re
import shlex
from pathlib import Path
from typing import Any, NoReturn

from tdebug import __version__
from tdebug.protocol.options import LoadOptions, Refusal
from tdebug.protocol.views import FINDING_KINDS

USAGES = {
    "open": ("TARGET [options]", "open a model, paused before its root call"),
    "check": ("check TARGET [options]", "run it once, print what is wrong"),
    "run": ("run [options] SCRIPT [ARGS...]", "debug an unmodified program (also: run -m MODULE)"),
    "diff": ("diff TARGET [TARGET] [options]", "find the first layer where two runs part"),
    "demo": ("demo [NAME]", "list the samples, or open one"),
    "ls": ("ls", "list the programs being debugged"),
    "attach": ("attach [ID]", "return to one"),
    "kill": ("kill ID", "end one"),
    "completion": ("completion bash|zsh|fish", "print a script for shell completion"),
}
EXAMPLES = """\
TARGET is file.py, file.py:Name, 'file.py:Expr(...)', package.module:Name, hf:NAME, a TorchScript or .pt2
archive, or a saved .tdb recording. @FILE reads options from a file.

examples:
  tdebug demo cnn
  tdebug model.py
  tdebug unet.py:UNet -a channels=3 -i 2x3x64x64 --weights best.pt
  tdebug model.py --batch -c 'break blocks.*.attn' -c continue -c 'info out'
  tdebug check model.py
  tdebug run train.py --epochs 3
  tdebug diff model.py --against='--dtype bf16'
"""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        unknown = re.match(r"unrecognized arguments: (--[\w-]+)", message)
        near = difflib.get_close_matches(unknown[1], self.flags(), 1) if unknown else []
        raise Refusal(f"{message}; " + (f"did you mean {near[0]}?" if near else f"see {self.prog} --help"))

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


def _size(text: str) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?b?\s*", text.lower())
    if found is None or float(found[1]) > 1e15:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 2GiB")
    return min(1 << 62, int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")))


def _seed(text: str) -> int:
    if not (text.isdecimal() and int(text) < 1 << 63):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**63")
    return int(text)


def _tolerance(text: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 1e-4")
    return float(text)


def _ignore(text: str) -> str:
    kind = text.partition(":")[0]
    if kind not in FINDING_KINDS:
        near = difflib.get_close_matches(kind, FINDING_KINDS, 1) or FINDING_KINDS
        raise argparse.ArgumentTypeError(f"{kind!r} is no kind of finding; try {', '.join(near)}")
    return text


def _rename(text: str) -> tuple[str, str]:
    old, equals, new = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} should be OLD=NEW")
    return old.strip(), new.strip()


def _commands_in(name: str) -> list[str]:
    return [line.strip() for line in read_text(name).split("\n") if line.strip() and not line.lstrip().startswith("#")]


def add_model_options(parser: Any) -> None:
    add = parser.add_argument_group("the model and its inputs").add_argument
    add(
        "-i",
        "--input",
        dest="inputs",
        action="append",
        metavar="[NAME=]SPEC",
        help="an input: 2x3x224x224, ids=2x16:i64, a file",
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
    add("--loss", metavar="EXPR", help="the scalar to back-propagate, in terms of `out`")
    add("--train", dest="mode", action="store_const", const="train", help="put the model in training mode")
    add("--eval", dest="mode", action="store_const", const="eval", help="put the model in eval mode")
    add("--device", help="move the model and inputs here")
    add("--dtype", help="convert the model and float inputs")
    add("--autocast", metavar="DTYPE", help="run forward under torch.autocast")
    add("--seed", type=_seed, metavar="N", help="set before the file is imported (default 0)")


def parser_for(verb: str) -> Parser:
    usage, description = USAGES[verb]
    if verb == "open":
        description = "\n".join(f"  tdebug {form:<34}{meaning}" for form, meaning in USAGES.values())
        description = f"A terminal debugger for PyTorch models.\n\n{description}"
    parser = Parser(
        prog="tdebug" if verb == "open" else f"tdebug {verb}",
        usage=f"tdebug {usage}",
        description=description,
        epilog=EXAMPLES if verb == "open" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    if verb == "open":
        add("--version", action="version", version=f"tdebug {__version__}")
    if verb == "completion":
        add("shell", choices=["bash", "zsh", "fish"])
    if verb in ("open", "check", "diff", "demo"):
        add(
            "target",
            nargs="?" if verb == "demo" else None,
            metavar="NAME" if verb == "demo" else "TARGET",
            help=argparse.SUPPRESS,
        )
        add_model_options(parser)
    if verb in ("attach", "kill"):
        add("id", nargs="?" if verb == "attach" else None, metavar="ID", help="as tdebug ls shows it")
        add("--only", action="store_true", help="just this rank, not the others of its job")
    if verb in ("open", "check", "diff", "demo", "run"):
        add("--memory", type=_size, metavar="SIZE", help="budget for kept tensors (default: 2G, or 1/4 of free memory)")
        add("--eager", action="store_true", help="run torch.compile regions eagerly, to step into them")
        add("--ignore", action="append", default=[], type=_ignore, metavar="KIND[:PATTERN]", help="silence a finding")
        add("--export", action="store_true", help="treat the export findings as warnings")
    if verb in ("open", "diff", "demo", "run", "attach"):
        _add_command_options(parser)
    if verb not in ("kill", "completion"):
        add("--json", action="store_true", help="JSON on stdout, and nothing else there")
        add("--ascii", action="store_true", help="only ASCII")
    if verb == "diff":
        _add_diff_options(parser)
    if verb == "run":
        _add_run_options(parser)
    return parser


def _add_command_options(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "-c", "--command", dest="commands", action="append", default=[], metavar="COMMAND", help="run at the first stop"
    )
    add("--source", dest="commands", action="extend", type=_commands_in, metavar="FILE", help="a file of commands")
    add("--batch", action="store_true", help="no screen: run the commands, print their results, exit")
    add("--theme", choices=["dark", "light"], help="the terminal's background, for pictures")


def _add_diff_options(parser: Parser) -> None:
    add = parser.add_argument
    add("other", nargs="?", help=argparse.SUPPRESS)
    add("--against", default="", metavar="'OPTIONS'", help="options for the second run alone")
    add(
        "--map", dest="renames", action="append", default=[], type=_rename, metavar="OLD=NEW", help="pair these modules"
    )
    add("--rtol", type=_tolerance, help="relative tolerance (default: suits the dtypes)")
    add("--atol", type=_tolerance, help="absolute tolerance")


def _add_run_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--no-pause", action="store_true", help="do not stop at the first call")
    add("--save-on-fault", metavar="FILE", help="on a fault, save a recording and exit 1")
    add("--watch", choices=["nonfinite", "off"], default="nonfinite", help="whether to watch for NaN and Inf")
    add("--record", action="store_true", help="keep tensors at every step, not only while stepping")
    add("-m", dest="module", action="store_true", help="SCRIPT is a module's name")
    add(
        "argv", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]", help="the program, as you would give it to python"
    )


def parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    words = _expand(words[:1]) + words[1:]
    verb = words[0] if words[0] in USAGES and words[0] != "open" else "open"
    words, parser = words if verb == "open" else words[1:], parser_for(verb)
    if verb != "run":
        return verb, parser.parse_intermixed_args(_join_dashed_values(_expand(words)))
    # An @FILE after the script's name is the script's own argument.
    while (options := parser.parse_args(words)).argv and options.argv[0].startswith("@"):
        words = words[: -len(options.argv)] + _expand(options.argv[:1]) + options.argv[1:]
    return verb, options


def _expand(words: list[str], depth: int = 0) -> list[str]:
    if depth > 8:
        raise Refusal("an @FILE of options includes itself")
    return [
        part
        for word in words
        for part in (
            _expand(split_options(read_text(word[1:]), word[1:]), depth + 1) if word.startswith("@") else [word]
        )
    ]


def _join_dashed_values(words: list[str]) -> list[str]:
    """These options' values may start with a dash, which argparse would take for another option."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in ("--against", "--loss", "-i", "--input") and word.startswith("-"):
            joined[-1] = f"{'--input' if joined[-1] == '-i' else joined[-1]}={word}"
        else:
            joined.append(word)
    return joined


def load_options(target: str, *layers: argparse.Namespace) -> LoadOptions:
    """Later layers add to the lists of earlier ones, and replace their other options and their inputs."""
    options = LoadOptions(target=target)
    for layer in layers:
        for name in LoadOptions.__struct_fields__[1:]:
            if (given := getattr(layer, name)) is not None:
                adds = isinstance(given, list) and name != "inputs"
                setattr(options, name, getattr(options, name) + given if adds else given)
    return options
