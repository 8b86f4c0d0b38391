"""Each pane against its golden, and what its keys do."""

import pytest
import torch
from torch import nn

from tdebug.protocol import requests, wire
from tdebug.protocol.comparison import Comparison, Pair, RunComparison
from tdebug.protocol.options import Refusal
from tdebug.protocol.views import Diagnosis, Finding, SkippedCheck
from tests.support import eventually
from tests.ui import sample

TO_THE_END = ["c", "c"]
GOLDENS = {
    "header": ("header", ["space"]),
    "footer": ("footer", []),
    "calls": ("calls", ["space", "end", "b"]),
    "calls-after-backward": ("calls", [*TO_THE_END, "home", "down", "down", "right"]),
    "source": ("source", ["space", "space", "space"]),
    "tensor": ("detail", ["space"]),
    "tensor-values": ("detail", ["space", "M"]),
    "tensor-layout": ("detail", ["space", "L"]),
    "tensor-origin": ("detail", ["space", "space", "o"]),
    "map": ("detail", ["space", "2"]),
    "map-zoomed": ("detail", ["space", "2", "tab", "right", "w", "down"]),
    "graph": ("detail", [*TO_THE_END, "3"]),
    "gradients": ("detail", [*TO_THE_END, "4"]),
}


def answer_with(monkeypatch, screen, replies):
    """Replace the program's replies to some kinds of request, so that a golden holds none of its sentences."""
    connection = screen.debuggee.current
    ask = connection.ask

    def answer(request):
        reply = replies.get(type(request))
        if isinstance(reply, Refusal):
            raise reply
        return ask(request) if reply is None else reply

    monkeypatch.setattr(connection, "ask", answer)


@pytest.mark.parametrize("name", GOLDENS)
def test_golden(screen, golden, name):
    box, keys = GOLDENS[name]
    for key in keys:
        screen.press(key)
    golden(name, screen.box(box))


def test_a_small_screen(tiny, show, golden):
    screen = show(tiny, (80, 24)).press("space")
    golden("small", "".join(screen.box(name) for name in ("header", "calls", "source", "detail", "footer")))


def test_findings(screen, golden, monkeypatch):
    place = {"file": "model.py", "line": 7}
    dead = Finding(kind="dead-units", severity="note", module="features.1", message="It is always zero.", **place)
    cause = Finding(
        kind="no-gradient",
        severity="warning",
        module="head",
        message="Its weight gets no gradient.",
        hint="Do not detach it.",
        source="return self.head(pooled).detach()",
        consequences=[dead],
        call=2,
        **place,
    )
    skipped = [SkippedCheck("batch-mixing", "there is not enough memory")]
    answer_with(monkeypatch, screen, {requests.ReadFindings: Diagnosis([cause, dead], ["no-gradient"], skipped)})
    golden("findings", screen.press("c").press("5", "5", "right").box("detail"))
    assert screen.press("enter").workspace.selection.call == 2
    answer_with(monkeypatch, screen, {requests.ReadFindings: Diagnosis([], ["no-gradient", "dead-units"], skipped)})
    golden("findings-none", screen.press("left").box("detail"))


def test_diff(tiny, screen, golden, monkeypatch):
    tiny("until features.0")
    tensors = [tiny.debuggee.ask(requests.Resolve(each)) for each in ("out", "out.relu()", "out.relu() - out")]
    figures = {"tensor": "output", "inherited": 0.0, "tolerance": 1e-5}
    pairs = [
        Pair(module="stem", other="stem", max_abs=0.0, relative=0.0, **figures),
        Pair(module="act", other="relu", max_abs=2.5, relative=0.7, verdict="diverges", **figures),
        Pair(module="drop", other=None, verdict="unpaired"),
    ]
    replies = {requests.ReadComparison: Comparison(pairs[1], pairs, []), requests.ReadPair: tensors}
    answer_with(monkeypatch, screen, replies)
    screen.app.call_from_thread(screen.app.global_actions.show, screen.workspace.diff)
    golden("diff", screen.press("z").press(".").box("detail"))


