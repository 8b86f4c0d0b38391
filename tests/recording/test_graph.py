import re
import shutil
from collections import Counter

import pytest
import torch
from torch import nn
from torchviz import make_dot

from tdebug.recording import graph
from tests.engine.scenarios import SCENARIOS, Custom
from tests.models import Net, image
from tests.support import require

pytestmark = pytest.mark.filterwarnings("ignore")


def edges(source):
    labels = {number: label.strip('"') for number, label in re.findall(r'(\d+) \[label=("[^"]*"|\w+)', source)}
    return Counter((labels[a], labels[b]) for a, b in re.findall(r"(\d+) -> (\d+)", source))


def branching(self, x):
    for _ in range(3):
        x = self.cell(x).tanh() + x if x.sum() > -1e9 else x
    return x.sum(), x.exp().mean()


def test_the_export_is_torchvizs_own_graph(debug, tmp_path):
    model, x = Custom(branching, cell=nn.Linear(3, 3)), torch.ones(2, 3)
    expected = make_dot(model(x), params=dict(model.named_parameters())).source
    run = debug(model, x)
    run.finish()
    run(f"graph export {tmp_path}/graph.dot")
    assert edges((tmp_path / "graph.dot").read_text()) == edges(expected)


def test_lanes_show_a_skip_connection(debug):
    run = debug(
        Custom(lambda self, x: x + self.inner(x).relu(), inner=nn.Linear(3, 3)), torch.ones(2, 3, requires_grad=True)
    )
    drawn = [(row["lanes"], row["label"], row["leaves"]) for row in run("continue", "graph")["graph"]]
    assert drawn == [
        ("○", "x", []),
        ("├─●", "AddmmBackward0", ["bias", "weight.T"]),
        ("│ ●", "ReluBackward0", []),
        ("●─╯", "AddBackward0", []),
    ]


def test_folding_and_the_graph_of_one_tensor(debug):
    run = debug(Net(), image())
    run.finish()
    assert [row["module"] for row in run("graph --depth 1")["graph"]] == ["stem", "blocks", "crop", "drop", "head"]
    behind = run("select blocks.0.conv", "graph out")["graph"]
    assert [(row["module"], row["current"]) for row in behind] == [("stem", False), ("blocks.0.conv", True)]
    assert behind[-1]["grad"] == pytest.approx(run.tensor("grad_out").norm().item())


def test_wide_fan_out_keeps_to_the_cap_and_names_the_rest(debug):
    def dense(x):
        features = [x]
        for _ in range(30):
            features.append(torch.cat(features).mean(0, keepdim=True))
        return features[-1]

    rows = debug(dense, torch.ones(1, requires_grad=True))("continue", "graph")["graph"]
    assert max(len(row["lanes"]) for row in rows) <= 2 * graph.LANE_LIMIT
    last = rows[-2]
    assert len(last["leaves"]) + sum(last["lanes"].count(glyph) for glyph in "●╰┴╯") == 30


def long_chain(x):
    for _ in range(5000):
        x = x.sin()
    return x


def test_export_copes_where_torchviz_does_not(debug, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    for target, node, count in (
        ((long_chain, torch.ones(1, requires_grad=True)), "SinBackward0", 5000),
        (SCENARIOS["custom_function"](), "CubeBackward", 1),
    ):
        run = debug(*target)
        run.finish()
        assert "install Graphviz" in run(f"graph export {tmp_path}/graph.svg")["text"]
        assert (tmp_path / "graph.dot").read_text().count(node) == count


@pytest.mark.parametrize(("kind", "magic"), [("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF")])
def test_export_through_graphviz(debug, tmp_path, kind, magic):
    require(shutil.which("dot"), "graphviz is not installed")
    debug(Net(), image())("continue", f"graph export {tmp_path}/graph.{kind}")
    assert (tmp_path / f"graph.{kind}").read_bytes().startswith(magic)
