"""Writes the tables of keys and commands into the manual: python -m docs.reference"""

import re
from pathlib import Path

from tdebug.client.console import COMMANDS, load_commands
from tdebug.ui.keys import KEYS


def tables():
    load_commands()
    commands = ["| Command | Does |", "|---|---|"]
    for command in sorted(set(COMMANDS.values()), key=lambda command: command.names):
        first, *aliases = command.names
        forms = ", ".join(f"`{form}`" for form in [f"{first} {command.usage}".strip(), *aliases])
        commands.append("| {} | {} |".format(forms.replace("|", r"\|"), command.summary))
    keys = []
    for group, pairs in KEYS.items():
        keys += [f"| {group} | |", "|---|---|"]
        keys += [f"| {' '.join(f'`{key}`' for key in names.split())} | {meaning} |" for names, meaning in pairs] + [""]
    return {"commands": "\n".join(commands), "keys": "\n".join(keys).strip()}


def pages():
    for name, table in tables().items():
        path = Path(__file__).with_name(f"{name}.md")
        before, _, after = re.split(f"(<!-- {name} -->.*?<!-- end -->)", path.read_text("utf-8"), flags=re.DOTALL)
        yield path, f"{before}<!-- {name} -->\n{table}\n<!-- end -->{after}"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, "utf-8")