def test_diff_of_two_runs(screen, golden, monkeypatch):
    first = Pair(module=None, other=None, verdict="diverges", note="The inputs differ.", step=30, cause="data")
    losses = {
        "A": [(step, 8 / (step + 4)) for step in range(60)],
        "B": [(step, 8 / (step + 4) + max(0, step - 29) / 100) for step in range(20, 60)],
    }
    agreement = {
        name: [(step, 2.0 * (step >= at)) for step in range(20, 60)] for name, at in (("data", 30), ("weights", 31))
    }
    shared = {"first": 20, "last": 59, "offset": 20, "unknown_steps": 0, "first_unknown": None}
    runs = RunComparison(verdict="diverges", causes=["data"], losses=losses, agreement=agreement, **shared)
    answer_with(monkeypatch, screen, {requests.ReadComparison: Comparison(first, [], [], runs=runs)})
    screen.app.call_from_thread(screen.app.global_actions.show, screen.workspace.diff)
    golden("diff-runs", screen.press("z").press("d", "down", "enter").box("detail"))


def test_output_that_goes_elsewhere_is_said_to(tiny, screen):
    tiny.session.server.publish(output="job.out")
    eventually(lambda: screen.debuggee.status.output == "job.out")
    shown = screen.press("6").box("detail")
    assert "is not shown here. It goes to job.out" in shown and "printed nothing" not in shown


def test_output(tiny, screen, golden):
    tiny.session.server.publish(output="")  # As when tdebug starts the program. This one prints to pytest.
    eventually(lambda: not screen.debuggee.status.output)
    screen.debuggee.on_output(wire.Output(b"epoch 1\n 10%\r100%\n\x1b[31m[bold]red[/bold]\x1b[0m\n"))
    assert "6 Output*" in screen.press("l").box("detail")
    golden("output", screen.press("6").box("detail"))


def test_a_tensor_that_cannot_be_read_says_why_and_the_others_stay_in_reach(screen, monkeypatch):
    failed = Refusal("cuda:0 has failed")
    reads = requests.ReadHistogram, requests.ReadWindow, requests.ReadPicture, requests.ReadOrigin
    answer_with(monkeypatch, screen, dict.fromkeys(reads, failed))
    shown = screen.press("space").box("detail")
    assert shown.count("cuda:0 has failed") == 1 and "f32[4,1,3,3]" in shown
    assert "cuda:0 has failed" in screen.press("2").box("detail")
    shown = screen.press("]").press("1", "o").box("detail")
    assert "cuda:0 has failed" in shown and "f32[4,1,3,3]" in shown
    assert screen.workspace.selection.preferred == "weight"


def test_a_meta_tensor_says_why_it_has_no_values(debug, show):
    screen = show(debug(nn.Identity(), torch.empty(3, 3, device="meta")))
    assert all("a meta tensor has no elements" in screen.press(key).box("detail") for key in "21")


def test_control_characters_in_a_name_keep_the_columns_in_line(debug, show):
    model = nn.Sequential()
    for name in ("plain", "tab\there", "bell\a\x1b[2J", "new\nline\r", "\u202eflip"):
        model.add_module(name, nn.Identity())
    screen = show(debug(model, sample.pattern(2, 3))).press("c").press("up")
    rows = [row for row in screen.box("calls").splitlines() if "Identity" in row]
    assert len(rows) == 5 and {(row.index("2×3"), len(row)) for row in rows} == {(rows[0].index("2×3"), len(rows[0]))}
    for box in ("header", "calls", "detail"):
        assert screen.box(box).replace("\n", "").isprintable()


def test_the_filter_belongs_to_one_client(tiny, screen):
    screen.press("c").press("/", *"head", "enter")
    assert len(tiny("calls")["calls"]) == 5 and len(tiny("calls features")["calls"]) == 3
    filtered = screen.command("calls features").box("calls")
    assert "head" in filtered and "features" not in filtered
    assert "features" in screen.press("escape").box("calls")


def test_every_pane_works_after_the_script_has_ended(train, show):
    def script():
        sample.loss(sample.Tiny()(sample.pattern(2, 1, 6, 6))).backward()

    screen = show(train(script, record=True, pause=False))
    assert "exited with status 0" in screen.box("header") and "head Linear" in screen.box("calls")
    assert "def forward" in screen.box("source") or "sample.Tiny()" in screen.box("source")
    panes = {"1": "f32[2,2]", "2": "2 down, 2 across", "3": "Addmm head", "4": "head.weight", "5": "Looked for"}
    for key, text in panes.items():
        assert text in screen.press(key).box("detail"), key
    assert "history" in screen.press("backspace").box("header")
    assert "exited with status 0" in screen.press("c").press("c").box("header")
    assert screen.workspace.detail is screen.workspace.findings
