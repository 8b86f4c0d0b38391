"""The small verbs: the list of samples, and shell completion."""

import ast
import difflib
import re
import sys
from pathlib import Path

from tdebug.cli.arguments import USAGES, parser_for
from tdebug.protocol.options import Refusal


def escaped(text: str) -> str:
    """One line, with each control character written as Python writes it."""
    return re.sub("[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)


def complain(text: str) -> None:
    print("tdebug:", "\n".join(map(escaped, text.expandtabs().split("\n"))), file=sys.stderr)


def _samples() -> dict[str, Path]:
    package = Path(__file__).resolve().parent.parent
    folder = next(path for path in (package / "sample_models", package.parent / "sample_models") if path.is_dir())
    return {path.stem: path for path in [*sorted(folder.glob("*.py")), *sorted(folder.glob("scripts/*.py"))]}


def sample(name: str) -> str:
    samples = _samples()
    name = name.removesuffix(".py").replace("-", "_").lower()
    if name not in samples:
        raise Refusal(
            f"there is no sample {name}; try {', '.join(difflib.get_close_matches(name, samples, 1) or samples)}"
        )
    return str(samples[name])


def is_script(sample: str) -> bool:
    return Path(sample).parent.name == "scripts"


def run_words(script: str) -> list[str]:
    """How a sample script is run, which the last line of its docstring may say."""
    last = (ast.get_docstring(ast.parse(Path(script).read_bytes())) or "").rpartition("\n")[2]
    return last.split()[1:] if last.startswith("tdebug run") else ["run", "--no-pause"]


def list_samples() -> int:
    for name, path in _samples().items():
        summary = (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]
        print(f"{name:20}{summary}")
    print("\nOpen one with: tdebug demo NAME")
    return 0


def print_completion(shell: str) -> int:
    verbs = [verb for verb in USAGES if verb != "open"]
    words = {verb: parser_for(verb).flags() for verb in USAGES}
    words["open"] += verbs
    words["demo"] += _samples()
    if shell == "fish":
        for verb, choices in words.items():
            when = (
                f"__fish_seen_subcommand_from {verb}"
                if verb != "open"
                else f"not __fish_seen_subcommand_from {' '.join(verbs)}"
            )
            print(f"complete -c tdebug -n '{when}' -a '{' '.join(choices)}'")
        return 0
    cases = "".join(f"    {verb}) choices='{' '.join(words[verb])}';;\n" for verb in verbs)
    if shell == "zsh":
        print("autoload -U +X bashcompinit && bashcompinit")
    print(f"""_tdebug() {{
  local choices='{" ".join(words["open"])}' word="${{COMP_WORDS[COMP_CWORD]}}"
  [ "$COMP_CWORD" -gt 1 ] && case "${{COMP_WORDS[1]}}" in
{cases}  esac
  COMPREPLY=($(compgen -W "$choices" -- "$word"))
  [ "${{word#-}}" = "$word" ] && while IFS= read -r file; do COMPREPLY+=("$file"); done < <(compgen -f -- "$word")
  return 0
}}
complete -o filenames -F _tdebug tdebug""")
    return 0
