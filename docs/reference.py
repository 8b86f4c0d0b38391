"""Writes the tables of keys and commands into the manual: python -m docs.reference"""

import re
from pathlib import Path

from tdebug.client.commands.table import ALL_COMMANDS
from tdebug.ui import actions


def tables():
    commands = ["| Command | Does |", "|---|---|"]
    for command in sorted(ALL_COMMANDS, key=lambda command: command.names):
        first, *aliases = command.names
        forms = ", ".join(f"`{form}`" for form in [f"{first} {command.syntax.usage}".strip(), *aliases])
        commands.append("| {} | {} |".format(forms.replace("|", r"\|"), command.summary))
    keys = []
    for group in actions.ACTIONS:
        rows = [
            f"| {' '.join(f'`{key}`' for key in names)} | {meaning} |" for names, meaning in actions.help_rows(group)
        ]
        keys += [f"| {group} | |", "|---|---|", *rows, ""]
    return {"commands": "\n".join(commands), "keys": "\n".join(keys).strip()}


def pages():
    for name, table in tables().items():
        path = Path(__file__).with_name(f"{name}.md")
        before, _, after = re.split(f"(<!-- {name} -->.*?<!-- end -->)", path.read_text("utf-8"), flags=re.DOTALL)
        yield path, f"{before}<!-- {name} -->\n{table}\n<!-- end -->{after}"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text, "utf-8")
