"""The options of each way to start tdebug."""

import argparse
import difflib
import re

from tdebug.cli import diff
from tdebug.cli.model import add_model_options
from tdebug.cli.parser import Parser, read_text, split_options
from tdebug.protocol.options import Refusal
from tdebug.protocol.profile import COLUMNS, column_named
from tdebug.protocol.views import CATCHABLE, FINDING_KINDS
from tdebug.version import __version__

USAGES = {
    "open": ("TARGET [options]", "open a model, paused before its root call"),
    "check": ("check TARGET [options]", "run it once, print what is wrong"),
    "profile": ("profile TARGET [options]", "parameters, FLOPs, time and memory by module"),
    "run": ("run [options] SCRIPT [ARGS...]", "debug an unmodified script, or -m MODULE"),
    "diff": ("diff TARGET [TARGET] [options]", "find where two runs or checkpoints part"),
    "demo": ("demo [NAME]", "list the samples, or open one"),
    "ls": ("ls", "list the programs being debugged"),
    "attach": ("attach [ID]", "return to one"),
    "kill": ("kill ID", "end one"),
    "completion": ("completion bash|zsh|fish", "print a script for shell completion"),
}
QUESTIONS = """\
A terminal debugger for PyTorch models.

  Try it                  tdebug demo cnn
  Step through a model    tdebug model.py
  It crashes, or is NaN   tdebug check model.py
  It does not learn       tdebug run --check --steps 200 train.py
  Watch a training run    tdebug run train.py --epochs 3
  It is slow, or too big  tdebug profile model.py
  My port differs         tdebug diff original.py port.py
  What does it attend to  tdebug hf:distilbert/distilgpt2 -i 'text:The cat sat'

commands, each with its own --help:
"""
EXAMPLES = """\
TARGET is file.py, file.py:Name, 'file.py:Expr(...)', package.module:Name,
hf:NAME, a TorchScript or .pt2 archive, or a saved .tdb recording.
@FILE reads options from a file.

examples:
  tdebug unet.py:UNet -a channels=3 -i 2x3x64x64 --weights best.pt
  tdebug model.py --batch -c 'break blocks.*.attn' -c continue -c 'info out'
  tdebug diff model.py --against='--dtype bf16'
"""


def _size(text: str) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?b?\s*", text.lower())
    if found is None or float(found[1]) > 1e15:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 512M or 2GiB")
    return min(1 << 62, int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")))


def _require_kind(kind: str, kinds: tuple[str, ...], what: str) -> None:
    if kind not in kinds:
        near = difflib.get_close_matches(kind, kinds, 1) or kinds
        raise argparse.ArgumentTypeError(f"{kind!r} is no {what}; try {', '.join(near)}")


def _ignore(text: str) -> str:
    _require_kind(text.partition(":")[0], FINDING_KINDS, "kind of finding")
    return text


def _catch(text: str) -> str:
    _require_kind(text, CATCHABLE, "kind of finding that a run can stop at")
    return text


def _steps(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of steps, such as 100")
    return int(text)


def _interval(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _hosts(text: str) -> list[str]:
    return text.split(",")


def _labels_in(name: str) -> list[str]:
    labels = [line.rstrip() or line for line in read_text(name).rstrip().split("\n")]  # A space may be a token.
    if not any(labels):
        raise Refusal(f"--labels {name}: it is empty")
    return labels


def _commands_in(name: str) -> list[str]:
    from tdebug.client.blocks import entries  # It imports every command, which `--help` need not wait for.

    return list(entries(read_text(name).split("\n")))


def parser_for(verb: str) -> Parser:
    usage, description = USAGES[verb]
    if verb == "open":
        description = QUESTIONS + "\n".join(f"  {form:<32}{meaning}" for form, meaning in USAGES.values())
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
    if verb in ("open", "check", "profile", "diff", "demo"):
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
    if verb in ("ls", "attach", "kill"):
        where = "look on this machine instead, through ssh; repeat it, or write a,b"
        add("--host", dest="hosts", action="extend", default=[], type=_hosts, metavar="HOST", help=where)
    if verb in ("open", "check", "diff", "demo", "run"):
        add("--memory", type=_size, metavar="SIZE", help="budget for kept tensors (default: 2G, or 1/4 of free memory)")
        add("--labels", type=_labels_in, default=[], metavar="FILE", help="class names, one a line")
        add("--eager", action="store_true", help="run torch.compile regions eagerly, to step into them")
        add("--ignore", action="append", default=[], type=_ignore, metavar="KIND[:PATTERN]", help="silence a finding")
        add("--export", action="store_true", help="treat the export findings as warnings")
    if verb in ("open", "diff", "demo", "run", "attach"):
        _add_command_options(parser)
    if verb not in ("kill", "completion"):
        add("--json", action="store_true", help="JSON on stdout, and nothing else there")
        add("--ascii", action="store_true", help="only ASCII")
    if verb == "profile":
        add("--depth", type=_interval, metavar="N", help="show modules down to this depth")
        add("--sort", type=column_named, metavar="COLUMN", help=f"order by one of: {', '.join(COLUMNS)}")
        add("--own", action="store_true", help="rank the modules by their own figures, without their children")
        parser.set_defaults(memory=None, eager=False, ignore=[], labels=[], export=False)
    if verb == "diff":
        diff.add_options(parser)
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


def _add_run_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--check", action="store_true", help="no screen: run it, print what is wrong with the loop and the model")
    add("--steps", type=_steps, metavar="N", help="with --check, end the run after N steps")
    add("--catch", action="append", default=[], type=_catch, metavar="KIND", help="also stop at this finding, or all")
    add("--no-pause", action="store_true", help="do not stop at the first call")
    add("--wait", metavar="DURATION", help="with nobody attached, wait only this long at a stop: 0, 90s, 30m, 2h")
    add("--save", metavar="FILE.tdb", help="save when the run ends, with a fingerprint of each step for diff")
    add("--save-on-fault", metavar="FILE", help="on a fault, save a recording and exit 1")
    add("--watch", choices=["nonfinite", "off"], default="nonfinite", help="off: look for no NaN or loop fault")
    add("--record", action="store_true", help="keep tensors at every step, not only while stepping")
    add("--lines", action="store_true", help="the same as --record, and keep each line's variables too")
    add("--keep-every", type=_interval, metavar="N", help="keep a step for rewind every N steps; 0 keeps none")
    add("-m", dest="module", action="store_true", help="SCRIPT is a module's name")
    add(
        "argv", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]", help="the program, as you would give it to python"
    )


def parse(words: list[str]) -> tuple[str, argparse.Namespace]:
    words = _expand(words[:1]) + words[1:]
    verb = words[0] if words[0] in USAGES and words[0] != "open" else "open"
    words, parser = words if verb == "open" else words[1:], parser_for(verb)
    if verb != "run":
        return verb, parser.parse(_join_dashed_values(_expand(words)), intermixed=True)
    # An @FILE after the script's name is the script's own argument.
    while (options := parser.parse(words)).argv and options.argv[0].startswith("@"):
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
