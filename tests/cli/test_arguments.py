import subprocess
import sys

import pytest

from tdebug.cli.arguments import parse
from tdebug.cli.model import load_options
from tdebug.protocol.options import Refusal
from tests.support import tdebug


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_option_and_command_files_as_editors_save_them(tmp_path, encoding):
    folder = tmp_path / "내 파일"
    folder.mkdir()
    (folder / "commands").write_bytes("# first\r\n\tbreak 층\r\n\r\nc\r\n".encode(encoding))
    (folder / "options").write_bytes(
        f"-i\t2x3  # shape\r\n-a 'name=a b' \\\r\n--source '{folder}/commands'\r\n".encode(encoding)
    )
    _, options = parse(["model.py", "-c", "step", f"@{folder}/options", "-c", "info"])
    assert options.commands == ["step", "break 층", "c", "info"]
    assert (load_options("", options).inputs, options.arguments) == (["2x3"], ["name=a b"])


def test_a_coding_line(tmp_path):
    (tmp_path / "commands").write_bytes("# -*- coding: latin-1 -*-\nprint 'é'\n".encode("latin-1"))
    assert parse(["model.py", "--source", str(tmp_path / "commands")])[1].commands == ["print 'é'"]


def test_a_scripts_arguments_are_its_own():
    _, options = parse(["run", "--no-pause", "train.py", "--batch", "@data", "--", "-c", "1"])
    assert options.argv == ["train.py", "--batch", "@data", "--", "-c", "1"] and options.no_pause and not options.batch


@pytest.mark.parametrize(("text", "size"), [("512M", 512 << 20), ("1.5 GiB", 3 << 29), ("2gb", 2 << 30), ("100", 100)])
def test_sizes(text, size):
    assert parse(["model.py", "--memory", text])[1].memory == size


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["model.py", "--wieghts", "a"], "did you mean --weights"),
        (["run", "--recrod", "train.py"], "did you mean --record"),
        (["model.py", "other.py"], "unrecognized arguments: other.py; see tdebug --help"),
        (["model.py", "--memory", "lots"], "'lots' is not a size"),
        (["check", "model.py", "--ignore", "dead-unit"], "dead-units"),
        (["@absent"], "cannot read absent"),
    ],
)
def test_mistakes_are_named(words, said):
    with pytest.raises(Refusal, match=said):
        parse(words)


def test_a_loss_may_start_with_a_minus():
    assert parse(["model.py", "--loss", "-out.sum()"])[1].loss == "-out.sum()"


def test_bash_completion():
    script = (
        tdebug("completion", "bash").stdout
        + '\nCOMP_WORDS=(tdebug run --sa); COMP_CWORD=2; _tdebug; echo "${COMPREPLY[@]}"'
    )
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout == "--save --save-on-fault\n"


def test_importing_is_light():
    code = "import sys, tdebug.agent.main; tdebug.check; print({'torch', 'textual', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
