import pytest
import torch
from torch import nn

from tdebug.client.blocks import Block, entries

LOOP = "for n in range(2):\n    if n:\n        a = 1\n\n    else:\n        a = 2"


@pytest.mark.parametrize(
    "expected",
    [
        ["next", "continue", "break a.py:3 if x", "print 1"],
        [LOOP, "continue"],
        ["print (1,\n2)", "b = [\n    1,\n]", "b"],
        ["try:\n    1 / 0\nexcept ZeroDivisionError:\n    pass", "step"],
        ["@staticmethod\ndef f():\n    return 1", "f()"],
        ['text = """a\n\nnext\n"""', "next"],
        ["1 +* 2", "if x: y", "print ("],
    ],
)
def test_lines_are_joined_into_entries(expected):
    assert list(entries(["", "# a comment", *"\n".join(expected).split("\n")])) == expected


def test_a_typed_block_ends_at_an_empty_line():
    block = Block()
    assert [block.feed(line, typed=True) for line in ("if a:", "  b", "", "c")] == [[], [], ["if a:\n  b"], ["c"]]


def test_a_block_gives_the_value_of_its_last_line(debug):
    run = debug(nn.Identity(), torch.ones(3))
    assert run("total = 0\nfor part in x:\n    total += part.item()\ntotal * 2")["value"] == 6
