import pytest

from tdebug.client.commands import breakpoints, tensors
from tdebug.client.console import split_command
from tdebug.protocol.options import Refusal
from tdebug.protocol.tensors import Axes
from tdebug.protocol.views import Breakpoint


def parse(line):
    command, rest = split_command(line)
    return command.name, command.syntax.parse(command.name, rest)


@pytest.mark.parametrize(
    ("line", "name", "text", "options"),
    [
        ("map --page 2 out[0] --energy", "map", "out[0]", {tensors.PAGE: 2, tensors.ENERGY: True}),
        ("map x --axes=-,1,2", "map", "x", {tensors.MAP_AXES: Axes(None, 1, 2)}),
        ("values a - -b --at max", "values", "a - -b", {tensors.GRID_CORNER: "max"}),
        ("hist table['a --log b']", "hist", "table['a --log b']", {}),
        ("print --x", "print", "--x", {}),
        ("b --before 'my layer'", "break", "'my layer'", {breakpoints.BEFORE: True}),
        ("map(str, x)", "print", "map(str, x)", {}),
        ("step = 3", "print", "step = 3", {}),
        ("!step", "print", "step", {}),
    ],
)
def test_options_go_anywhere_and_python_stays_whole(line, name, text, options):
    command, arguments = parse(line)
    assert (command, arguments.text, arguments.options) == (name, text, options)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("map --pgae 2", "unknown or incomplete option --pgae; there are: --channel, --page"),
        ("map --page", "unknown or incomplete option --page"),
        ("map --page two", "expected a number, but got 'two'"),
        ("grads --sort size", "--sort depth|norm|ratio|name"),
        ("break --before", "usage: break"),
        ("break head if", "usage: break"),
        ("next 3", "next takes no argument"),
    ],
)
def test_mistakes_are_named(line, said):
    with pytest.raises(Refusal) as raised:
        parse(line)
    assert said in str(raised.value)


def test_a_breakpoint_is_written_as_the_command_that_sets_it():
    point = Breakpoint(pattern="blocks.*", phase="backward", condition="a if b else --c", temporary=True)
    name, arguments = parse(breakpoints.command_that_sets(point))
    assert (name, arguments.text, arguments.condition) == ("tbreak", point.pattern, point.condition)
    assert arguments.options == {breakpoints.BACKWARD: True}
