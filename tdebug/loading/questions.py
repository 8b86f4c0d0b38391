"""Refusals that a picker or a form can answer. Each message also stands alone, with a command to paste."""

from tdebug.protocol.options import FormField, LoadOptions, Question, Refusal, answered, command_line, suggested_values


def picker(prompt: str, choices: dict[str, list[FormField]], options: LoadOptions) -> Refusal:
    """`choices` has the fields that each target needs, so that the user is asked only once."""
    question = Question(prompt, list(choices), fields={target: fields for target, fields in choices.items() if fields})
    lines = [f"{prompt} Choose one:"]
    lines += [f"  {command_line(question.options_for(target, options))}" for target in choices]
    if question.fields:
        lines.append("Check the values: they come from nearby files, or are guesses.")
    return Refusal("\n".join(lines), question)


def form(prompt: str, fields: list[FormField], options: LoadOptions, detail: str = "") -> Refusal:
    hints = [f"  {field.name}: {field.hint}" for field in fields if field.hint]
    command = command_line(answered(options, fields, suggested_values(fields)))
    lines = [prompt, *hints, detail, "Check the values, and run:", f"  {command}"]
    return Refusal("\n".join(filter(None, lines)), Question(prompt, blanks=fields))
