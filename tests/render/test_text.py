import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.text import Text

from tdebug.protocol.requests import ReadPicture
from tdebug.protocol.views import CallRow
from tdebug.render import pictures, plots, rows
from tdebug.render.text import TerminalStyle, figure, safe, to_ascii
from tdebug.tensors.picture import picture
from tdebug.ui.transcript import Transcript

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
TERMINALS = [
    TerminalStyle(1 << 24),
    TerminalStyle(256, dark=False),
    TerminalStyle(16),
    TerminalStyle(0),
    TerminalStyle(256, ascii=True),
]


@seeded
@given(st.lists(st.floats(), max_size=40), st.booleans(), st.sampled_from(TERMINALS))
def test_no_data_can_crash_a_plot(values, log, terminal):
    lines = plots.line(values, 40, 6, terminal, log, ("a", "b"))
    assert len(lines) == 6 and all(line.cell_len <= 40 for line in lines)
    assert ("✗" in lines[0].plain) == (not all(map(math.isfinite, values)))


@seeded
@given(
    st.lists(st.floats(), min_size=12, max_size=12),
    st.sampled_from([(12,), (3, 4), (1, 3, 2, 2)]),
    st.sampled_from(TERMINALS),
)
def test_no_data_can_crash_a_picture(values, shape, terminal):
    found = picture(torch.tensor(values, dtype=torch.float64).view(shape), "", ReadPicture(0, 40, 12))
    lines = [*pictures.draw(found, terminal), *pictures.legend(found, terminal, 40)]
    assert all(line.cell_len <= 40 for line in lines)
    assert any("NaN" in line.plain for line in lines) == (not all(map(math.isfinite, values)))


def test_a_bar_is_as_high_as_its_count_and_never_invisible():
    lines = [line.plain[plots.MARGIN :] for line in plots.bars([800, 400, 0, 1, 100] * 4, 0, 1, 9, False)[:-1]]
    assert [sum(line[column] != " " for line in lines) for column in range(5)] == [8, 4, 0, 1, 1]


def test_signs_differ_without_colour():
    found = picture(torch.tensor([[-1.0, 0, 1]] * 3), "", ReadPicture(0, 3, 2))
    assert pictures.draw(found, TerminalStyle(ascii=True))[0].plain == "O #"


@seeded
@given(st.floats(allow_nan=False, allow_infinity=False, max_value=1e307, min_value=-1e307, allow_subnormal=False))
def test_a_figure_reads_back(number):
    assert float(figure(number)) == pytest.approx(number, rel=6e-3, abs=0) and len(figure(number)) <= 10


@seeded
@given(st.text())
def test_text_stays_text(text):
    cleaned = safe(Text(text)).plain
    assert not any(ord(letter) < 32 or 127 <= ord(letter) < 160 for letter in cleaned) and to_ascii(cleaned).isascii()


@pytest.mark.parametrize("width", range(22, 70, 5))
def test_a_shape_is_whole_or_absent(width):
    row = CallRow(
        call=1,
        depth=6,
        label="모델.attention.query",
        type="Linear",
        shape=(128, 2048, 14, 14),
        std=1e-12,
        grad=123456.0,
    )
    line = rows.call_row(row, width, rows.call_columns(width, [row]))
    assert line.cell_len == width and ("×" not in line.plain or "128×2048×14×14" in line.plain)
    assert "×" in line.plain or width < 34


def test_progress_bars_overwrite_themselves():
    transcript, data = Transcript(), "a\r\n 10%\r100%\n\x1b[31mr\u00e9d\x1b[0m\x1b[A\rdone\n\x1b]0;title\x07".encode()
    for start in range(0, 30, 3):
        transcript.feed(data[start : start + 3])
    transcript.feed(data[30:])
    assert transcript.tail(80, 9, 0) == ["a", "done", "réd"]


@pytest.mark.parametrize("width", [14, 30])
def test_an_identity_is_one_diagonal_without_colour(width):
    found = picture(torch.eye(14), "", ReadPicture(0, width, 14, half_blocks=False))
    lines, wide = pictures.draw(found, TerminalStyle(ascii=True)), width // 14
    assert [line.plain.rstrip() for line in lines] == [" " * wide * row + "#" * wide for row in range(14)]


def test_a_masked_score_does_not_hide_the_one_under_it():
    scores = torch.ones(4, 4).masked_fill(torch.ones(4, 4).triu(1).bool(), -torch.inf)
    lines = pictures.draw(picture(scores, "", ReadPicture(0, 4, 2)), TerminalStyle(1 << 24))
    assert [line.plain for line in lines] == ["▀▀II", "▀▀▀▀"]
