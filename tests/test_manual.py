"""The manual's examples, run."""

import os
import re
import shlex
import subprocess
import sys
import zipfile

import pytest

from docs import reference
from tests.support import ROOT, tdebug
from tests.terminal import Terminal

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = re.findall(
    r"```sh\ntdebug demo (\w+)\n```.*?\|---\|---\|\n(.*?)\n\n", (ROOT / "docs/tutorial.md").read_text(), re.S
)
EXAMPLES = [
    example
    for page in PAGES
    for example in re.findall(r"```console\n\$ tdebug (.*?)\n(.*?)```", page.read_text(), re.S)
]


@pytest.mark.parametrize(("sample", "table"), TUTORIAL, ids=[sample for sample, _ in TUTORIAL])
def test_the_tutorial(sample, table):
    with Terminal("demo", sample) as terminal:
        terminal.see("paused before")
        for row in table.splitlines():
            keys, seen = row.strip("|").split("|", 1)
            wanted = re.findall(r"\*\*(.+?)\*\*", seen)
            for key in re.findall(r"`(.+?)`", keys):
                terminal.command(key[1:], *wanted) if key[0] == ":" else terminal.press(" " if key == "space" else key)
            terminal.see(*wanted)
        assert terminal.ends() == 0


@pytest.mark.parametrize(("words", "shown"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_a_command_prints_what_is_shown(words, shown):
    """An example that does not show its exit status must succeed."""
    shown, _, status = shown.partition("$ echo $?\n")
    done = tdebug(*shlex.split(words), cwd=ROOT, env=os.environ | {"COLUMNS": "120"})
    assert done.returncode == int(status or 0), done.stderr
    for line in shown.splitlines():
        assert re.search(".*".join(map(re.escape, line.split("..."))), done.stdout), line


def test_the_python_example():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/commands.md").read_text(), re.S)
    names = {}
    exec(code, names)
    assert "Nothing wrong" in str(names["report"])


def test_the_tables_and_links_are_current():
    assert len(TUTORIAL) == 5 and EXAMPLES
    assert all(path.read_text() == text for path, text in reference.pages()), "run: python -m docs.reference"
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_a_wheel_runs_outside_the_checkout(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    with Terminal("demo", "lstm", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site")) as terminal:
        terminal.see("paused before").press(" ").see("after smooth", ".smooth(wave)")
        terminal.command("'site' in __import__('tdebug').__file__ and 6 * 707", "4242")
        assert terminal.press("q").ends() == 0
